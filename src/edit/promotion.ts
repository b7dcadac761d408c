/**
 * The plan and steps of a promotion. It uses Codis's states, so that either this tool or a dashboard can finish it:
 * - `preparing`: the old master is the truth. Sentinels stop watching, and slots may be locked.
 * - `prepared`: every proxy has confirmed its lock, and every route derived from this state is locked.
 * - `finished`: the new master has every write and is first in the group. It may still be a replica.
 * Before `finished` a failure rolls back; from then on the promotion can only be finished.
 */
import { canLoad } from '../clients/server-info.js';
import { endTransfersOfLostMaster } from '../migrate/slotsmgrt/in-flight.js';
import { withMaster } from '../model/change.js';
import type { Change, ChangeOf } from '../model/change.js';
import { CodisError, failed, hasCode, messageOf } from '../model/errors.js';
import { shellWord } from '../model/shell.js';
import { throwIfStopped } from '../model/stop.js';
import { requireGroup, requireMaster, slotsInvolving, withGroup } from '../model/topology.js';
import type { Group, Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { infoIfAlive, keyCount } from '../replication/links.js';
import {
  catchUp,
  catchUpIfBack,
  catchUpStateOf,
  describeOwnData,
  mustCatchUp,
  waitForLowLag,
  waitingForBlockedProxies,
} from '../replication/promotion.js';
import type { CatchUpState } from '../replication/promotion.js';
import { detach } from '../replication/role.js';
import {
  onEachSentinel,
  sentinelsOf,
  UNREACHABLE_SENTINEL_HINT,
  unwatchForPromotion,
  watchedBy,
} from '../replication/sentinels.js';
import { requireSavedRole, saveConfig } from '../replication/server-config.js';
import { awaitFailovers, findFailovers, refuseFailovers, withFailovers } from '../routing/failovers.js';
import type { WriteContext } from '../routing/write-context.js';
import type { Steps } from './context.js';
import { pushIfOutOfSync, storeGroup } from './group.js';
import { planResyncs } from './proxy.js';
import { awaitReplicas, reattachReplicas } from './replicas.js';
import { markSentinelsOutOfSync, pushSentinelsToProxies, updateSentinels } from './sentinel.js';
import { findMember, needsSync, planPendingResyncs, requireMember } from './server.js';

type Promotion = ChangeOf<'promote-server'>;

export async function planPromotion(
  context: Cluster,
  topology: Topology,
  name: string,
  force: boolean,
): Promise<Change[]> {
  const changes = await planNewMaster(context, topology, name, force);
  const isReadBack = changes.some(({ kind }) => kind === 'promote-server');
  if (force || isReadBack || (await context.backend()).via !== 'dashboard') return changes;
  // A sentinel that is down may still watch the old master, so the promotion is not done until it has been read back.
  const [missed] = await onEachSentinel(topology, (address) => watchedBy(context, address, topology.product));
  if (missed === undefined) return changes;
  // The sentinels' resync goes last, since it fails while that sentinel is down.
  if (changes.length > 0)
    return [...changes.filter(({ kind }) => kind !== 'resync-sentinels'), { kind: 'resync-sentinels' }];
  throw failed(missed.code, `${missed.message}; ${name} is the master, but that sentinel may watch another`, {
    hint: UNREACHABLE_SENTINEL_HINT,
  });
}

async function planNewMaster(context: Cluster, topology: Topology, name: string, force: boolean): Promise<Change[]> {
  const listed = await findMember(context, topology, name);
  const failovers = await awaitFailovers(context.remotes, topology, listed ? [listed.group.id] : []);
  // Sentinel may have chosen a replica that the metadata does not list.
  const { group, member, index } = await requireMember(context, withFailovers(topology, failovers), name);
  const promote: Change = { kind: 'promote-server', group: group.id, server: member.server, force };
  if (group.promoting.state !== undefined) return [promote];
  const elected = failovers.get(group.id);
  if (elected === member.server) return [{ kind: 'adopt-master', group: group.id, server: elected }];
  if (elected !== undefined || index > 0) return [promote];

  // The server is already the recorded master, but the run that promoted it may not have finished.
  const master = await context.remotes.info(member.server);
  if (!master.isMaster) return [promote];
  const syncs: Change[] = [];
  for (const replica of group.servers.slice(1)) {
    const info = await infoIfAlive(context, replica.server).catch((error: unknown) => {
      if (!hasCode(error, 'auth-failed')) throw error;
      context.report.warn(`${error.message}, so it is left as it is`);
    });
    if (info === undefined || !canLoad(info, master) || !(await needsSync(context, replica, master.address))) continue;
    // Only the `syncing` mark of an unfinished promotion proves that the master has these keys too.
    if (replica.action.state !== 'syncing' && info.isMaster && keyCount(info) > 0) {
      context.report.warn(describeOwnData(info));
      continue;
    }
    syncs.push({ kind: 'sync-server', group: group.id, server: replica.server, wait: true, force: false });
  }
  const pushes = await planResyncs(context, topology, slotsInvolving(topology, group.id));
  return [...pushes, ...(await planPendingResyncs(context, topology, group)), ...syncs];
}

export const promotionSteps: Steps<'promote-server' | 'adopt-master'> = {
  async 'promote-server'(context, change) {
    const { group, server } = change;
    const master = requireMaster(context.writer.topology, group);
    const { state } = requireGroup(context.writer.topology, group).promoting;
    if (state !== undefined) await yieldToFailover(context, group);
    let caughtUpRunId: string | undefined;
    if (server !== master) caughtUpRunId = await switchOver(context, change);
    else if (state === 'finished') caughtUpRunId = await catchUpAgain(context, change);
    else if (state !== undefined) return rollBack(context, group);
    await openNewMaster(context, change, caughtUpRunId === undefined && (server !== master || state === 'finished'));
    await restoreGroup(context, group, await catchUpStateOf(context, server, caughtUpRunId));
    await context.remotes.retrying(() => requireSavedRole(context, server));
  },

  async 'adopt-master'(context, { group, server }) {
    const alive = (await infoIfAlive(context, server)) !== undefined;
    const isNew = server !== requireMaster(context.writer.topology, group);
    const members = requireGroup(context.writer.topology, group).servers.map((member) => member.server);
    const diverged = await findDiverged(context, members);
    await context.writer.update((topology) => {
      const adopted = withFailovers(topology, new Map([[group, server]]));
      // A replica marked as syncing may be erased, which must not happen to the replicas of a dead master.
      const marked = alive ? withNewMaster(adopted, group, diverged) : adopted;
      return withGroup(marked, group, (record) => ({ ...record, out_of_sync: true }));
    });
    if (alive && isNew) await endTransfersOfLostMaster(context, group);
    await pushIfOutOfSync(context, group);
    if (alive) return restoreGroup(context, group, 'failover');
    throw failed(
      'server-unreachable',
      `${server} is now recorded as the master of group ${group}, and is unreachable`,
      {
        hint: 'give up its last writes: codis-admin server promote ADDR --force; a restart without an AOF would wipe its replicas',
      },
    );
  },
};

/**
 * Advances to `finished`, and leaves the slots locked. Returns the replica's run id if it is known to have every
 * write.
 */
async function switchOver(context: WriteContext, change: Promotion): Promise<string | undefined> {
  const { writer, router, remotes } = context;
  const { group, server } = change;
  const master = requireMaster(writer.topology, group);
  const { promoting, servers } = requireGroup(writer.topology, group);
  const index = servers.findIndex((member) => member.server === server);
  const canCatchUp = await mustCatchUp(context, change, master);
  // A promotion that is resumed may have slots locked, so it neither waits nor stops.
  if (promoting.state === undefined) {
    if (canCatchUp) await waitForLowLag(context, server, master);
    await refuseFailovers(remotes, writer.topology, [group]);
    throwIfStopped(context.signal);
  }
  const lockGroup = async (): Promise<void> => {
    await stopSentinels(context, change);
    await router.lock(slotsInvolving(writer.topology, group));
  };
  let caughtUpRunId: string | undefined;
  try {
    // Never step back from `prepared` to `preparing`: its routes are locked whoever pushes them.
    await storePromoting(context, group, { index, state: promoting.state === 'prepared' ? 'prepared' : 'preparing' });
    await (canCatchUp ? lockGroup() : waitingForBlockedProxies(context, master, lockGroup));
    await storePromoting(context, group, { index, state: 'prepared' });
    caughtUpRunId = await (canCatchUp ? catchUp : catchUpIfBack)(context, change, master);
  } catch (error) {
    if (hasCode(error, 'coordinator-lost')) throw error;
    throw await rollBackAfter(context, group, error);
  }
  await writer.update((topology) =>
    withGroup(withNewMaster(withMaster(topology, group, server), group), group, (record) => ({
      ...record,
      promoting: { state: 'finished' },
    })),
  );
  return caughtUpRunId;
}

/**
 * Resumes at `finished`. If the new master is still a replica, it may have restarted since, so it must catch up again.
 */
async function catchUpAgain(context: WriteContext, change: Promotion): Promise<string | undefined> {
  const { writer, router, remotes } = context;
  const { group, server, force } = change;
  const old = requireGroup(writer.topology, group).servers.at(-1)?.server ?? server;
  const info = await remotes.info(server).catch((error: unknown) => {
    throw stillLockedError(
      change,
      error,
      `if it is gone for good: codis-admin server promote ${shellWord(old)} --force`,
    );
  });
  if (info.isMaster || (await infoIfAlive(context, old)) === undefined) return undefined;
  await router.lock(slotsInvolving(writer.topology, group));
  try {
    return await catchUp(context, change, old);
  } catch (error) {
    const hint = `run the command again, or go back: codis-admin server promote ${shellWord(old)} --force`;
    if (!force) throw stillLockedError(change, error, hint);
    context.report.warn(`${messageOf(error)}; writes that it lacks are lost`);
    return undefined;
  }
}

/** Makes the new master writable before any proxy routes to it. */
async function openNewMaster(context: WriteContext, change: Promotion, isOldMasterLost: boolean): Promise<void> {
  const { writer, router } = context;
  const slots = slotsInvolving(writer.topology, change.group);
  try {
    await writer.confirmLock();
    await detach(context, change.server);
    if (isOldMasterLost) await endTransfersOfLostMaster(context, change.group);
    await router.push(slots);
    await router.verify(slots);
  } catch (error) {
    throw stillLockedError(change, error, `codis-admin server promote ${shellWord(change.server)}`);
  }
  await saveConfig(context, change.server);
}

/**
 * Restores replicas and sentinels. Each part leaves a mark in the metadata until it is done, which a rerun plans from.
 */
async function restoreGroup(context: WriteContext, group: number, catchUpState: CatchUpState): Promise<void> {
  const attached = await reattachReplicas(context, group, catchUpState);
  await storeGroup(context, group, (record) => ({ ...record, promoting: {} }));
  await updateSentinels(context);
  await pushIfOutOfSync(context, group);
  await awaitReplicas(context, group, attached);
}

async function stopSentinels(context: WriteContext, change: Promotion): Promise<void> {
  const { topology } = context.writer;
  if (sentinelsOf(topology).length === 0) return;
  await markSentinelsOutOfSync(context);
  await unwatchForPromotion(context, topology, change);
  await pushSentinelsToProxies(context);
}

function stillLockedError({ group, server }: Promotion, cause: unknown, hint: string): unknown {
  if (!(cause instanceof CodisError) || cause.code === 'coordinator-lost') return cause;
  const state = `${server} is recorded as the master of group ${group}, whose slots may still be locked`;
  return failed(cause.code, `${cause.message}; ${state}`, { hint, cause });
}

function storePromoting({ writer }: WriteContext, id: number, promoting: Group['promoting']): Promise<void> {
  return writer.update((topology) => withGroup(topology, id, (group) => ({ ...group, promoting })));
}

/** The servers that have keys and follow no master. */
async function findDiverged(context: WriteContext, servers: readonly string[]): Promise<string[]> {
  const infos = await Promise.all(servers.map((server) => infoIfAlive(context, server).catch(() => undefined)));
  return infos.flatMap((info) => (info?.isMaster && keyCount(info) > 0 ? [info.address] : []));
}

/**
 * Marks the replicas in the same write that changes their master, so that none takes a read until it is in sync. A
 * rerun may erase a server that is marked as syncing, so the `diverged` ones are marked as failed.
 */
function withNewMaster(topology: Topology, id: number, diverged: readonly string[] = []): Topology {
  return withGroup(topology, id, (group) => ({
    ...group,
    servers: group.servers.map((member, index) => {
      if (index === 0) return { ...member, action: {} };
      return diverged.includes(member.server)
        ? { ...member, action: { state: 'synced_failed' }, replica_group: false }
        : { ...member, action: { state: 'syncing' } };
    }),
  }));
}

/**
 * Rolls back if Sentinel has failed the group over, which it can if a run died before ending the watches. Ending them
 * now would erase the only record of the elected master.
 */
async function yieldToFailover(context: WriteContext, group: number): Promise<void> {
  const elected = (await findFailovers(context.remotes, context.writer.topology)).get(group);
  if (elected === undefined) return;
  await rollBack(context, group);
  const message = `Sentinel has made ${elected} the master of group ${group}, so the promotion is cancelled`;
  throw failed('failover-unrecorded', message, { hint: 'codis-admin check --fix' });
}

/**
 * Cancels a promotion that has not reached `finished`. The state is cleared first, since `prepared` derives locked
 * routes.
 */
async function rollBack(context: WriteContext, group: number): Promise<void> {
  await storeGroup(context, group, (record) => ({ ...record, promoting: {}, out_of_sync: true }));
  try {
    await pushIfOutOfSync(context, group);
  } catch (error) {
    // A dead proxy must not leave the group unwatched.
    if (!hasCode(error, 'coordinator-lost')) await updateSentinels(context).catch(() => undefined);
    throw error;
  }
  await updateSentinels(context);
}

/** Rolls back, and returns the error to throw. */
async function rollBackAfter(context: WriteContext, group: number, cause: unknown): Promise<unknown> {
  const master = requireMaster(context.writer.topology, group);
  const code = cause instanceof CodisError ? cause.code : 'promotion-failed';
  const message = `${messageOf(cause)}; ${master} is still the master of group ${group}`;
  try {
    await rollBack(context, group);
  } catch (error) {
    if (hasCode(error, 'coordinator-lost')) return error;
    return failed(code, `${message}, but a proxy may hold its slots locked`, {
      hint: 'codis-admin proxy resync',
      cause,
    });
  }
  return failed(code, message, { hint: cause instanceof CodisError ? cause.hint : undefined, cause });
}
