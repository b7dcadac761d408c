/** Gives a group a new master, and then its replicas, sentinels and replica reads, which a dashboard leaves undone. */
import { readDashboardState } from '../clients/dashboard.js';
import { describeSlots } from '../model/change.js';
import type { ChangeOf } from '../model/change.js';
import { CodisError, failed, hasCode, refused } from '../model/errors.js';
import { unfinishedSlots } from '../model/moves.js';
import { shellWord } from '../model/shell.js';
import { findServer, requireGroup, requireMaster } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { follows, infoIfAlive, waitForSync } from '../replication/links.js';
import { catchUpStateOf, followersOf, reasonNotToAttach } from '../replication/promotion.js';
import type { CatchUpState } from '../replication/promotion.js';
import { detach, replicate } from '../replication/role.js';
import type { IfUnreachable } from '../replication/sentinels.js';
import { requireSavedRole, saveConfig } from '../replication/server-config.js';
import { editMetadata, readTopology, WITHOUT_DASHBOARD } from './context.js';
import type { Checks, DashboardContext, Steps } from './context.js';
import { slotActionsCommand } from './queue.js';
import { resyncGroup } from './routes.js';
import { updateSentinels } from './sentinel.js';
import { recordReplicaReads } from './server.js';
import { recordMaster, switchOver } from './switchover.js';

interface NewMaster {
  readonly group: number;
  readonly server: string;
  readonly ifUnreachable: IfUnreachable;
}

export const promotionChecks: Checks<'promote-server'> = {
  async 'promote-server'({ api, topology }, { group, server, force }) {
    const { promoting, servers } = requireGroup(topology, group);
    const chosen = servers[promoting.index ?? 0]?.server;
    if (promoting.state !== undefined && chosen !== undefined && chosen !== server) {
      throw refused('promotion-unfinished', `a dashboard cannot turn back from promoting ${chosen}`, {
        hint: `codis-admin server promote ${shellWord(chosen)}; or ${WITHOUT_DASHBOARD}`,
      });
    }
    // The dashboard's own pushes would unlock our slots, and it refuses to promote while it is transferring keys.
    const { topology: now, mover } = await readDashboardState(api);
    const queued = unfinishedSlots(now).map(({ slot }) => slot);
    if (force || mover.disabled || queued.length === 0) return;
    throw refused('move-unfinished', `dashboard ${api.peer.address} is moving ${describeSlots(queued)}`, {
      hint: `wait with codis-admin slot-migrate --resume, or hold it: ${slotActionsCommand(api.peer.address, 'off')}`,
    });
  },
};

export const promotionSteps: Steps<'promote-server' | 'adopt-master'> = {
  async 'promote-server'(context, change) {
    try {
      await promote(context, change);
    } catch (error) {
      if (!hasCode(error, 'metadata-changed') || !(await isReverted(context, change))) throw error;
      await promote(context, change);
    }
    await context.remotes.retrying(() => requireSavedRole(context, change.server));
  },

  // A dashboard records a failover by itself, but only one that the sentinels tell it of, and then pushes nothing.
  async 'adopt-master'(context, { group, server }) {
    const isListed = (topology: Topology): boolean => findServer(topology, server) !== undefined;
    await editMetadata(context, isListed, () => context.api.put('group/add', [group, server]));
    await recordMaster(context, group, server);
    await restoreGroup(context, { group, server, ifUnreachable: 'warn' }, () => Promise.resolve('failover'));
  },
};

async function promote(context: DashboardContext, change: ChangeOf<'promote-server'>): Promise<void> {
  const { group, server, force } = change;
  const topology = await readTopology(context);
  const isRecorded = server === requireMaster(topology, group) && !requireGroup(topology, group).promoting.state;
  const caughtUpRunId = isRecorded ? undefined : await switchOver(context, topology, change);
  const ifUnreachable = force ? 'warn' : 'fail';
  await restoreGroup(context, { group, server, ifUnreachable }, () => catchUpStateOf(context, server, caughtUpRunId));
}

/** A dashboard records what the sentinels told it up to five seconds ago, even if that is the master just demoted. */
async function isReverted(context: DashboardContext, { group, server }: ChangeOf<'promote-server'>): Promise<boolean> {
  const recorded = await infoIfAlive(context, requireMaster(await readTopology(context), group));
  return recorded !== undefined && (await follows(context, recorded, server));
}

async function restoreGroup(
  context: DashboardContext,
  { group, server: address, ifUnreachable }: NewMaster,
  readCatchUpState: () => Promise<CatchUpState>,
): Promise<void> {
  // Each part acts on the recorded master, so none may run once that is another.
  const readPromoted = async (): Promise<Topology> => {
    const topology = await readTopology(context);
    const recorded = requireMaster(topology, group);
    if (recorded === address) return topology;
    const message = `the dashboard has since recorded ${recorded} as the master of group ${group}, in place of ${address}`;
    throw failed('metadata-changed', message, { hint: 'codis-admin check' });
  };
  try {
    // The dashboard has just closed the server's clients, ours included.
    await context.remotes.retrying(() => detach(context, address));
    await saveConfig(context, address);
    const topology = await readPromoted();
    const attached = await reattachReplicas(context, topology, group, await readCatchUpState());
    await readPromoted();
    await updateSentinels(context, ifUnreachable);
    for (const server of attached) await waitForSync(context, server, address);
    await readPromoted();
    // Last, since the routes of a promotion have no replica reads, and this push brings them back.
    await resyncGroup(context, group);
    await readPromoted();
  } catch (error) {
    if (!(error instanceof CodisError) || error.code === 'metadata-changed') throw error;
    throw new CodisError(error.kind, error.code, `${error.message}; ${address} is now the master of group ${group}`, {
      hint: `to finish: codis-admin server promote ${shellWord(address)}`,
      cause: error,
    });
  }
}

/** Does not use the dashboard's sync action, which runs later, against whichever master is recorded by then. */
async function reattachReplicas(
  context: DashboardContext,
  topology: Topology,
  group: number,
  catchUpState: CatchUpState,
): Promise<string[]> {
  const master = await context.remotes.info(requireMaster(topology, group));
  const attached: string[] = [];
  for (const follower of followersOf(requireGroup(topology, group))) {
    const { server } = follower;
    const reason = await reasonNotToAttach(context, follower, master, catchUpState);
    if (reason === undefined) {
      await replicate(context, topology, { group, server, mayErase: catchUpState === 'caught-up' });
      attached.push(server);
    } else {
      await recordReplicaReads(context, group, server, false);
      context.report.warn(reason);
    }
  }
  return attached;
}
