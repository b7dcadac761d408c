/** The interface that each coordinator (ZooKeeper, etcd, a folder) implements for the store. */
import { failed, hasCode } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';

export interface StoredNode {
  /** Empty for a directory. */
  readonly data: Buffer;
  /** Opaque: meaningful only to the client that returned it. */
  readonly version: number;
}

export interface Write {
  readonly path: string;
  /** Undefined deletes the node. */
  readonly data: Buffer | undefined;
  /** The node as it was last read or written; undefined if there was none. */
  readonly expected: StoredNode | undefined;
}

/** A lock that this client created. */
export interface HeldLock {
  /** Fails with `coordinator-lost` unless a round trip shows that the node is still the one created. */
  confirm(): Promise<void>;
  /**
   * Confirms the lock and applies the writes, creating missing parents. Fails with `metadata-changed` if a node is
   * not as expected. Without transactions, a stage starts once the one before it is complete, and a failure leaves
   * any part of one stage. Resolves to the nodes written, by path.
   */
  commit(stages: readonly (readonly Write[])[]): Promise<Map<string, StoredNode>>;
}

/**
 * One connection. Paths are absolute, as Codis spells them. Each call has a deadline. A call that fails with
 * `coordinator-lost` may have been applied, and is never sent again.
 */
export interface Client {
  /** True once the connection has ended, after which every call fails. */
  readonly ended: boolean;
  /** Whether a lock goes away by itself when its owner stops answering. */
  readonly locksLapse: boolean;
  /** Whether a commit is stored whole or not at all. */
  readonly hasTransactions: boolean;
  /**
   * Whether a commit can still land after its lock has gone to someone else, unless its nodes have been written since.
   */
  readonly needsFencing: boolean;

  /** Names of the children. Undefined if there is no such node, and empty for a leaf. */
  list(path: string): Promise<string[] | undefined>;
  read(path: string): Promise<StoredNode | undefined>;
  /** Every child, by name. Empty if there is no such node. */
  readChildren(path: string): Promise<Map<string, StoredNode>>;
  /** Creates or overwrites a node, with its parents. It tests no lock, so it is not for a product's metadata. */
  put(path: string, data: Buffer): Promise<void>;
  /** Creates the node and its parents. Undefined if the node exists. */
  createLock(path: string, data: Buffer): Promise<HeldLock | undefined>;
  /** Deletes a lock only if it holds `data`, even while others race to replace it; says whether it did. */
  removeLock(path: string, data: Buffer): Promise<boolean>;
  /** Deletes a node and everything under it, if it exists. */
  removeTree(path: string): Promise<void>;
  /** Does nothing unless the directory exists and is empty. */
  removeEmptyDirectory(path: string): Promise<void>;
  /** Never throws, and leaves nothing that keeps the process alive. */
  close(): Promise<void>;
}

/** How long the lock of a run that has stopped answering lasts. */
export const LOCK_LIFETIME_MS = 10_000;
const LOCK_GONE = 'the lock is gone';

export function coordinatorLost(coordinator: string, cause: string): CodisError {
  return failed('coordinator-lost', `${coordinator}: ${cause}`, {
    hint: 'check the address and that the coordinator is running, then run the command again',
  });
}

export function lockLost(path: string): CodisError {
  const message = `the lock ${path} has lapsed or was removed`;
  return failed('coordinator-lost', message, { hint: 'codis-admin lock show', cause: LOCK_GONE });
}

/**
 * Whether the coordinator has reported the lock gone. One that is merely unreachable keeps the lock until it expires.
 */
export function isLockLost(error: unknown): boolean {
  return hasCode(error, 'coordinator-lost') && error.cause === LOCK_GONE;
}

export function metadataChanged(path: string): CodisError {
  return failed('metadata-changed', `someone else wrote ${path} while this run held the lock`, {
    hint: 'stop the other writer, then run the command again',
  });
}

export function accessDenied(kind: 'zookeeper' | 'etcd', path: string, hasCredentials: boolean): CodisError {
  const cause = hasCredentials ? 'the user or password is wrong, or lacks the right' : 'it needs a user and password';
  return failed('coordinator-auth', `${kind === 'etcd' ? kind : 'ZooKeeper'} denied access to ${path}: ${cause}`, {
    hint: `give the cluster's coordinator_auth as --${kind}-auth USER:PASSWORD`,
  });
}
