/** What both movers need to size a wave, and do between waves. */
import type { ProxyStats } from '../clients/proxy.js';
import type { Pacing } from '../model/settings.js';
import { allEnded } from '../model/stop.js';
import type { WriteContext } from '../routing/write-context.js';
import { confirmMasters } from './connections.js';
import type { Link } from './connections.js';

/** Few enough that a push, which stalls the wave's clients, stays short. */
export const DEFAULT_WAVE_SLOTS = 64;

/** From this round trip on, a wave's lock lasts about as long whatever its size, so fewer waves stall clients less. */
const FAR_MS = 5;
const FAR_WAVE_SLOTS = 256;

/** The size of a wave, for a move that copies. */
export function waveSlots({ batch, pauseMs }: Pacing, roundTripMs: number, slotsPerSwitch = Infinity): number {
  return batch ?? Math.min(slotsPerSwitch, roundTripMs >= FAR_MS && !pauseMs ? FAR_WAVE_SLOTS : DEFAULT_WAVE_SLOTS);
}

/** Applies `--pause` between waves, and any request to pause or stop. */
export function pauseBeforeWave({ meter, signal }: WriteContext): Promise<void> {
  return meter.totals.slots > 0 ? meter.betweenWaves(signal) : meter.checkpoint(signal);
}

export async function checkBeforeWave(context: WriteContext, link: Link): Promise<ProxyStats[]> {
  const proxies = bringProxiesOnline(context);
  await allEnded<unknown>([confirmMasters(context, link), link.memory.admit(0), proxies]);
  return proxies;
}

/** A restarted proxy keeps its token and accepts pushes, but has no other routes and stays offline. */
export function bringProxiesOnline({ remotes, writer, router, report }: WriteContext): Promise<ProxyStats[]> {
  return allEnded(
    writer.topology.proxies.map(async (proxy) => {
      const stats = await remotes.proxy(proxy).stats();
      if (stats.online) return stats;
      report.note(`proxy ${proxy.admin_addr} is offline; bringing it online`);
      await router.bringOnline(proxy);
      return stats;
    }),
  );
}

/** Commands that reach a server with several keys. A proxy splits MGET, MSET, DEL and EXISTS itself. */
const MULTI_KEY_COMMANDS = new Set(
  `EVAL EVALSHA BITOP GEORADIUS GEORADIUSBYMEMBER MSETNX PFCOUNT PFMERGE RPOPLPUSH SDIFF SDIFFSTORE SINTER SINTERSTORE
   SMOVE SORT SUNION SUNIONSTORE TOUCH ZINTERSTORE ZUNIONSTORE`.split(/\s+/),
);

/** A proxy routes a command by its first key alone, so commands with several keys decide how slots can move. */
export function multiKeyCommandsSeen(proxies: readonly ProxyStats[]): string[] {
  const used = proxies.flatMap(({ ops }) => ops.cmd ?? []).filter(({ calls }) => calls > 0);
  return [...new Set(used.map(({ opstr }) => opstr))].filter((name) => MULTI_KEY_COMMANDS.has(name)).sort();
}
