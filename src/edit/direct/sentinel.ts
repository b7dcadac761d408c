import { failed, hasCode } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { counted } from '../../model/quantities.js';
import { allEnded } from '../../model/stop.js';
import {
  forgetDeparted,
  onEachSentinel,
  planWatches,
  sentinelsOf,
  UNREACHABLE_SENTINEL_HINT,
  unwatch,
  watchMasters,
} from '../../replication/sentinels.js';
import type { IfUnreachable } from '../../replication/sentinels.js';
import { tellOfSentinels } from '../../routing/failover-end.js';
import type { WriteContext } from '../../routing/write-context.js';
import { storeChange } from './context.js';
import type { Steps } from './context.js';

export const sentinelSteps: Steps<'add-sentinel' | 'remove-sentinel' | 'resync-sentinels'> = {
  async 'add-sentinel'(context, change) {
    const { writer, report, settings } = context;
    // Before it is registered: what it may remember of an earlier life would be taken for a failover.
    const plan = await planWatches(context, writer.topology);
    await writer.confirmLock();
    await watchMasters(context, change.address, writer.topology, plan, true);
    await storeOutOfSync(context, true);
    await storeChange(context, change);
    await updateSentinels(context);
    const [count, { quorum }] = [sentinelsOf(writer.topology).length, settings.sentinel];
    if (count < quorum)
      report.note(`a failover needs ${counted(quorum, 'sentinel')}, and there is only ${count} so far`);
  },

  async 'remove-sentinel'(context, change) {
    const { writer, report } = context;
    const { product } = writer.topology;
    await storeOutOfSync(context, true);
    await unwatch(context, change.address, product).catch((error: unknown) => {
      if (!change.force || !hasCode(error, 'sentinel-unreachable')) throw error;
      report.warn(`${error.message}; keep it stopped, or clear its config file: it still watches the groups`);
    });
    // The others would go on counting it toward the majority that a failover needs.
    await onEachSentinel(writer.topology, async (address) => {
      if (address !== change.address) await forgetDeparted(context, address, product);
    });
    await storeChange(context, change);
    await updateSentinels(context);
  },

  async 'resync-sentinels'(context) {
    const [missed] = await resync(context, true);
    if (missed === undefined) return;
    throw failed(missed.code, `${missed.message}; the other sentinels and the proxies are up to date`, {
      hint: UNREACHABLE_SENTINEL_HINT,
    });
  },
};

/** Call before a change that the sentinels must hear of, so that a rerun or a dashboard knows that they have not. */
export async function markSentinelsBehind(context: WriteContext): Promise<void> {
  if (sentinelsOf(context.writer.topology).length > 0) await storeOutOfSync(context, true);
}

/** The resync that ends another change. */
export async function updateSentinels(context: WriteContext, ifUnreachable: IfUnreachable = 'warn'): Promise<void> {
  const { topology } = context.writer;
  if (sentinelsOf(topology).length === 0 && !topology.sentinels.out_of_sync) return;
  for (const error of await resync(context, false)) {
    if (ifUnreachable === 'fail') throw error.withHint(UNREACHABLE_SENTINEL_HINT);
    context.report.warn(`${error.message}; once it is back, run codis-admin sentinel resync`);
  }
}

/** A proxy also drops what it last heard from the sentinels, and any answer that it is waiting for. */
export async function tellProxies(context: WriteContext): Promise<void> {
  await context.writer.confirmLock();
  const { topology } = context.writer;
  await allEnded(topology.proxies.map((proxy) => tellOfSentinels(context, topology, proxy)));
}

async function resync(context: WriteContext, reconfigure: boolean): Promise<CodisError[]> {
  const { writer } = context;
  const plan = await planWatches(context, writer.topology);
  await markSentinelsBehind(context);
  await writer.confirmLock();
  const missed = await onEachSentinel(writer.topology, (address) =>
    watchMasters(context, address, writer.topology, plan, reconfigure),
  );
  await tellProxies(context);
  if (missed.length === 0) await storeOutOfSync(context, false);
  return missed;
}

function storeOutOfSync({ writer }: WriteContext, out_of_sync: boolean): Promise<void> {
  return writer.update((topology) => ({ ...topology, sentinels: { ...topology.sentinels, out_of_sync } }));
}
