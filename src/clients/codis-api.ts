/** What the HTTP APIs of a proxy and of a dashboard have in common. */
import { createHash } from 'node:crypto';
import { failed, messageOf } from '../model/errors.js';
import { throwIfStopped } from '../model/stop.js';
import { httpRequest } from './http.js';

export interface CodisPeer {
  readonly role: 'proxy' | 'dashboard';
  readonly address: string;
  readonly timeoutMs: number;
  /** Ends a call that is on its way. Not for work that must first unlock what it has locked. */
  readonly signal?: AbortSignal;
}

const ERROR_STATUS = 800;

export function xauth(...segments: string[]): string {
  const text = `Codis-XAuth${segments.map((segment) => `-[${segment}]`).join('')}`;
  return createHash('sha256').update(text).digest('hex').slice(0, 32);
}

/** A dashboard's errors quote the URL of its own call to a proxy, whose xauth is as good as the password. */
export function withoutXauth(text: string): string {
  return text.replace(/(\/api\/proxy\/(?:[a-z]+\/){1,2})[0-9a-f]{32}/g, '$1***');
}

/** Gives the body. Fails with `proxy-unreachable` or `proxy-error`, and likewise for a dashboard. */
export async function callCodis(peer: CodisPeer, method: 'GET' | 'PUT', path: string, body?: string): Promise<string> {
  const { role, address, timeoutMs, signal } = peer;
  const headers: Record<string, string> = body === undefined ? {} : { 'Content-Type': 'application/json' };
  const request = { address, timeoutMs, signal, method, path, headers, body, isRepeatable: role === 'proxy' };
  const response = await httpRequest(request).catch((cause: unknown) => {
    if (signal) throwIfStopped(signal);
    const speaksOtherwise = messageOf(cause).startsWith('Parse Error');
    const reason = speaksOtherwise ? `what listens there speaks no HTTP, so it is no admin address` : messageOf(cause);
    throw failed(`${role}-unreachable`, `${role} ${address} is unreachable: ${reason}`, {
      hint: speaksOtherwise ? `give the ${role}'s admin_addr, not an address for Redis clients` : 'codis-admin status',
    });
  });
  if (response.status === 200) return response.body;
  const cause =
    response.status === ERROR_STATUS
      ? (parseReply<{ Cause?: string }>(peer, withoutXauth(response.body)).Cause ?? 'no cause given')
      : `HTTP status ${response.status}; is this the admin address of a ${role}?`;
  throw failed(`${role}-error`, `${role} ${address} answered: ${cause}`, { cause });
}

export function parseReply<T>(
  { role, address }: CodisPeer,
  body: string,
  parse: (text: string) => unknown = JSON.parse,
): T {
  try {
    const reply = parse(body);
    if (typeof reply === 'object' && reply !== null) return reply as T;
  } catch {
    // Reported below, like any other reply that is not Codis's.
  }
  throw failed(`${role}-error`, `${address} does not answer like a Codis ${role}`, {
    hint: `give the ${role}'s admin address`,
  });
}
