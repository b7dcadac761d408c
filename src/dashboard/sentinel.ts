/**
 * A dashboard's calls to a sentinel fail now and then even on a sound network, and it only logs some of the failures.
 * So every sentinel and proxy is read back, and what is missing is done directly.
 */
import { readDashboardSentinelSettings } from '../clients/dashboard.js';
import { CodisError, failed, hasCode } from '../model/errors.js';
import { allEnded } from '../model/stop.js';
import type { Proxy, Topology } from '../model/topology.js';
import {
  observeSentinels,
  onEachSentinel,
  planWatches,
  resetWatches,
  sentinelsOf,
  UNREACHABLE_SENTINEL_HINT,
  unwatch,
  watchMasters,
} from '../replication/sentinels.js';
import type { IfUnreachable } from '../replication/sentinels.js';
import { awaitFailoverEnd, pushSentinels, refuseFailovers } from '../routing/failovers.js';
import { editMetadata, readTopology } from './context.js';
import type { DashboardContext, Steps } from './context.js';

export const sentinelSteps: Steps<'add-sentinel' | 'remove-sentinel' | 'resync-sentinels'> = {
  async 'add-sentinel'(context, { address }) {
    const isListed = (topology: Topology): boolean => sentinelsOf(topology).includes(address);
    const topology = await readTopology(context);
    // A stale watch from earlier use would look like a failover.
    if (!isListed(topology)) await unwatch(context, address, topology.product);
    await editMetadata(context, isListed, () => context.api.put('sentinels/add', [address]));
    await updateSentinels(context, 'warn');
  },

  async 'remove-sentinel'(context, { address, force }) {
    const { api } = context;
    const { product } = await readTopology(context);
    await releaseSentinel(context, address, force);
    const isGone = (topology: Topology): boolean => !sentinelsOf(topology).includes(address);
    // Forced, since the dashboard's own call to the sentinel has nothing left to do.
    const topology = await editMetadata(context, isGone, () =>
      api.withLongTimeout.put('sentinels/del', [address, true]),
    );
    // The other sentinels would keep counting it toward the majority that a failover needs.
    await onEachSentinel(topology, (other) => resetWatches(context, other, product));
    await updateSentinels(context, 'warn');
  },

  async 'resync-sentinels'(context) {
    const failure = await resync(context);
    await confirmWatches(context, await readTopology(context), {
      ifUnreachable: 'fail',
      reconfigure: failure !== undefined,
    });
    if (failure !== undefined) throw failed(failure.code, describeOutOfSync(failure), { hint: RESYNC_HINT });
  },
};

/** Ends every watch of a sentinel that leaves the product. */
export async function releaseSentinel(context: DashboardContext, address: string, force: boolean): Promise<void> {
  await unwatch(context, address, context.api.model.product_name).catch((error: unknown) => {
    if (!force || !hasCode(error, 'sentinel-unreachable')) throw error;
    context.report.warn(`${error.message}; keep it stopped, or clear its config file: it still watches the groups`);
  });
}

const RESYNC_HINT = 'once the dashboard reaches every sentinel and proxy: codis-admin sentinel resync';

function describeOutOfSync({ message }: CodisError): string {
  return `${message}; the sentinels were set up directly, but the dashboard still marks them as out of sync`;
}

/** Resyncs the sentinels as the last part of another change. The dashboard only marks them as out of sync. */
export async function updateSentinels(context: DashboardContext, ifUnreachable: IfUnreachable): Promise<void> {
  const before = await readTopology(context);
  if (sentinelsOf(before).length === 0 && !before.sentinels.out_of_sync) return;
  const failure = !before.sentinels.out_of_sync
    ? undefined
    : await resync(context).catch((error: unknown) => {
        if (!(error instanceof CodisError) || error.kind !== 'refused') throw error;
        return error;
      });
  const reconfigure = failure !== undefined;
  const isComplete = await confirmWatches(context, await readTopology(context), { ifUnreachable, reconfigure });
  // A refusal would promise that nothing has changed.
  if (failure?.kind === 'refused') throw failed(failure.code, describeOutOfSync(failure), { hint: failure.hint });
  if (failure !== undefined && isComplete) context.report.warn(`${describeOutOfSync(failure)}; ${RESYNC_HINT}`);
}

/**
 * Only the dashboard's own resync clears its `out_of_sync` mark, and makes it follow the sentinels. Returns its error,
 * if any.
 */
async function resync(context: DashboardContext): Promise<CodisError | undefined> {
  const { api, remotes } = context;
  await awaitFailoverEnd(context, await readTopology(context));
  try {
    await remotes.retrying(async () => {
      const topology = await readTopology(context);
      // The dashboard makes the sentinels watch the masters that it has recorded, which would undo a failover.
      const groups = topology.groups.map(({ id }) => id);
      await refuseFailovers(remotes, topology, groups);
      await api.withLongTimeout.put('sentinels/resync-all');
    });
    return undefined;
  } catch (error) {
    // The dashboard's resync begins by ending every watch, so after any failure the caller must verify them.
    if (!hasCode(error, 'dashboard-error', 'dashboard-unreachable')) throw error;
    return error;
  }
}

/**
 * Makes every sentinel watch the masters of `topology` and no others, and every proxy follow the sentinels. After a
 * resync that failed, a watch may lack its password and settings, so `reconfigure` then. Says whether all answered.
 */
export async function confirmWatches(
  context: DashboardContext,
  topology: Topology,
  { ifUnreachable, reconfigure }: { ifUnreachable: IfUnreachable; reconfigure: boolean },
): Promise<boolean> {
  const { api, remotes, report, settings } = context;
  let views = await observeSentinels(context, topology);
  if (reconfigure || views.some(({ state }) => state === 'out-of-sync')) {
    // A sentinel that cannot log in to a master takes it for dead.
    if (context.lacksPassword) {
      const behind = views
        .filter(({ state }) => state !== 'ok')
        .map(({ address, state }) => `; ${address} is ${state}`);
      throw failed('auth-failed', `dashboard ${api.peer.address} has not set up every sentinel${behind.join('')}`, {
        hint: 'to set them up directly, pass product_auth with --auth or CODIS_AUTH: codis-admin sentinel resync',
      });
    }
    // Without the dashboard, a watch with our own settings is better than none.
    const theirs = await remotes.retrying(() => readDashboardSentinelSettings(api)).catch(() => undefined);
    const asDashboard = { ...context, settings: { ...settings, sentinel: theirs ?? settings.sentinel } };
    const plan = await planWatches(context, topology);
    const missed = await onEachSentinel(topology, (address) =>
      watchMasters(asDashboard, address, topology, plan, reconfigure && theirs !== undefined),
    );
    const [first] = missed;
    if (first !== undefined && ifUnreachable === 'fail') throw first.withHint(UNREACHABLE_SENTINEL_HINT);
    views = await observeSentinels(context, topology);
  }
  await allEnded(topology.proxies.map((proxy) => confirmProxySentinels(context, topology, proxy)));
  for (const { address, state } of views) {
    if (state === 'out-of-sync') {
      throw failed('sentinel-stale', `sentinel ${address} does not watch the masters that it was given`, {
        hint: 'codis-admin sentinel list',
      });
    }
    if (state !== 'unreachable') continue;
    const message = `sentinel ${address} is unreachable, so it may watch the wrong masters`;
    if (ifUnreachable === 'fail') throw failed('sentinel-unreachable', message, { hint: UNREACHABLE_SENTINEL_HINT });
    report.warn(`${message}; once it is back, run codis-admin sentinel resync`);
  }
  return views.every(({ state }) => state === 'ok');
}

/** A proxy that does not follow the sentinels would go on writing to a master that they have replaced. */
export async function confirmProxySentinels(
  context: DashboardContext,
  topology: Topology,
  proxy: Proxy,
): Promise<void> {
  const { remotes } = context;
  await remotes.retrying(async () => {
    const followed = (await remotes.proxy(proxy).stats()).sentinels?.servers ?? [];
    if (followed.toSorted().join() !== sentinelsOf(topology).toSorted().join())
      await pushSentinels(context, topology, proxy);
  });
}
