/**
 * ZooKeeper as a store client.
 *
 * A transaction can test a node's version but not its identity, and every new node has version 0. So creating a lock
 * also raises two versions: the lock's own, to 1, which tells it from a dashboard's, and its parent's, which tells it
 * from the lock of any other run. Writes and removals test both.
 */
import { posix } from 'node:path';
import type { Address } from '../model/address.js';
import { failed, messageOf } from '../model/errors.js';
import { lockLost, metadataChanged } from './client.js';
import type { Client, HeldLock, StoredNode, Write } from './client.js';
import { ZooKeeperSession, type Operation, type ZooKeeperOptions } from './zookeeper-session.js';

const ANY_VERSION = -1;
const OUR_LOCK_VERSION = 1;
const LOCK_ATTEMPTS = 5;
/** With several hosts, how long each gets in the first round, so that a silent one costs little. */
const FIRST_ROUND_MS = 1000;

export async function connectZooKeeper(hosts: readonly Address[], options: ZooKeeperOptions): Promise<Client> {
  const session = await firstSession(hosts, options);

  async function readChildren(path: string): Promise<Map<string, StoredNode>> {
    const names = (await session.children(path)) ?? [];
    const nodes = await Promise.all(names.map(async (name) => [name, await session.read(`${path}/${name}`)] as const));
    return new Map(nodes.filter((entry): entry is [string, StoredNode] => entry[1] !== undefined));
  }

  async function removeTree(path: string): Promise<void> {
    await Promise.all(((await session.children(path)) ?? []).map((name) => removeTree(`${path}/${name}`)));
    const conflict = await session.transact([{ type: 'remove', path, version: ANY_VERSION }]);
    if (conflict?.reason === 'not-empty') throw metadataChanged(path);
  }

  return {
    get ended() {
      return session.ended;
    },
    locksLapse: true,
    hasTransactions: true,
    needsFencing: false,
    list: (path) => session.children(path),
    read: (path) => session.read(path),
    readChildren,
    put: (path, data) => put(session, path, data),
    createLock: (path, data) => createLock(session, path, data),
    removeLock: (path, data) => removeLock(session, path, data),
    removeTree,
    removeEmptyDirectory: async (path) =>
      void (await session.transact([{ type: 'remove', path, version: ANY_VERSION }])),
    close: () => session.close(),
  };
}

async function firstSession(hosts: readonly Address[], options: ZooKeeperOptions): Promise<ZooKeeperSession> {
  const { timeoutMs } = options;
  const rounds = hosts.length > 1 && timeoutMs > FIRST_ROUND_MS ? [FIRST_ROUND_MS, timeoutMs] : [timeoutMs];
  const failures = new Map<Address, unknown>();
  for (const deadline of rounds) {
    for (const host of hosts) {
      const session = new ZooKeeperSession(host, options);
      try {
        await session.connect(deadline);
        return session;
      } catch (error) {
        failures.set(host, error);
      }
    }
  }
  throw failed('coordinator-lost', `cannot reach ${[...failures.values()].map(messageOf).join('; ')}`, {
    hint: 'check --zookeeper and that ZooKeeper is running, then run the command again',
  });
}

async function put(session: ZooKeeperSession, path: string, data: Buffer): Promise<void> {
  const overwrite: Operation = { type: 'set', path, data, version: ANY_VERSION };
  const create: Operation = { type: 'create', path, data, as: 'leaf' };
  // Sent together, and applied in order, so that either case takes one round trip.
  const conflicts = await Promise.all([session.transact([create]), session.transact([overwrite])]);
  if (conflicts.includes(undefined)) return;
  await session.makeDirectory(posix.dirname(path));
  if ((await session.transact([create])) !== undefined) await session.transact([overwrite]);
}

async function createLock(session: ZooKeeperSession, path: string, data: Buffer): Promise<HeldLock | undefined> {
  const directory = posix.dirname(path);
  // Another run may remove the empty directory, or lock and unlock, between these steps.
  for (let attempt = 0; attempt < LOCK_ATTEMPTS; attempt++) {
    await session.makeDirectory(directory);
    const parent = await session.read(directory);
    if (parent === undefined) continue;
    const conflict = await session.transact([
      { type: 'create', path, data, as: 'lock' },
      { type: 'set', path, data, version: 0 },
      { type: 'set', path: directory, ...parent },
    ]);
    if (conflict?.reason === 'exists') break;
    if (conflict === undefined) return heldLock(session, path, parent.version + 1);
  }
  return undefined;
}

async function removeLock(session: ZooKeeperSession, path: string, data: Buffer): Promise<boolean> {
  const directory = posix.dirname(path);
  // The parent first: a lock created after this read fails the check below.
  const parent = await session.read(directory);
  const lock = await session.read(path);
  if (parent === undefined || !lock?.data.equals(data)) return false;
  const conflict = await session.transact([
    { type: 'check', path: directory, version: parent.version },
    { type: 'remove', path, version: lock.version },
  ]);
  return conflict === undefined;
}

function heldLock(session: ZooKeeperSession, path: string, generation: number): HeldLock {
  const fence: Operation[] = [
    { type: 'check', path, version: OUR_LOCK_VERSION },
    { type: 'check', path: posix.dirname(path), version: generation },
  ];

  async function commit(stages: readonly (readonly Write[])[]): Promise<Map<string, StoredNode>> {
    const writes = stages.flat();
    const created = writes.filter(({ expected }) => expected === undefined);
    const missing: Operation[] = [];
    for (const directory of new Set(created.map((write) => posix.dirname(write.path)))) {
      if ((await session.read(directory)) !== undefined) continue;
      await session.makeDirectory(posix.dirname(directory));
      missing.push({ type: 'create', path: directory, data: Buffer.alloc(0), as: 'directory' });
    }
    const conflict = await session.transact([...fence, ...missing, ...writes.map(toOperation)]);
    if (conflict !== undefined) {
      throw fence.includes(conflict.operation) ? lockLost(path) : metadataChanged(conflict.operation.path);
    }
    const written = new Map<string, StoredNode>();
    for (const { path, data, expected } of writes) {
      if (data !== undefined) written.set(path, { data, version: expected === undefined ? 0 : expected.version + 1 });
    }
    return written;
  }

  // A transaction goes through the leader. A read could come from a follower that is cut off from it.
  return { commit, confirm: async () => void (await commit([])) };
}

function toOperation({ path, data, expected }: Write): Operation {
  if (data === undefined) return { type: 'remove', path, version: expected?.version ?? ANY_VERSION };
  if (expected === undefined) return { type: 'create', path, data, as: 'leaf' };
  return { type: 'set', path, data, version: expected.version };
}
