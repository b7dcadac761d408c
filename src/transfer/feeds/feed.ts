/** A write feed says which keys of one master change. Copy their state again, and never replay a command. */
import type { Argument } from '../../clients/redis.js';

/** A command's name, then its arguments. */
export type Words = readonly Buffer[];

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
}

/** Called in the server's order, for keys of every slot. A key that did not change may be reported too. */
export interface FeedListener {
  /** Also for a key that was deleted or evicted, and for an expired one once the server has removed it. */
  written(write: KeyWrite): void;
  /** Keys changed without being named, as by FLUSHALL, FLUSHDB, SWAPDB or SLOTSDEL. No earlier copy can be trusted. */
  flushed(): void;
  /** One command or script wrote outside the slot by which a proxy routed it. Gets that first key, then the others. */
  readonly crossedSlots?: ((keys: Buffer[]) => void) | undefined;
}

/** Places a read in the order of the reported writes. */
export interface Marker {
  /** To send in the same MULTI as the read. */
  readonly command: Argument[];
  /** Call it before sending. The listener runs after each earlier write was reported, and before any later one. */
  onSeen(listener: () => void): void;
}

/**
 * - `tracking` needs Redis 6, and costs the server least. It names neither databases nor members. It is silent when
 *   only a stream's groups or last id change (XACK, XAUTOCLAIM, XCLAIM, XGROUP, XREADGROUP, XSETID), so its user must
 *   compare streams itself.
 * - `replication` works on every server, and has the commands. It changes settings while it runs.
 */
export type FeedKind = 'tracking' | 'replication';

/** Reports every write that the server runs after the feed has started. Start it before reading the first key. */
export interface WriteFeed {
  readonly kind: FeedKind;
  /**
   * Once this returns, the listener has been told of every write that the server acknowledged before the call. It
   * takes one round trip, and calls may overlap. If a write may have been missed it fails, and so does every later call:
   * - `feed-broken`: the stream was cut, the server is no longer a master, or notifications were switched off;
   * - `unknown-write`: the server ran a command whose keys cannot be told;
   * - `server-unreachable`.
   */
  barrier(): Promise<void>;
  marker?(): Marker;
  /** Asks for the commands with which scripts write this key, or any key, even where that costs the server more. */
  wantScriptCommands?(key: Buffer | undefined): void;
  /** Never fails. The listener is not called afterwards. */
  close(): Promise<void>;
}
