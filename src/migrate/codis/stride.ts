/** How much a wave takes on, which trades the move's speed against its clients' wait. */
import type { MigrationSettings, Pacing } from '../../model/settings.js';
import type { ProxyStats } from '../../remote/proxy.js';
import { DEFAULT_WAVE_SLOTS } from '../waves.js';

export interface Stride {
  readonly waveSlots: number;
  readonly asyncBatchKeys: number;
}

/** A split slot's requests take an extra hop, so a wave is kept short. */
const WAVE_KEYS = 100_000;

/** A lock stalls clients for longer the more slots it has, and they wait behind each batch on the source. */
export function chooseStride(
  pacing: Pacing,
  { asyncNumKeys }: MigrationSettings,
  proxies: readonly ProxyStats[],
): Stride {
  const hasClients = proxies.some(({ sessions }) => sessions.alive > 0);
  return {
    waveSlots: pacing.batch ?? (hasClients ? DEFAULT_WAVE_SLOTS / 8 : DEFAULT_WAVE_SLOTS),
    asyncBatchKeys: hasClients ? Math.ceil(asyncNumKeys / 2) : asyncNumKeys,
  };
}

/** The first of the slots, and as many more as fit. */
export function nextWave(slots: readonly number[], keysBySlot: ReadonlyMap<number, number>, stride: Stride): number[] {
  let keys = 0;
  return slots.slice(0, stride.waveSlots).filter((slot, index) => {
    keys += keysBySlot.get(slot) ?? 0;
    return index === 0 || keys <= WAVE_KEYS;
  });
}
