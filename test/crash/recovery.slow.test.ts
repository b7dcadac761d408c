/** Failures that need more than one fault at one effect. */
import { appendFileSync } from 'node:fs';
import { describe, expect, it } from 'vitest';
import { slotsOwnedBy } from '../../src/model/topology.js';
import { httpCall, startCluster, startEtcd, startRelay, startServer, succeeded } from '../support/index.js';
import { runScripted } from './faults.js';
import { crashHalfWay } from './matrix.js';
import { ABORT, RESUME, SLOTS, Stage } from './stage.js';

it('keeps what clients wrote on the source, when a lost `finished` reaches etcd after the unlock', async () => {
  const etcd = await startEtcd();
  const relay = await startRelay(etcd.address);
  const stage = await Stage.start('stock', { coordinator: { kind: 'etcd', address: relay.address } });
  let delayed: string | undefined;
  relay.intercept(({ from, text }) => {
    if (delayed !== undefined || from !== 'client' || !/slot-0002.*finished/s.test(text)) return 'pass';
    delayed = text;
    return 'cut';
  });
  let status: number | undefined;

  await stage.run(stage.move, {
    async afterPush(proxy, routes) {
      if (delayed === undefined || status !== undefined || proxy === 0 || !routes.some(({ id }) => id === 2)) return;
      await stage.clients.write([2]);
      const [path, form] = [delayed.split(' ')[1], delayed.split('\r\n\r\n')[1]];
      status = (await httpCall('PUT', etcd.address, `${path}?${form}`)).status;
    },
  });

  await stage.finishWith(stage.move);
  expect(status).toBe(412);
});

it('gives replica reads back, when the reply to the last write is lost', async () => {
  const stage = await Stage.start('codis sync');
  const replica = await startServer('codis');
  succeeded(await stage.cluster.cli('server', 'add', replica.address, '--group', 2));
  succeeded(await stage.cluster.cli('server', 'replica-reads', replica.address, 'on'));

  succeeded(await stage.run(stage.move, { fault: (effect) => effect === 'store 2=owned' && 'lost-reply' }));

  for (const proxy of stage.cluster.proxies)
    expect((await proxy.routes())[2]?.replica_groups).toEqual([[replica.address]]);
});

it('names the slots that stay locked when another writer changes one, and unlocks them on the next run', async () => {
  const stage = await Stage.start('stock', { coordinator: 'filesystem' });
  const { coordinator, product } = stage.cluster;

  const result = await stage.run(stage.move, {
    afterPush: async () => appendFileSync(`${coordinator.address}/data/codis3/${product}/slots/slot-0000`, '\n'),
  });

  expect(result).toMatchObject({ code: 1, stderr: expect.stringContaining('the proxies hold 2 slots (0-1) locked') });
  await stage.finishWith(stage.move);
});

describe('stock', async () => {
  const stage = await Stage.start('stock');

  it('fails an abort that wakes to find the move finished by another run', async () => {
    await crashHalfWay(stage);
    const woken = await runScripted(stage.cluster, stage.withFlags(ABORT), {
      fault: (_, index) => index === 0 && 'freeze',
      async whileFrozen() {
        await stage.lapseLock();
        succeeded(await stage.run(RESUME));
      },
    });
    await stage.expectAtRest(SLOTS.map(() => stage.target));
    expect(woken).toMatchObject({ code: 1, stderr: expect.stringContaining('another run has finished the move') });
  });

  it('unlocks the slots that a crashed slot-init had stored, when it is run again', async () => {
    const cluster = await startCluster({
      servers: 'redis',
      proxies: 2,
      coordinator: 'filesystem',
      assign: { 1: '0-1' },
    });
    const command = ['slot-init', '--slots', '0-1', '--group', 2];
    await runScripted(cluster, command, {
      nodeByNode: 'forwards',
      fault: (effect) => effect === 'store 1=owned' && 'crash',
    });
    expect(slotsOwnedBy(await cluster.topology(), 2)).toEqual([0]);

    succeeded(await cluster.cli(...command));

    for (const proxy of cluster.proxies) {
      const routes = (await proxy.routes()).slice(0, 2);
      expect(routes.map((route) => [route.backend_addr_group_id, route.locked])).toEqual([
        [2, undefined],
        [2, undefined],
      ]);
    }
  });
});
