/** Lists strays. It takes no lock and writes nothing, and its memory does not grow with their number. */
import type { Context } from '../../clients/context.js';
import type { Cluster } from '../../edit/cluster.js';
import { inspectLock } from '../../edit/lock/take.js';
import { readLiveTopology, survey } from '../../inspect/survey.js';
import type { Scope, Survey } from '../../inspect/survey.js';
import { describeSlots } from '../../model/change.js';
import { keyFields } from '../../model/key-name.js';
import { queuedSlots, unfinishedSlots } from '../../model/moves.js';
import { sum } from '../../model/quantities.js';
import { formatSlots, slotOfKey } from '../../model/slots.js';
import type { Stray, StrayCounts, StrayReport, StrayState, StrayTally } from '../../model/strays.js';
import type { Topology } from '../../model/topology.js';
import { readProxyTable } from '../../routing/proxy-tables.js';
import { StrayEnds } from './ends.js';
import { findStrayServers, visitStrays } from './lots.js';
import type { Lot, StrayServer } from './lots.js';

export interface StrayRequest extends Scope {
  /** Most keys to name of each state. */
  readonly limit: number;
}

/** Those that need a person come first. */
const STATES: readonly StrayState[] = ['conflicting', 'absent', 'equal'];

export async function listStrays(cluster: Cluster, request: StrayRequest): Promise<StrayReport> {
  const topology = await readLiveTopology(cluster);
  const found = await findStrayServers(cluster, topology, request, await slotsInMotion(cluster, topology));
  await warnOfRoutedStrays(cluster, topology, found.answers);
  return describeStrays(cluster, topology, found, request.limit);
}

/** The unfinished slots that a dashboard or a live run may be at work on. */
export async function slotsInMotion(cluster: Cluster, topology: Topology): Promise<number[]> {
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
    const { group, address, lots } = server;
    const counts = new Map(lots.map((lot): [Lot, StrayCounts] => [lot, { absent: 0, equal: 0, conflicting: 0 }]));
    const ends = new StrayEnds(context, topology);
    await visitStrays(context, server, async (lot, database, keys) => {
      const byState = await ends.classify(group, lot, database, keys);
      for (const state of STATES) {
        (counts.get(lot) as StrayCounts)[state] += byState[state].length;
        for (const key of byState[state].slice(0, limit - named[state].length)) {
          named[state].push({ ...keyFields(key), state, database, slot: slotOfKey(key), group, owner: ownerOf(lot) });
        }
      }
    }).finally(() => ends.close());
    return [...counts]
      .filter(([, byState]) => STATES.some((state) => byState[state] > 0))
      .map(([lot, byState]) => ({
        group,
        server: address,
        owner: ownerOf(lot),
        slots: formatSlots(lot.slots),
        ...byState,
      }));
  };
  const { answers, unanswered } = await survey(context, found.answers, tallyServer);
  const groups = answers.flat();
  const totalOf = (state: StrayState): number => sum(groups.map((tally) => tally[state]));
  return {
    total: sum(STATES.map(totalOf)),
    absent: totalOf('absent'),
    equal: totalOf('equal'),
    conflicting: totalOf('conflicting'),
    strays: STATES.flatMap((state) => named[state].sort((a, b) => a.group - b.group || a.slot - b.slot)),
    groups,
    unanswered: [...found.unanswered, ...unanswered],
  };
}

function ownerOf({ owners }: Lot): number | null {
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
    for (const { address, lots } of servers) {
      const routed = lots.flatMap(({ slots }) => slots).filter((slot) => routes[slot]?.backend_addr === address);
      if (routed.length === 0) continue;
      const sending = `proxy ${proxy.admin_addr} sends ${describeSlots(routed)} to ${address}`;
      report.warn(`${sending}, so the metadata may be what is wrong: see codis-admin config rebuild --dry-run`);
    }
  }
}
