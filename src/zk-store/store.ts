/** The contract of the metadata store. One test suite holds every coordinator to it. */
import type { Caller } from '../model/audit.js';
import type { LockOwner } from '../model/lock-owner.js';
import type { Group, Topology } from '../model/topology.js';
import type { Records } from './records.js';

/** A proxy that advertises itself to Jodis clients. */
export interface JodisEntry {
  readonly path: string;
  readonly token: string;
  readonly adminAddress: string;
  readonly proxyAddress: string;
}

/**
 * Every call has a deadline. A coordinator that cannot be reached fails with code `coordinator-lost`, after which a
 * write may or may not have been applied. Reads take no lock, and connect again by themselves after a loss.
 */
export interface Store {
  listProducts(): Promise<string[]>;
  /**
   * Undefined when the product has no metadata. Unreadable nodes are listed in `corrupt`, never thrown. With
   * `onlySlots`, which costs far less, the other slots read as unassigned.
   */
  load(product: string, onlySlots?: readonly number[]): Promise<Topology | undefined>;
  /** The leaves below the product that Codis does not define, by their path from it. */
  readSiblings(product: string): Promise<Map<string, Buffer>>;
  /** A Codis 2 product's nodes as nested objects, with null for an empty node. Undefined if there is none. */
  loadCodis2(product: string): Promise<object | undefined>;
  /** The readable groups alone, which costs far less than `load`. */
  readGroups(product: string): Promise<Group[]>;
  /** Reads the proxies' Jodis nodes, in both of the layouts that Codis 3.2 can use. */
  readJodis(product: string): Promise<JodisEntry[]>;
  readLock(product: string): Promise<LockOwner | undefined>;
  /** Deletes the lock only if it still is the very node that `readLock` returned as `owner`; says whether it did. */
  removeLock(product: string, owner: LockOwner): Promise<boolean>;
  /**
   * Takes the lock, then reads the metadata. Undefined when someone else holds it. A lock that a dead run of this
   * tool left is taken over; a dashboard's never is.
   */
  tryLock(product: string, caller?: Caller): Promise<Writer | undefined>;
  /**
   * As `tryLock`, for while a dashboard holds the product's lock. The holder may change only the journal, which a
   * dashboard never touches.
   */
  tryLockJournal(product: string, caller?: Caller): Promise<Writer | undefined>;
  readJournalLock(product: string): Promise<LockOwner | undefined>;
  /** Runs, requests to them, and the history. */
  records(product: string): Records;
  /** Never throws, and leaves nothing that keeps the process alive. Every later call fails. */
  close(): Promise<void>;
}

/** The holder of a product's lock. Once a call has failed with `coordinator-lost`, all do until `recover`. */
export interface Writer {
  /** As last read or written; the empty topology while the product does not exist. */
  readonly topology: Topology;
  /** Whether the product has any metadata beside the lock. */
  readonly exists: boolean;
  /** Goes up with each write to the metadata, even one that failed. */
  readonly writes: number;
  /** Whether an `update` is stored whole or not at all. */
  readonly hasTransactions: boolean;
  /** Writes a node for each of the 1024 slots that has none. */
  create(): Promise<void>;
  /**
   * Stores the records that `edit` changed, each only if nobody else has written it since it was read (else
   * `metadata-changed`). Calls run one at a time, each on the result of the last. On ZooKeeper one call is one
   * transaction. Elsewhere a crash may leave any part of it, so writes whose order matters go in separate calls.
   */
  update(edit: (topology: Topology) => Topology): Promise<void>;
  /** Writes these slots' nodes again as they are, so that a write still in flight from an earlier holder fails. */
  rewriteSlots(slots: readonly number[]): Promise<void>;
  /**
   * Call it before routes are pushed. An earlier holder may have locked these slots, confirmed its lock and stalled,
   * and its commit must not land once clients write again. It costs nothing where a commit itself tests the lock.
   */
  fenceEarlierHolders(slots: readonly number[]): Promise<void>;

  /**
   * Before a journal write that will be made under locked slots: only the write of a node that exists can be fenced.
   */
  reserveJournal(): Promise<void>;

  /** Writes those of the nodes that are missing. Their paths are as `readSiblings` gives them. */
  addSiblings(texts: Readonly<Record<string, string>>): Promise<void>;
  /** Deletes the nodes that could not be read, or of those only the journal, which `update` never overwrites. */
  removeCorrupt(which: 'journal' | 'all'): Promise<void>;
  /** Deletes everything under the product, unknown nodes included. The product's own node goes on `release`. */
  removeProduct(): Promise<void>;
  /** Proves by a round trip that the lock is still ours, or fails with `coordinator-lost`. */
  confirmLock(): Promise<void>;
  /**
   * One attempt to reconnect, retake the lock and reread the metadata. False while someone else holds the
   * lock; our own node from the lost connection is replaced without waiting for it to lapse.
   */
  recover(): Promise<boolean>;
  /**
   * Never throws, and `recover` may take the lock again. Leaves no trace of a product that was locked but never
   * created.
   */
  release(): Promise<void>;
}

/** What work on a live cluster needs of a writer. A copy beside a dashboard can offer only this much. */
export interface LiveWriter extends Pick<
  Writer,
  'topology' | 'hasTransactions' | 'update' | 'rewriteSlots' | 'confirmLock'
> {
  /** The most slots to switch at once by default, where clients wait longer for each. */
  readonly slotsPerSwitch?: number;
  /**
   * Where others can write too: fails if they have queued or assigned these slots, or changed their groups' masters.
   */
  confirmSlots?(slots: readonly number[]): Promise<void>;
}
