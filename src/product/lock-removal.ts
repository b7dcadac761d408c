/** Shows and removes a product's lock. */
import { CodisError, refused } from '../model/errors.js';
import type { LockOwner } from '../model/lock-owner.js';
import type { Cluster } from './cluster.js';
import { withHistory } from './history.js';
import { describeOwner, inspectLock } from './lock.js';

export interface LockRemoval {
  /** Remove the lock of an owner that is, or may be, alive. */
  readonly force: boolean;
  readonly dryRun: boolean;
  /** Throws to decline. */
  confirm?(owner: LockOwner): Promise<void>;
}

export async function readLockOwner(cluster: Cluster): Promise<LockOwner | undefined> {
  const { dashboard } = cluster.settings;
  if (cluster.store === undefined && dashboard !== undefined) {
    // A dashboard serves the metadata only while it holds the lock.
    await cluster.read();
    return { kind: 'dashboard', token: '', adminAddress: dashboard, alive: true };
  }
  return inspectLock(cluster.requireStore(), cluster.requireProduct(), cluster.settings.timeoutMs);
}

/** Returns the owner whose lock was removed, or would be; undefined if there was no lock. */
export async function removeLock(cluster: Cluster, removal: LockRemoval): Promise<LockOwner | undefined> {
  const [store, product] = [cluster.requireStore(), cluster.requireProduct()];
  const owner = await readLockOwner(cluster);
  if (owner === undefined) return undefined;
  if (owner.kind !== 'unknown' && owner.alive !== false && !removal.force) {
    const state = owner.alive ? 'is alive' : 'cannot be seen from here, and may be alive';
    throw refused('lock-owner-alive', `product ${product} is locked by ${describeOwner(owner)}, which ${state}`, {
      hint: 'stop that process; if it is gone for certain: codis-admin lock remove --force',
    });
  }
  if (removal.dryRun) return owner;
  await removal.confirm?.(owner);
  await withHistory(cluster, [`remove the lock held by ${describeOwner(owner)}`], async () => {
    if ((await store.removeLock(product, owner)) || (await store.readLock(product)) === undefined) return;
    throw new CodisError('locked', 'locked', `the lock of product ${product} has changed hands, and was not removed`, {
      hint: 'codis-admin lock show',
    });
  });
  return owner;
}
