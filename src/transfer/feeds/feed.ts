/** A write feed says which keys of one master change. Copy their state again, and never replay a command. */
import type { KeyWrite, Marker } from '../interfaces.js';

/** A command's name, then its arguments. */
export type Words = readonly Buffer[];

export function everyNth(step: number, words: Words, first: number): Buffer[] {
  return words.filter((_, index) => index >= first && (index - first) % step === 0);
}

/** Called in the server's order, for keys of every slot. A key that did not change may be reported too. */
export interface FeedListener {
  /** Also for a key that was deleted or evicted, and for an expired one once the server has removed it. */
  written(write: KeyWrite): void;
  /** Keys changed without being named, as by FLUSHALL, FLUSHDB, SWAPDB or SLOTSDEL. No earlier copy can be trusted. */
  flushed(): void;
  /** One command or script wrote outside the slot by which a proxy routed it. Gets that first key, then the others. */
  readonly crossedSlots?: ((keys: Buffer[]) => void) | undefined;
  /** Gets a client's EVAL, EVALSHA, FCALL or SCRIPT, where the stream has those. `name` is in capitals. */
  readonly sawScript?: ((name: string, words: Words) => void) | undefined;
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
   * Once this returns, the listener has been told of every write that the server acknowledged before the call. It takes
   * one round trip, and calls may overlap. If a write may have been missed it fails, and so does every later call:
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
