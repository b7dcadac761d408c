import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect } from 'vitest';
import {
  type CliResult,
  type Cluster,
  type Server,
  type ServerKind,
  startSentinel,
  startServer,
  succeeded,
  tempDir,
} from '../support/index.js';

export async function infoOf(server: Server): Promise<Record<string, string>> {
  const text = await server.client().info();
  return Object.fromEntries([...text.matchAll(/^(\w+):(.*)$/gm)].map(([, name, value]) => [name, value]));
}

export async function addReplica(cluster: Cluster, kind: ServerKind, group = 1, ...flags: string[]): Promise<Server> {
  const replica = await startServer(kind, { password: cluster.auth });
  cluster.servers.push(replica);
  succeeded(await cluster.cli('server', 'add', replica.address, '--group', group, ...flags));
  return replica;
}

export async function addSentinels(cluster: Cluster, count: number, ...flags: string[]): Promise<Server[]> {
  const sentinels = await Promise.all(Array.from({ length: count }, () => startSentinel()));
  for (const { address } of sentinels) succeeded(await cluster.cli('sentinel', 'add', address, ...flags));
  return sentinels;
}

/** The `--config` flag for a dashboard.toml of these lines. */
export function configFlag(cluster: Cluster, ...lines: string[]): string[] {
  const file = join(tempDir(), 'dashboard.toml');
  const { kind, address } = cluster.coordinator;
  const head = [
    `coordinator_name = "${kind}"`,
    `coordinator_addr = "${address}"`,
    `product_name = "${cluster.product}"`,
  ];
  writeFileSync(file, [...head, ...lines].join('\n'));
  return ['--config', file];
}

export async function watchedMaster(sentinel: Server, cluster: Cluster, group = 1): Promise<string | undefined> {
  const reply = await sentinel.client().call('SENTINEL', 'get-master-addr-by-name', `${cluster.product}-${group}`);
  return (reply as string[] | null)?.join(':');
}

export async function groupOf(cluster: Cluster, id = 1) {
  return (await cluster.topology()).groups.find((group) => group.id === id)!;
}

export async function expectReplicating(replica: Server, master: Server): Promise<void> {
  expect(await infoOf(replica)).toMatchObject({ master_port: `${master.port}`, master_link_status: 'up' });
}

/** The group is at rest, and every proxy routes its slots, unlocked, to this writable master. */
export async function expectServing(cluster: Cluster, master: Server, id = 1): Promise<void> {
  const group = await groupOf(cluster, id);
  expect([group.servers[0]?.server, group.promoting, group.out_of_sync]).toEqual([master.address, {}, false]);
  expect((await infoOf(master)).role).toBe('master');
  for (const proxy of cluster.proxies) {
    const routes = (await proxy.routes()).filter((route) => route.backend_addr_group_id === id);
    expect(new Set(routes.map((route) => (route.locked ? 'locked' : route.backend_addr)))).toEqual(
      new Set([master.address]),
    );
  }
}

/** The exit code and error code of a command that was run with `--json`. */
export function failure({ code, json }: CliResult): [number | null, string | undefined] {
  return [code, json?.error?.code];
}

/** What a failover of group 1 leaves, with no election to wait for. The sentinel knows nothing of the old master. */
export async function failOver({ product }: Cluster, sentinel: Server, elected: Server): Promise<void> {
  await sentinel.client().call('SENTINEL', 'remove', `${product}-1`);
  await elected.client().slaveof('NO', 'ONE');
  await sentinel.client().call('SENTINEL', 'monitor', `${product}-1`, '127.0.0.1', elected.port, 2);
}
