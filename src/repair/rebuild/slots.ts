/** Decides who owns each slot when the metadata is lost or cannot be trusted. What clients see now takes priority. */
import { unfinishedSlots, withOwner } from '../../model/moves.js';
import type { UnfinishedSlot } from '../../model/moves.js';
import { sum } from '../../model/quantities.js';
import type { Ambiguity, SlotDecision } from '../../model/reports.js';
import { isSplit, servingGroup } from '../../model/routes.js';
import { ALL_SLOTS, formatSlots, SLOT_COUNT } from '../../model/slots.js';
import { slotOf, UNASSIGNED, withSlots } from '../../model/topology.js';
import type { Topology } from '../../model/topology.js';

/** Where one proxy sends a slot. */
export interface ProxyRoute {
  readonly group: number;
  /** The source of a split slot. */
  readonly from?: number;
  readonly locked: boolean;
}

/** A slot that a stock move was copying to a group, as the receipt on its master says. */
export interface CopiedSlot {
  readonly slot: number;
  readonly group: number;
  readonly hasSwitched: boolean;
}

export interface SlotEvidence {
  readonly copiedSlots: readonly CopiedSlot[];
  /** For each slot, its route on each online proxy that has one. */
  readonly proxyRoutes: readonly (readonly ProxyRoute[])[];
  /** For each group that has a server, its keys by slot; undefined if no server answers. */
  readonly keys: ReadonlyMap<number, readonly number[] | undefined>;
}

interface Ownership extends Pick<ProxyRoute, 'group' | 'from'> {
  readonly doubt?: Ambiguity;
  readonly reason?: string;
}

/** `stored` has the rebuilt groups, and what is left of the old slots and journal. */
export function rebuildSlots(
  stored: Topology,
  evidence: SlotEvidence,
): { topology: Topology; decisions: SlotDecision[] } {
  const isRouted = evidence.proxyRoutes.some((proxyRoutes) => proxyRoutes.length > 0);
  const known = ALL_SLOTS.map((slot) => (isRouted ? byProxies(evidence, slot) : byKeys(stored, evidence, slot)));
  const owners = known.map((owner, slot) => owner ?? byNeighbours(known, [...evidence.keys.keys()], slot));
  const unfinished = new Map(unfinishedSlots(stored).map((move) => [move.slot, move]));
  let topology = stored;
  for (const [slot, owner] of owners.entries()) {
    const move = unfinished.get(slot);
    if (move !== undefined && stillHolds(stored, evidence, move, owner)) {
      owners[slot] = {
        group: move.target,
        from: move.source,
        doubt: 'moving',
        reason: 'its recorded move holds true',
      };
    } else if (move !== undefined || owner.from !== undefined || slotOf(stored, slot).group_id !== owner.group) {
      topology = withOwnership(topology, slot, owner);
    }
  }
  return { topology, decisions: summarize(owners, evidence) };
}

function keysOf({ keys }: SlotEvidence, slot: number, ...groups: (number | undefined)[]): number {
  return sum(groups.map((group) => keys.get(group ?? UNASSIGNED)?.[slot] ?? 0));
}

function groupsWithKeys(evidence: SlotEvidence, slot: number): number[] {
  return [...evidence.keys.keys()].filter((group) => keysOf(evidence, slot, group) > 0);
}

/**
 * A split route finds a key on either server, so it also counts for the proxies that name only one of the two. A route
 * that is still locked has taken no write since another proxy was switched, so it loses to an unlocked one.
 */
function byProxies(evidence: SlotEvidence, slot: number): Ownership {
  const proxyRoutes = withoutUnopenedSplits(evidence, slot);
  const splits = proxyRoutes.filter(({ from }) => from !== undefined);
  const routes = proxyRoutes.map((route) =>
    route.from === undefined
      ? { ...(splits.find(({ group, from }) => [group, from].includes(route.group)) ?? route), locked: route.locked }
      : route,
  );
  const alike = ({ group, from }: ProxyRoute): ProxyRoute[] =>
    routes.filter((each) => each.group === group && each.from === from);
  const tieBreakers: [reason: string, score: (route: ProxyRoute) => number][] = [
    ['the other proxies have it locked', (route) => Number(alike(route).some(({ locked }) => !locked))],
    ['only it has keys', ({ group, from }) => Number(keysOf(evidence, slot, group, from) > 0)],
    ['most proxies send it there', (route) => alike(route).length],
    ['it has the most keys', ({ group, from }) => keysOf(evidence, slot, group, from)],
    ['it was named first', (route) => Number(alike(route).includes(routes[0] as ProxyRoute))],
  ];
  let best = routes;
  let reason: string | undefined;
  for (const [because, score] of tieBreakers) {
    if (best.every((route) => alike(route).includes(best[0] as ProxyRoute))) break;
    const top = Math.max(...best.map(score));
    [best, reason] = [best.filter((route) => score(route) === top), because];
  }
  if (best[0] === undefined) return { group: UNASSIGNED, doubt: 'offline', reason: 'no proxy routes it' };
  const { group, from } = best[0];
  if (reason !== undefined) return { group, from, doubt: 'proxies-disagree', reason };
  if (from !== undefined) return { group, from, doubt: 'moving', reason: 'a proxy looks for its keys on both' };
  const isClaimedTwice = groupsWithKeys(evidence, slot).some((holder) => holder !== group);
  return isClaimedTwice ? { group, doubt: 'claimed-twice', reason: 'the proxies send it there' } : { group };
}

/** A wave that was killed under its first lock has moved nothing, and its keys have yet to be made safe to move. */
function withoutUnopenedSplits(evidence: SlotEvidence, slot: number): readonly ProxyRoute[] {
  const proxyRoutes = evidence.proxyRoutes[slot] ?? [];
  return proxyRoutes.map((route) => {
    const { group, from, locked } = route;
    const isOpen = proxyRoutes.some((other) => other.group === group && !other.locked);
    const isUnused = evidence.keys.get(group)?.[slot] === 0;
    return from !== undefined && !isOpen && isUnused ? { group: from, locked } : route;
  });
}

function byKeys(stored: Topology, evidence: SlotEvidence, slot: number): Ownership | undefined {
  const holders = groupsWithKeys(evidence, slot);
  // Both ends of a stock move have every key, so counts cannot tell which has the newer values.
  const copied = evidence.copiedSlots.find((each) => each.slot === slot && holders.includes(each.group));
  const [source, ...more] = holders.filter((group) => group !== copied?.group);
  if (copied !== undefined && source !== undefined && (copied.hasSwitched || more.length === 0)) {
    return copied.hasSwitched
      ? { group: copied.group, doubt: 'claimed-twice', reason: 'a move had switched to it' }
      : { group: source, doubt: 'claimed-twice', reason: 'a move had yet to switch from it' };
  }
  const record = slotOf(stored, slot);
  const recorded = servingGroup(record);
  const asRecorded = { group: recorded, ...(isSplit(record) && { from: record.group_id }) };
  const reason = 'the old metadata says so';
  if (evidence.keys.has(recorded)) {
    if (holders.length === 0) return { ...asRecorded, doubt: 'empty', reason };
    const mayHaveKeys = evidence.keys.get(recorded) === undefined || holders.includes(recorded);
    const isClaimedTwice = holders.some((group) => group !== recorded && group !== asRecorded.from);
    if (!isClaimedTwice) return asRecorded;
    if (mayHaveKeys) return { ...asRecorded, doubt: 'claimed-twice', reason };
  }
  if (holders.length <= 1) return holders.map((group) => ({ group }))[0];
  const most = Math.max(...holders.map((group) => keysOf(evidence, slot, group)));
  const fullest = holders.filter((group) => keysOf(evidence, slot, group) === most);
  const [first = UNASSIGNED] = fullest;
  if (fullest.length === 1) return { group: first, doubt: 'claimed-twice', reason: 'it has the most keys' };
  const neighbour = nearest(slot, (other) => {
    const [only, ...rest] = groupsWithKeys(evidence, other);
    return rest.length === 0 ? fullest.find((group) => group === only) : undefined;
  });
  const because = neighbour === undefined ? 'it was named first' : 'it has as many keys, and the nearer other slot';
  return { group: neighbour ?? first, doubt: 'claimed-twice', reason: because };
}

function nearest<T>(slot: number, find: (other: number) => T | undefined): T | undefined {
  for (let distance = 1; distance < SLOT_COUNT; distance++) {
    const found = find(slot - distance) ?? find(slot + distance);
    if (found !== undefined) return found;
  }
  return undefined;
}

/** The slot is empty, so any owner is safe. Its neighbour's keeps the ranges whole, and is most often the old one. */
function byNeighbours(known: readonly (Ownership | undefined)[], groups: readonly number[], slot: number): Ownership {
  const neighbour = nearest(slot, (other) => known[other]);
  if (neighbour) return { group: neighbour.group, doubt: 'empty', reason: 'it has the nearest slot with keys' };
  const group = groups[Math.floor((slot * groups.length) / SLOT_COUNT)] ?? UNASSIGNED;
  return { group, doubt: 'empty', reason: 'the slots are split evenly' };
}

/**
 * A recorded move is kept while it agrees with the chosen owner and has keys left, which would otherwise become strays.
 */
function stillHolds(stored: Topology, evidence: SlotEvidence, move: UnfinishedSlot, owner: Ownership): boolean {
  const record = slotOf(stored, move.slot);
  if (!evidence.keys.has(move.source) || !evidence.keys.has(move.target)) return false;
  if (servingGroup(record) !== owner.group) return false;
  if (isSplit(record) || owner.from !== undefined) return isSplit(record) && owner.from === move.source;
  return keysOf(evidence, move.slot, owner.group === move.source ? move.target : move.source) > 0;
}

function withOwnership(topology: Topology, slot: number, { group, from }: Ownership): Topology {
  const owned = withOwner(topology, [slot], from ?? group);
  if (from === undefined) return owned;
  const action = { index: slot + 1, state: 'migrating', target_id: group } as const;
  return withSlots(owned, [slot], (record) => ({ ...record, action }));
}

function summarize(owners: readonly Ownership[], evidence: SlotEvidence): SlotDecision[] {
  const alike = new Map<string, Required<Pick<Ownership, 'doubt'>> & Ownership & { slots: number[] }>();
  for (const [slot, { doubt, group, from, reason }] of owners.entries()) {
    if (doubt === undefined) continue;
    const name = [doubt, group, from, reason].join();
    const entry = alike.get(name) ?? { doubt, group, from, reason, slots: [] };
    alike.set(name, entry);
    entry.slots.push(slot);
  }
  return [...alike.values()].map(({ doubt, group, from, reason = '', slots }) => ({
    doubt,
    slots: formatSlots(slots),
    group: (from ?? group) || null,
    target: from === undefined ? null : group,
    reason,
    holders: [...evidence.keys.keys()]
      .map((id) => ({ group: id, keys: sum(slots.map((slot) => keysOf(evidence, slot, id))) }))
      .filter(({ keys }) => keys > 0),
  }));
}
