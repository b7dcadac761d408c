import type { ForwardMethod, Pacing } from '../../model/settings.js';
import type { ProxyStats } from '../../remote/proxy.js';
import type { ServerInfo } from '../../remote/server-info.js';
import { freeMemory } from '../memory-guard.js';

/** Commands that reach a server with several keys. A proxy splits MGET, MSET, DEL and EXISTS itself. */
const MULTI_KEY_COMMANDS = new Set(
  `EVAL EVALSHA BITOP GEORADIUS GEORADIUSBYMEMBER MSETNX PFCOUNT PFMERGE RPOPLPUSH SDIFF SDIFFSTORE SINTER SINTERSTORE
   SMOVE SORT SUNION SUNIONSTORE TOUCH ZINTERSTORE ZUNIONSTORE`.split(/\s+/),
);

export interface MethodChoice {
  readonly method: ForwardMethod;
  readonly reason: string;
  /** The operator asked for a method that can do harm here. */
  readonly risky?: boolean;
}

/** Semi-async checks only a command's first key, so these can lose writes while their slot is split. */
export function multiKeyCommandsSeen(proxies: readonly ProxyStats[]): string[] {
  const used = proxies.flatMap(({ ops }) => ops.cmd ?? []).filter(({ calls }) => calls > 0);
  return [...new Set(used.map(({ opstr }) => opstr))].filter((name) => MULTI_KEY_COMMANDS.has(name)).sort();
}

/** A server counts each request to a split slot as one that needs memory, so a full one refuses even reads. */
export function refusesWhenFull(source: ServerInfo): boolean {
  return freeMemory(source) === 0 && !source.fields.get('maxmemory_policy')?.startsWith('allkeys');
}

/** What semi-async would break just now, if anything. */
function harmOfSemiAsync(proxies: readonly ProxyStats[], source?: ServerInfo): string | undefined {
  const seen = multiKeyCommandsSeen(proxies).join(', ');
  if (seen !== '') return `clients use ${seen}, which can lose writes in semi-async`;
  if (source && refusesWhenFull(source)) return 'the source is full, and would answer reads with OOM in semi-async';
  return undefined;
}

/** Sync is always right, but blocks the source for the length of a big key. */
export function chooseMethod(
  asked: Pacing['method'],
  configured: ForwardMethod,
  proxies: readonly ProxyStats[],
  source?: ServerInfo,
): MethodChoice {
  const harm = harmOfSemiAsync(proxies, source);
  if (asked === 'semi-async' && harm) return { method: asked, reason: `as asked, although ${harm}`, risky: true };
  if (asked === 'semi-async' || asked === 'sync') return { method: asked, reason: 'as asked' };
  if (asked === undefined && configured === 'sync') return { method: 'sync', reason: 'as migration_method says' };
  if (harm) return { method: 'sync', reason: `because ${harm}` };
  return { method: 'semi-async', reason: 'because the proxies have seen no scripts or multi-key commands' };
}
