/** The harness's own clients, so that a bug in the product's cannot hide from the tests. */
import { once } from 'node:events';
import { type IncomingMessage, request } from 'node:http';
import { connect } from 'node:net';
import { text } from 'node:stream/consumers';
import { Redis } from 'ioredis';
import { onCleanup } from './cleanup.js';
import { HOST, portOf } from './ports.js';

/** Sends a line and gives the first bytes of the answer. */
export async function ask(port: number, line: string): Promise<string> {
  const socket = connect(port, HOST);
  try {
    socket.write(line);
    return String(await once(socket, 'data', { signal: AbortSignal.timeout(500) }));
  } finally {
    socket.destroy();
  }
}

/** One HTTP request. A body that is not a string is sent as JSON. */
export async function httpCall(
  method: string,
  address: string,
  path: string,
  body?: unknown,
): Promise<{ status: number; text: string; json: any }> {
  const call = request(`http://${address}${path}`, { method, agent: false, signal: AbortSignal.timeout(60_000) });
  call.end(typeof body === 'string' ? body : JSON.stringify(body));
  const [response] = (await once(call, 'response')) as [IncomingMessage];
  const answer = await text(response);
  return { status: response.statusCode ?? 0, text: answer, json: parseIfJson(answer) };
}

export function parseIfJson(source: string): any {
  try {
    return JSON.parse(source);
  } catch {
    return undefined;
  }
}

/** A new connection that never reconnects and never sends a command twice. */
export function connectRedis(address: string, { password = '', db = 0 } = {}): Redis {
  const client = new Redis({
    host: HOST,
    port: portOf(address),
    password,
    db,
    protocol: 2,
    enableReadyCheck: false,
    disableClientInfo: true,
    retryStrategy: null,
    autoResendUnfulfilledCommands: false,
  });
  // Commands report the failure.
  client.on('error', () => {});
  onCleanup(() => client.disconnect());
  return client;
}

/** One connection for each database, replaced once it has closed. */
export function sharedClients(address: string, password = ''): (db?: number) => Redis {
  const clients = new Map<number, Redis>();
  return (db = 0) => {
    const known = clients.get(db);
    if (known !== undefined && known.status !== 'end' && known.stream?.readableEnded !== true) return known;
    const client = connectRedis(address, { password, db });
    clients.set(db, client);
    return client;
  };
}
