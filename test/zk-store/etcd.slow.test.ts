import { expect, test } from 'vitest';
import { withJournal } from '../../src/model/topology.js';
import { coordinatorOf, reservePort, runInProcess, startEtcd, startRelay, uniqueName } from '../support/index.js';
import { startLockHolder } from './lock-holder.js';
import { storeOn } from './raw.js';

const at = (address: string, auth?: string) => ({ kind: 'etcd', address, auth }) as const;

test('a dead host is passed over, and hosts may be URLs', async () => {
  const { address } = await coordinatorOf('etcd');
  const dead = `127.0.0.1:${await reservePort()}`;
  expect(await storeOn(at(`${dead}, http://${address}/`)).tryLock(uniqueName())).toBeDefined();
  await expect(storeOn(at(dead)).listProducts()).rejects.toMatchObject({ code: 'coordinator-lost' });
});

test('a product whose name etcd would hide is not created', async () => {
  const { address } = await coordinatorOf('etcd');
  const { code, stderr } = await runInProcess(['--etcd', address, 'product', 'create', '_x']);
  expect([code, await storeOn(at(address)).load('_x')]).toEqual([3, undefined]);
  expect(stderr).toContain('etcd hides');
});

test('after a write with no reply, recover replaces our own lock and reads back', async () => {
  const relay = await startRelay((await coordinatorOf('etcd')).address);
  const writer = (await storeOn(at(relay.address)).tryLock(uniqueName()))!;
  relay.intercept(({ from, text }) => (from === 'server' && text.includes('drained') ? 'cut' : 'pass'));
  const drain = writer.update((topology) => withJournal(topology, { drained: [4] }));
  await expect(drain).rejects.toMatchObject({ code: 'coordinator-lost' });
  relay.intercept();
  await expect(writer.confirmLock()).rejects.toMatchObject({ code: 'coordinator-lost' });
  expect(await writer.recover()).toBe(true);
  expect(writer.topology.journal.drained).toEqual([4]);
});

test("the lock of a frozen run lapses, while an idle run's older lock is refreshed", async () => {
  const coordinator = await coordinatorOf('etcd');
  const [store, product] = [storeOn(coordinator), uniqueName()];
  const idle = (await store.tryLock(uniqueName()))!;
  const holder = startLockHolder(coordinator);
  await holder.ask(`lock ${product}`);
  holder.child.kill('SIGSTOP');
  await expect.poll(() => store.readLock(product), { interval: 250 }).toBeUndefined();
  holder.child.kill('SIGCONT');
  expect(await holder.ask('confirm')).toBe('coordinator-lost');
  await idle.confirmLock();
});

test('with auth on, the right password works and others are named as the cause', async () => {
  const { address } = await startEtcd();
  const put = (path: string, body?: object, headers = {}) =>
    fetch(`http://${address}/v2/auth/${path}`, { method: 'PUT', body: JSON.stringify(body), headers });
  await expect.poll(async () => (await put('users/root', { user: 'root', password: 'p:ä' })).ok).toBe(true);
  expect((await put('enable')).ok).toBe(true);
  const revoke = { kv: { read: ['/*'], write: ['/*'] } };
  await put(
    'roles/guest',
    { role: 'guest', revoke },
    { Authorization: `Basic ${Buffer.from('root:p:ä').toString('base64')}` },
  );

  const store = storeOn(at(address, 'root:p:ä'));
  await (await store.tryLock('orders'))!.update((topology) => withJournal(topology, { drained: [1] }));
  expect((await store.load('orders'))?.journal.drained).toEqual([1]);
  for (const auth of ['root:wrong', undefined]) {
    await expect(storeOn(at(address, auth)).load('orders')).rejects.toMatchObject({ code: 'coordinator-auth' });
  }
});

test('a server without the v2 API is named as such', async () => {
  const relay = await startRelay((await coordinatorOf('etcd')).address, ({ from, text }) =>
    from === 'client' ? Buffer.from(text.replace('/v2/', '/v0/')) : 'pass',
  );
  await expect(storeOn(at(relay.address)).listProducts()).rejects.toMatchObject({
    hint: 'start etcd with --enable-v2',
  });
});
