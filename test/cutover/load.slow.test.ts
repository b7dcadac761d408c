/** What heavy writes and large values do to a cutover, and what it does to Codis. */
import { randomBytes } from 'node:crypto';
import { setTimeout } from 'node:timers/promises';
import { afterEach, expect, it } from 'vitest';
import { slotOfKey } from '../../src/model/slots.js';
import { hasRealCodis, keyInSlot, startRedis, stopAll, succeeded, waitFor } from '../support/index.js';
import { follow, keysOn, PATIENT, startProduct } from './support.js';

afterEach(stopAll);

it('catches up with a burst on one group that overflows its memory for names, and leaves the other group alone', async () => {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startRedis()]);
  const [busy, quiet] = cluster.servers.map((server) => server.client());
  await quiet!.set(keyInSlot(600), 'quiet');
  const run = await follow(cluster, target.address);
  succeeded(await cluster.cli('move', 'pause'));
  await quiet!.config('RESETSTAT');

  // 20 MB of names.
  const burst = "for n = 1, 5000 do redis.call('SET', ARGV[1] .. string.rep('x', 2000) .. n, n) end";
  for (const slot of [1, 2]) await busy!.eval(burst, 0, `{${keyInSlot(slot)}}`);
  succeeded(await cluster.cli('move', 'resume'));
  await waitFor(async () => (await target.client().keys('{*')).length === 10_000);

  expect(await quiet!.info('commandstats')).not.toMatch(/cmdstat_(scan|eval):/);
  succeeded(await cluster.cli('cutover', 'switch'));
  expect(succeeded(await run.done).stderr).not.toContain('trying again');
  expect((await keysOn(target.client())).length).toBe(10_001);
});

it('sends only what differs when it is run again', async () => {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startRedis()]);
  const codis = cluster.proxies[0]!.client();
  await codis.mset(Array.from({ length: 500 }, (_, n) => [`key:${n}`, n]).flat());
  const run = await follow(cluster, target.address);
  run.kill('SIGKILL');
  await run.done;
  await codis.set('key:7', 'changed');
  await target.client().config('RESETSTAT');

  const { json } = succeeded(await cluster.cli('cutover', 'run', target.address, '--switch', '--json', ...PATIENT));
  expect([json.repaired.count, await target.client().get('key:7')]).toEqual([0, 'changed']);
  // The check writes a probe key too.
  expect(Number(/cmdstat_set:calls=(\d+)/.exec(await target.client().info('commandstats'))![1])).toBeLessThan(5);
});

it('evicts nothing from a source that is nearly full and has a large list', async () => {
  const [cluster, target] = await Promise.all([startProduct({ groups: 1, assign: { 1: '0-1023' } }), startRedis()]);
  const source = cluster.servers[0]!.client();
  await source.mset(Array.from({ length: 2000 }, (_, n) => [`small:${n}`, n]).flat());
  for (let n = 0; n < 30; n++) await source.rpush('list', ...Array.from({ length: 100 }, () => randomBytes(4000)));
  const used = Number(/used_memory:(\d+)/.exec(await source.info('memory'))![1]);
  await source.config('SET', 'maxmemory-policy', 'allkeys-lru');
  await source.config('SET', 'maxmemory', used + (6 << 20));

  succeeded(await cluster.cli('cutover', 'run', target.address, '--switch', ...PATIENT));

  expect(await source.info('stats')).toContain('evicted_keys:0');
  expect([(await keysOn(target.client())).length, await target.client().llen('list')]).toEqual([2001, 3000]);
});

// Only Redis 3.2 sorts what a script reads.
it.runIf(hasRealCodis)('follows scripts with no DEBUG, and leaves their replies as they were', async () => {
  const serverArgs = ['--rename-command', 'DEBUG', ''];
  const [cluster, target] = await Promise.all([startProduct({ serverArgs }), startRedis()]);
  const codis = cluster.proxies[0]!.client();
  const members = [...'qwertyuiopasdfghjklzxcvbnm'];
  await codis.sadd('{a}letters', members);
  const run = await follow(cluster, target.address);

  const script = "redis.call('INCR', '{a}calls') return table.concat(redis.call('SMEMBERS', KEYS[1]))";
  for (let n = 0; n < 5; n++) expect(await codis.eval(script, 1, '{a}letters')).toBe(members.toSorted().join(''));
  succeeded(await cluster.cli('cutover', 'switch'));

  expect(succeeded(await run.done).stderr).not.toContain('trying again');
  expect(await target.client().get('{a}calls')).toBe('5');
});

it('tells another terminal which key keeps the switch from fitting in its hold, and goes on following', async () => {
  // The string is longer than the target lets one grow, so it can only go as one dump.
  const [cluster, target] = await Promise.all([
    startProduct({ servers: 'redis' }),
    startRedis({ args: ['--proto-max-bulk-len', '1mb'] }),
  ]);
  const codis = cluster.proxies[0]!.client();
  await codis.setrange('bitmap', 7 << 20, 'x');
  const run = await follow(cluster, target.address);
  let isWriting = true;
  const writer = (async () => {
    while (isWriting) await codis.append('bitmap', 'x').then(() => setTimeout(20));
  })();

  const { code, json } = await cluster.cli('cutover', 'switch', '--max-hold', '1ms', '--json');
  isWriting = false;
  await writer;
  expect([code, json.error]).toMatchObject([
    1,
    { code: 'switch-too-slow', message: expect.stringContaining('key bitmap') },
  ]);

  succeeded(await cluster.cli('cutover', 'switch'));
  succeeded(await run.done);
  expect(await target.client().strlen('bitmap')).toBe(
    await cluster.servers[slotOfKey(Buffer.from('bitmap')) >> 9]!.client().strlen('bitmap'),
  );
});
