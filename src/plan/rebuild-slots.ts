/** Decides who owns each slot when the metadata is lost or cannot be trusted. What clients see now comes first. */
import { unfinishedSlots, withOwner } from '../model/moves.js';
import type { UnfinishedSlot } from '../model/moves.js';
import { sum } from '../model/quantities.js';
import type { Doubt, SlotDecision } from '../model/rebuild.js';
import { isSplit, servingGroup } from '../model/routes.js';
import { ALL_SLOTS, formatSlots, SLOT_COUNT } from '../model/slots.js';
import { slotOf, UNASSIGNED, withSlots } from '../model/topology.js';
import type { Topology } from '../model/topology.js';

/** Where one proxy sends a slot. */
export interface Claim {
  readonly group: number;
  /** The source of a split slot. */
  readonly from?: number;
  readonly locked: boolean;
}

/** A slot that a stock move was copying to a group, as the receipt on its master says. */
export interface Arrival {
  readonly slot: number;
  readonly group: number;
  readonly hasSwitched: boolean;
}

export interface SlotEvidence {
  readonly arrivals: readonly Arrival[];
  /** By slot, from each online proxy that routes it. */
  readonly claims: readonly (readonly Claim[])[];
  /** For each group that has a server, its keys by slot; undefined if no server answers. */
  readonly keys: ReadonlyMap<number, readonly number[] | undefined>;
}

interface Ruling extends Pick<Claim, 'group' | 'from'> {
  readonly doubt?: Doubt;
  readonly reason?: string;
}

/** `stored` has the rebuilt groups, and what is left of the old slots and journal. */
export function rebuildSlots(
  stored: Topology,
  evidence: SlotEvidence,
): { topology: Topology; decisions: SlotDecision[] } {
  const isRouted = evidence.claims.some((claims) => claims.length > 0);
  const known = ALL_SLOTS.map((slot) => (isRouted ? byProxies(evidence, slot) : byKeys(stored, evidence, slot)));
  const verdicts = known.map((verdict, slot) => verdict ?? byNeighbours(known, [...evidence.keys.keys()], slot));
  const unfinished = new Map(unfinishedSlots(stored).map((move) => [move.slot, move]));
  let topology = stored;
  for (const [slot, verdict] of verdicts.entries()) {
    const move = unfinished.get(slot);
    if (move !== undefined && stillHolds(stored, evidence, move, verdict)) {
      verdicts[slot] = {
        group: move.target,
        from: move.source,
        doubt: 'moving',
        reason: 'its recorded move holds true',
      };
    } else if (move !== undefined || verdict.from !== undefined || slotOf(stored, slot).group_id !== verdict.group) {
      topology = withVerdict(topology, slot, verdict);
    }
  }
  return { topology, decisions: summarize(verdicts, evidence) };
}

function keysOf({ keys }: SlotEvidence, slot: number, ...groups: (number | undefined)[]): number {
  return sum(groups.map((group) => keys.get(group ?? UNASSIGNED)?.[slot] ?? 0));
}

function groupsWithKeys(evidence: SlotEvidence, slot: number): number[] {
  return [...evidence.keys.keys()].filter((group) => keysOf(evidence, slot, group) > 0);
}

/**
 * A split route finds a key on either server, so it stands for the proxies that name only one of them. A route that is
 * still locked has taken no write since another proxy was switched, so it gives way.
 */
function byProxies(evidence: SlotEvidence, slot: number): Ruling {
  const claims = withoutUnopenedSplits(evidence, slot);
  const splits = claims.filter(({ from }) => from !== undefined);
  const routes = claims.map((claim) =>
    claim.from === undefined
      ? { ...(splits.find(({ group, from }) => [group, from].includes(claim.group)) ?? claim), locked: claim.locked }
      : claim,
  );
  const alike = ({ group, from }: Claim): Claim[] =>
    routes.filter((each) => each.group === group && each.from === from);
  const tests: [reason: string, score: (claim: Claim) => number][] = [
    ['the other proxies have it locked', (claim) => Number(alike(claim).some(({ locked }) => !locked))],
    ['only it has keys', ({ group, from }) => Number(keysOf(evidence, slot, group, from) > 0)],
    ['most proxies send it there', (claim) => alike(claim).length],
    ['it has the most keys', ({ group, from }) => keysOf(evidence, slot, group, from)],
    ['it was named first', (claim) => Number(alike(claim).includes(routes[0] as Claim))],
  ];
  let best = routes;
  let reason: string | undefined;
  for (const [because, score] of tests) {
    if (best.every((claim) => alike(claim).includes(best[0] as Claim))) break;
    const top = Math.max(...best.map(score));
    [best, reason] = [best.filter((claim) => score(claim) === top), because];
  }
  if (best[0] === undefined) return { group: UNASSIGNED, doubt: 'offline', reason: 'no proxy routes it' };
  const { group, from } = best[0];
  if (reason !== undefined) return { group, from, doubt: 'proxies-disagree', reason };
  if (from !== undefined) return { group, from, doubt: 'moving', reason: 'a proxy looks for its keys on both' };
  const isClaimedTwice = groupsWithKeys(evidence, slot).some((holder) => holder !== group);
  return isClaimedTwice ? { group, doubt: 'claimed-twice', reason: 'the proxies send it there' } : { group };
}

/** A wave that was killed under its first lock has moved nothing, and its keys have yet to be made safe to move. */
function withoutUnopenedSplits(evidence: SlotEvidence, slot: number): readonly Claim[] {
  const claims = evidence.claims[slot] ?? [];
  return claims.map((claim) => {
    const { group, from, locked } = claim;
    const isOpen = claims.some((other) => other.group === group && !other.locked);
    const isUnused = evidence.keys.get(group)?.[slot] === 0;
    return from !== undefined && !isOpen && isUnused ? { group: from, locked } : claim;
  });
}

function byKeys(stored: Topology, evidence: SlotEvidence, slot: number): Ruling | undefined {
  const holders = groupsWithKeys(evidence, slot);
  // Both ends of a stock move have every key, so counts cannot tell which has the newer values.
  const arrival = evidence.arrivals.find((each) => each.slot === slot && holders.includes(each.group));
  const [source, ...more] = holders.filter((group) => group !== arrival?.group);
  if (arrival !== undefined && source !== undefined && (arrival.hasSwitched || more.length === 0)) {
    return arrival.hasSwitched
      ? { group: arrival.group, doubt: 'claimed-twice', reason: 'a move had switched to it' }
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

/** Any owner loses nothing. A neighbour's keeps the ranges whole, and is most often the one that it had. */
function byNeighbours(known: readonly (Ruling | undefined)[], groups: readonly number[], slot: number): Ruling {
  const neighbour = nearest(slot, (other) => known[other]);
  if (neighbour) return { group: neighbour.group, doubt: 'empty', reason: 'it has the nearest slot with keys' };
  const group = groups[Math.floor((slot * groups.length) / SLOT_COUNT)] ?? UNASSIGNED;
  return { group, doubt: 'empty', reason: 'the slots are split evenly' };
}

/** A recorded move is kept while it agrees with the verdict and has keys left to deal with, which would else be strays. */
function stillHolds(stored: Topology, evidence: SlotEvidence, move: UnfinishedSlot, verdict: Ruling): boolean {
  const record = slotOf(stored, move.slot);
  if (!evidence.keys.has(move.source) || !evidence.keys.has(move.target)) return false;
  if (servingGroup(record) !== verdict.group) return false;
  if (isSplit(record) || verdict.from !== undefined) return isSplit(record) && verdict.from === move.source;
  return keysOf(evidence, move.slot, verdict.group === move.source ? move.target : move.source) > 0;
}

function withVerdict(topology: Topology, slot: number, { group, from }: Ruling): Topology {
  const owned = withOwner(topology, [slot], from ?? group);
  if (from === undefined) return owned;
  const action = { index: slot + 1, state: 'migrating', target_id: group } as const;
  return withSlots(owned, [slot], (record) => ({ ...record, action }));
}

function summarize(verdicts: readonly Ruling[], evidence: SlotEvidence): SlotDecision[] {
  const alike = new Map<string, Required<Pick<Ruling, 'doubt'>> & Ruling & { slots: number[] }>();
  for (const [slot, { doubt, group, from, reason }] of verdicts.entries()) {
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
