import { expect, test } from 'vitest';
import { TRASH_PREFIX } from '../../src/model/keys.js';
import { keyInSlot, startCluster, succeeded } from '../support/index.js';

test('what a killed key delete has left is reported, is no stray, and is freed by a fix', async () => {
  const cluster = await startCluster({ coordinator: 'filesystem', assign: { 1: '0-511', 2: '512-1023' } });
  const server = cluster.servers[0]!;
  // Five are in a slot that has since moved away.
  const trash = [1, 600, 600, 600, 600, 600].map((slot, n) => `${TRASH_PREFIX}{${keyInSlot(slot)}}${n}`);
  for (const key of trash) await server.client(1).sadd(key, 'a', 'b');
  await server.client(1).set(keyInSlot(1), 'kept');
  const check = async (...flags: string[]) => succeeded(await cluster.cli('check', '--deep', '--json', ...flags)).json;
  const finding = expect.objectContaining({ code: 'trash-keys', address: server.address });
  expect((await check()).findings).toContainEqual(finding);
  expect(await check('--fix', '--dry-run')).toMatchObject({ changed: false, freed: 6 });
  expect(await server.client(1).dbsize()).toBe(7);

  const fixed = await check('--fix', '--yes');
  expect(fixed).toMatchObject({ changed: true, freed: 6 });
  expect(fixed.findings).not.toContainEqual(finding);
  expect(await server.client(1).keys('*')).toEqual([keyInSlot(1)]);
});
