/** Turns what `rebalance` and `group drain` were asked into changes. */
import type { Change } from '../model/change.js';
import { refused, usage } from '../model/errors.js';
import { ALL_SLOTS } from '../model/slots.js';
import { requireGroup, requireMaster } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { balanceLoad, findHeavySlot } from './balance-load.js';
import type { HeavySlot, LoadGoal } from './balance-load.js';
import { balanceSlots, spreadSlots } from './balance-slots.js';
import { drainMarks, layoutOf, settled, slotChanges } from './layout.js';
import { planResume } from './slot-requests.js';
import { takers } from '../model/weights.js';
import type { Weights } from '../model/weights.js';

export interface Rebalance {
  readonly changes: Change[];
  readonly heavySlot?: HeavySlot;
}

/** By count, unless `load` is given. Slots that have no group are shared out with the rest. */
export function planRebalance(topology: Topology, given: Weights, load?: Omit<LoadGoal, 'weights'>): Rebalance {
  const start = settled(topology);
  const weights = weightsOf(start, given);
  if (takers(weights).length === 0) {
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
  if (leaving.length > 0 && takers(weights).length === 0) {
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
