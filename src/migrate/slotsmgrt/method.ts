/** Which of the two SLOTSMGRT methods a move uses, and what semi-async can break. */
import type { ProxyStats } from '../../clients/proxy.js';
import type { ServerInfo } from '../../clients/server-info.js';
import type { ForwardMethod, Pacing } from '../../model/settings.js';
import { freeMemory } from '../memory-guard.js';
import { multiKeyCommandsSeen } from '../multi-key.js';

/** Semi-async looks only at a command's first key, so it runs only when asked for by name. */
export function methodOf({ method }: Pacing): ForwardMethod {
  return method === 'semi-async' ? method : 'sync';
}

/** What semi-async would break just now, if anything. */
export function harmOfSemiAsync(proxies: readonly ProxyStats[], sources: readonly ServerInfo[]): string | undefined {
  const seen = multiKeyCommandsSeen(proxies).join(', ');
  if (seen !== '') return `clients use ${seen}, which can lose writes in semi-async`;
  return sources.some(refusesWhenFull) ? 'the source is full, and answers reads with OOM in semi-async' : undefined;
}

/** A server counts each request to a split slot as one that needs memory, so a full one refuses even reads. */
function refusesWhenFull(source: ServerInfo): boolean {
  return freeMemory(source) === 0 && !source.fields.get('maxmemory_policy')?.startsWith('allkeys');
}
