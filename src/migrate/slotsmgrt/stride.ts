/** How much a wave takes on, which trades the move's speed against its clients' wait. */
import type { ProxyStats } from '../../clients/proxy.js';
import type { MigrationSettings, Pacing } from '../../model/settings.js';
import { DEFAULT_WAVE_SLOTS } from '../waves.js';
import type { SlotInDatabase } from './holding.js';

export interface Stride {
  readonly hasClients: boolean;
  readonly waveSlots: number;
  readonly asyncBatchKeys: number;
  readonly syncBatchKeys: number;
}

/** Unless `--batch` says more. */
export const MOST_WAVE_SLOTS = 2 * DEFAULT_WAVE_SLOTS;
/** A split slot's requests take an extra hop, so a wave is kept short. */
const WAVE_KEYS = 100_000;
/** Up to this round trip the servers count as near. */
const NEAR_MS = 2;
const FARTHEST = 16;
/** The source runs a whole pipeline of sync calls even if each waits on a frozen target. */
const SYNC_BATCH_KEYS = 32;

/**
 * A lock stalls clients for longer the more slots it has, and they wait behind each batch on the source. From far
 * away, though, a lock lasts as long as its round trips, so fewer and larger ones cost clients less.
 */
export function chooseStride(
  pacing: Pacing,
  { asyncNumKeys }: MigrationSettings,
  proxies: readonly ProxyStats[],
  roundTripMs = 0,
): Stride {
  const hasClients = proxies.some(({ sessions }) => sessions.alive > 0);
  const distance = roundTripMs <= NEAR_MS ? 1 : Math.min(FARTHEST, Math.round(2 * roundTripMs));
  const [slots, keys] = hasClients
    ? [DEFAULT_WAVE_SLOTS / 8, asyncNumKeys / 2]
    : [DEFAULT_WAVE_SLOTS, 2 * asyncNumKeys];
  return {
    hasClients,
    waveSlots: pacing.batch ?? Math.min(slots * distance, MOST_WAVE_SLOTS),
    asyncBatchKeys: Math.ceil(Math.min(keys * distance, 8 * asyncNumKeys)),
    syncBatchKeys: SYNC_BATCH_KEYS * Math.min(distance, 8),
  };
}

/** The first of the slots, and as many more as fit. */
export function nextWave(
  slots: readonly number[],
  counts: readonly Pick<SlotInDatabase, 'slot' | 'keys'>[],
  stride: Stride,
): number[] {
  const keysBySlot = new Map<number, number>();
  for (const each of counts) keysBySlot.set(each.slot, (keysBySlot.get(each.slot) ?? 0) + each.keys);
  let keys = 0;
  return slots.slice(0, stride.waveSlots).filter((slot, index) => {
    keys += keysBySlot.get(slot) ?? 0;
    return index === 0 || keys <= WAVE_KEYS;
  });
}
