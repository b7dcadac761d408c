/** Puts a cluster into states that commands pass through too quickly to look at. */
import { routeFor } from '../../src/model/routes.js';
import { type Topology, withGroup, withSlots } from '../../src/model/topology.js';
import { openStore } from '../../src/zk-store/index.js';
import { type Cluster, type Server, type ServerKind, startServer, waitFor } from '../support/index.js';

export const HALVES = { 1: '0-511', 2: '512-1023' };

export async function editMetadata(cluster: Cluster, edit: (topology: Topology) => Topology) {
  const store = openStore(cluster.coordinator, 30_000);
  const writer = await waitFor(() => store.tryLock(cluster.product));
  await writer.update(edit);
  await writer.release();
  await store.close();
}

/** Leaves a slot of group 1 `migrating` to group 2, with semi-async routes on the proxies. */
export async function splitSlot(cluster: Cluster, id: number) {
  await editMetadata(cluster, (topology) =>
    withSlots(topology, [id], (slot) => ({ ...slot, action: { index: 1, state: 'migrating', target_id: 2 } })),
  );
  const topology = await cluster.topology();
  for (const proxy of cluster.proxies) {
    await proxy.put('fillslots', [routeFor(topology, id, topology.proxies[0], { method: 'semi-async' })]);
  }
}

export async function addReplica(cluster: Cluster, kind: ServerKind, group: number): Promise<Server> {
  const replica = await startServer(kind, { password: cluster.auth });
  await replica.client().slaveof('127.0.0.1', cluster.servers[group - 1].port);
  await waitFor(async () => (await replica.client().info('replication')).includes('master_link_status:up'));
  const member = { server: replica.address, datacenter: '', action: {}, replica_group: false };
  await editMetadata(cluster, (topology) =>
    withGroup(topology, group, (old) => ({ ...old, servers: [...old.servers, member] })),
  );
  return replica;
}

export function times<T>(count: number, make: (index: number) => T): T[] {
  return Array.from({ length: count }, (_, index) => make(index));
}
