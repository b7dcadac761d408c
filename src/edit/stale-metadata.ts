/**
 * The check before a push. The proxies can be right and the metadata stale, as after a restore, and a push then hides
 * keys.
 */
import { STALE_METADATA_HINT } from '../health/findings/proxies.js';
import { divergedWrites, slotsWithStaleMetadata } from '../health/route-drift.js';
import { describeSlots } from '../model/change.js';
import { refuseIfReopened } from '../model/cutover.js';
import { refused } from '../model/errors.js';
import { routeFor, sameWrites } from '../model/routes.js';
import { ALL_SLOTS } from '../model/slots.js';
import type { Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { findFailovers, withFailovers } from '../routing/failovers.js';
import { readResponsiveTables } from '../routing/proxy-tables.js';
import type { ProxyTable } from '../routing/proxy-tables.js';

export interface Push {
  /** The slots to check; all by default. */
  readonly slots?: readonly number[];
  /** Servers that the push is meant to take writes from. */
  readonly replaced?: readonly string[];
  /** Warn instead of refusing. */
  readonly force?: boolean;
  /** The proxies' tables, if already read. */
  readonly tables?: readonly ProxyTable[];
}

/** Refuses if every proxy agrees against the metadata about slots that hold keys. If only some do, it warns. */
export async function refuseHidingKeys(cluster: Cluster, recorded: Topology, push: Push = {}): Promise<void> {
  const { slots = ALL_SLOTS, replaced = [], force = false } = push;
  const tables = push.tables ?? (await readResponsiveTables(cluster.remotes, recorded));
  refuseIfReopened(recorded, tables);
  const isElsewhere = (topology: Topology): boolean =>
    tables.some(({ proxy, routes }) =>
      slots.some((id) => {
        const route = routes[id];
        if (route?.backend_addr === undefined || route.locked || replaced.includes(route.backend_addr)) return false;
        return !sameWrites(routeFor(topology, id, proxy), route);
      }),
    );
  if (!isElsewhere(recorded)) return;
  if (!isElsewhere(withFailovers(recorded, await findFailovers(cluster.remotes, recorded)))) return;

  const { observeOnce } = await import('../health/observer.js');
  const seen = await observeOnce(cluster, { keys: 'misrouted', locked: recorded });
  const [pushed, stale] = [new Set(slots), slotsWithStaleMetadata(seen)];
  for (const proxy of seen.proxies) {
    for (const [server, diverged] of divergedWrites(seen, proxy)) {
      const hidden = diverged.filter((slot) => pushed.has(slot) && !replaced.includes(server));
      if (hidden.length === 0) continue;
      const writes = `proxy ${proxy.proxy.admin_addr} writes ${describeSlots(hidden)} to ${server}, against the metadata`;
      if (force || !hidden.some((slot) => stale.has(slot))) {
        cluster.report.warn(`${writes}; a push hides the keys there, until: codis-admin key strays --return`);
        continue;
      }
      const message = `${writes}, and no proxy disagrees: the metadata may be stale, and a push would hide the keys there`;
      throw refused('metadata-stale', message, { hint: STALE_METADATA_HINT });
    }
  }
}
