/** A proxy routes a command by its first key alone, so commands with several keys decide how slots can move. */
import type { ProxyStats } from '../clients/proxy.js';

/** Commands that reach a server with several keys. A proxy splits MGET, MSET, DEL and EXISTS itself. */
const MULTI_KEY_COMMANDS = new Set(
  `EVAL EVALSHA BITOP GEORADIUS GEORADIUSBYMEMBER MSETNX PFCOUNT PFMERGE RPOPLPUSH SDIFF SDIFFSTORE SINTER SINTERSTORE
   SMOVE SORT SUNION SUNIONSTORE TOUCH ZINTERSTORE ZUNIONSTORE`.split(/\s+/),
);

export function multiKeyCommandsSeen(proxies: readonly ProxyStats[]): string[] {
  const used = proxies.flatMap(({ ops }) => ops.cmd ?? []).filter(({ calls }) => calls > 0);
  return [...new Set(used.map(({ opstr }) => opstr))].filter((name) => MULTI_KEY_COMMANDS.has(name)).sort();
}
