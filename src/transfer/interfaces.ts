/**
 * What the engine copies from, copies to and switches with. All its I/O and time come in through these. A method that
 * gives some of the keys of a page gives the very buffers that it was given.
 */
import type { MoveProgress } from '../model/progress.js';
import type { KeyWrite, Marker } from './feeds/feed.js';

export type { Marker };

export type Phase = 'copy' | 'compare' | 'follow' | 'switch' | 'purge' | 'done';

/** Some keys of one database. */
export interface Page {
  readonly database: number;
  readonly keys: readonly Buffer[];
}

/** One end of a transfer. None of this tool's own keys is ever listed. */
export interface Keyspace {
  /** What errors call it. */
  readonly name: string;
  /** Each key of these slots that exists throughout the scan, in any database. A key can come twice. */
  scan(slots: readonly number[]): AsyncIterable<Page>;
}

/** Reports every write that one end runs after the feed has started. */
export interface Feed {
  /**
   * Once this returns, every write that was acknowledged before the call has been reported. So has each key of `slots`
   * that can change unseen. It fails for good if a write may have been missed, or the end was flushed.
   */
  barrier(slots?: readonly number[]): Promise<void>;
  /** A new one each time. Undefined while the feed has no commands. */
  marker?(): Marker | undefined;
  /** Never fails. */
  close(): Promise<void>;
}

/** Where the keys are until the switch. Nothing here changes it. */
export interface Source extends Keyspace {
  /** Those that are to be transferred. Sources that share one need `Transfer.sourceOf`. */
  readonly slots: readonly number[];
  /** To it or to the sink, whichever is farther. */
  readonly roundTripMs: number;
  /** Those that have keys now. */
  databases(): Promise<readonly number[]>;
  /** Those of the keys that it lacks. */
  absent(page: Page): Promise<readonly Buffer[]>;
  /** Of keys that the feed has named, those that a client must have written, since expiry does not explain it. */
  notExpired(page: Page): Promise<readonly Buffer[]>;
  watch(onWrite: (write: KeyWrite) => void): Promise<Feed>;
  /** Fails unless it is still the master that was read, and nobody is replacing it. */
  confirmIntact(): Promise<void>;
}

/** Where the copies go. */
export interface Sink<S extends Source> extends Keyspace {
  /** Makes its copies of the keys equal to the source's. Unless `mayExist`, it has none of them yet. */
  copy(source: S, page: Page, mayExist: boolean): Promise<CopyResult>;
  /** By type, value and TTL. A key that is written meanwhile can get any verdict. Others' keys are never `extra`. */
  compare(source: S, page: Page): Promise<readonly Difference[]>;
  /** Deletes copies whose originals are gone. A key may not exist. */
  remove(page: Page, source: S): Promise<void>;
  /** For a sink whose scan also lists others' keys: takes keys that the source lacks, and gives those that are copies. */
  copiesAmong?(page: Page): Promise<readonly Buffer[]>;
  /** Undefined where its writes cannot be seen. It reports the copy's own too. */
  watch?(slots: readonly number[], onWrite: (write: KeyWrite) => void): Promise<Feed | undefined>;
  /** Says whether its replicas have, within `waitMs`, all that it has now of these slots. */
  awaitReplicas(slots: readonly number[], waitMs: number): Promise<boolean>;
  /** Fails if it may have lost a write that it acknowledged: by a flush, an eviction, a restart or a failover. */
  confirmIntact(slots: readonly number[]): Promise<void>;
}

/** One bounded step of a copy. Each key is counted as copied, or is in one of the three lists. */
export interface CopyResult {
  readonly copied: number;
  /** The source lacks these. Their copies have been left alone. */
  readonly absent?: readonly Buffer[];
  /** These go in parts, and none has begun. */
  readonly big?: readonly BigKey[];
  /** These did not fit into the step. */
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
  readonly backlog: number;
  /** Above 0 for a value that can only go whole: how long that takes. Once written it waits for the lock of its slot. */
  readonly wholeMs: number;
  /** It is gone, or is no longer big, and must be copied like any other key. */
  readonly hasEnded: boolean;
  /** Fields of it are expiring just now, which the sink's feed reports as writes. */
  readonly isExpiring?: boolean;
  /** Takes each write to it that the source's feed reports. */
  written(write: KeyWrite): void;
  /** Starts a pass that compares all of it, and repairs what differs. From then on, what it writes is compared too. */
  compare(): void;
  /** A few round trips, none of which holds a server for long. Steps never overlap. */
  step(feed: Omit<Feed, 'close'>): Promise<{ readonly parts: number; readonly hasWritten: boolean }>;
}

export interface Difference {
  readonly key: Buffer;
  /** `missing` is only on the source, and `extra` only on the sink. `evicted` is missing from a cache that may evict. */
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
  backlog(slots?: readonly number[]): number;
  /** The slowest of the written values in these slots that can only go whole. */
  slowestKey(slots: readonly number[]): Pick<BigKey, 'key' | 'wholeMs'> | undefined;
  /** How fast keys are written, and how fast they can be copied, in words. */
  describeRates(): string;
}

/** A try at a switch that was given up, with nothing changed. */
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
   */
  nextWave(status: CopyStatus, signal: AbortSignal, last?: FailedWave): Promise<Wave | 'compare-again' | undefined>;
  /** Runs `work` while no client can reach the slots, unless they cannot be locked in time. Then it unlocks them. */
  whileLocked(wave: Wave, work: (budgetMs: number) => Promise<void>): Promise<void>;
  /** Under the lock, behind the last key. Gives why the commit may not follow, as when a proxy has been unlocked. */
  prepare(slots: readonly number[]): Promise<string | undefined>;
  /** The point of no return. It may end the lock. */
  commit(slots: readonly number[]): Promise<void>;
  /** After the unlock, once the feed has shown that the sink has every write which the source took for these slots. */
  confirm(slots: readonly number[]): Promise<void>;
  /** These were written on the source after their slots had switched. No purge deletes them. To stop, it throws `late-write`. */
  reportLateWrites(keys: readonly Buffer[]): Promise<void>;
  /** Absent where the source keeps its keys. It gives `purge` the two ends, and afterwards ends the slots' move. */
  release?(slots: readonly number[], purge: (ends: PurgeEnds) => Promise<void>): Promise<void>;
}

/** One fingerprint of type and value for each key of a page. */
export type Digests = Buffer;

/** An end that holds keys of slots which another end serves. */
export interface Leftovers extends Keyspace {
  absent(page: Page): Promise<readonly Buffer[]>;
  digest(page: Page): Promise<Digests>;
  /** Deletes each key that has its digest, in one step with the look. Gives those that it left, but for absent ones. */
  removeIfEqual(page: Page, digests: Digests): Promise<readonly Buffer[]>;
  /** A short cut: deletes the keys that both ends have as they were copied, in the same way. Gives the others. */
  removeIfAsCopied?(page: Page): Promise<readonly Buffer[]>;
  /** Fails if a proxy routes the slots here, or their keeper is being replaced or is ahead of its replicas. */
  confirmUnused(): Promise<void>;
  /** Whether a scan that deletes as it goes has left any key of the slots. False where none can be skipped. */
  hasKeysLeft(slots: readonly number[]): Promise<boolean>;
}

/**
 * Whether a key that the keeper lacks, or has with another value, can be taken to have been changed by a client.
 * - `proven`: its data has an unbroken history since it held them all.
 * - `evicting`: it is a cache that has dropped keys, as the operator has allowed.
 * - `likely`: nothing speaks against that, and nothing proves it.
 * - `doubted`: it may have lost keys, or have older values. Only a key that it has with the same value may go.
 */
export type Trust =
  { readonly level: 'proven' | 'evicting' | 'likely' } | { readonly level: 'doubted'; readonly reason: string };

/** The end that serves some of the slots of a purge. */
export interface Keeper extends Keyspace {
  readonly slots: readonly number[];
  absent(page: Page): Promise<readonly Buffer[]>;
  /** That of a key which is too large to read at once equals no other. */
  digest(page: Page): Promise<Digests>;
  /** Those of the keys whose values differ from the leftovers, however large. */
  differing(page: Page): Promise<readonly Buffer[]>;
  /** Asks the live servers each time. */
  trust(): Promise<Trust>;
}

export interface PurgeEnds {
  readonly leftovers: Leftovers;
  readonly keepers: readonly Keeper[];
}

export interface Clock {
  /** In milliseconds. It never goes back. */
  now(): number;
  /** Returns early, and without an error, on the signal. */
  sleep(milliseconds: number, signal?: AbortSignal): Promise<void>;
}

/** Counts the work, and holds it to its pace. Each call that takes a signal may wait for hours, so no slot may be locked. */
export interface Throttle {
  enter(phase: MoveProgress['phase']): void;
  batchSize(most: number): number;
  pace(keys: number, since: number, signal: AbortSignal): Promise<void>;
  paceCompared(keys: number, since: number, signal: AbortSignal): Promise<void>;
  pacePurged(keys: number, since: number, signal: AbortSignal): Promise<void>;
  paceMembers(parts: number, since: number, signal: AbortSignal): Promise<void>;
  checkpoint(signal: AbortSignal): Promise<void>;
  /** For keys whose copies were given up. */
  takeBackKeys(keys: number): void;
  /** For work that runs beside other work. */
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
  /** For the names of each source's written keys. */
  readonly dirtyBytes?: number;
  /** With it, a copy that someone else has changed is made again, and it is told. Without it, that stops the transfer. */
  readonly onRepair?: (key: Buffer) => void;
}
