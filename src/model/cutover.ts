/** A product that has been cut over: its data lives on the target, and what its own servers hold is stale. */
import { isDeepStrictEqual } from 'node:util';
import { sameAddress } from './address.js';
import { describeChange } from './change.js';
import type { Change } from './change.js';
import type { Dump } from './dump.js';
import { refused } from './errors.js';
import type { CodisError } from './errors.js';
import type { Route } from './routes.js';
import { ALL_SLOTS } from './slots.js';
import { findGroup, UNASSIGNED, withJournal, withSlots } from './topology.js';
import type { Cutover, Group, Topology } from './topology.js';

/** Kept apart from the product's metadata, so that it outlives a loss or a removal of that. */
export interface Retirement {
  readonly target: string;
  readonly switchedAt: string;
  /** Those that held the product's keys at the switch. */
  readonly servers: readonly string[];
}

/** Undefined unless the product has been switched, and not reopened since. */
export function cutoverOf({ journal }: Pick<Topology, 'journal'>): Cutover | undefined {
  return journal.cutover?.undone ? undefined : journal.cutover;
}

/** The command that finishes a switch or an undo that was cut short; undefined if there is none. */
export function unfinishedCutover(topology: Topology): 'cutover switch' | 'cutover undo' | undefined {
  const { cutover } = topology.journal;
  if (cutover === undefined) return undefined;
  if (cutover.undone) return 'cutover undo';
  return cutover.unfinished || hasOldOwners(topology, cutover) ? 'cutover switch' : undefined;
}

function hasOldOwners({ slots }: Topology, { forward }: Cutover): boolean {
  return slots.some(({ group_id }) => group_id !== (forward?.group ?? UNASSIGNED));
}

export const REOPENED = {
  message:
    'a switch was cut short, and the proxies serve the old servers again: to finish it would hide the writes since',
  hint: 'codis-admin cutover undo, then codis-admin cutover run again',
} as const;

/**
 * Every proxy was locked when the switch was stored. If one serves the old servers now, a dashboard has pushed from the
 * slots' records, which a kill left as they were. Codis then has writes that the target lacks.
 */
export function isReopened(topology: Topology, tables: readonly { readonly routes: readonly Route[] }[]): boolean {
  const cutover = cutoverOf(topology);
  if (cutover === undefined || !hasOldOwners(topology, cutover)) return false;
  const forward = cutover.forward?.address;
  const isOld = ({ locked, backend_addr }: Route): boolean => !locked && !!backend_addr && backend_addr !== forward;
  return tables.some(({ routes }) => routes.some(isOld));
}

export function refuseIfReopened(topology: Topology, tables: readonly { readonly routes: readonly Route[] }[]): void {
  if (isReopened(topology, tables)) throw refused('cutover-reopened', REOPENED.message, { hint: REOPENED.hint });
}

/** Says in Codis's own records what the cutover says, for a dashboard, which reads nothing else. */
export function withSlotsCutOver(topology: Topology, { forward }: Cutover): Topology {
  const switched = withSlots(topology, ALL_SLOTS, (slot) => ({ ...slot, group_id: forward?.group ?? UNASSIGNED }));
  if (forward === undefined || findGroup(topology, forward.group)) return switched;
  const group: Group = {
    id: forward.group,
    servers: [{ server: forward.address, datacenter: '', action: {}, replica_group: false }],
    promoting: {},
    out_of_sync: false,
  };
  return { ...switched, groups: [...topology.groups, group] };
}

export function withFormerOwners(topology: Topology, { owners }: Cutover): Topology {
  const formerOwners = new Map(owners.flatMap(({ group, slots }) => slots.map((slot) => [slot, group])));
  return withSlots(topology, ALL_SLOTS, (slot) => ({ ...slot, group_id: formerOwners.get(slot.id) ?? UNASSIGNED }));
}

/** The product as it was before the switch, and as `cutover undo` leaves it. */
export function withoutCutover(topology: Topology): Topology {
  const { cutover } = topology.journal;
  if (cutover === undefined) return topology;
  const groups = topology.groups.filter(({ id }) => id !== cutover.forward?.group);
  return withJournal({ ...withFormerOwners(topology, cutover), groups }, { cutover: undefined });
}

/** For work that takes the old servers' keys for live data. `what` completes "cannot …". */
export function refuseIfCutOver(topology: Topology, what: string): void {
  if (topology.journal.cutover !== undefined) throw cutOverError(topology, topology.journal.cutover, what);
}

/** Throws for a change that would reopen the old data, or would treat the target as one of the product's servers. */
export function refuseReopening(topology: Topology, change: Change): void {
  const { cutover } = topology.journal;
  if (cutover === undefined || isHarmless(change, cutover)) return;
  throw cutOverError(topology, cutover, describeChange(change)[0] ?? change.kind);
}

/** Throws for metadata, from a dump or a rebuild, that would serve the keys of retired servers. */
export function refuseRetired(retirement: Retirement | undefined, { groups, journal }: Dump): void {
  if (retirement === undefined || cutoverOf({ journal }) !== undefined) return;
  const stale = groups
    .flatMap((group) => group.servers)
    .find(({ server }) => retirement.servers.some((each) => sameAddress(each, server)));
  if (stale !== undefined) throw retiredServerError(retirement, stale.server);
}

export function retiredServerError({ target, switchedAt }: Retirement, server: string): CodisError {
  return refused('cut-over', `${server} holds old data: the product was cut over to ${target} at ${switchedAt}`, {
    hint: 'use the target; to reopen Codis without the writes made since, first: codis-admin cutover undo',
  });
}

/** A kind that is not listed is refused, so that a new one is safe until someone has thought about it. */
function isHarmless(change: Change, cutover: Cutover): boolean {
  switch (change.kind) {
    case 'add-proxy':
    case 'resync-proxy':
    case 'remove-proxy':
    case 'resync-group':
    case 'remove-sentinel':
    case 'create-product':
      return true;
    // Afterwards only the retirement says that the servers' keys are old.
    case 'remove-product':
      return cutover.unfinished !== true;
    case 'add-group':
    case 'remove-group':
    case 'add-server':
    case 'remove-server':
    case 'sync-server':
    case 'promote-server':
    case 'adopt-master':
      return change.group !== cutover.forward?.group;
    // Sentinels would watch the target, and fail it over.
    case 'add-sentinel':
    case 'resync-sentinels':
      return cutover.forward === undefined;
    case 'restore-metadata':
      return isDeepStrictEqual(change.dump.journal.cutover, cutover);
    default:
      return false;
  }
}

function cutOverError(
  { product }: Topology,
  { target, switched_at, unfinished, undone }: Cutover,
  what: string,
): CodisError {
  if (undone) {
    const message = `cannot ${what}: the cutover of product ${product} is only partly undone`;
    return refused('cut-over', message, { hint: 'codis-admin cutover undo' });
  }
  return refused('cut-over', `cannot ${what}: product ${product} was cut over to ${target} at ${switched_at}`, {
    hint: unfinished
      ? 'the switch is unfinished: codis-admin cutover switch'
      : 'use the target; to reopen Codis without the writes made since: codis-admin cutover undo',
  });
}
