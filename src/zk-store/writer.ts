/** Holding a product's lock, and writing under it. */
import pLimit from 'p-limit';
import type { Caller } from '../model/audit.js';
import { hasCode, messageOf } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { emptyTopology } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { coordinatorLost, LOCK_LIFETIME_MS, lockLost } from './client.js';
import type { Client, HeldLock, Write } from './client.js';
import { newLockNode, parseLockNode } from './lock-node.js';
import { LOCK_NAME, lockPath, productPath, ROOT } from './paths.js';
import type { Writer } from './store.js';
import {
  changeWrites,
  corruptNodeRemovals,
  missingJournalWrites,
  missingSlotWrites,
  nodesToFence,
  readTree,
  sameSlotWrites,
} from './tree.js';
import type { Tree } from './tree.js';

export class LockedProduct implements Writer {
  writes = 0;
  private tree: Tree;
  private held: { readonly client: Client; readonly lock: HeldLock } | undefined;
  /** Why `held` is undefined. */
  private lost: CodisError;
  /** Every lock node that may still be ours: one whose creation got no reply may exist. */
  private ownNodes: Buffer[] = [];
  /** Directories to remove on release, if they are empty then. */
  private readonly temporary = new Set<string>();
  /** By path, the nodes on which an earlier holder's write could still land. */
  private unfenced = new Map<string, number | 'journal'>();
  private readonly serially = pLimit(1);

  constructor(
    private readonly connect: () => Promise<Client>,
    private readonly product: string,
    private readonly caller?: Caller,
    private readonly path = lockPath(product),
  ) {
    this.tree = { topology: emptyTopology(product), nodes: new Map(), exists: false };
    this.lost = lockLost(path);
  }

  get topology(): Topology {
    return this.tree.topology;
  }

  get exists(): boolean {
    return this.tree.exists;
  }

  get hasTransactions(): boolean {
    return this.held?.client.hasTransactions === true;
  }

  create(): Promise<void> {
    return this.underLock((_, lock) => this.commit(lock, [missingSlotWrites(this.tree)], this.topology));
  }

  update(edit: (topology: Topology) => Topology): Promise<void> {
    return this.underLock((_, lock) => {
      const edited = edit(this.topology);
      return this.commit(lock, changeWrites(this.tree, edited), edited);
    });
  }

  rewriteSlots(slots: readonly number[]): Promise<void> {
    return this.underLock((_, lock) => this.commit(lock, [sameSlotWrites(this.tree, slots)], this.topology));
  }

  fenceEarlierHolders(slots: readonly number[]): Promise<void> {
    const wanted = new Set<number | 'journal'>(this.unfenced.size === 0 ? [] : ['journal', ...slots]);
    const due = (): string[] => [...this.unfenced].filter(([, what]) => wanted.has(what)).map(([path]) => path);
    // With nothing to fence, do not queue behind other calls: the coordinator may be frozen.
    if (due().length === 0) return Promise.resolve();
    return this.underLock(async (_, lock) => {
      const { nodes, topology } = this.tree;
      const paths = due().filter((path) => !topology.corrupt.some((node) => node.path === path));
      const writes = paths.map((path) => ({ path, data: nodes.get(path)?.data, expected: nodes.get(path) }));
      // The data does not change, so `writes` does not count this.
      for (const [path, node] of await lock.commit([writes])) nodes.set(path, node);
      for (const path of due()) this.unfenced.delete(path);
    });
  }

  reserveJournal(): Promise<void> {
    return this.underLock((client, lock) =>
      this.commit(lock, [client.needsFencing ? missingJournalWrites(this.tree) : []], this.topology),
    );
  }

  addSiblings(texts: Readonly<Record<string, string>>): Promise<void> {
    return this.underLock(async (client, lock) => {
      for (const [name, text] of Object.entries(texts)) {
        const path = `${productPath(this.product)}/${name}`;
        if ((await client.read(path)) !== undefined) continue;
        await this.commit(lock, [[{ path, data: Buffer.from(text), expected: undefined }]], this.topology);
      }
    });
  }

  removeCorrupt(which: 'journal' | 'all'): Promise<void> {
    return this.underLock((_, lock) => this.commit(lock, [corruptNodeRemovals(this.tree, which)], this.topology));
  }

  removeProduct(): Promise<void> {
    return this.underLock(async (client, lock) => {
      const root = productPath(this.product);
      const names = ((await client.list(root)) ?? []).filter((name) => name !== LOCK_NAME);
      // Groups last, so that an interrupted removal leaves no slot that names a missing group.
      for (const name of names.sort((a, b) => Number(a === 'group') - Number(b === 'group'))) {
        await lock.confirm();
        this.writes++;
        await client.removeTree(`${root}/${name}`);
      }
      this.temporary.add(root);
      this.unfenced.clear();
      this.tree = { topology: emptyTopology(this.product), nodes: new Map(), exists: false };
    });
  }

  confirmLock(): Promise<void> {
    return this.underLock(async (_, lock) => {
      const askedAt = performance.now();
      await lock.confirm();
      // If this process was suspended meanwhile, the confirmation that it has just read may be stale.
      if (performance.now() - askedAt > LOCK_LIFETIME_MS / 2) await lock.confirm();
    });
  }

  recover(): Promise<boolean> {
    return this.serially(async () => {
      this.held = undefined;
      const client = await this.connect();
      const lock = await this.takeLock(client);
      if (lock === undefined) return false;
      this.tree = await readTree(client, this.product);
      this.unfenced = client.needsFencing ? nodesToFence(this.tree) : new Map<string, number | 'journal'>();
      this.held = { client, lock };
      return true;
    });
  }

  release(): Promise<void> {
    return this.serially(async () => {
      this.held = undefined;
      const nodes = this.ownNodes.splice(0);
      if (nodes.length === 0) return;
      const client = await this.connect();
      for (const data of nodes) await client.removeLock(this.path, data);
      for (const directory of [productPath(this.product), ROOT]) {
        if (this.temporary.has(directory)) await client.removeEmptyDirectory(directory);
      }
      // A lock that cannot be removed lapses.
    }).catch(() => {});
  }

  private async takeLock(client: Client): Promise<HeldLock | undefined> {
    const { path } = this;
    const found = (await client.read(path))?.data;
    if (found === undefined) {
      for (const directory of [productPath(this.product), ROOT]) {
        if ((await client.read(directory)) !== undefined) break;
        this.temporary.add(directory);
      }
    } else {
      const ours = this.ownNodes.some((data) => data.equals(found));
      if (!ours && parseLockNode(found, client.locksLapse).alive !== false) return undefined;
      await client.removeLock(path, found);
      // The run that died may have made the directory only to hold its lock.
      if (!ours) this.temporary.add(productPath(this.product));
    }
    const data = newLockNode(this.product, this.caller);
    this.ownNodes.push(data);
    const lock = await client.createLock(path, data);
    if (lock === undefined) this.ownNodes.pop();
    else this.ownNodes = [data];
    return lock;
  }

  private async commit(lock: HeldLock, stages: Write[][], edited: Topology): Promise<void> {
    const paths = new Set(stages.flat().map(({ path }) => path));
    const { nodes, exists, topology } = this.tree;
    this.writes += paths.size;
    const written = paths.size === 0 ? [] : await lock.commit(stages).catch((error: unknown) => this.reread(error));
    for (const path of paths) {
      nodes.delete(path);
      this.unfenced.delete(path);
    }
    for (const [path, node] of written) nodes.set(path, node);
    const corrupt = topology.corrupt.filter(({ path }) => !paths.has(path));
    const [groups, proxies] = [sortedById(edited.groups), sortedById(edited.proxies)];
    this.tree = { nodes, exists: exists || paths.size > 0, topology: { ...edited, groups, proxies, corrupt } };
  }

  /** A refused write may be stored in part. Routes from the old topology would then contradict the next run's. */
  private async reread(error: unknown): Promise<never> {
    if (hasCode(error, 'coordinator-lost', 'metadata-changed')) throw error;
    try {
      this.tree = await readTree(await this.connect(), this.product);
    } catch {
      throw coordinatorLost('cannot tell what was stored', messageOf(error));
    }
    throw error;
  }

  private underLock(action: (client: Client, lock: HeldLock) => Promise<void>): Promise<void> {
    return this.serially(async () => {
      if (this.held === undefined) throw this.lost;
      try {
        await action(this.held.client, this.held.lock);
      } catch (error) {
        if (hasCode(error, 'coordinator-lost')) [this.held, this.lost] = [undefined, error];
        throw error;
      }
    });
  }
}

function sortedById<T extends { readonly id: number }>(records: readonly T[]): readonly T[] {
  return records.toSorted((a, b) => a.id - b.id);
}
