/**
 * Splits a move into waves for a dashboard. It runs its queue as fast as it can, so only queueing by waves can pace it.
 */
import { DEFAULT_WAVE_SLOTS } from '../migrate/waves.js';
import type { SlotMove } from '../model/moves.js';
import type { Pacing } from '../model/settings.js';
import { SLOT_COUNT } from '../model/slots.js';
import { slotOf } from '../model/topology.js';
import type { Move, Topology } from '../model/topology.js';

/**
 * The slots of a copy to switch at once. A dashboard stores them one by one while their clients wait, which takes some
 * 2.4 ms each on ZooKeeper.
 */
export const SLOTS_PER_ASSIGNMENT = 16;

export function slotBySlot(moves: readonly Move[]): SlotMove[] {
  return moves.flatMap(({ source, target, slots }) => slots.map((slot) => ({ slot, source, target })));
}

export function isQueued(topology: Topology, { slot }: SlotMove): boolean {
  return slotOf(topology, slot).action.state !== undefined;
}

export function idsOf(slots: readonly SlotMove[]): number[] {
  return slots.map(({ slot }) => slot);
}

export function hasArrived(topology: Topology, move: SlotMove): boolean {
  return !isQueued(topology, move) && slotOf(topology, move.slot).group_id === move.target;
}

export function fitsOneWave(slots: readonly SlotMove[], pacing: Pacing): boolean {
  return nextWave(slots, pacing).length === slots.length;
}

/** Unpaced, that is everything: then the dashboard finishes the whole request even if this run is killed. */
export function nextWave(slots: readonly SlotMove[], { batch, pauseMs, parallel }: Pacing): SlotMove[] {
  const pairOf = ({ source, target }: SlotMove): string => `${source}>${target}`;
  const pairs = [...new Set(slots.map(pairOf))].slice(0, parallel);
  return slots
    .filter((slot) => pairs.includes(pairOf(slot)))
    .slice(0, batch ?? (pauseMs ? DEFAULT_WAVE_SLOTS : SLOT_COUNT));
}
