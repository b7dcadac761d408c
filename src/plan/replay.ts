/** Finds how far a cluster has come through a saved plan, or that it has gone another way. */
import type { Change } from '../model/change.js';
import { refused } from '../model/errors.js';
import { project } from '../model/project.js';
import { slotOf, UNASSIGNED } from '../model/topology.js';
import type { Move, Topology } from '../model/topology.js';
import { finishAdding } from './difference.js';
import { digest } from './formats/saved-plan.js';
import type { SavedPlan } from './formats/saved-plan.js';
import { layoutOf, settled } from './layout.js';
import { planResume } from './slot-requests.js';

/** Here and in `remainingChanges`, the topology must be without the proxies that the changes add. */
export function toSavedPlan(topology: Topology, changes: readonly Change[]): SavedPlan {
  let state = topology;
  const fingerprints = [fingerprint(state), ...changes.map((change) => fingerprint((state = project(state, change))))];
  return { product: topology.product, changes, fingerprints };
}

/** All of a fresh plan, the rest of an interrupted one, and of a finished one only what the metadata does not show. */
export function remainingChanges(topology: Topology, plan: SavedPlan): Change[] {
  let state = settled(topology);
  const done = countDone(state, plan);
  const last = plan.changes[done - 1];
  const remaining = [...planResume(topology), ...(last?.kind === 'add-server' ? finishAdding(state, last.server) : [])];
  for (const saved of plan.changes.slice(done)) {
    const change = withoutDoneSlots(state, saved);
    if (change === undefined) continue;
    remaining.push(change);
    state = project(state, change);
  }
  return remaining;
}

function countDone(topology: Topology, { product, changes, fingerprints }: SavedPlan): number {
  const exact = fingerprints.indexOf(fingerprint(topology));
  if (exact >= 0) return exact;
  // Only ZooKeeper stores the slots of one change all at once.
  const partial = changes.findLastIndex((change, index) => {
    const moves = movesOf(change);
    const isUnderWay = ({ source, target, slots }: Move): boolean =>
      slots.every((slot) => [source, target].includes(slotOf(topology, slot).group_id));
    return (
      moves.length > 0 && moves.every(isUnderWay) && fingerprint(project(topology, change)) === fingerprints[index + 1]
    );
  });
  if (partial >= 0) return partial;
  throw refused('plan-stale', `product ${product} has changed since the plan was saved`, {
    hint: 'save and review a new one: codis-admin plan FILE --out PLAN',
  });
}

function movesOf(change: Change): readonly Move[] {
  if (change.kind === 'assign-slots') return [{ source: UNASSIGNED, target: change.group, slots: change.slots }];
  return change.kind === 'move-slots' ? change.moves : [];
}

function withoutDoneSlots(topology: Topology, change: Change): Change | undefined {
  if (change.kind !== 'assign-slots' && change.kind !== 'move-slots') return change;
  const moves = movesOf(change)
    .map((move) => ({ ...move, slots: move.slots.filter((slot) => slotOf(topology, slot).group_id === move.source) }))
    .filter(({ slots }) => slots.length > 0);
  const [first] = moves;
  return first && (change.kind === 'move-slots' ? { ...change, moves } : { ...change, slots: first.slots });
}

/** Covers what a reviewer relied on, and not what drifts by itself, such as sync states and start times. */
function fingerprint(recorded: Topology): string {
  const topology = settled(recorded);
  return digest([
    layoutOf(topology),
    topology.groups.map(({ id, servers }) => [id, servers.map(({ server }) => server)]),
    topology.proxies.map(({ token }) => token).sort(),
    topology.sentinels.servers?.toSorted() ?? [],
    topology.journal.drained,
  ]);
}
