/**
 * A proxy changes a slot's route only once the slot's requests in flight have ended. With a hung server that takes its
 * `backend_recv_timeout`, and meanwhile it answers no admin call but `model`: that one tells busy from dead.
 */
import { setTimeout as sleep } from 'node:timers/promises';
import { CodisError, hasCode } from '../model/errors.js';
import { formatDuration } from '../model/quantities.js';
import { callCodis } from './codis-api.js';
import type { CodisPeer } from './codis-api.js';

export type OnProxyWait = (address: string, waitedMs: number) => void;

/** Ten times the default `backend_recv_timeout`: requests that arrive during one wait can cause another. */
export const LONGEST_PROXY_WAIT_MS = 300_000;

export class BusyProxyError extends CodisError {
  constructor(address: string, waitedMs: number) {
    const message = `proxy ${address} runs, but gave no answer in ${formatDuration(waitedMs)}: it may be waiting for a hung server`;
    super('failed', 'proxy-unreachable', message, { hint: 'codis-admin check' });
  }
}

/** With `onWait`, a proxy that is only busy is waited for past the peer's deadline. */
export async function callBusyProxy(
  peer: CodisPeer,
  call: (peer: CodisPeer) => Promise<string>,
  onWait?: OnProxyWait,
): Promise<string> {
  const startedAt = performance.now();
  const ended = new AbortController();
  const { signal } = ended;
  const halfMs = Math.ceil(peer.timeoutMs / 2);
  const timeoutMs = onWait ? Math.max(LONGEST_PROXY_WAIT_MS, peer.timeoutMs) : peer.timeoutMs;
  let seenBusy = false;

  async function failOnceDead(): Promise<never> {
    for (;;) {
      await sleep(halfMs, undefined, { signal });
      await callCodis({ ...peer, timeoutMs: halfMs, signal }, 'GET', '/api/proxy/model');
      seenBusy = true;
      onWait?.(peer.address, performance.now() - startedAt);
    }
  }

  const dead = failOnceDead();
  dead.catch(() => undefined);
  try {
    return await (onWait ? Promise.race([call({ ...peer, timeoutMs, signal }), dead]) : call(peer));
  } catch (error) {
    // Timers can fire a millisecond early.
    const timedOut = performance.now() - startedAt >= timeoutMs - 2;
    throw seenBusy && timedOut && hasCode(error, 'proxy-unreachable')
      ? new BusyProxyError(peer.address, timeoutMs)
      : error;
  } finally {
    ended.abort();
  }
}
