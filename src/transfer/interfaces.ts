/**
 * What the engine copies from, copies to and switches with. All its I/O and time come in through these. A method that
 * returns some of a page's keys returns the same buffer objects, so callers can compare by identity.
 */
import type { MoveProgress } from '../model/progress.js';

export type Phase = 'copy' | 'compare' | 'follow' | 'switch' | 'purge' | 'done';

/** Some keys of one database. */
export interface Page {
  readonly database: number;
  readonly keys: readonly Buffer[];
}

export interface ScannedPage extends Page {
  /** By slot, how many other keys the scan has dealt with by itself since its last page. */
  readonly settled?: Uint32Array;
}

/** The first copy, or the comparison, of some slots of a source. */
export interface Pass {
  readonly kind: 'copy' | 'compare';
  readonly slots: readonly number[];
  /** The most keys to go through for the next page. */
  maxKeys(): number;
  /** Their copies are the engine's to write, and to compare. */
  bigKeys(): readonly Pick<BigKey, 'database' | 'key'>[];
  /** The slots in which a key that differs may be copied, and compared again. */
  outdated(): readonly number[];
}

/** The source or the sink of a transfer. This tool's own keys are never listed. */
export interface Keyspace {
  /** What errors call it. */
  readonly name: string;
  /** Each key of these slots that exists throughout the scan, in any database. A key can come twice. */
  scan(slots: readonly number[]): AsyncIterable<Page>;
}

/** The buffers share memory with the feed's input, so keep a copy of one (a latin1 string, say) and not the buffer. */
export interface KeyWrite {
  readonly key: Buffer;
  /** Undefined where the feed cannot tell: the key may then have changed in any database. */
  readonly database: number | undefined;
  /** The command that made the write, name first, where the feed has it. */
  readonly command?: readonly Buffer[];
  /**
   * All that a write without a command can have changed. A master replicates neither an LTRIM that removes nothing nor
   * every new consumer of a stream.
   */
  readonly changedOnly?: 'ttl' | 'trim' | 'group';
  /** The write did no more than delete the whole key, as an expiry does. */
  readonly isRemoval?: boolean;
  /** The write did no more than delete fields of a hash, on a server where fields expire. */
  readonly mayBeFieldExpiry?: boolean;
}

/** Places a read in the order of the reported writes. */
export interface Marker {
  /** The command to send in the same MULTI as the read. */
  readonly command: (string | number | Buffer)[];
  /** Call it before sending. The listener runs after each earlier write was reported, and before any later one. */
  onSeen(listener: () => void): void;
}

/** Reports every write that a source or sink runs after the feed has started. */
export interface Feed {
  /**
   * Once this returns, every write that was acknowledged before the call has been reported. So has each key of `slots`
   * that can change unseen. It fails permanently if a write may have been missed, or the server was flushed.
   */
  barrier(slots?: readonly number[]): Promise<void>;
  /** Makes a new marker. Undefined while the feed has no commands. */
  marker?(): Marker | undefined;
  /** Never fails. */
  close(): Promise<void>;
}

/** Where the keys are until the switch. Nothing here changes it. */
export interface Source extends Keyspace {
  /** The slots to transfer. Sources that share a slot need `Transfer.sourceOf`. */
  readonly slots: readonly number[];
  /** The round trip to the source or to the sink, whichever is longer. */
  readonly roundTripMs: number;
  /** The databases that have keys now. */
  databases(): Promise<readonly number[]>;
  /** The keys of the page that the source lacks. */
  absent(page: Page): Promise<readonly Buffer[]>;
  /**
   * Filters keys that the feed reported down to those that a client must have written, as expiry cannot explain them.
   * After the switch a key that is left out gets purged, so in doubt it stays in.
   */
  notExpired(page: Page, isAfterSwitch?: boolean): Promise<readonly Buffer[]>;
  watch(onWrite: (write: KeyWrite) => void): Promise<Feed>;
  /** Fails unless it is still the master that was read, and nobody is replacing it. */
  confirmIntact(): Promise<void>;
}

/** Where the copies go. */
export interface Sink<S extends Source> extends Keyspace {
  /** It cannot be read back, so no comparison can make up for a write that was missed. */
  readonly isAppendOnly?: boolean;
  /**
   * It may leave out keys that their source has, and then goes through at most `maxKeys` for a page. In the `outdated`
   * slots writes were missed, so it may have copies of keys that have been deleted.
   */
  scan(slots: readonly number[], maxKeys?: () => number, outdated?: readonly number[]): AsyncIterable<ScannedPage>;
  /**
   * Takes the place of the source's scan, unless it gives undefined. It copies or compares most keys by itself, and
   * lists the others. It writes only while its next page is awaited, and never deletes.
   */
  pass?(source: S, pass: Pass): AsyncIterable<ScannedPage> | undefined;
  /** Makes its copies of the keys equal to the source's. Unless `mayExist`, it has none of them yet. */
  copy(source: S, page: Page, mayExist: boolean): Promise<CopyResult>;
  /**
   * Compares by type, value and TTL. A key that is written meanwhile can get any verdict. A key that this transfer
   * did not create is never `extra`.
   */
  compare(source: S, page: Page): Promise<readonly Difference[]>;
  /** Deletes copies whose originals are gone. A key may not exist. */
  remove(page: Page, source: S): Promise<void>;
  /** For a sink that also holds unrelated keys: of keys that the source lacks, returns those that are copies. */
  copiesAmong?(page: Page): Promise<readonly Buffer[]>;
  /** Undefined if the sink's writes cannot be followed. The feed also reports the engine's own writes. */
  watch?(slots: readonly number[], onWrite: (write: KeyWrite) => void): Promise<Feed | undefined>;
  /** Returns whether, within `waitMs`, the sink's replicas have caught up with its current data for these slots. */
  awaitReplicas(slots: readonly number[], waitMs: number): Promise<boolean>;
  /** Fails if it may have lost a write that it acknowledged: by a flush, an eviction, a restart or a failover. */
  confirmIntact(slots: readonly number[]): Promise<void>;
}

/** One bounded step of a copy. Each key is counted as copied, or is in one of the three lists. */
export interface CopyResult {
  readonly copied: number;
  /** Keys that the source lacks. Their copies have been left alone. */
  readonly absent?: readonly Buffer[];
  /** Keys that must be copied in parts, which has not started yet. */
  readonly big?: readonly BigKey[];
  /** Keys that did not fit into the step. */
  readonly rest?: readonly {
    readonly keys: readonly Buffer[];
    readonly expectedMs: number;
    copy(): Promise<CopyResult>;
  }[];
}

/** A key that is too large for one step. It is copied in parts while it is written, and compared in parts. */
export interface BigKey {
  readonly database: number;
  readonly key: Buffer;
  /** About how many parts are left; Infinity during a whole pass. At 0 after a barrier, the copy is equal. */
  readonly dirtyCount: number;
  /**
   * Above 0 for a value that must be copied in one step: how long that takes. After a write, its next copy waits until
   * its slot is locked.
   */
  readonly wholeMs: number;
  /** The key is gone, or is no longer big, and must be copied like any other key. */
  readonly hasEnded: boolean;
  /** Some of the key's fields are expiring just now, which the sink's feed reports as writes. */
  readonly isExpiring?: boolean;
  /** Takes each write to the key that the source's feed reports. */
  written(write: KeyWrite): void;
  /** Starts a pass that compares all of it, and repairs what differs. From then on, what it writes is compared too. */
  compare(): void;
  /** A few round trips, none of which holds a server for long. Steps never overlap. */
  step(feed: Omit<Feed, 'close'>): Promise<{ readonly parts: number; readonly hasWritten: boolean }>;
}

export interface Difference {
  readonly key: Buffer;
  /**
   * `missing` is only on the source, and `extra` only on the sink. `evicted` is missing from a cache that may evict.
   */
  readonly kind: 'missing' | 'evicted' | 'extra' | 'type' | 'value' | 'ttl';
}

/** Slots that switch together, under one lock. */
export interface Wave {
  readonly slots: readonly number[];
  /** How long the work under the lock may take. Past that the slots are unlocked, and stay with their source. */
  readonly budgetMs: number;
  /** How much longer clients may wait for work that has begun in time, and for the checks behind it. */
  readonly graceMs: number;
}

/** How the copy stands at this moment. */
export interface CopyStatus {
  /** The slots that are copied, compared and followed, and have yet to switch. */
  ready(): number[];
  /** How many keys the last comparison of each slot went through. */
  compared(): number;
  /** Keys and parts that wait to be copied again. */
  dirtyCount(slots?: readonly number[]): number;
  /** The slowest of the written values in these slots that can only go whole. */
  slowestKey(slots: readonly number[]): Pick<BigKey, 'key' | 'wholeMs'> | undefined;
  /** How fast keys are written, and how fast they can be copied, in words. */
  describeRates(): string;
}

/** An attempt to switch that was abandoned with nothing changed. */
export interface FailedWave extends Wave {
  readonly reason: string;
}

/** Moves the clients from the sources to the sink: by waves, at once, or never. */
export interface Switch {
  /** Which of the remaining slots to copy before the next switch. It may wait. */
  nextSlots(remaining: readonly number[]): Promise<readonly number[]>;
  /**
   * Waits until a wave of ready slots is due, while their copies are kept current. With no wave, the engine goes on
   * to the purge and then to the remaining slots; with `compare-again`, it first compares the ready ones afresh.
   * With `end` there is no switch: the engine copies what has been written until now, and returns.
   */
  nextWave(
    status: CopyStatus,
    signal: AbortSignal,
    last?: FailedWave,
  ): Promise<Wave | 'compare-again' | 'end' | undefined>;
  /**
   * Runs `work` while no client can reach the slots, unless they cannot be locked in time. Then it unlocks them. After
   * a failed commit it must fail too, unless it finds that commit stored.
   */
  whileLocked(wave: Wave, work: (budgetMs: number) => Promise<void>): Promise<void>;
  /** Called under the lock, after the last key. Returns a reason not to commit, such as a proxy that was unlocked. */
  prepare(slots: readonly number[]): Promise<string | undefined>;
  /** The point of no return. It may end the lock. */
  commit(slots: readonly number[]): Promise<void>;
  /** After the unlock, once the feed has shown that the sink has every write which the source took for these slots. */
  confirm(slots: readonly number[]): Promise<void>;
  /**
   * Takes keys that were written on the source after their slots had switched. No purge deletes them. To stop the
   * transfer, it throws `late-write`.
   */
  reportLateWrites(keys: readonly Buffer[]): Promise<void>;
  /** Absent where the source keeps its keys. It calls `purge`, and then finishes the slots' move. */
  release?(slots: readonly number[], purge: (scope: PurgeScope) => Promise<void>): Promise<void>;
}

/** One fingerprint of type and value for each key of a page. */
export type Digests = Buffer;

/** A server that still holds keys of slots which another server now serves. */
export interface Leftovers extends Keyspace {
  absent(page: Page): Promise<readonly Buffer[]>;
  digest(page: Page): Promise<Digests>;
  /** Atomically deletes each key that still matches its digest. Returns the keys that exist and were not deleted. */
  removeIfEqual(page: Page, digests: Digests): Promise<readonly Buffer[]>;
  /** A fast path: atomically deletes keys that are as they were copied, if a proven keeper has them. Returns the others. */
  removeIfAsCopied?(page: Page, keeper: Keeper): Promise<readonly Buffer[]>;
  /** Fails if a proxy routes the slots here, or their keeper is being replaced or is ahead of its replicas. */
  confirmUnused(): Promise<void>;
  /** Whether a scan that deletes as it goes has left any key of the slots. False where none can be skipped. */
  hasKeysLeft(slots: readonly number[]): Promise<boolean>;
}

/**
 * Whether a key that the keeper lacks, or has with another value, can be taken to have been changed by a client.
 * - `proven`: its data has an unbroken history since it held them all.
 * - `evicting`: it is a cache that has dropped keys, as the operator has allowed.
 * - `likely`: there is no evidence either way.
 * - `doubted`: it may have lost keys, or have older values. Only a key that it has with the same value may go.
 */
export type Trust =
  { readonly level: 'proven' | 'evicting' | 'likely' } | { readonly level: 'doubted'; readonly reason: string };

/** The server that now serves some of the slots of a purge, and so keeps their keys. */
export interface Keeper extends Keyspace {
  readonly slots: readonly number[];
  absent(page: Page): Promise<readonly Buffer[]>;
  /** The digest of a key that is too large to read at once matches no other. */
  digest(page: Page): Promise<Digests>;
  /** The keys whose values differ from the leftovers, however large. */
  differing(page: Page): Promise<readonly Buffer[]>;
  /** Asks the live servers each time. */
  trust(): Promise<Trust>;
}

export interface PurgeScope {
  readonly leftovers: Leftovers;
  readonly keepers: readonly Keeper[];
}

export interface Clock {
  /** In milliseconds. It never goes back. */
  now(): number;
  /** Returns early, and without an error, on the signal. */
  sleep(milliseconds: number, signal?: AbortSignal): Promise<void>;
}

/**
 * Counts the work, and holds it to its pace. Each call that takes a signal may wait for hours, so no slot may be
 * locked.
 */
export interface Throttle {
  enter(phase: MoveProgress['phase']): void;
  batchSize(max: number): number;
  pace(keys: number, since: number, signal: AbortSignal): Promise<void>;
  paceCompared(keys: number, since: number, signal: AbortSignal): Promise<void>;
  pacePurged(keys: number, since: number, signal: AbortSignal): Promise<void>;
  paceMembers(parts: number, since: number, signal: AbortSignal): Promise<void>;
  checkpoint(signal: AbortSignal): Promise<void>;
  /** Subtracts keys whose copies were discarded from the progress. */
  takeBackKeys(keys: number): void;
  /** Gives concurrent work a throttle of its own. */
  inLane<T>(work: (throttle: Throttle) => Promise<T>): Promise<T>;
}

/** One use of the engine: a move, say, or a cutover. */
export interface Transfer<S extends Source> {
  readonly sources: readonly S[];
  readonly sink: Sink<S>;
  readonly switch: Switch;
  readonly clock: Clock;
  readonly throttle: Throttle;
  readonly signal: AbortSignal;
  /** Where sources share slots: the one whose key of that name is copied. The sink must take it from no other. */
  readonly sourceOf?: (database: number, key: Buffer) => S;
  /** Slots of which the sink may have copies already. They are compared first, and only what differs is sent. */
  readonly stale?: readonly number[];
  /** Slots of the sources that an earlier run has switched, and has not purged. */
  readonly switched?: readonly number[];
  /** Most sources that are scanned at once. */
  readonly parallel?: number;
  /** The memory limit for the names of each source's dirty keys. */
  readonly dirtyBytes?: number;
  /**
   * If set, a copy that someone else changed is made again and reported here. If not, such a copy fails the transfer.
   */
  readonly onRepair?: (key: Buffer) => void;
}
