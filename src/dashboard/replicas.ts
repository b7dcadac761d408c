/** Attaches replicas and switches their reads. */
import { failed } from '../model/errors.js';
import { formatDuration } from '../model/quantities.js';
import { pause } from '../model/stop.js';
import { findServer, requireMaster } from '../model/topology.js';
import { follows } from '../replication/links.js';
import { replicate } from '../replication/role.js';
import type { SyncOrder } from '../replication/role.js';
import { editMetadata, readTopology } from './context.js';
import type { DashboardContext } from './context.js';
import { resyncGroup } from './routes.js';

const POLL_MS = 100;

export async function setReplicaReads(
  context: DashboardContext,
  group: number,
  server: string,
  enabled: boolean,
): Promise<void> {
  await recordReplicaReads(context, group, server, enabled);
  await resyncGroup(context, group);
}

/** Pushes nothing. */
export async function recordReplicaReads(
  context: DashboardContext,
  group: number,
  server: string,
  enabled: boolean,
): Promise<void> {
  await editMetadata(
    context,
    (topology) => findServer(topology, server)?.member.replica_group === enabled,
    () => context.api.put('group/replica-groups', [group, server, enabled]),
  );
}

/**
 * The dashboard's action keeps its record, but neither starts a copy afresh nor gives the master its `masterauth`.
 * What it records says little: `synced` comes before any data, and `synced_failed` for want of a config file.
 */
export async function startSync(context: DashboardContext, order: SyncOrder): Promise<void> {
  const { api, remotes, signal } = context;
  const { server } = order;
  const stateNow = async (): Promise<string | undefined> =>
    findServer(await readTopology(context), server)?.member.action.state;
  await replicate(context, await readTopology(context), order);
  await remotes.retrying(async () => {
    if ((await stateNow()) !== 'pending') await api.put('group/action/create', [server]);
  });
  const patienceMs = api.patient.peer.timeoutMs;
  const deadline = Date.now() + patienceMs;
  while (['pending', 'syncing'].includes((await stateNow()) ?? '')) {
    if (Date.now() >= deadline) {
      const message = `dashboard ${api.peer.address} has not got to the sync of ${server} in ${formatDuration(patienceMs)}`;
      throw failed('sync-stalled', message, { hint: "read the dashboard's log, then run the command again" });
    }
    await pause(POLL_MS, signal);
  }
  // The action has closed the server's clients, ours included.
  const master = requireMaster(await readTopology(context), order.group);
  if (await follows(context, await remotes.retrying(() => remotes.info(server)), master)) return;
  throw failed('replica-not-synced', `${server} does not replicate ${master} after the dashboard's sync`, {
    hint: 'codis-admin check',
  });
}
