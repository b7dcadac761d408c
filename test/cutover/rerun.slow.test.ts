/** What a run sends when an earlier one has copied nearly all of it. With SHOW_BYTES=1, prints the figures. */
import { afterEach, expect, it } from 'vitest';
import { addReplica } from '../replication/support.js';
import { type CliProcess, seededRandom, type Server, snapshot, stopAll, succeeded, waitFor } from '../support/index.js';
import { follow, startProduct } from './support.js';
import { copiedKeys, isMaster, startTargetCluster } from './targets.js';

afterEach(stopAll);

/** By a server's own counts, less what it exchanges with its replicas. */
async function bytesOf(servers: readonly Server[]): Promise<{ received: number; replied: number }> {
  const infos = (await Promise.all(servers.map((server) => server.client().info('stats')))).join();
  const total = (name: string) =>
    [...infos.matchAll(new RegExp(`total_net_${name}_bytes:(\\d+)`, 'g'))].reduce((all, [, n]) => all + Number(n), 0);
  return { received: total('input') - total('repl_input'), replied: total('output') - total('repl_output') };
}

it('sends under a fifth of the bytes after a kill, and after a failover on either side', async () => {
  const [cluster, target] = await Promise.all([startProduct(), startTargetCluster()]);
  const replica = await addReplica(cluster, 'codis', 1);
  const codis = cluster.proxies[0]!.client();
  const random = seededRandom(1);
  const text = (bytes: number) => Buffer.from(Array.from({ length: bytes / 2 }, () => random(256))).toString('hex');
  const fields = (count: number) => Array.from({ length: count }, (_, n) => [`field:${n}`, text(100)]).flat();
  await codis.mset(Array.from({ length: 15_000 }, (_, n) => [`key:${n}`, text(100)]).flat());
  await Promise.all(Array.from({ length: 500 }, (_, n) => codis.hmset(`hash:${n}`, fields(10))));
  await Promise.all(Array.from({ length: 500 }, (_, n) => codis.setex(`session:${n}`, 9000, text(1000))));
  await Promise.all([codis.hmset('big:hash', fields(20_000)), codis.set('big:string', text(2_000_000))]);
  await codis.sadd(
    'big:set',
    Array.from({ length: 20_000 }, () => text(20)),
  );

  let changes = 0;
  const changeLittle = async () => {
    for (let n = 0; n < 50; n++) await codis.set(`key:${changes++}`, 'changed');
    await Promise.all([codis.hset('big:hash', 'field:7', changes), codis.setrange('big:string', 1000, changes)]);
    await Promise.all([codis.del(`hash:${changes}`), codis.hdel('big:hash', `field:${changes}`)]);
  };
  const measure = async (name: string, work: () => Promise<unknown>) => {
    const before = await bytesOf(target.nodes);
    await work();
    const after = await bytesOf(target.nodes);
    const bytes = { received: after.received - before.received, replied: after.replied - before.replied };
    if (process.env.SHOW_BYTES) process.stdout.write(`${name}: ${JSON.stringify(bytes)}\n`);
    return bytes;
  };
  let run!: CliProcess;
  let masters = cluster.servers.slice(0, 2);
  const first = await measure('the first run', async () => (run = await follow(cluster, target.url)));
  const expectLittleSent = async (name: string, work: () => Promise<unknown>) => {
    const bytes = await measure(name, work);
    expect.soft(bytes.received / first.received, name).toBeLessThan(0.2);
    const originals = [...(await snapshot(masters))].filter(([name]) => !name.includes('/codis-admin:'));
    expect(await copiedKeys(target)).toEqual(new Map(originals));
    return bytes;
  };

  run.kill('SIGKILL');
  await run.done;
  await changeLittle();
  await expectLittleSent('after a kill', async () => (run = await follow(cluster, target.url)));

  masters = [replica, cluster.servers[1]!];
  const { received, replied } = await expectLittleSent('after a failover on Codis', async () => {
    succeeded(await cluster.cli('server', 'promote', replica.address, '--yes'));
    await run.waitForStderr(/trying again/);
    await codis.set('promoted', 1);
    const isVerified = async () => (await cluster.cli('move', 'status', '--json')).json.detail.verified;
    await waitFor(() => target.client().exists('promoted'));
    await waitFor(isVerified);
  });

  // No big key differed, so none was read either.
  expect((received + replied) / (first.received + first.replied)).toBeLessThan(0.2);

  run.kill('SIGINT');
  await run.done;
  await changeLittle();
  await target.nodes[3]!.client().call('CLUSTER', 'FAILOVER');
  await waitFor(async () => (await isMaster(target.nodes[3]!)) && !(await isMaster(target.nodes[0]!)));
  await expectLittleSent('after a failover of the target', () => follow(cluster, target.url));
});
