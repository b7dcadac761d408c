/** Turns the arguments of `slot-init`, `slot-migrate`, `rebalance` and `group drain` into changes. */
import { describeSlots } from '../model/change.js';
import type { Change } from '../model/change.js';
import { refused, usage } from '../model/errors.js';
import { groupByPair, unfinishedSlots } from '../model/moves.js';
import type { SlotMove } from '../model/moves.js';
import { counted } from '../model/quantities.js';
import { ALL_SLOTS, formatSlots } from '../model/slots.js';
import { requireGroup, requireMaster, slotOf, UNASSIGNED } from '../model/topology.js';
import type { Move, Topology } from '../model/topology.js';
import { weightedGroups } from '../model/weights.js';
import type { Weights } from '../model/weights.js';
import { balanceLoad, balanceSlots, findHeavySlot, spreadSlots } from './balance.js';
import type { HeavySlot, LoadGoal } from './balance.js';
import { drainMarks, layoutOf, settled, slotChanges } from './layout.js';

export interface MoveRequest {
  readonly slots?: readonly number[];
  readonly count?: number;
  readonly source?: number;
  readonly target: number;
}

/** Without a group, the slots are split into equal runs over the groups that have a server and are not drained. */
export function planAssignment(
  topology: Topology,
  request: { readonly slots: readonly number[]; readonly group?: number; readonly force: boolean },
): Change[] {
  const { slots, force } = request;
  const groups = request.group === undefined ? usableGroups(topology) : [request.group];
  const moving = new Set(unfinishedSlots(topology).map(({ slot }) => slot));
  const boundary = (index: number): number => Math.ceil((slots.length * index) / groups.length);
  return groups.flatMap((group, index): Change[] => {
    const share = slots.slice(boundary(index), boundary(index + 1));
    const changing = share.filter((slot) => slotOf(topology, slot).group_id !== group || moving.has(slot));
    return changing.length === 0 ? [] : [{ kind: 'assign-slots', group, slots: changing, force }];
  });
}

function usableGroups({ groups, journal }: Topology): number[] {
  const usable = groups.filter(({ id, servers }) => servers.length > 0 && !journal.drained.includes(id));
  if (usable.length > 0) return usable.map(({ id }) => id);
  throw refused('no-groups', 'no group has a server to take the slots', {
    hint: 'codis-admin group add 1, then codis-admin server add ADDR --group 1',
  });
}

/** Whatever is unfinished is finished too, since the journal is one queue. */
export function planMove(topology: Topology, request: MoveRequest): Change[] {
  const { source, target } = request;
  requireMaster(topology, target);
  if (source !== undefined) requireGroup(topology, source);
  const unfinished = unfinishedSlots(topology);
  const moving = new Set(unfinished.map(({ slot }) => slot));
  const inScope = (move: SlotMove): boolean =>
    (source === undefined || move.source === source) && (request.slots?.includes(move.slot) ?? true);
  const wanted = ALL_SLOTS.map((slot) => ({ slot, source: slotOf(topology, slot).group_id, target }))
    .filter(inScope)
    .filter((move) => move.source !== target && !moving.has(move.slot));

  let fresh = wanted;
  if (request.count === undefined) {
    const named = (move: SlotMove): boolean => inScope(move) || (move.source === target && move.target === source);
    refuseConflicts(
      unfinished.filter(
        (move) => move.target !== target && named(move) && (request.slots?.includes(move.slot) ?? true),
      ),
    );
    refuseUnassigned(wanted, target);
  } else {
    const underWay = unfinished.filter((move) => move.target === target && inScope(move)).length;
    fresh = pickSlots(wanted, Math.max(0, request.count - underWay));
  }
  const moves = groupByPair([...unfinished, ...fresh]);
  return moves.length === 0 ? [] : [{ kind: 'move-slots', moves }];
}

/** `unqueued` are slots of the same move that the metadata does not know of. */
export function planResume(topology: Topology, unqueued: readonly Move[] = []): Change[] {
  const rest = unqueued.flatMap(({ source, target, slots }) => slots.map((slot) => ({ slot, source, target })));
  const moves = groupByPair([...unfinishedSlots(topology), ...rest]);
  return moves.length === 0 ? [] : [{ kind: 'move-slots', moves }];
}

/** A return trip that an earlier abort began is finished. With `force`, one that is impossible is cancelled. */
export function planAbort(topology: Topology, force: boolean): Change[] {
  const unfinished = unfinishedSlots(topology);
  const cancelled = groupByPair(unfinished.filter((move) => force || !move.returnTrip));
  const returning = groupByPair(unfinished.filter((move) => !force && move.returnTrip));
  return [
    ...(cancelled.length > 0 ? [{ kind: 'abort-moves', moves: cancelled, force } as const] : []),
    ...(returning.length > 0 ? [{ kind: 'move-slots', moves: returning } as const] : []),
  ];
}

function refuseConflicts(conflicts: readonly SlotMove[]): void {
  const [conflict] = groupByPair(conflicts);
  if (conflict === undefined) return;
  throw refused(
    'move-unfinished',
    `the move of ${describeSlots(conflict.slots)} to group ${conflict.target} is unfinished`,
    {
      hint: 'codis-admin slot-migrate --resume, or --abort',
    },
  );
}

function refuseUnassigned(moves: readonly SlotMove[], target: number): void {
  const slots = moves.filter(({ source }) => source === UNASSIGNED).map(({ slot }) => slot);
  if (slots.length === 0) return;
  throw refused('slots-unassigned', `no group owns ${describeSlots(slots)}`, {
    hint: `codis-admin slot-init --slots ${formatSlots(slots)} --group ${target}`,
  });
}

/** Each slot comes off the high end of the group that has the most, which keeps ranges whole and groups even. */
function pickSlots(candidates: readonly SlotMove[], count: number): SlotMove[] {
  const owned = groupByPair(candidates.filter(({ source }) => source !== UNASSIGNED));
  const pools = owned.map((move) => ({ ...move, slots: [...move.slots] }));
  const picked: SlotMove[] = [];
  while (picked.length < count) {
    const fullest = pools.toSorted((a, b) => b.slots.length - a.slots.length)[0];
    const slot = fullest?.slots.pop();
    if (fullest === undefined || slot === undefined) {
      throw refused('too-few-slots', `only ${counted(picked.length, 'slot')} can move to that group, not ${count}`, {
        hint: 'codis-admin group list',
      });
    }
    picked.push({ slot, source: fullest.source, target: fullest.target });
  }
  return picked;
}

export interface Rebalance {
  readonly changes: Change[];
  readonly heavySlot?: HeavySlot;
}

/** By count, unless `load` is given. Slots that have no group are shared out with the rest. */
export function planRebalance(topology: Topology, given: Weights, load?: Omit<LoadGoal, 'weights'>): Rebalance {
  const start = settled(topology);
  const weights = weightsOf(start, given);
  if (weightedGroups(weights).length === 0) {
    if (given.size > 0) throw usage('bad-weight', 'every weight is 0, so no group could take the slots');
    throw refused('no-groups', 'no group can take the slots: each is drained or has no server', {
      hint: 'codis-admin server add ADDR --group GID, or codis-admin rebalance --weight GID=1',
    });
  }
  const before = layoutOf(start);
  const goal = load && { ...load, weights };
  const after = goal ? balanceLoad(before, ALL_SLOTS, goal) : balanceSlots(before, ALL_SLOTS, weights);
  const { assignments, moves } = slotChanges(before, after);
  const marks = drainMarks(
    start,
    [...given].map(([group, weight]) => [group, weight === 0]),
  );
  return {
    changes: [...planResume(topology), ...assignments, ...marks, ...moves],
    heavySlot: goal && findHeavySlot(after, goal),
  };
}

/** Moves only the slots of these groups. */
export function planDrain(topology: Topology, groups: readonly number[]): Change[] {
  const start = settled(topology);
  const weights = weightsOf(start, new Map(groups.map((group) => [group, 0])));
  const before = layoutOf(start);
  const leaving = ALL_SLOTS.filter((slot) => groups.includes(before[slot] ?? 0));
  if (leaving.length > 0 && weightedGroups(weights).length === 0) {
    throw refused('no-groups', 'no other group can take the slots: each is drained or has no server', {
      hint: 'codis-admin group add GID, then codis-admin server add ADDR --group GID',
    });
  }
  const marks = drainMarks(
    start,
    groups.map((group) => [group, true]),
  );
  return [...planResume(topology), ...marks, ...slotChanges(before, spreadSlots(before, leaving, weights)).moves];
}

/** A group that is given no weight has 1, or 0 if it is drained or has no server. */
function weightsOf(topology: Topology, given: Weights): Weights {
  for (const [group, weight] of given) (weight > 0 ? requireMaster : requireGroup)(topology, group);
  const { groups, journal } = topology;
  return new Map(
    groups.map(({ id, servers }) => [
      id,
      given.get(id) ?? (servers.length === 0 || journal.drained.includes(id) ? 0 : 1),
    ]),
  );
}
