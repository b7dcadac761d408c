import { messageOf } from '../model/errors.js';
import { formatDuration } from '../model/quantities.js';
import { parseAddress } from '../model/address.js';

const MAX_RESPONSE_BYTES = 64 * 1024 * 1024;

export interface HttpRequest {
  readonly address: string;
  readonly method: 'GET' | 'PUT' | 'POST' | 'DELETE';
  readonly path: string;
  readonly headers?: Readonly<Record<string, string>>;
  readonly body?: string;
  /** Bounds the whole exchange. */
  readonly timeoutMs: number;
  readonly signal?: AbortSignal;
}

export interface HttpResponse {
  readonly status: number;
  readonly body: string;
}

/** Rejects with a plain error that gives the cause and never the path, which can hold a secret. */
export async function httpRequest({ address, timeoutMs, body, ...options }: HttpRequest): Promise<HttpResponse> {
  // Not fetch: it refuses some ports that Codis uses, and is slow to load.
  const { request } = await import('node:http');
  return new Promise((resolve, reject) => {
    // A connection of its own: a kept-alive one can be closed by the peer just as it is reused.
    const outgoing = request({ ...parseAddress(address), ...options, agent: false }, (incoming) => {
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
    function fail(error: Error): void {
      clearTimeout(deadline);
      outgoing.destroy();
      reject(new Error(socketCause(error), { cause: error }));
    }
    outgoing.on('error', fail);
    outgoing.end(body);
  });
}

/** A name with several addresses fails with an empty message, and only a code. */
export function socketCause(error: unknown): string {
  return messageOf(error) || ((error as NodeJS.ErrnoException).code ?? 'the connection failed');
}
