/** The parts of a promotion that both backends share: the catch-up, and which servers may follow the new master. */
import { setTimeout } from 'node:timers/promises';
import type { Context } from '../clients/context.js';
import { canLoad, describeCannotLoad } from '../clients/server-info.js';
import type { ServerInfo } from '../clients/server-info.js';
import type { ChangeOf } from '../model/change.js';
import type { CodisError } from '../model/errors.js';
import { failed, hasCode, messageOf, refused } from '../model/errors.js';
import { counted, formatBytes, formatDuration, sum } from '../model/quantities.js';
import { shellWord } from '../model/shell.js';
import { throwIfStopped } from '../model/stop.js';
import type { Group } from '../model/topology.js';
import { evictsAnyKey, isCache, mayHaveDroppedWrites, peakMemoryOf, persistentKeys } from '../routing/full-replica.js';
import {
  follows,
  fullReplicaHint,
  hasSkippedWrites,
  infoIfAlive,
  isLinked,
  isLoading,
  keepKeysHint,
  keyCount,
  numberField,
  syncHint,
  waitForSync,
  wouldLoseData,
} from './links.js';
import { refuseFixedRole } from './role.js';
import { refuseFewerDatabases } from './sync-safety.js';

type Promotion = ChangeOf<'promote-server'>;

/** A replica that lags by less than this is close enough to lock the slots. */
const LOW_LAG_MS = 200;
const MAX_LAG_ROUNDS = 5;
const POLL_MS = 2;

const NOTE_EVERY_MS = 5000;

const NOT_REATTACHED = 'it is not reattached, and takes no replica reads';

/**
 * - `caught-up`: this run has seen the new master receive every write.
 * - `unproven`: an earlier run saw that, or the operator has given up the rest with --force.
 * - `failover`: Sentinel chose it, and the old master may have acknowledged writes that are nowhere else.
 */
export type CatchUpState = 'caught-up' | 'unproven' | 'failover';

/** False if the master is dead and `force` is set, or if it already replicates the new master. */
export async function mustCatchUp(context: Context, { server, force }: Promotion, master: string): Promise<boolean> {
  const info = await infoIfAlive(context, master);
  if (info !== undefined) return !(await follows(context, info, server));
  if (force) context.report.warn(`promoting ${server} without waiting for the writes of ${master}`);
  return !force;
}

/** Waits, while clients are still served, until the replica is only a moment behind. */
export async function waitForLowLag(context: Context, replica: string, master: string): Promise<void> {
  for (let round = 0; round < MAX_LAG_ROUNDS; round++) {
    throwIfStopped(context.signal);
    const started = Date.now();
    await waitForSync(context, replica, master);
    if (Date.now() - started < LOW_LAG_MS) return;
  }
}

/**
 * Waits until the replica has every write, and returns its run id. The group's slots are locked meanwhile, so it
 * ignores signals, and takes at most about `--timeout`.
 */
export async function catchUp(context: Context, change: Promotion, masterAddress: string): Promise<string> {
  const { server: address, force } = change;
  const { remotes, settings } = context;
  // Read once: expiry and PINGs keep the offset moving, but every acknowledged write lies before this point.
  const master = await remotes.info(masterAddress);
  const goal = numberField(master, 'master_repl_offset');
  const deadline = Date.now() + settings.timeoutMs;
  for (; ; await setTimeout(POLL_MS)) {
    const replica = await remotes.info(address);
    if (!(await receivesWrites(context, replica, master))) {
      throw failed('replica-not-synced', `${address} is not replicating ${masterAddress}`, {
        hint: syncHint(replica),
      });
    }
    const behind = goal - numberField(replica, 'slave_repl_offset');
    if (behind <= 0) {
      // The checks asked too, but it may have filled up since.
      const divergence = force ? undefined : divergenceOf(replica, master);
      if (divergence !== undefined) throw divergence;
      requireSameKeys(replica, master);
      return replica.runId;
    }
    if (Date.now() < deadline) continue;
    const lag = `${formatBytes(behind)} behind ${masterAddress} after ${formatDuration(settings.timeoutMs)}`;
    throw failed('replica-behind', `${address} is still ${lag}`, { hint: 'run the command again under less load' });
  }
}

/**
 * For a master that was presumed dead. If it woke while the proxies waited for it, it acknowledged writes, which are
 * fetched if possible. The operator has accepted their loss, so only a dead replica fails this.
 */
export async function catchUpIfBack(context: Context, change: Promotion, master: string): Promise<string | undefined> {
  await context.remotes.info(change.server, 'server');
  if (!(await infoIfAlive(context, master))?.isMaster) return undefined;
  return catchUp(context, change, master).catch((error: unknown) => {
    context.report.warn(`${master} answers again, but ${messageOf(error)}`);
    return undefined;
  });
}

/** Offsets compare only within one history, and a replica can take a while to notice that its master restarted. */
export async function receivesWrites(context: Context, replica: ServerInfo, master: ServerInfo): Promise<boolean> {
  // Redis 3.2 has no replication id.
  const [ours, theirs] = [replica, master].map(({ fields }) => fields.get('master_replid'));
  const sameHistory = ours === undefined || theirs === undefined || ours === theirs;
  return (
    master.isMaster &&
    master.onlineReplicas > 0 &&
    sameHistory &&
    isLinked(replica) &&
    (await follows(context, replica, master.address))
  );
}

/** The refusal of a replica that may lack writes although its offset has passed them. */
export function divergenceOf(replica: ServerInfo, master: ServerInfo): CodisError | undefined {
  const { address } = replica;
  if (hasSkippedWrites(replica)) {
    const message = `${address} could not run some commands of ${master.address}, as happens when slots move in`;
    return refused('replica-diverged', message, { hint: `codis-admin server sync ${shellWord(address)}` });
  }
  if (!mayHaveDroppedWrites(replica, master)) return undefined;
  const full = `${address} has reached its own maxmemory, with a peak of ${formatBytes(peakMemoryOf(replica))}`;
  return refused('replica-diverged', `${full}, so it may lack keys and writes of ${master.address}`, {
    hint: `${fullReplicaHint(address)}; or, for a cache: codis-admin server promote ${shellWord(address)} --force`,
  });
}

/** Whether the replica has all the master's keys, as far as counts can tell. */
export function hasAllKeys(replica: ServerInfo, master: ServerInfo): boolean {
  return countMissingKeys(replica, master) === 0;
}

/** An offset also counts the commands that a replica skipped, and says nothing of keys that it dropped. */
function requireSameKeys(replica: ServerInfo, master: ServerInfo): void {
  const missing = countMissingKeys(replica, master);
  if (missing === 0) return;
  throw failed('replica-diverged', `${replica.address} lacks ${counted(missing, 'key')} of ${master.address}`, {
    hint: `stop any client that bypasses the proxies, or copy afresh: codis-admin server sync ${shellWord(replica.address)} --force`,
  });
}

/** Keys with a TTL are left out, since each server drops them at its own moment. */
function countMissingKeys(replica: ServerInfo, master: ServerInfo): number {
  if (isCache(replica, master) && evictsAnyKey(replica)) return 0;
  const held = persistentKeys(replica);
  return sum([...persistentKeys(master)].map(([database, keys]) => Math.max(0, keys - (held.get(database) ?? 0))));
}

/**
 * Runs `work` while a hung master blocks the proxies. Each answers nothing until its requests to that master time out,
 * so this waits for as long as they run, and reports the wait.
 */
export function waitingForBlockedProxies<T>(context: Context, master: string, work: () => Promise<T>): Promise<T> {
  return context.remotes.waitingForBusyProxies((_, waitedMs) => noteWait(context, master, waitedMs), work);
}

/** The reporter drops repeated lines, so rounding the time limits how often this prints. */
function noteWait({ report }: Context, master: string, waitedMs: number): void {
  const rounded = waitedMs - (waitedMs % NOTE_EVERY_MS);
  report.note(
    rounded > 0
      ? `still waiting for the proxies, after ${formatDuration(rounded)}`
      : `waiting for the proxies to give up their requests to ${master}, which takes their backend_recv_timeout ` +
          '(30s by default); killing that server ends the wait',
  );
}

/** `caughtUpRunId` is the run id that `catchUp` gave. A new master that has restarted since may have lost it all. */
export async function catchUpStateOf(
  { remotes }: Context,
  master: string,
  caughtUpRunId?: string,
): Promise<CatchUpState> {
  return caughtUpRunId === (await remotes.info(master, 'server')).runId ? 'caught-up' : 'unproven';
}

interface Follower {
  readonly server: string;
  /** The only server whose writes were caught up with, or given up. A promotion lists it last. */
  readonly isOldMaster: boolean;
}

/** The servers that are to follow a group's new master. */
export function followersOf({ servers }: Group): Follower[] {
  return servers.slice(1).map(({ server }) => ({ server, isOldMaster: server === servers.at(-1)?.server }));
}

/** Why a server must not be pointed at its group's new master, if there is a reason. */
export async function reasonNotToAttach(
  context: Context,
  follower: Follower,
  master: ServerInfo,
  catchUpState: CatchUpState,
): Promise<string | undefined> {
  try {
    return await findDataConflict(context, follower, master, catchUpState);
  } catch (error) {
    if (!hasCode(error, 'auth-failed', 'incompatible-replica', 'role-fixed')) throw error;
    return `${error.message}, so ${NOT_REATTACHED}; once that is mended: codis-admin check`;
  }
}

async function findDataConflict(
  context: Context,
  { server, isOldMaster }: Follower,
  master: ServerInfo,
  catchUpState: CatchUpState,
): Promise<string | undefined> {
  const info = await infoIfAlive(context, server);
  const isSuperseded = isOldMaster && catchUpState !== 'failover';
  if (info === undefined) return `${server} is unreachable, so ${NOT_REATTACHED}; once it is back: codis-admin check`;
  if (!canLoad(info, master)) {
    const remove = `codis-admin server remove ${shellWord(server)}`;
    return `${describeCannotLoad(info, master)}, so ${NOT_REATTACHED}; it keeps its data as the way back, until: ${remove}`;
  }
  if (await follows(context, info, master.address)) return undefined;
  await refuseFewerDatabases(context, info, master, 'in-use');
  await refuseFixedRole(context, server);
  if (catchUpState === 'caught-up' && (isOldMaster || !info.isMaster)) return undefined;
  if (isLoading(info))
    return `${server} is still loading its data, so ${NOT_REATTACHED}; once it has: codis-admin check`;
  if (!isSuperseded && info.isMaster && keyCount(info) > 0) return describeOwnData(info);
  if (!wouldLoseData(info, master)) return undefined;
  const counts = `${server} holds ${counted(keyCount(info), 'key')} and the new master only ${keyCount(master)}`;
  return `${counts}, so ${NOT_REATTACHED}; ${keepKeysHint(server)}`;
}

export function describeOwnData(server: ServerInfo): string {
  const holding = `${server.address} follows no master, and its ${counted(keyCount(server), 'key')} may be nowhere else`;
  return `${holding}, so it is not reattached; ${keepKeysHint(server.address)}`;
}
