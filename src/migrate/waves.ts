/** What both movers do between waves. */
import type { ProxyStats } from '../clients/proxy.js';
import type { Pacing } from '../model/settings.js';
import { allEnded } from '../model/stop.js';
import type { WriteContext } from '../routing/write-context.js';
import { confirmMasters } from './link.js';
import type { Link } from './link.js';

/** Few enough that a push, which stalls the wave's clients, stays short. */
export const DEFAULT_WAVE_SLOTS = 64;

/** From this round trip on, a wave's lock lasts about as long whatever its size, so fewer waves stall clients less. */
const FAR_MS = 5;
const FAR_WAVE_SLOTS = 256;

/** Of a move that copies. */
export function waveSlots({ batch, pauseMs }: Pacing, roundTripMs: number, slotsPerSwitch = Infinity): number {
  return batch ?? Math.min(slotsPerSwitch, roundTripMs >= FAR_MS && !pauseMs ? FAR_WAVE_SLOTS : DEFAULT_WAVE_SLOTS);
}

/** Pauses as asked. */
export function restBeforeWave({ meter, signal }: WriteContext): Promise<void> {
  return meter.totals.slots > 0 ? meter.betweenWaves(signal) : meter.checkpoint(signal);
}

export async function lookBeforeWave(context: WriteContext, link: Link): Promise<ProxyStats[]> {
  const proxies = reviveProxies(context);
  await allEnded<unknown>([confirmMasters(context, link), link.memory.admit(0), proxies]);
  return proxies;
}

/** A restarted proxy keeps its token and accepts pushes, but has no other routes and stays offline. */
export function reviveProxies({ remotes, writer, router, report }: WriteContext): Promise<ProxyStats[]> {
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
