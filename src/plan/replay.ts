/** Finds how far a cluster has come through a saved plan or, if it has diverged, what changed and who changed it. */
import { describeCaller } from '../model/audit.js';
import type { HistoryEntry } from '../model/audit.js';
import { afterChange } from '../model/change.js';
import type { Change } from '../model/change.js';
import { refused } from '../model/errors.js';
import { formatSlots } from '../model/slots.js';
import { slotOf, slotsOwnedBy, UNASSIGNED } from '../model/topology.js';
import type { Move, Topology } from '../model/topology.js';
import { finishAdding } from './difference.js';
import { digest } from './formats/saved-plan.js';
import type { SavedPlan } from './formats/saved-plan.js';
import { layoutOf, settled } from './layout.js';
import { planResume } from './slot-requests.js';

/** Here and in `remainingChanges`, the topology must be without the proxies that the changes add. */
export function toSavedPlan(topology: Topology, changes: readonly Change[]): SavedPlan {
  let state = topology;
  const fingerprints = [
    fingerprint(state),
    ...changes.map((change) => fingerprint((state = afterChange(state, change)))),
  ];
  return { product: topology.product, changes, fingerprints };
}

/**
 * The changes still to make: all of a fresh plan, the rest of an interrupted one, and of a finished one only those that
 * the metadata does not record.
 */
export function remainingChanges(topology: Topology, plan: SavedPlan): Change[] {
  let state = settled(topology);
  const done = countDone(state, plan);
  const last = plan.changes[done - 1];
  const remaining = [...planResume(topology), ...(last?.kind === 'add-server' ? finishAdding(state, last.server) : [])];
  for (const saved of plan.changes.slice(done)) {
    const change = withoutDoneSlots(state, saved);
    if (change === undefined) continue;
    remaining.push(change);
    state = afterChange(state, change);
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
      moves.length > 0 &&
      moves.every(isUnderWay) &&
      fingerprint(afterChange(topology, change)) === fingerprints[index + 1]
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

const MAX_DIFFERENCES = 6;
const MAX_AUTHORS = 3;

/** What a plan's fingerprint covers, by subject, in words. */
export function describeTopology(recorded: Topology): Record<string, string> {
  const topology = settled(recorded);
  const facts = topology.groups.flatMap(({ id, servers }) => [
    [`group ${id}`, `has ${servers.map(({ server }) => server).join(', ') || 'no server'}`],
    [`the slots of group ${id}`, formatSlots(slotsOwnedBy(topology, id))],
  ]);
  const lists = {
    'the proxies': topology.proxies.map(({ admin_addr }) => admin_addr).sort(),
    'the sentinels': topology.sentinels.servers?.toSorted() ?? [],
    'the drained groups': topology.journal.drained,
  };
  const listed = Object.entries(lists).map(([subject, list]) => [subject, list.join(', ')]);
  return Object.fromEntries([...facts, ...listed].filter(([, value]) => value !== '')) as Record<string, string>;
}

export function describeDifferences(saved: Readonly<Record<string, string>>, topology: Topology): string[] {
  const [before, after] = [new Map(Object.entries(saved)), new Map(Object.entries(describeTopology(topology)))];
  const differences = [...new Set([...before.keys(), ...after.keys()])].flatMap((subject) => {
    const [was, is] = [before.get(subject), after.get(subject)];
    if (was === is) return [];
    if (subject.startsWith('the ')) return `${subject} were ${was ?? 'none'} and are ${is ?? 'none'}`;
    return `${subject} ${is === undefined ? 'is gone' : was === undefined ? 'is new' : `now ${is}`}`;
  });
  return withAtMost(differences, MAX_DIFFERENCES);
}

/** The commands that were at work at `since`, or later. */
export function describeAuthors(history: readonly HistoryEntry[], since: string): string[] {
  const later = history.filter(({ at, elapsedMs }) => Date.parse(at) + (elapsedMs ?? 0) >= Date.parse(since));
  const authors = later.map((entry) => `${describeCaller(entry)} ran "${entry.command}" at ${entry.at}`);
  return withAtMost(authors, MAX_AUTHORS);
}

function withAtMost(lines: readonly string[], most: number): string[] {
  return lines.length <= most ? [...lines] : [...lines.slice(0, most), `and ${lines.length - most} more`];
}
