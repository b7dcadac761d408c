/** Observations built by hand, for what loopback servers cannot show. */
import { withOwner } from '../../src/model/moves.js';
import type { Observation, ServerFacts } from '../../src/model/observation.js';
import { type Route, routeFor, sameRoute } from '../../src/model/routes.js';
import { ALL_SLOTS } from '../../src/model/slots.js';
import { emptyTopology, type Proxy, type Topology } from '../../src/model/topology.js';

export const masterName = (group: number) => `redis${group}.example:6379`;
export const replicaName = (group: number) => `redis${group}b.example:6379`;

export const PROXY: Proxy = {
  id: 1,
  token: 'abc',
  start_time: '',
  admin_addr: 'proxy1.example:11080',
  proxy_addr: 'proxy1.example:19000',
  product_name: 'orders',
  hostname: '',
  datacenter: '',
};

/** Groups of a master and a replica, with the slots split evenly, behind one proxy. */
export function evenTopology(groups: number): Topology {
  const ids = Array.from({ length: groups }, (_, index) => index + 1);
  const member = (server: string) => ({ server, datacenter: '', action: {}, replica_group: false });
  const topology: Topology = {
    ...emptyTopology('orders'),
    groups: ids.map((id) => ({
      id,
      servers: [member(masterName(id)), member(replicaName(id))],
      promoting: {},
      out_of_sync: false,
    })),
    proxies: [PROXY],
  };
  const slotsOf = (id: number) => ALL_SLOTS.filter((slot) => Math.floor((slot * groups) / 1024) + 1 === id);
  return ids.reduce((result, id) => withOwner(result, slotsOf(id), id), topology);
}

interface Faults extends Omit<Partial<Observation>, 'servers'> {
  readonly servers?: Record<string, Partial<ServerFacts> | 'unreachable'>;
  /** In place of the right ones, on every proxy. */
  readonly routes?: readonly Route[];
}

/** Everything agrees with the topology, but for the faults. */
export function observed(topology: Topology, { servers = {}, routes = [], ...rest }: Faults = {}): Observation {
  const answers = topology.groups.flatMap((group) =>
    group.servers.map(({ server }, index) => {
      const fault = servers[server];
      if (fault === 'unreachable')
        return [server, { state: 'unreachable', error: `server ${server} is unreachable` }] as const;
      const facts: ServerFacts = {
        flavour: 'codis',
        software: 'codis-server 3.2.11',
        canLoadMaster: true,
        skippedWrites: false,
        runId: server,
        loading: false,
        keys: 1000 * group.id,
        usedMemory: 2 ** 24 * group.id,
        maxMemory: 2 ** 34,
        opsPerSecond: 100,
        evictedKeys: 0,
        offset: index === 0 ? 5000 : 4000,
        upstream: index === 0 ? undefined : { master: group.servers[0]!.server, link: 'up' },
      };
      return [server, { ...facts, ...fault, state: 'up' }] as const;
    }),
  );
  const proxies = topology.proxies.map((proxy) => ({
    proxy,
    state: 'up' as const,
    online: true,
    clients: 3,
    opsPerSecond: 100,
    sentinels: topology.sentinels.servers ?? [],
    routes: ALL_SLOTS.map((id) => routes.find((route) => route.id === id) ?? routeFor(topology, id, proxy)),
    stale: routes.filter((route) => !sameRoute(routeFor(topology, route.id, proxy), route, false)).map(({ id }) => id),
  }));
  return {
    via: 'coordinator',
    at: new Date(0),
    recorded: topology,
    topology,
    changing: new Set(),
    lock: undefined,
    holderStalled: false,
    runs: [],
    jodis: [],
    servers: new Map<string, any>(answers),
    proxies,
    sentinels: [],
    deep: false,
    keyCounts: new Map(),
    ...rest,
  };
}
