import { CodisError } from '../model/errors.js';
import type { Journal } from '../model/topology.js';
import type { Client } from './client.js';
import { newLockNode, parseLockNode } from './lock-node.js';
import { productPath } from './paths.js';
import { changeWrites, readTree } from './tree.js';

/** The product's lock is the dashboard's, so runs of this tool take turns by a lock of their own, for this one write. */
export async function updateJournal(
  client: Client,
  product: string,
  edit: (journal: Journal) => Journal,
): Promise<void> {
  const path = `${productPath(product)}/codis-admin-lock`;
  const left = (await client.read(path))?.data;
  if (left && parseLockNode(left, client.locksLapse).alive === false) await client.removeLock(path, left);
  const node = newLockNode(product);
  const lock = await client.createLock(path, node);
  if (lock === undefined) {
    throw new CodisError('locked', 'locked', `another run holds ${path}`, { hint: 'run the command again' });
  }
  try {
    const tree = await readTree(client, product);
    const stages = changeWrites(tree, { ...tree.topology, journal: edit(tree.topology.journal) });
    if (stages.length > 0) await lock.commit(stages);
  } finally {
    // A lock that cannot be removed lapses.
    await client.removeLock(path, node).catch(() => false);
  }
}
