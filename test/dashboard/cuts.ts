/** A product beside a dashboard whose sentinels are behind relays, so that a test can cut the calls to them. */
import { expect } from 'vitest';
import { addReplica, expectReplicating, infoOf, watchedMaster } from '../replication/support.js';
import { type Relay, type Server, startRelay, startSentinel, succeeded } from '../support/index.js';
import type { Chunk, Verdict } from '../support/relay.js';
import { type DashboardCluster, startBesideDashboard } from './support.js';

export interface Call extends Chunk {
  readonly sentinel: number;
  /** This tool starts each connection with a PING. A dashboard and a proxy do not. */
  readonly isOurs: boolean;
}

export interface Watched {
  readonly cluster: DashboardCluster;
  readonly master: Server;
  readonly replica: Server;
  readonly sentinels: readonly Server[];
  readonly relays: readonly Relay[];
  /** Judges each request to a sentinel. With no argument, all pass. */
  onCall(judge?: (call: Call) => Verdict | Promise<Verdict>): void;
}

export async function startWatched(groups = 1): Promise<Watched> {
  const cluster = await startBesideDashboard({ groups, proxies: 2, auth: 'test-password' });
  const replica = await addReplica(cluster, 'codis');
  const sentinels = await Promise.all([0, 1, 2].map(() => startSentinel()));
  let judge: Parameters<Watched['onCall']>[0];
  const relays = await Promise.all(
    sentinels.map(({ address }, sentinel) => {
      const ours = new Set<number>();
      return startRelay(address, (chunk) => {
        if (chunk.from === 'server') return 'pass';
        if (/\bping\b/i.test(chunk.text)) ours.add(chunk.connection);
        return judge?.({ ...chunk, sentinel, isOurs: ours.has(chunk.connection) });
      });
    }),
  );
  for (const { address } of relays) succeeded(await cluster.cli('sentinel', 'add', address));
  const stop = (): Promise<void> => Promise.all(sentinels.map((each) => each.kill())).then(cluster.stop);
  const onCall: Watched['onCall'] = (next) => void (judge = next);
  return { cluster: { ...cluster, stop }, master: cluster.servers[0]!, replica, sentinels, relays, onCall };
}

/** The servers, the dashboard, every proxy and every sentinel agree on the master of group 1. */
export async function expectOneMaster(
  { cluster, sentinels }: Pick<Watched, 'cluster' | 'sentinels'>,
  master: Server,
  replica: Server,
): Promise<void> {
  expect((await infoOf(master)).role).toBe('master');
  await expect.poll(async () => (await infoOf(replica)).master_link_status, { timeout: 20_000 }).toBe('up');
  await expectReplicating(replica, master);
  const [group] = (await cluster.stats()).group.models;
  expect([group.servers[0].server, group.promoting]).toEqual([master.address, {}]);
  for (const proxy of cluster.proxies) {
    const routes = (await proxy.routes()).map((route) => (route.locked ? 'locked' : route.backend_addr));
    expect([...new Set(routes)]).toEqual([master.address]);
  }
  for (const sentinel of sentinels) expect(await watchedMaster(sentinel, cluster)).toBe(master.address);
}
