/** Lists strays. It takes no lock and writes nothing, and its memory does not grow with their number. */
import type { Context } from '../../clients/context.js';
import { readLiveTopology, survey } from '../../inspect/survey.js';
import type { Survey } from '../../inspect/survey.js';
import { describeSlots } from '../../model/change.js';
import { keyFields } from '../../model/keys.js';
import { queuedSlots, unfinishedSlots } from '../../model/moves.js';
import { sum } from '../../model/quantities.js';
import type { Stray, StrayCounts, StrayReport, StrayState, StrayTally } from '../../model/reports.js';
import { formatSlots, slotOfKey } from '../../model/slots.js';
import type { Topology } from '../../model/topology.js';
import type { Cluster } from '../../product/cluster.js';
import { inspectLock } from '../../product/lock.js';
import { readProxyTable } from '../../routing/proxy-tables.js';
import { findStrayServers, StrayComparer, visitStrays } from './find.js';
import type { SlotSet, StrayScope, StrayServer } from './find.js';

export interface StrayRequest extends StrayScope {
  /** The most keys to list for each state. */
  readonly limit: number;
}

/** The states that need an operator's decision come first. */
const STATE_ORDER: readonly StrayState[] = ['conflicting', 'absent', 'equal'];

export async function listStrays(cluster: Cluster, request: StrayRequest): Promise<StrayReport> {
  const topology = await readLiveTopology(cluster);
  const found = await findStrayServers(cluster, topology, request, await slotsBeingMoved(cluster, topology));
  await warnOfRoutedStrays(cluster, topology, found.answers);
  return describeStrays(cluster, topology, found, request.limit);
}

/** The unfinished slots that a dashboard or a live run may be at work on. */
export async function slotsBeingMoved(cluster: Cluster, topology: Topology): Promise<number[]> {
  const unfinished = unfinishedSlots(topology).map(({ slot }) => slot);
  if (unfinished.length === 0) return [];
  const store = await (await cluster.backend()).findStore();
  if (store === undefined) return unfinished;
  const owner = await inspectLock(store, topology.product, cluster.settings.timeoutMs);
  if (owner === undefined || owner.alive === false) return [];
  const copier = owner.kind === 'dashboard' ? await store.readJournalLock(topology.product) : owner;
  return copier === undefined || copier.alive === false ? queuedSlots(topology) : unfinished;
}

export async function describeStrays(
  context: Context,
  topology: Topology,
  found: Survey<StrayServer>,
  limit: number,
): Promise<StrayReport> {
  const named: Record<StrayState, Stray[]> = { absent: [], equal: [], conflicting: [] };
  const tallyServer = async (server: StrayServer): Promise<StrayTally[]> => {
    const { group, address, slotSets } = server;
    const counts = new Map(
      slotSets.map((slotSet): [SlotSet, StrayCounts] => [slotSet, { absent: 0, equal: 0, conflicting: 0 }]),
    );
    const comparer = new StrayComparer(context, topology);
    await visitStrays(context, server, async (slotSet, database, keys) => {
      const byState = await comparer.classify(group, slotSet, database, keys);
      for (const state of STATE_ORDER) {
        (counts.get(slotSet) as StrayCounts)[state] += byState[state].length;
        for (const key of byState[state].slice(0, limit - named[state].length)) {
          named[state].push({
            ...keyFields(key),
            state,
            database,
            slot: slotOfKey(key),
            group,
            owner: ownerOf(slotSet),
          });
        }
      }
    }).finally(() => comparer.close());
    return [...counts]
      .filter(([, byState]) => STATE_ORDER.some((state) => byState[state] > 0))
      .map(([slotSet, byState]) => ({
        group,
        server: address,
        owner: ownerOf(slotSet),
        slots: formatSlots(slotSet.slots),
        ...byState,
      }));
  };
  const { answers, unanswered } = await survey(context, found.answers, tallyServer);
  const groups = answers.flat();
  const totalOf = (state: StrayState): number => sum(groups.map((tally) => tally[state]));
  return {
    total: sum(STATE_ORDER.map(totalOf)),
    absent: totalOf('absent'),
    equal: totalOf('equal'),
    conflicting: totalOf('conflicting'),
    strays: STATE_ORDER.flatMap((state) => named[state].sort((a, b) => a.group - b.group || a.slot - b.slot)),
    groups,
    unanswered: [...found.unanswered, ...unanswered],
  };
}

function ownerOf({ owners }: SlotSet): number | null {
  return owners.at(-1) ?? null;
}

/** Clients do see such keys, and the deletion guard will refuse to touch them. */
async function warnOfRoutedStrays(
  { remotes, report }: Context,
  topology: Topology,
  servers: readonly StrayServer[],
): Promise<void> {
  if (servers.length === 0) return;
  const tables = await Promise.allSettled(topology.proxies.map((proxy) => readProxyTable(remotes, topology, proxy)));
  for (const { proxy, routes } of tables.flatMap((table) => (table.status === 'fulfilled' ? [table.value] : []))) {
    for (const { address, slotSets } of servers) {
      const routed = slotSets.flatMap(({ slots }) => slots).filter((slot) => routes[slot]?.backend_addr === address);
      if (routed.length === 0) continue;
      const sending = `proxy ${proxy.admin_addr} sends ${describeSlots(routed)} to ${address}`;
      report.warn(`${sending}, so the metadata may be what is wrong: see codis-admin config rebuild --dry-run`);
    }
  }
}
