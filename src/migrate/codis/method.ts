import type { ForwardMethod, Pacing } from '../../model/settings.js';
import type { ProxyStats } from '../../remote/proxy.js';

/** Commands that reach a server with several keys. A proxy splits MGET, MSET, DEL and EXISTS itself. */
const MULTI_KEY_COMMANDS = new Set(
  `EVAL EVALSHA BITOP GEORADIUS GEORADIUSBYMEMBER MSETNX PFCOUNT PFMERGE RPOPLPUSH SDIFF SDIFFSTORE SINTER SINTERSTORE
   SMOVE SORT SUNION SUNIONSTORE TOUCH ZINTERSTORE ZUNIONSTORE`.split(/\s+/),
);

export interface MethodChoice {
  readonly method: ForwardMethod;
  readonly reason: string;
  /** The operator asked for a method that can lose writes here. */
  readonly risky?: boolean;
}

/** Semi-async checks only a command's first key, so these can lose writes while their slot is split. */
export function multiKeyCommandsSeen(proxies: readonly ProxyStats[]): string[] {
  const used = proxies.flatMap(({ ops }) => ops.cmd ?? []).filter(({ calls }) => calls > 0);
  return [...new Set(used.map(({ opstr }) => opstr))].filter((name) => MULTI_KEY_COMMANDS.has(name)).sort();
}

/** Sync is always right, but blocks the source for the length of a big key. */
export function chooseMethod(
  asked: Pacing['method'],
  configured: ForwardMethod,
  proxies: readonly ProxyStats[],
): MethodChoice {
  const seen = multiKeyCommandsSeen(proxies).join(', ');
  if (asked === 'semi-async' && seen !== '') {
    return { method: asked, reason: `as asked, although clients use ${seen}, which can then lose writes`, risky: true };
  }
  if (asked === 'semi-async' || asked === 'sync') return { method: asked, reason: 'as asked' };
  if (asked === undefined && configured === 'sync') return { method: 'sync', reason: 'as migration_method says' };
  if (seen !== '') return { method: 'sync', reason: `because clients use ${seen}, which semi-async can break` };
  return { method: 'semi-async', reason: 'because the proxies have seen no scripts or multi-key commands' };
}
