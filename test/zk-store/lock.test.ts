import { once } from 'node:events';
import { createServer } from 'node:http';
import { expect, test } from 'vitest';
import { coordinatorOf, onCleanup, reservePort, succeeded } from '../support/index.js';
import { productOn } from './product.js';
import { DASHBOARD_LOCK, rawAccess, storeOn } from './raw.js';

/** A dashboard's lock, and a server at its address that answers with `model()`. */
async function lockedByDashboard(model: () => Promise<string> | string) {
  const setUp = productOn(await coordinatorOf('zookeeper'));
  const [raw, port] = [await rawAccess(setUp.coordinator), await reservePort()];
  const server = createServer(async (_, response) => response.end(await model()));
  await once(server.listen(port, '127.0.0.1'), 'listening');
  onCleanup(() => server.close());
  await raw.put(`${setUp.root}/topom`, DASHBOARD_LOCK.replace('21080', String(port)));
  return { ...setUp, raw, server, lock: () => raw.get(`${setUp.root}/topom`) };
}

test("a dashboard's lock is kept while it answers, and removed once it does not", async () => {
  const { cli, server, lock } = await lockedByDashboard(() => DASHBOARD_LOCK);
  const owner = { kind: 'dashboard', pid: 8880, startedAt: '2024-05-01T09:15:57.427Z', alive: true };
  expect((await cli('lock', 'show', '--json')).json).toMatchObject({ locked: true, owner });
  expect(await cli('lock', 'remove', '--yes')).toMatchObject({ code: 3, stderr: expect.stringContaining('is alive') });

  await once(server.close(), 'close');
  expect((await cli('lock', 'show')).stdout).toMatch(/dashboard +127.0.0.1:\d+ +8880 +\w+ +no/);
  expect((await cli('lock', 'remove', '--dry-run')).stdout).toContain('would remove the lock');
  expect((await cli('lock', 'remove')).code).toBe(2);
  expect(await lock()).toBeDefined();
  expect((await cli('lock', 'remove', '--yes', '--json')).json).toMatchObject({ ok: true, changed: true });
  expect((await cli('lock', 'remove', '--json')).json).toMatchObject({ ok: true, changed: false });
  expect((await cli('lock', 'show', '--json')).json).toEqual({ ok: true, locked: false, owner: null });
});

test('a lock that changes hands during the inspection stays', async () => {
  const successor = DASHBOARD_LOCK.replace('8880', '9990');
  const { cli, raw, root, lock } = await lockedByDashboard(async (): Promise<string> => {
    await raw.remove(`${root}/topom`);
    await raw.put(`${root}/topom`, successor);
    return '{"token":"another"}';
  });
  expect((await cli('lock', 'remove', '--yes')).code).toBe(4);
  expect(await lock()).toBe(successor);
});

test("a live run's lock goes only with --force", async () => {
  const { cli, coordinator, product } = productOn(await coordinatorOf('filesystem'));
  const writer = (await storeOn(coordinator).tryLock(product))!;
  expect((await cli('lock', 'remove', '--yes')).code).toBe(3);
  await writer.confirmLock();
  succeeded(await cli('lock', 'remove', '--yes', '--force'));
  await expect(writer.confirmLock()).rejects.toThrow('was removed');
});
