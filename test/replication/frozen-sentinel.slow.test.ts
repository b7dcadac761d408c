/** Sentinels are asked under each lock, so a wait for one is a wait of clients. */
import { expect, test, vi } from 'vitest';
import { readFailoverState } from '../../src/routing/failovers.js';
import { hasCode } from '../../src/model/errors.js';
import { Remotes } from '../../src/clients/remotes.js';
import { onCleanup, startCluster } from '../support/index.js';
import { addSentinels } from './support.js';

test('a frozen sentinel is waited out once, though the others are no majority', async () => {
  const cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem', groups: 1, proxies: 0 });
  const [, frozen] = await addSentinels(cluster, 2);
  const topology = await cluster.topology();
  const remotes = new Remotes({ auth: '' }, 3000);
  onCleanup(() => remotes.close());
  let timeouts = 0;
  const connect = remotes.sentinel.bind(remotes);
  vi.spyOn(remotes, 'sentinel').mockImplementation((address) =>
    connect(address).catch((error: unknown) => {
      timeouts += Number(hasCode(error, 'sentinel-unreachable'));
      throw error;
    }),
  );
  frozen.freeze();
  await readFailoverState(remotes, topology);
  await readFailoverState(remotes, topology).finally(() => frozen.thaw());
  expect(timeouts).toBe(1);
});
