import type { CoordinatorSettings } from '../src/model/settings.js';
import { startZooKeeper } from '../test/support/index.js';

/** One ZooKeeper for every run. Unlike the tests' it syncs each write to disk, as it does by default. */
export const coordinator: CoordinatorSettings = {
  kind: 'zookeeper',
  address: (await startZooKeeper({ config: ['forceSync=yes'] })).address,
};
