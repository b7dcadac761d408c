/** Keys that scripts leave on a group which does not own their slot. */
import { afterEach, expect, it, vi } from 'vitest';
import { Sync } from '../../src/sync/sync.js';
import {
  type Cluster,
  keyInSlot,
  onCleanup,
  runInProcess,
  startRedis,
  stopAll,
  succeeded,
  waitFor,
} from '../support/index.js';
import { failure, follow, keysOn, moveStatus, PATIENT, startProduct } from './support.js';

afterEach(stopAll);

/** The payment is in group 1, and so the balance is written there, though its slot is group 2's. */
const pay = (cluster: Cluster, balance: string) =>
  cluster.proxies[0]!.client().eval("return redis.call('INCRBY', KEYS[2], 5)", 2, keyInSlot(1, 'payments'), balance);
const balances = (count: number) => Array.from({ length: count }, (_, n) => keyInSlot(600 + n, 'balance'));

it.for(['codis', 'redis'] as const)(
  'on %s, names them first, and with copy follows and compares them',
  async (servers) => {
    const [cluster, target] = await Promise.all([startProduct({ servers }), startRedis()]);
    const [gone, later, ...early] = balances(22) as [string, string, ...string[]];
    for (const key of [gone, ...early]) await pay(cluster, key);
    const cutover = (verb: string, ...flags: string[]) =>
      cluster.cli('cutover', verb, target.address, '--json', ...flags);

    const checked = await cutover('check');
    expect([checked.code, checked.json.findings.find(({ code }: any) => code === 'strays')]).toMatchObject([
      5,
      { severity: 'problem', count: 21, examples: expect.arrayContaining([expect.stringContaining('balance')]) },
    ]);
    expect(failure(await cutover('run', '--switch'))).toEqual([3, 'strays']);
    expect(await target.client().dbsize()).toBe(0);
    expect(await cutover('verify')).toMatchObject({ code: 5, json: { missing: 21, strays: 21 } });
    expect(await cutover('verify', '--strays', 'leave')).toMatchObject({ code: 0, json: { strays: 21 } });

    const run = await follow(cluster, target.address, '--strays', 'copy');
    expect(succeeded(await cutover('verify')).json).toMatchObject({ compared: 21, extra: 0, strays: 21 });
    for (const key of [later, ...early]) await pay(cluster, key);
    await cluster.servers[0]!.client().del(gone);
    await target.client().set(early[0]!, 'tampered');
    const { json } = succeeded(await cluster.cli('cutover', 'switch', '--json'));
    succeeded(await run.done);

    expect(json.strays).toBe(21);
    expect(await target.client().mget(gone, later, ...early)).toEqual([null, '5', ...early.map(() => '10')]);
  },
);

it('refuses the switch for one that appears during the run, and leaves it only when told to', async () => {
  const [cluster, target] = await Promise.all([startProduct(), startRedis()]);
  const [balance] = balances(1) as [string];
  const run = await follow(cluster, target.address);

  await pay(cluster, balance);
  const refusal = await cluster.cli('cutover', 'switch', '--json');
  expect([...failure(refusal), refusal.json.error.message]).toEqual([3, 'strays', expect.stringContaining(balance)]);
  expect((await cluster.topology()).journal.cutover).toBeUndefined();
  succeeded(await cluster.cli('move', 'stop'));
  await run.done;

  const left = await cluster.cli(
    'cutover',
    'run',
    target.address,
    '--strays',
    'leave',
    '--switch',
    '--json',
    ...PATIENT,
  );
  expect([succeeded(left).json.strays, left.stderr]).toEqual([1, expect.stringContaining(balance)]);
  expect(await keysOn(target.client())).toEqual([]);
});

it('does not take the keys of slots that have just moved for strays', async () => {
  const [cluster, target] = await Promise.all([startProduct(), startRedis()]);
  const key = keyInSlot(2);
  await cluster.proxies[0]!.client().set(key, 'moved');
  // So the run still has the old layout when it is asked to switch.
  const watch = vi.spyOn(Sync.prototype as any, 'watch').mockResolvedValue(undefined);
  onCleanup(() => watch.mockRestore());
  const run = runInProcess(['cutover', 'run', target.address, ...PATIENT], { env: cluster.env });
  await waitFor(async () => (await moveStatus(cluster)).phase === 'follow');

  succeeded(await cluster.cli('slot-migrate', '--slots', '0-3', '--target', 2));
  succeeded(await cluster.cli('cutover', 'switch', '--dry-run'));
  expect(succeeded(await cluster.cli('cutover', 'switch', '--json')).json.strays).toBe(0);
  expect(succeeded(await run).stderr).toMatch(/have changed; trying again/);
  expect(await target.client().get(key)).toBe('moved');
});

it.for(['stray', 'owned'])('names a key that two groups have, and copies the %s one once it is alone', async (kept) => {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startRedis()]);
  const [balance] = balances(1) as [string];
  const writes = [() => pay(cluster, balance), () => cluster.proxies[0]!.client().set(balance, 'owned')];
  const [first, second] = kept === 'stray' ? writes.toReversed() : writes;
  await first!();
  const run = await follow(cluster, target.address, '--strays', 'copy');

  await second!();
  const refusal = await cluster.cli('cutover', 'switch', '--json');
  expect(failure(refusal)).toEqual([3, 'strays-clash']);
  expect(refusal.json.error.message).toMatch(/groups 1 and 2 .*balance/);
  expect((await cluster.cli('cutover', 'verify', target.address)).code).toBe(5);

  const value = kept === 'stray' ? '5' : 'owned';
  await cluster.servers[kept === 'stray' ? 1 : 0]!.client().del(balance);
  await waitFor(async () => (await target.client().get(balance)) === value);
  succeeded(await cluster.cli('cutover', 'switch'));
  succeeded(await run.done);
  expect(await target.client().get(balance)).toBe(value);
});
