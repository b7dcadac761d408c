import type * as Http from 'node:http';
import { parseAddress } from '../model/address.js';
import { messageOf } from '../model/errors.js';
import { formatDuration } from '../model/quantities.js';
import { requirePackage } from './require.js';

// Not fetch: it refuses some ports that Codis uses, and is slow to load. An import of this module would load it too.
const { Agent, request } = requirePackage('node:http') as typeof Http;

const MAX_RESPONSE_BYTES = 64 * 1024 * 1024;
/** Short enough that no firewall drops the idle connection. */
const MAX_IDLE_MS = 2000;

let keptAlive: Http.Agent | undefined;

export interface HttpRequest {
  readonly address: string;
  readonly method: 'GET' | 'PUT' | 'POST' | 'DELETE';
  readonly path: string;
  readonly headers?: Readonly<Record<string, string>>;
  readonly body?: string;
  /** Bounds the whole exchange. */
  readonly timeoutMs: number;
  readonly signal?: AbortSignal;
  /** The request does no harm if it is sent twice, so it may use an earlier one's connection and save a round trip. */
  readonly isRepeatable?: boolean;
}

export interface HttpResponse {
  readonly status: number;
  readonly body: string;
}

/** Rejects with a plain error that gives the cause and never the path, which can hold a secret. */
export async function httpRequest(call: HttpRequest): Promise<HttpResponse> {
  const { address, timeoutMs, body, isRepeatable, ...options } = call;
  const agent = isRepeatable ? (keptAlive ??= new Agent({ keepAlive: true, timeout: MAX_IDLE_MS })) : false;
  return new Promise((resolve, reject) => {
    const outgoing = request({ ...parseAddress(address), ...options, agent }, (incoming) => {
      const chunks: Buffer[] = [];
      let received = 0;
      incoming.on('error', fail);
      incoming.on('data', (chunk: Buffer) => {
        received += chunk.length;
        if (received > MAX_RESPONSE_BYTES) fail(new Error('the reply is too large'));
        else chunks.push(chunk);
      });
      incoming.on('end', () => {
        clearTimeout(deadline);
        resolve({ status: incoming.statusCode ?? 0, body: Buffer.concat(chunks).toString() });
      });
    });
    const deadline = setTimeout(() => fail(new Error(`no answer in ${formatDuration(timeoutMs)}`)), timeoutMs);
    let hasFailed = false;
    function fail(error: Error): void {
      hasFailed = true;
      clearTimeout(deadline);
      outgoing.destroy();
      reject(new Error(socketCause(error), { cause: error }));
    }
    outgoing.on('error', (error: NodeJS.ErrnoException) => {
      // The peer can close a kept connection just as it is reused.
      const wasClosed = outgoing.reusedSocket && !hasFailed && ['ECONNRESET', 'EPIPE'].includes(error.code ?? '');
      if (!wasClosed) return fail(error);
      clearTimeout(deadline);
      resolve(httpRequest({ ...call, isRepeatable: false }));
    });
    outgoing.end(body);
  });
}

/** Connecting to a name with several addresses fails with an empty message, so this falls back on the code. */
export function socketCause(error: unknown): string {
  return messageOf(error) || ((error as NodeJS.ErrnoException).code ?? 'the connection failed');
}
