/**
 * A switchover, in Codis's states, so that either this tool or a dashboard can finish it:
 * - `preparing`: the old master is the truth. Sentinels stop watching, and slots may be locked.
 * - `prepared`: every proxy has confirmed its lock, and every route derived from this state is locked.
 * - `finished`: the new master has every write and is first in the group. It may still be a replica.
 * Before `finished` a failure goes back; from then on the only way is forward.
 */
import { endTransfersOfLostMaster } from '../../migrate/slotsmgrt/in-flight.js';
import type { ChangeOf } from '../../model/change.js';
import { CodisError, failed, hasCode, messageOf } from '../../model/errors.js';
import { withMaster } from '../../model/project.js';
import { shellWord } from '../../model/shell.js';
import { throwIfStopped } from '../../model/stop.js';
import { requireGroup, requireMaster, slotsInvolving, withGroup } from '../../model/topology.js';
import type { Group, Topology } from '../../model/topology.js';
import { approachMaster, catchUp, catchUpIfBack } from '../../replication/catch-up.js';
import { outwaitingProxies } from '../../replication/hung-master.js';
import { infoIfAlive, keyCount } from '../../replication/links.js';
import { detach } from '../../replication/role.js';
import { sentinelsOf, unwatchForPromotion } from '../../replication/sentinels.js';
import { saveConfig } from '../../replication/server-config.js';
import { mustCatchUp, successionOf } from '../../replication/succession.js';
import type { Succession } from '../../replication/succession.js';
import { refuseFailovers, withFailovers } from '../../routing/failovers.js';
import type { WriteContext } from '../../routing/write-context.js';
import type { Steps } from './context.js';
import { goBack, undo, yieldToFailover } from './promotion-undo.js';
import { awaitReplicas, reattachReplicas } from './reattach.js';
import { pushIfOwed, storeGroup } from './replicas.js';
import { markSentinelsBehind, tellProxies, updateSentinels } from './sentinel.js';

type Promotion = ChangeOf<'promote-server'>;

export const promotionSteps: Steps<'promote-server' | 'adopt-master'> = {
  async 'promote-server'(context, change) {
    const { group, server } = change;
    const master = requireMaster(context.writer.topology, group);
    const { state } = requireGroup(context.writer.topology, group).promoting;
    if (state !== undefined) await yieldToFailover(context, group);
    let caughtUpRun: string | undefined;
    if (server !== master) caughtUpRun = await switchOver(context, change);
    else if (state === 'finished') caughtUpRun = await catchUpAgain(context, change);
    else if (state !== undefined) return goBack(context, group);
    await openNewMaster(context, change, caughtUpRun === undefined && (server !== master || state === 'finished'));
    await restoreGroup(context, group, await successionOf(context, server, caughtUpRun));
  },

  async 'adopt-master'(context, { group, server }) {
    const alive = (await infoIfAlive(context, server)) !== undefined;
    const isNew = server !== requireMaster(context.writer.topology, group);
    const members = requireGroup(context.writer.topology, group).servers.map((member) => member.server);
    const holdouts = await withOwnData(context, members);
    await context.writer.update((topology) => {
      const adopted = withFailovers(topology, new Map([[group, server]]));
      // A replica that is marked as syncing may be emptied, which a dead master's must not be.
      const marked = alive ? withNewMaster(adopted, group, holdouts) : adopted;
      return withGroup(marked, group, (record) => ({ ...record, out_of_sync: true }));
    });
    if (alive && isNew) await endTransfersOfLostMaster(context, group);
    await pushIfOwed(context, group);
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

/** Goes as far as `finished`, and leaves the slots locked. Gives the replica's run id if it is known to have every write. */
async function switchOver(context: WriteContext, change: Promotion): Promise<string | undefined> {
  const { writer, router, remotes } = context;
  const { group, server } = change;
  const master = requireMaster(writer.topology, group);
  const { promoting, servers } = requireGroup(writer.topology, group);
  const index = servers.findIndex((member) => member.server === server);
  const canCatchUp = await mustCatchUp(context, change, master);
  // A promotion that is resumed may have slots locked, so it neither waits nor stops.
  if (promoting.state === undefined) {
    if (canCatchUp) await approachMaster(context, server, master);
    await refuseFailovers(remotes, writer.topology, [group]);
    throwIfStopped(context.signal);
  }
  const lockGroup = async (): Promise<void> => {
    await stopSentinels(context, change);
    await router.lock(slotsInvolving(writer.topology, group));
  };
  let caughtUpRun: string | undefined;
  try {
    // Never back from `prepared`: its routes are locked whoever pushes them.
    await storePromoting(context, group, { index, state: promoting.state === 'prepared' ? 'prepared' : 'preparing' });
    await (canCatchUp ? lockGroup() : outwaitingProxies(context, master, lockGroup));
    await storePromoting(context, group, { index, state: 'prepared' });
    caughtUpRun = await (canCatchUp ? catchUp(context, server, master) : catchUpIfBack(context, server, master));
  } catch (error) {
    if (hasCode(error, 'coordinator-lost')) throw error;
    throw await undo(context, group, error);
  }
  await writer.update((topology) =>
    withGroup(withNewMaster(withMaster(topology, group, server), group), group, (record) => ({
      ...record,
      promoting: { state: 'finished' },
    })),
  );
  return caughtUpRun;
}

/** The run that stored `finished` is gone. If the new master is still a replica, it may have restarted since. */
async function catchUpAgain(context: WriteContext, change: Promotion): Promise<string | undefined> {
  const { writer, router, remotes } = context;
  const { group, server, force } = change;
  const old = requireGroup(writer.topology, group).servers.at(-1)?.server ?? server;
  const info = await remotes.info(server).catch((error: unknown) => {
    throw stuck(change, error, `if it is gone for good: codis-admin server promote ${shellWord(old)} --force`);
  });
  if (info.isMaster || (await infoIfAlive(context, old)) === undefined) return undefined;
  await router.lock(slotsInvolving(writer.topology, group));
  try {
    return await catchUp(context, server, old);
  } catch (error) {
    const hint = `run the command again, or go back: codis-admin server promote ${shellWord(old)} --force`;
    if (!force) throw stuck(change, error, hint);
    context.report.warn(`${messageOf(error)}; writes that it lacks are lost`);
    return undefined;
  }
}

/** The new master takes writes before any proxy sends it one. */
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
    throw stuck(change, error, `codis-admin server promote ${shellWord(change.server)}`);
  }
  await saveConfig(context, change.server);
}

/** Everything after the routes. Each part leaves a mark in the metadata until it is done, which a rerun plans from. */
async function restoreGroup(context: WriteContext, group: number, succession: Succession): Promise<void> {
  const attached = await reattachReplicas(context, group, succession);
  await storeGroup(context, group, (record) => ({ ...record, promoting: {} }));
  await updateSentinels(context);
  await pushIfOwed(context, group);
  await awaitReplicas(context, group, attached);
}

async function stopSentinels(context: WriteContext, change: Promotion): Promise<void> {
  const { topology } = context.writer;
  if (sentinelsOf(topology).length === 0) return;
  await markSentinelsBehind(context);
  await unwatchForPromotion(context, topology, change);
  await tellProxies(context);
}

function stuck({ group, server }: Promotion, cause: unknown, hint: string): unknown {
  if (!(cause instanceof CodisError) || cause.code === 'coordinator-lost') return cause;
  const state = `${server} is recorded as the master of group ${group}, whose slots may still be locked`;
  return failed(cause.code, `${cause.message}; ${state}`, { hint, cause });
}

function storePromoting({ writer }: WriteContext, id: number, promoting: Group['promoting']): Promise<void> {
  return writer.update((topology) => withGroup(topology, id, (group) => ({ ...group, promoting })));
}

/** The servers that have keys and follow no master. */
async function withOwnData(context: WriteContext, servers: readonly string[]): Promise<string[]> {
  const infos = await Promise.all(servers.map((server) => infoIfAlive(context, server).catch(() => undefined)));
  return infos.flatMap((info) => (info?.isMaster && keyCount(info) > 0 ? [info.address] : []));
}

/**
 * Marks the replicas in the same write that changes their master, so that none takes a read until it is in sync. A
 * rerun may empty a server that is marked as syncing, so `holdouts` are marked as left behind.
 */
function withNewMaster(topology: Topology, id: number, holdouts: readonly string[] = []): Topology {
  return withGroup(topology, id, (group) => ({
    ...group,
    servers: group.servers.map((member, index) => {
      if (index === 0) return { ...member, action: {} };
      return holdouts.includes(member.server)
        ? { ...member, action: { state: 'synced_failed' }, replica_group: false }
        : { ...member, action: { state: 'syncing' } };
    }),
  }));
}
