/** Plans a cluster file, or the rest of a saved plan, with what only the running proxies can tell. */
import { readProxyModel } from '../clients/proxy.js';
import type { Change } from '../model/change.js';
import { hasCode, refused } from '../model/errors.js';
import { unfinishedSlots } from '../model/moves.js';
import { ALL_SLOTS } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import type { Proxy, Topology } from '../model/topology.js';
import { finishAdding, planDifference } from '../plan/difference.js';
import type { ProxyDifference } from '../plan/difference.js';
import type { ClusterFile } from '../plan/formats/cluster-file.js';
import type { SavedPlan } from '../plan/formats/saved-plan.js';
import {
  describeAuthors,
  describeDifferences,
  describeTopology,
  remainingChanges,
  toSavedPlan,
} from '../plan/replay.js';
import type { Cluster } from '../product/cluster.js';
import type { Outcome } from './edit.js';
import { planProxyAdd, planResyncs } from './proxy.js';

export async function planFile(
  cluster: Cluster,
  topology: Topology,
  request: { readonly file: ClusterFile; readonly exists: boolean; readonly prune: boolean },
): Promise<Change[]> {
  const proxies = await compareProxies(cluster, topology, request.file.proxies, request.prune);
  const { changes, warnings } = planDifference(topology, { ...request, proxies });
  for (const warning of warnings) cluster.report.warn(warning);
  // A dashboard alone has nowhere to keep the marks, so they would be a difference for ever.
  return changes.filter(({ kind }) => kind !== 'set-drained' || cluster.store !== undefined);
}

export async function savePlan(cluster: Cluster, { before, changes, otherRun }: Outcome): Promise<SavedPlan> {
  const origin = { savedAt: new Date().toISOString(), otherRun: otherRun ?? null, facts: describeTopology(before) };
  return { ...toSavedPlan(await withoutAddedProxies(cluster, before, changes), changes), origin };
}

/** Refuses unless the cluster is where the plan started, or somewhere on its way. */
export async function planSaved(
  cluster: Cluster,
  topology: Topology,
  { saved, exists }: { readonly saved: SavedPlan; readonly exists: boolean },
): Promise<Change[]> {
  async function stillNeeded(change: Change): Promise<Change[]> {
    switch (change.kind) {
      case 'create-product':
        return exists ? [] : [change];
      case 'sync-server':
        return finishAdding(topology, change.server);
      case 'add-proxy':
        return planProxyAdd(cluster, topology, change.address);
      case 'resync-proxy':
        return planResyncs(cluster, topology, ALL_SLOTS, withToken(topology, change.token));
      case 'resync-sentinels':
        return topology.sentinels.out_of_sync ? [change] : [];
      default:
        return [change];
    }
  }
  const remaining = await remainingUnlessStale(cluster, topology, saved);
  const changes = (await allEnded(remaining.map(stillNeeded))).flat();
  // A killed run may have stored its last change and not pushed it.
  return changes.length > 0 ? changes : planResyncs(cluster, topology, ALL_SLOTS);
}

async function remainingUnlessStale(cluster: Cluster, topology: Topology, saved: SavedPlan): Promise<Change[]> {
  const { origin } = saved;
  let remaining: Change[];
  try {
    remaining = remainingChanges(await withoutAddedProxies(cluster, topology, saved.changes), saved);
  } catch (error) {
    if (!hasCode(error, 'plan-stale') || origin === undefined) throw error;
    const history = (await (await cluster.records())?.readHistory().catch(() => undefined)) ?? [];
    const authors = describeAuthors(history, origin.savedAt);
    const who = authors.length > 0 ? authors : ['the history does not say who changed it'];
    const causes = [...describeDifferences(origin.facts, topology), ...who];
    throw refused(error.code, `${error.message}: ${causes.join('; ')}`, { hint: error.hint });
  }
  // The plan's fingerprints take the other run's move as done, so they cannot show that the plan would undo it.
  if (!origin?.otherRun || remaining.length === 0) return remaining;
  throw refused(
    'plan-stale',
    `the plan was saved while another run was under way, and may undo it: ${origin.otherRun}`,
    {
      hint: 'once that has ended, save and review a new one: codis-admin plan FILE --out PLAN',
    },
  );
}

async function compareProxies(
  cluster: Cluster,
  topology: Topology,
  listed: readonly string[] | undefined,
  prune: boolean,
): Promise<ProxyDifference> {
  const running = await allEnded(
    (listed ?? []).map(async (address) => ({ address, ...(await ask(cluster, address)) })),
  );
  const repairs: Change[] = [];
  const additions: Change[] = [];
  const replaced = new Set<Proxy>();
  for (const proxy of new Map(running.map((each) => [each.token, each])).values()) {
    const record = topology.proxies.find((each) => isRecordOf(each, proxy));
    if (record === undefined) additions.push({ kind: 'add-proxy', address: proxy.address });
    else if (record.token !== proxy.token || record.start_time !== proxy.start_time) {
      repairs.push({ kind: 'add-proxy', address: proxy.admin_addr });
      replaced.add(record);
    }
  }
  const unlisted = topology.proxies.filter((record) => listed && !running.some((proxy) => isRecordOf(record, proxy)));
  const staying = topology.proxies.filter((record) => !replaced.has(record) && !(prune && unlisted.includes(record)));
  // Finishing a move brings every proxy online, and pushes the routes that the move left behind.
  if (unfinishedSlots(topology).length === 0) {
    repairs.push(...(await planResyncs(cluster, topology, ALL_SLOTS, staying)));
  }
  return { repairs, additions, unlisted };
}

/** A plan cannot foretell the record of a proxy that it adds, so its fingerprints leave that proxy out. */
async function withoutAddedProxies(
  cluster: Cluster,
  topology: Topology,
  changes: readonly Change[],
): Promise<Topology> {
  const added = await allEnded(
    changes.flatMap((change) => (change.kind === 'add-proxy' ? [ask(cluster, change.address)] : [])),
  );
  return { ...topology, proxies: topology.proxies.filter((record) => !added.some((each) => isRecordOf(record, each))) };
}

function ask({ settings }: Cluster, address: string): Promise<Proxy> {
  return readProxyModel(address, settings.timeoutMs);
}

function isRecordOf(record: Proxy, running: Proxy): boolean {
  return record.token === running.token || record.admin_addr === running.admin_addr;
}

function withToken({ proxies }: Topology, token: string): Proxy[] {
  return proxies.filter((proxy) => proxy.token === token);
}
