/**
 * A dashboard locks a group's slots and switches at once, so whatever the replica has not yet received is lost. Here
 * the slots are locked first, and the dashboard is called only when the replica has every write.
 */
import { CodisError } from '../../model/errors.js';
import { isSplit } from '../../model/routes.js';
import { shellWord } from '../../model/shell.js';
import { throwIfStopped } from '../../model/stop.js';
import { findServer, requireGroup, requireMaster, slotOf, slotsInvolving } from '../../model/topology.js';
import { LONGEST_PROXY_WAIT_MS } from '../../remote/busy-proxy.js';
import { approachMaster, catchUp } from '../replication/catch-up.js';
import { notingWait } from '../replication/hung-master.js';
import { waitForSync } from '../replication/links.js';
import { detach } from '../replication/role.js';
import { saveConfig } from '../replication/server-config.js';
import { mustCatchUp, reasonNotToAttach, successionOf } from '../replication/succession.js';
import type { Succession } from '../replication/succession.js';
import { readTopology } from './context.js';
import type { DashboardContext, Steps } from './context.js';
import { resyncGroup } from './group.js';
import { whileLocked } from './locking.js';
import { startSync } from './replicas.js';
import { updateSentinels } from './sentinel.js';

export const promoteSteps: Steps<'promote-server' | 'adopt-master'> = {
  async 'promote-server'(context, change) {
    const { group, server } = change;
    const topology = await readTopology(context);
    const master = requireMaster(topology, group);
    const { state } = requireGroup(topology, group).promoting;
    const promote = (): Promise<unknown> => context.api.patient.put('group/promote', [group, server]);
    let caughtUpRun: string | undefined;
    if (server !== master && (await mustCatchUp(context, change, master))) {
      // A promotion that is resumed may have slots locked, so it neither waits nor stops.
      if (state === undefined) await approachMaster(context, server, master);
      if (state === undefined) throwIfStopped(context.signal);
      // Our route for a split slot is sync, which must not meet a transfer of the dashboard's. Only --force gets here.
      const slots = slotsInvolving(topology, group).filter((slot) => !isSplit(slotOf(topology, slot)));
      const prepare = async (): Promise<void> => void (caughtUpRun = await catchUp(context, server, master));
      await whileLocked(context, topology, slots, { prepare, call: promote });
    } else if (server !== master || state !== undefined) {
      const call = context.api.within(LONGEST_PROXY_WAIT_MS).put('group/promote', [group, server]);
      await notingWait(context, master, call);
    }
    await restoreGroup(context, group, await successionOf(context, server, caughtUpRun));
  },

  // A dashboard records a failover by itself, but only one that the sentinels tell it of, and then pushes nothing.
  async 'adopt-master'(context, { group, server }) {
    const topology = await readTopology(context);
    if (findServer(topology, server) === undefined) await context.api.put('group/add', [group, server]);
    const recorded = requireMaster(topology, group);
    if (recorded !== server) await context.api.patient.put('group/promote', [group, server]);
    await restoreGroup(context, group, 'failover');
  },
};

/** The dashboard leaves the other servers as they were, and the sentinels without this group. */
async function restoreGroup(context: DashboardContext, id: number, succession: Succession): Promise<void> {
  const topology = await readTopology(context);
  const address = requireMaster(topology, id);
  try {
    // The dashboard only logs it when this fails.
    await detach(context, address);
    await saveConfig(context, address);
    const master = await context.remotes.info(address);
    const attached: string[] = [];
    for (const { server, replica_group } of requireGroup(topology, id).servers.slice(1)) {
      const reason = await reasonNotToAttach(context, server, master, succession);
      if (reason === undefined) {
        await startSync(context, { group: id, server, mayErase: succession === 'caught-up' });
        attached.push(server);
      } else {
        if (replica_group) await context.api.put('group/replica-groups', [id, server, false]);
        context.report.warn(reason);
      }
    }
    await updateSentinels(context);
    for (const server of attached) await waitForSync(context, server, address);
    // Last, since the routes of a promotion have no replica reads, and this push brings them back.
    await resyncGroup(context, id);
  } catch (error) {
    if (!(error instanceof CodisError)) throw error;
    throw new CodisError(error.kind, error.code, `${error.message}; ${address} is now the master of group ${id}`, {
      hint: `to finish: codis-admin server promote ${shellWord(address)}`,
      cause: error,
    });
  }
}
