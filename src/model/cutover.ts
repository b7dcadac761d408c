/** The rules for a product that has been cut over, whose own servers hold stale data; and the reports of `cutover`. */
import { isDeepStrictEqual } from 'node:util';
import { sameAddress } from './address.js';
import { describeChange } from './change.js';
import type { Change } from './change.js';
import type { ErrorCode } from './error-codes.js';
import { refused } from './errors.js';
import type { CodisError } from './errors.js';
import type { KeyFields } from './keys.js';
import type { Route } from './routes.js';
import { ALL_SLOTS } from './slots.js';
import { cutoverOf, findGroup, UNASSIGNED, withJournal, withSlots } from './topology.js';
import type { Cutover, Dump, Group, Topology } from './topology.js';

/** Marks a product's servers as stale. It is stored apart from the metadata, to survive the loss or removal of that. */
export interface Retirement {
  readonly target: string;
  readonly switchedAt: string;
  /** The servers that held the product's keys at the switch. */
  readonly servers: readonly string[];
}

/** The command that finishes a switch or an undo that was cut short; undefined if there is none. */
export function unfinishedCutover(topology: Topology): 'cutover switch' | 'cutover undo' | undefined {
  const { cutover } = topology.journal;
  if (cutover === undefined) return undefined;
  if (cutover.undone) return 'cutover undo';
  if (cutover.unfinished || cutover.unconfirmed) return 'cutover switch';
  if (!hasOldOwners(topology, cutover)) return undefined;
  return cutover.copy_back === undefined ? 'cutover switch' : 'cutover undo';
}

function hasOldOwners({ slots }: Topology, { forward }: Cutover): boolean {
  return slots.some(({ group_id }) => group_id !== (forward?.group ?? UNASSIGNED));
}

export const REOPENED = {
  message:
    'a switch was cut short, and the proxies serve the old servers again: to finish it would hide the writes since',
  hint: 'codis-admin cutover undo --discard-writes, then codis-admin cutover run again',
} as const;

/**
 * Every proxy was locked when the switch was stored. If one serves the old servers now, the switch was killed before it
 * updated the slots' records, and a dashboard has pushed those. Codis then has writes that the target lacks.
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

/** Writes the cutover into Codis's own slot and group records, since a dashboard does not read the journal. */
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

/** For work that treats the old servers' keys as live data. `what` completes "cannot …". */
export function refuseIfCutOver(topology: Topology, what: string): void {
  if (topology.journal.cutover !== undefined) throw cutOverError(topology, topology.journal.cutover, what);
}

/** Throws for a change that would reopen the old data, or would treat the target as one of the product's servers. */
export function refuseReopening(topology: Topology, change: Change): void {
  const { cutover } = topology.journal;
  if (cutover === undefined || isAllowedAfterCutover(change, cutover)) return;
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
    hint: 'use the target; to reopen Codis without the writes made since, first: codis-admin cutover undo --discard-writes',
  });
}

/** An allow-list, so that a new kind of change is refused by default. */
function isAllowedAfterCutover(change: Change, cutover: Cutover): boolean {
  switch (change.kind) {
    case 'add-proxy':
    case 'resync-proxy':
    case 'remove-proxy':
    case 'resync-group':
    case 'remove-sentinel':
    case 'create-product':
    case 'set-config':
      return true;
    // Once the product is removed, only the retirement record marks its servers as stale, and an unfinished switch may
    // not have stored it.
    case 'remove-product':
      return cutover.unfinished !== true;
    case 'add-group':
    case 'remove-group':
    case 'add-server':
    case 'remove-server':
    case 'sync-server':
    case 'promote-server':
    case 'adopt-master':
    case 'restart-server':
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
      : 'use the target; to come back with its data: codis-admin cutover undo',
  });
}

/** What becomes of keys on a group that does not own their slot. */
export type StrayChoice = 'copy' | 'leave';

export interface CutoverFinding {
  /** One of the [findings](findings.md#cutover-check), or the code of an error that stopped a check. */
  readonly code: ErrorCode;
  /** A problem stops the copy. A warning is for the operator to weigh. */
  readonly severity: 'problem' | 'warning';
  readonly message: string;
  readonly hint: string;
  /** How many keys, calls or slots are affected. */
  readonly count?: number;
  /** Quoted key names, or the names of commands. */
  readonly examples?: readonly string[];
}

export interface ReportedDifference extends KeyFields {
  /** `missing` is only on Codis, and `extra` only on the target. */
  readonly kind: 'missing' | 'extra' | 'different';
  /** What differs, where both have the key. */
  readonly in?: 'type' | 'value' | 'ttl';
  /** The key's database on Codis. */
  readonly database: number;
}

export interface Comparison {
  /** Keys that Codis serves. */
  readonly compared: number;
  /** Keys only on Codis. */
  readonly missing: number;
  /** Keys only on the target. */
  readonly extra: number;
  /** Keys on both, but unlike. */
  readonly different: number;
  /** Keys that were written too often to be seen equal. They are not verified, so `cutover verify` exits 5. */
  readonly changing: number;
  readonly examples: readonly ReportedDifference[];
}

export interface SwitchResult {
  /** False if the product had been switched already. */
  readonly changed: boolean;
  /** The target's URL, without a login. */
  readonly target: string;
  readonly forward: string | null;
  /** Null in a dry run. */
  readonly switchedAt: string | null;
  /** From the first lock to the last new route. Null unless this command saw the switch made. */
  readonly heldMs: number | null;
  /** Null unless this command saw the switch made. */
  readonly verified: Comparison | null;
  /** Keys that the target evicted during the run; more than 0 only under `--allow-eviction`. */
  readonly evicted?: number;
  /** Copies that someone changed on the target before the switch, and that got Codis's value again. */
  readonly repaired?: { readonly count: number; readonly examples: readonly string[] };
  /** Keys on a group that does not own their slot, copied or left as `--strays` said. */
  readonly strays?: number;
}

export function countDifferences({ missing, extra, different }: Comparison): number {
  return missing + extra + different;
}

/** What `cutover abort --clean` deletes from the target. */
export interface Cleaned {
  readonly keys: number;
  /** Libraries of functions. */
  readonly functions: number;
  /** The target's own keys, which the cutover did not put there. */
  readonly kept: number;
}

/** A target on which a cutover has written copies. */
export interface KnownTarget {
  /** Its URL, without a login. */
  readonly target: string;
  /** As in the run's record. */
  readonly options: Readonly<Record<string, unknown>>;
  /** It had keys of its own when the last run began. */
  readonly isShared: boolean;
  readonly mayEvict: boolean;
}

export interface KnownTargets {
  /** Random. It tells this product's ledger from that of another with the same name. */
  readonly site: string;
  /** The targets of versions before 2.0, whose ledger has no site in its name. */
  readonly earlier: readonly string[];
  /** The latest first. */
  readonly targets: readonly KnownTarget[];
}

export interface UndoPlan {
  readonly target: string;
  readonly switchedAt: string;
  /**
   * What Codis would serve; `keys` is null if the master is down. None if the metadata is lost: the undo then
   * only allows a restore or a rebuild.
   */
  readonly groups: readonly { readonly group: number; readonly master: string; readonly keys: number | null }[];
  /**
   * What becomes of the target's changes. Under `merge` nothing is deleted on Codis. Under `discard-rest`, an undo that
   * failed has copied some of them.
   */
  readonly writes: 'copy' | 'merge' | 'discard' | 'discard-rest';
}

export interface UndoResult extends UndoPlan {
  /** How long clients were held. Null unless this run copied the keys back. */
  readonly heldMs: number | null;
  /** Null unless this run copied the keys back. */
  readonly verified: Comparison | null;
}
