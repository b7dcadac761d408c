import { awaitFailoverEnd } from '../../live/failover-end.js';
import { refuseFailovers } from '../../live/failovers.js';
import { CodisError, failed } from '../../model/errors.js';
import { observeSentinels, sentinelsOf } from '../replication/sentinels.js';
import { readTopology } from './context.js';
import type { DashboardContext, Steps } from './context.js';

export const sentinelSteps: Steps<'add-sentinel' | 'remove-sentinel' | 'resync-sentinels'> = {
  async 'add-sentinel'(context, { address }) {
    if (!sentinelsOf(await readTopology(context)).includes(address)) await context.api.put('sentinels/add', [address]);
    await updateSentinels(context);
  },

  async 'remove-sentinel'(context, { address, force }) {
    const known = sentinelsOf(await readTopology(context)).includes(address);
    if (known) await context.api.patient.put('sentinels/del', [address, force]);
    await updateSentinels(context);
  },

  'resync-sentinels': resync,
};

/** The resync that ends another change. The dashboard only marks the sentinels as behind, and leaves it at that. */
export async function updateSentinels(context: DashboardContext): Promise<void> {
  const topology = await readTopology(context);
  if (!topology.sentinels.out_of_sync) return;
  try {
    await resync(context);
  } catch (error) {
    if (!(error instanceof CodisError)) throw error;
    // A refusal would promise that nothing has changed.
    if (error.kind === 'refused') {
      throw failed(error.code, `${error.message}; the sentinels have not been told of this change`, {
        hint: error.hint,
      });
    }
    if (!(await observeSentinels(context, topology)).some(({ state }) => state === 'unreachable')) throw error;
    context.report.warn(`${error.message}; once every sentinel is back, run codis-admin sentinel resync`);
  }
}

async function resync(context: DashboardContext): Promise<void> {
  await awaitFailoverEnd(context, await readTopology(context));
  const topology = await readTopology(context);
  // The dashboard makes the sentinels watch the masters that it has recorded, which would undo a failover.
  const groups = topology.groups.map(({ id }) => id);
  await refuseFailovers(context.remotes, topology, groups);
  await context.api.patient.put('sentinels/resync-all');
  const behind = (await observeSentinels(context, await readTopology(context))).find(({ state }) => state !== 'ok');
  if (behind === undefined) return;
  throw failed('sentinel-stale', `sentinel ${behind.address} is ${behind.state} after the dashboard's resync`, {
    hint: 'codis-admin sentinel list',
  });
}
