/** What would stop the switch, though not the copy. */
import type { Context } from '../../clients/context.js';
import { RedisConnection } from '../../clients/redis.js';
import { deleteOwnKeys } from '../../deletion/target-copies.js';
import { sameAddress } from '../../model/address.js';
import { describeSlots } from '../../model/change.js';
import type { CutoverFinding } from '../../model/cutover.js';
import { hasCode } from '../../model/errors.js';
import { shellWord } from '../../model/shell.js';
import { ALL_SLOTS } from '../../model/slots.js';
import { findServer } from '../../model/topology.js';
import type { Proxy, Topology } from '../../model/topology.js';
import type { Cluster } from '../../product/cluster.js';
import { describeOwner, inspectLock } from '../../product/lock.js';
import type { SourceGroup } from '../../product/sources.js';
import { readProxyTable } from '../../routing/proxy-tables.js';
import { asProblem, problem } from '../../sync/findings.js';
import type { Endpoints } from '../../sync/sides.js';
import { PROBE_LIFETIME_MS, withProbeKeys } from '../../target/probe-keys.js';

/** A dashboard caches the slots, and would write them and push them back. */
export async function checkDashboard({ store, settings }: Cluster, product: string): Promise<CutoverFinding[]> {
  const owner = store && (await inspectLock(store, product, settings.timeoutMs));
  if (store !== undefined && owner?.kind !== 'dashboard') return [];
  const holder = owner ? describeOwner(owner) : `the dashboard at ${settings.dashboard}`;
  const hint = owner?.alive === false ? 'if it is gone: codis-admin lock remove' : 'stop the dashboard first';
  return [
    problem(
      'dashboard-running',
      `the routes can be switched only with no dashboard, and the product is locked by ${holder}`,
      hint,
    ),
  ];
}

/** A proxy that is not held, or that sends writes elsewhere, would acknowledge writes that never reach the target. */
export async function checkProxies(
  { remotes, store }: Cluster,
  topology: Topology,
  sources: readonly SourceGroup[],
): Promise<CutoverFinding[]> {
  const masters = new Map(sources.flatMap(({ master, slots }) => slots.map((slot) => [slot, master])));
  const check = async (proxy: Proxy): Promise<CutoverFinding[]> => {
    const { stats, routes } = await readProxyTable(remotes, topology, proxy);
    const stale = ALL_SLOTS.filter(
      (slot) => routes[slot]?.backend_addr !== masters.get(slot) || routes[slot]?.migrate_from,
    );
    if (!stats.online || stale.length === 0) return [];
    const message = `proxy ${proxy.admin_addr} does not route ${describeSlots(stale)} as the metadata says`;
    return [problem('proxy-stale', message, 'codis-admin check')];
  };
  const unreachable = ({ admin_addr }: Proxy, error: unknown): CutoverFinding[] => {
    const hint = `start it; if it is gone for good: codis-admin proxy remove ${shellWord(admin_addr)} --force`;
    return [{ ...asProblem(error), ...(hasCode(error, 'proxy-unreachable') && { hint }) }];
  };
  const [unregistered, findings] = await Promise.all([
    checkRegistration({ store }, topology),
    Promise.all(topology.proxies.map((proxy) => check(proxy).catch((error: unknown) => unreachable(proxy, error)))),
  ]);
  return [...findings.flat(), ...unregistered];
}

export async function checkRegistration(
  { store }: Pick<Cluster, 'store'>,
  topology: Topology,
): Promise<CutoverFinding[]> {
  return ((await store?.readJodis(topology.product)) ?? [])
    .filter(({ token }) => !topology.proxies.some((proxy) => proxy.token === token))
    .map(({ adminAddress }) =>
      problem(
        'proxy-unregistered',
        `proxy ${adminAddress} serves clients but is not registered, so it cannot be held`,
        `stop it, or: codis-admin proxy add ${shellWord(adminAddress)}`,
      ),
    );
}

/** Does as a proxy will: logs in with the product's password, and writes. The keys must turn up on the target. */
export async function checkForward(
  { settings }: Context,
  topology: Topology,
  endpoints: Endpoints,
  address: string,
): Promise<CutoverFinding[]> {
  const { target, databases } = endpoints;
  const unusable = (reason: string): CutoverFinding[] => [
    problem(
      'forward-unusable',
      `the proxies cannot forward to ${address}: ${reason}`,
      "give a single server or a cluster-aware proxy, with no TLS, that takes the product's password",
    ),
  ];
  if (findServer(topology, address) || topology.proxies.some(({ proxy_addr }) => sameAddress(proxy_addr, address))) {
    return unusable('it belongs to this product');
  }
  if (new Set(target.owners).size > 1 && target.addresses.some((node) => sameAddress(node, address))) {
    return unusable('it is one node of the cluster, and would answer MOVED');
  }
  const database = databases.only ?? 0;
  let connection: RedisConnection | undefined;
  try {
    const forward = (connection = await RedisConnection.open(address, {
      auth: settings.auth,
      timeoutMs: settings.timeoutMs,
    }));
    return await withProbeKeys(target, databases.onTarget(database), async (keys) => {
      await Promise.all(keys.map((key) => forward.callIn(database, ['SET', key, '', 'PX', PROBE_LIFETIME_MS])));
      const found = await target.call(
        databases.onTarget(database),
        keys.map((key) => ['EXISTS', key]),
      );
      if (found.every((reply) => reply === 1)) return [];
      await deleteOwnKeys(
        {
          hasUnlink: false,
          call: (commands) => Promise.all(commands.map((command) => forward.callIn(database, command))),
        },
        keys,
      );
      return unusable(`what is written there does not reach ${target.name}`);
    });
  } catch (error) {
    return unusable(asProblem(error).message);
  } finally {
    connection?.close();
  }
}
