/** HTTP servers that stand between a codis-admin and a proxy or dashboard: one records, the other plays back. */
import { once } from 'node:events';
import { createServer } from 'node:http';
import { text } from 'node:stream/consumers';
import { HOST, httpCall, onCleanup, reservePort } from '../support/index.js';

export interface Request {
  readonly method: string;
  readonly path: string;
  readonly body?: unknown;
}

export interface Exchange extends Request {
  readonly status: number;
  /** A string is the reply's own text. */
  readonly reply: unknown;
}

export interface Tap {
  readonly address: string;
  readonly exchanges: Exchange[];
}

async function serve(answer: (request: Request) => Promise<Pick<Exchange, 'status' | 'reply'>>): Promise<Tap> {
  const exchanges: Exchange[] = [];
  const server = createServer(async (incoming, response) => {
    try {
      const sent = await text(incoming);
      const request = { method: incoming.method!, path: incoming.url!, ...(sent && { body: JSON.parse(sent) }) };
      const { status, reply } = await answer(request);
      exchanges.push({ ...request, status, reply });
      response.writeHead(status).end(typeof reply === 'string' ? reply : JSON.stringify(reply));
    } catch {
      response.destroy();
    }
  });
  const port = await reservePort();
  await once(server.listen(port, HOST), 'listening');
  onCleanup(() => void server.close().closeAllConnections());
  return { address: `${HOST}:${port}`, exchanges };
}

export function record(target: string, edit: (reply: string) => unknown = (reply) => reply): Promise<Tap> {
  return serve(async ({ method, path, body }) => {
    const answer = await httpCall(method, target, path, body);
    return { status: answer.status, reply: edit(answer.text) };
  });
}

/** A request that was not recorded gets a 404. */
export function playBack(recorded: readonly Exchange[]): Promise<Tap> {
  return serve(async ({ method, path }) => {
    const { status = 404, reply = '' } = recorded.find((each) => each.method === method && each.path === path) ?? {};
    return { status, reply };
  });
}

/** The requests that change something. */
export function edits(exchanges: readonly Exchange[]): Request[] {
  return exchanges.filter(({ method }) => method === 'PUT').map(({ method, path, body }) => ({ method, path, body }));
}
