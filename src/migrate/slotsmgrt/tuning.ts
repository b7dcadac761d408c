/** Chooses the SLOTSMGRT method, and the sizes of waves and batches. */
import type { ProxyStats } from '../../clients/proxy.js';
import type { SlotInDatabase } from '../../clients/scan.js';
import type { ServerInfo } from '../../clients/server-info.js';
import type { ForwardMethod, MigrationSettings, Pacing } from '../../model/settings.js';
import { freeMemory } from '../memory-guard.js';
import { DEFAULT_WAVE_SLOTS, multiKeyCommandsSeen } from '../waves.js';

/** Semi-async looks only at a command's first key, so it runs only when asked for by name. */
export function methodOf({ method }: Pacing): ForwardMethod {
  return method === 'semi-async' ? method : 'sync';
}

/** What semi-async would break just now, if anything. */
export function whySemiAsyncIsUnsafe(
  proxies: readonly ProxyStats[],
  sources: readonly ServerInfo[],
): string | undefined {
  const seen = multiKeyCommandsSeen(proxies).join(', ');
  if (seen !== '') return `clients use ${seen}, which can lose writes in semi-async`;
  return sources.some(refusesWhenFull) ? 'the source is full, and answers reads with OOM in semi-async' : undefined;
}

/** A server counts each request to a split slot as one that needs memory, so a full one refuses even reads. */
function refusesWhenFull(source: ServerInfo): boolean {
  return freeMemory(source) === 0 && !source.fields.get('maxmemory_policy')?.startsWith('allkeys');
}

/** The sizes of waves and batches, which trade the move's speed against how long clients wait. */
export interface BatchLimits {
  readonly hasClients: boolean;
  readonly waveSlots: number;
  readonly asyncBatchKeys: number;
  readonly syncBatchKeys: number;
}

/** The most slots in a wave, unless `--batch` asks for more. */
export const MAX_WAVE_SLOTS = 2 * DEFAULT_WAVE_SLOTS;
/** A split slot's requests take an extra hop, so a wave is kept short. */
const WAVE_KEYS = 100_000;
/** Up to this round trip the servers count as near. */
const NEAR_MS = 2;
const MAX_DISTANCE_FACTOR = 16;
/** The source runs a whole pipeline of sync calls even if each waits on a frozen target. */
const SYNC_BATCH_KEYS = 32;

/**
 * A lock stalls clients for longer the more slots it has, and they wait behind each batch on the source. From far
 * away, though, a lock lasts as long as its round trips, so fewer and larger ones cost clients less.
 */
export function chooseBatchLimits(
  pacing: Pacing,
  { asyncNumKeys }: MigrationSettings,
  proxies: readonly ProxyStats[],
  roundTripMs = 0,
): BatchLimits {
  const hasClients = proxies.some(({ sessions }) => sessions.alive > 0);
  const distance = roundTripMs <= NEAR_MS ? 1 : Math.min(MAX_DISTANCE_FACTOR, Math.round(2 * roundTripMs));
  const [slots, keys] = hasClients
    ? [DEFAULT_WAVE_SLOTS / 8, asyncNumKeys / 2]
    : [DEFAULT_WAVE_SLOTS, 2 * asyncNumKeys];
  return {
    hasClients,
    waveSlots: pacing.batch ?? Math.min(slots * distance, MAX_WAVE_SLOTS),
    asyncBatchKeys: Math.ceil(Math.min(keys * distance, 8 * asyncNumKeys)),
    syncBatchKeys: SYNC_BATCH_KEYS * Math.min(distance, 8),
  };
}

/** The first of the slots, and as many more as fit. */
export function nextWave(
  slots: readonly number[],
  counts: readonly Pick<SlotInDatabase, 'slot' | 'keys'>[],
  limits: BatchLimits,
): number[] {
  const keysBySlot = new Map<number, number>();
  for (const each of counts) keysBySlot.set(each.slot, (keysBySlot.get(each.slot) ?? 0) + each.keys);
  let keys = 0;
  return slots.slice(0, limits.waveSlots).filter((slot, index) => {
    keys += keysBySlot.get(slot) ?? 0;
    return index === 0 || keys <= WAVE_KEYS;
  });
}
