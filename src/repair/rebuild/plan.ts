/** Works out a product's metadata from the proxies and servers that still run, and from what is left of the old. */
import { isDeepStrictEqual } from 'node:util';
import type { Context } from '../../clients/context.js';
import { refuseDashboard } from '../../edit/checks/restore.js';
import type { Cluster } from '../../edit/cluster.js';
import type { Change } from '../../model/change.js';
import { refuseIfCutOver } from '../../model/cutover.js';
import type { Dump } from '../../model/dump.js';
import { refused, usage } from '../../model/errors.js';
import type { SlotDecision } from '../../model/rebuild.js';
import { toSentinels } from '../../model/records.js';
import { ALL_SLOTS } from '../../model/slots.js';
import { findServer } from '../../model/topology.js';
import type { Topology } from '../../model/topology.js';
import { rebuildSlots } from '../../plan/rebuild-slots.js';
import type { Claim } from '../../plan/rebuild-slots.js';
import { findFailovers, withFailovers } from '../../routing/failovers.js';
import { staleSlots } from '../../routing/proxy-tables.js';
import type { ProxyTable } from '../../routing/proxy-tables.js';
import { findGroups } from './groups.js';
import type { FoundGroups } from './groups.js';
import { askGroups } from './keys.js';
import { findProxies, servesNothing } from './proxies.js';

export interface RebuildRequest {
  /** Admin addresses. */
  readonly proxies: readonly string[];
  readonly servers: readonly string[];
  /** Go on although the product seems to have been cut over. */
  readonly force: boolean;
}

export interface Rebuild {
  readonly changes: Change[];
  readonly decisions: SlotDecision[];
}

export async function planRebuild(
  cluster: Cluster,
  { stored, exists }: { stored: Topology; exists: boolean },
  request: RebuildRequest,
): Promise<Rebuild> {
  const { product } = stored;
  refuseDashboard((await cluster.backend()).via, product);
  refuseIfCutOver(stored, 'rebuild the metadata');
  const { proxies, tables } = await findProxies(cluster, stored, request.proxies);
  const online = tables.filter(({ stats }) => stats.online);
  const found = await findGroups(cluster, stored, online, request.servers);
  if (found.members.size === 0) {
    throw usage('usage', `no proxy has routes for product ${product}, and no server is known`, {
      hint: 'name a running proxy with --proxy ADDR, or each master with --server ADDR',
    });
  }
  if (!exists || stored.corrupt.length > 0) checkNotCutOver(cluster, online, request);
  if (tables.length === 0) {
    cluster.report.warn('no proxy was asked: register each with codis-admin proxy add before any slot moves');
  }

  const { groups } = found;
  const sentinels = sentinelsOf(stored, online);
  const drained = stored.journal.drained.filter((id) => groups.some((group) => group.id === id));
  const evidence = { claims: claimsOf(online, found), ...(await askGroups(cluster, found.members)) };
  const base = { ...stored, groups, proxies, sentinels, journal: { ...stored.journal, drained } };
  const { topology, decisions } = rebuildSlots(base, evidence);
  warnOfDroppedServers(cluster, stored, topology);

  const dump = dumpOf(topology);
  const isStored = exists && stored.corrupt.length === 0 && isDeepStrictEqual(dump, dumpOf(stored));
  const asRouted = withFailovers(topology, await findFailovers(cluster.remotes, topology));
  const behind = tables.filter((table) => !table.stats.online || staleSlots(asRouted, table).length > 0);
  return {
    changes: [
      ...(isStored ? [] : [{ kind: 'rebuild-metadata', product, dump } as const]),
      ...behind.map(({ proxy }): Change => ({ kind: 'resync-proxy', address: proxy.admin_addr, token: proxy.token })),
    ],
    decisions,
  };
}

function dumpOf({ slots, groups, proxies, sentinels, journal }: Topology): Dump {
  return { slots, groups, proxies, sentinels, journal, siblings: {} };
}

/** Only the journal records a cutover. With that lost, the proxies' tables are its one trace. */
function checkNotCutOver({ report }: Context, online: readonly ProxyTable[], { force, servers }: RebuildRequest): void {
  const stale = 'the servers hold old data, which this reopens';
  if (online.length === 0)
    return report.warn(`servers cannot tell whether the product was cut over; if it was, ${stale}`);
  const closed = online.find(servesNothing);
  const backends = new Set(online.flatMap(({ routes }) => routes.map((route) => route.backend_addr)));
  if (closed === undefined && backends.size === 1 && servers.length > 0) {
    report.warn("every slot goes to one server; if that is the target of a cutover, the other servers' keys are old");
  }
  if (closed === undefined) return;
  const message = `proxy ${closed.proxy.admin_addr} is online with every slot offline, as after a cutover; if there was one, ${stale}`;
  if (force) return report.warn(message);
  throw refused('cut-over', message, { hint: 'use the target of the cutover; if there was none, add --force' });
}

function sentinelsOf(stored: Topology, online: readonly ProxyTable[]): Topology['sentinels'] {
  const servers = [...new Set(online.flatMap(({ stats }) => stats.sentinels?.servers ?? []))];
  return servers.length === 0 ? stored.sentinels : toSentinels({ ...stored.sentinels, servers });
}

function claimsOf(online: readonly ProxyTable[], { groupAt }: FoundGroups): Claim[][] {
  return ALL_SLOTS.map((slot) =>
    online.flatMap(({ routes }) => {
      const { backend_addr = '', migrate_from = '', locked = false } = routes[slot] ?? {};
      const [group, from] = [groupAt.get(backend_addr), groupAt.get(migrate_from)];
      return group === undefined ? [] : [{ group, from: from === group ? undefined : from, locked }];
    }),
  );
}

function warnOfDroppedServers({ report }: Context, stored: Topology, rebuilt: Topology): void {
  for (const { id, servers } of stored.groups) {
    for (const { server } of servers.filter((member) => findServer(rebuilt, member.server) === undefined)) {
      report.warn(`${server} was in group ${id}, and is left out: it is not seen to replicate any group's master`);
    }
  }
}
