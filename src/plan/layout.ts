/** Who owns each slot, and the changes that lead from one such layout to another. */
import type { Change } from '../model/change.js';
import { afterMoves, groupByPair, unfinishedMoves } from '../model/moves.js';
import { UNASSIGNED } from '../model/topology.js';
import type { Topology } from '../model/topology.js';

/** The owner of each of the 1024 slots. */
export type Layout = readonly number[];

export function layoutOf(topology: Topology): Layout {
  return topology.slots.map((slot) => slot.group_id);
}

/**
 * The topology once unfinished moves are done. Planners start from it, so that a run after a killed one finishes the
 * same job and adds nothing to it.
 */
export function settled(topology: Topology): Topology {
  return afterMoves(topology, unfinishedMoves(topology));
}

export function countSlots(layout: Layout, slots: Iterable<number> = layout.keys()): Map<number, number> {
  const counts = new Map<number, number>();
  for (const slot of slots) {
    const owner = layout[slot] ?? UNASSIGNED;
    counts.set(owner, (counts.get(owner) ?? 0) + 1);
  }
  return counts;
}

/** All moves are in one change, so that disjoint pairs of groups run side by side. */
export function slotChanges(before: Layout, after: Layout): { assignments: Change[]; moves: Change[] } {
  const pairs = groupByPair(
    after
      .map((target, slot) => ({ slot, source: before[slot] ?? UNASSIGNED, target }))
      .filter(({ source, target }) => source !== target),
  );
  const moves = pairs.filter(({ source }) => source !== UNASSIGNED);
  return {
    assignments: pairs
      .filter(({ source }) => source === UNASSIGNED)
      .map(({ target, slots }) => ({ kind: 'assign-slots', group: target, slots, force: false })),
    moves: moves.length === 0 ? [] : [{ kind: 'move-slots', moves }],
  };
}

/** Goes before the moves, so that no later `rebalance` refills a group whose drain was interrupted. */
export function drainMarks({ journal }: Topology, wanted: Iterable<readonly [number, boolean]>): Change[] {
  return [...wanted]
    .filter(([group, drained]) => journal.drained.includes(group) !== drained)
    .map(([group, drained]) => ({ kind: 'set-drained', group, drained }));
}
