/** A transfer that the source gave up can still be in the network, and arrive after its key has moved and changed. */
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it } from 'vitest';
import { keyInSlot, startCluster, startRelay, startServer, succeeded } from '../support/index.js';
import type { Verdict } from '../support/relay.js';
import { beforeCommand, fillSlots, interruptAt, migrate, SEMI_ASYNC } from './moments.js';

const list = keyInSlot(5);

async function start(servers: 'codis' | 'redis') {
  // On stock servers it is large enough to go in parts.
  const items = Array.from({ length: 300 }, (_, index) => `${index}`.padEnd(servers === 'redis' ? 10_000 : 0));
  const cluster = await startCluster({ groups: 1, servers });
  const target = await startServer(servers);
  const relay = await startRelay(target.address);
  const client = cluster.proxies[0].client();
  succeeded(await cluster.cli('group', 'add', 2));
  succeeded(await cluster.cli('server', 'add', relay.address, '--group', 2));
  // A connection that the proxy has never used would pass for a transfer.
  succeeded(await migrate(cluster, '900'));
  await client.get(keyInSlot(900));
  await client.rpush(list, ...items);

  let delayed: number | undefined;
  return {
    cluster,
    target,
    relay,
    client,
    /** Holds back the next restore, with all that follows on its connection. */
    delayNextTransfer: (afterwards: (text: string) => Verdict = () => 'pass') =>
      relay.intercept(({ from, text, connection }) => {
        if (from === 'server') return 'pass';
        if (delayed !== undefined) return afterwards(text);
        if (!/RESTORE|RPUSH/i.test(text)) return 'pass';
        delayed = connection;
        return 'hold';
      }),
    async expectLaterWriteToSurvive() {
      expect(delayed).toBeDefined();
      await client.rpush(list, 'acknowledged');
      relay.release();
      await sleep(300);
      expect(await client.lrange(list, 0, -1)).toEqual([...items, 'acknowledged']);
      expect(await client.ttl(list)).toBe(-1);
    },
  };
}

describe('a transfer that arrives late overwrites nothing', () => {
  it('after an async batch was cancelled', async () => {
    const { cluster, delayNextTransfer, expectLaterWriteToSurvive } = await start('codis');
    beforeCommand(([name]) => name === 'SLOTSMGRTTAGONE-ASYNC', delayNextTransfer);
    succeeded(await migrate(cluster, '5', '--timeout', '2s', ...SEMI_ASYNC));
    await expectLaterWriteToSurvive();
  });

  it('after a key was sent again in sync', async () => {
    const { cluster, delayNextTransfer, expectLaterWriteToSurvive } = await start('codis');
    beforeCommand(([name]) => name === 'SLOTSMGRTTAGONE', delayNextTransfer);
    succeeded(await migrate(cluster, '5', '--method', 'sync'));
    await expectLaterWriteToSurvive();
  });

  it('after a client had its key sent again, and the move goes on', async () => {
    const { cluster, client, delayNextTransfer, expectLaterWriteToSurvive } = await start('codis');
    const others = await fillSlots(cluster, [6], 3);
    beforeCommand(
      ([name]) => name === 'SLOTSMGRTTAGONE',
      () => {
        delayNextTransfer();
        beforeCommand(
          (args) => String(args[0]).startsWith('SLOTSMGRT'),
          async () => {
            await client.llen(list);
            beforeCommand(
              (args) => args[0] === 'SLOTSMGRTTAGONE' && others.includes(String(args.at(-1))),
              () => client.append(others[0], '+'),
            );
          },
        );
      },
    );
    succeeded(await migrate(cluster, '5-6', '--method', 'sync', '--rate', 10));
    expect(await client.mget(others)).toEqual(['v+', 'v', 'v']);
    await expectLaterWriteToSurvive();
  });

  it.for(['semi-async', 'sync'])('after a %s move failed to close it, and was resumed', async (method) => {
    const { cluster, relay, expectLaterWriteToSurvive, delayNextTransfer } = await start('codis');
    beforeCommand(
      ([name]) => String(name).startsWith('SLOTSMGRTTAG'),
      () => delayNextTransfer((text) => (/KILL/i.test(text) ? 'cut' : 'pass')),
    );
    expect(await migrate(cluster, '5', '--method', method, '--timeout', '2s')).toMatchObject({ code: 1 });
    relay.intercept();
    succeeded(await migrate(cluster, '5'));
    await expectLaterWriteToSurvive();
  });

  it.for(['used', 'new'])("after an older release's MIGRATE on a %s connection timed out", async (age) => {
    const { cluster, relay, delayNextTransfer, expectLaterWriteToSurvive } = await start('redis');
    await interruptAt(cluster, 'RPUSH', '5');
    const [host, port] = relay.address.split(':');
    const send = () => cluster.servers[0].client().call('MIGRATE', host, port, list, 0, 2000, 'COPY', 'REPLACE');
    if (age === 'used') await send();
    delayNextTransfer();
    await expect(send()).rejects.toThrow(/IOERR/);
    succeeded(await migrate(cluster, '5', '--timeout', '2s'));
    await expectLaterWriteToSurvive();
  });

  it('after a part of a big list timed out, and the copy was begun again', async () => {
    const { cluster, delayNextTransfer, expectLaterWriteToSurvive } = await start('redis');
    beforeCommand(([name]) => name === 'RPUSH', delayNextTransfer);
    expect(succeeded(await migrate(cluster, '5', '--timeout', '2s')).stderr).toContain('starting the copy again');
    await expectLaterWriteToSurvive();
  });
});

it('a target without CLIENT gets a warning, and its move still resumes', async () => {
  const cluster = await startCluster({ groups: 2, servers: 'codis', serverArgs: ['--rename-command', 'CLIENT', ''] });
  const keys = await fillSlots(cluster, [5, 6], 2);
  await interruptAt(cluster, 'SLOTSMGRTTAGONE', '5-6', '--method', 'sync');
  const { stderr } = succeeded(await cluster.cli('slot-migrate', '--resume'));
  expect(stderr).toContain('has no CLIENT command');
  expect(await cluster.proxies[0].client().mget(keys)).toEqual(['v', 'v', 'v', 'v']);
});
