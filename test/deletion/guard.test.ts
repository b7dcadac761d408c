/** Each question of the deletion guard, by itself: the movers ask some of them earlier too, which would hide a gap. */
import { afterEach, expect, test } from 'vitest';
import { permitDeletion } from '../../src/deletion/guard.js';
import { GroupReplicas } from '../../src/routing/replicas.js';
import { withOwner } from '../../src/model/moves.js';
import { Remotes } from '../../src/clients/remotes.js';
import { addReplica, addSentinels, failOver } from '../replication/support.js';
import { keyInSlot, onCleanup, startCluster, stopAll } from '../support/index.js';

const KEY = keyInSlot(5);

afterEach(stopAll);

/** Group 1 serves slot 5, and group 2 has a copy of its key. */
async function start({ withReplica = false } = {}) {
  const cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem', assign: { 1: '0-7' } });
  const [keeper, loser] = cluster.servers;
  const replica = withReplica ? await addReplica(cluster, 'redis', 1) : undefined;
  for (const server of [keeper, loser]) await server.client().set(KEY, 'v');
  const remotes = new Remotes({ auth: '' }, 30_000);
  onCleanup(() => remotes.close());
  const context = async (edit = (topology) => topology, timeoutMs = 30_000): Promise<any> => ({
    ...{ remotes, settings: { timeoutMs }, report: { warn() {}, note() {} }, signal: new AbortController().signal },
    writer: { topology: edit(await cluster.topology()), confirmLock: async () => {} },
  });
  const ask = async (known: unknown, server = loser) =>
    permitDeletion(known as any, { server: await remotes.connect(server.address), slots: [5], grounds: 'handed-over' });
  return { cluster, keeper, loser, replica: replica!, remotes, context, ask };
}

test('the guard permits the keys of its slots alone, and never where the metadata or a proxy sends them', async () => {
  const { keeper, loser, context, ask } = await start();
  await expect(ask(await context(), keeper)).rejects.toThrow(/serves/);
  const stale = await context((topology) => withOwner(topology, [5], 2));
  await expect(ask(stale, keeper)).rejects.toThrow(/proxy .* sends/);
  const permit = await ask(await context());
  await expect(permit.deleteKeys(0, [Buffer.from(keyInSlot(6))])).rejects.toThrow(/outside the permit/);
  await permit.deleteKeys(0, [Buffer.from(KEY)]);
  expect([await keeper.client().get(KEY), await loser.client().get(KEY)]).toEqual(['v', null]);
});

test("the guard waits for the keeper's replica, and one that has left has not caught up", async () => {
  const { cluster, keeper, replica, remotes, context, ask } = await start({ withReplica: true });
  replica.freeze();
  await expect(ask(await context(undefined, 200))).rejects.toMatchObject({ code: 'replica-behind' });
  replica.thaw();

  const [group] = (await cluster.topology()).groups;
  const replicas = await GroupReplicas.open(await context(), await remotes.connect(keeper.address), group);
  expect(await replicas.caughtUp(30_000)).toBe(true);
  await replica.client().replicaof('NO', 'ONE');
  await expect(replicas.caughtUp(30_000)).rejects.toMatchObject({ code: 'replica-lost' });
});

test('the guard refuses a keeper that Sentinel has replaced, or that is a replica', async () => {
  const { cluster, keeper, replica, context, ask } = await start({ withReplica: true });
  const unwatched = await context();
  const [sentinel] = await addSentinels(cluster, 1);
  await failOver(cluster, sentinel, replica);
  await expect(ask(await context())).rejects.toMatchObject({ code: 'failover-unrecorded' });
  await keeper.client().replicaof('127.0.0.1', replica.port);
  await expect(ask(unwatched)).rejects.toMatchObject({ code: 'not-a-master' });
});
