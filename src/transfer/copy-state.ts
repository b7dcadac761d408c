/** What is known of the copies of one source's keys. It does no I/O, and its memory is bounded. */
import { isServerLocalKey } from '../model/keys.js';
import { sum } from '../model/quantities.js';
import { SLOT_COUNT, slotOfKey } from '../model/slots.js';
import type { BigKey, KeyWrite } from './interfaces.js';

/**
 * - `new`: the sink has none of its keys.
 * - `stale`: the sink has copies, and writes have been missed since they were made.
 * - `copying`, `comparing`, `ready`: its writes are followed. Only a `ready` slot may switch.
 * - `switching`: the commit has been sent, so no copy may be written unless the slot is locked again.
 * - `switched`: the sink serves it, and each write that its source still takes is reported.
 */
export type SlotState = 'new' | 'stale' | 'copying' | 'comparing' | 'ready' | 'switching' | 'switched';

export interface FollowedKey {
  readonly big: BigKey;
  /** The engine wrote the copy since the sink's feed was last read, so a write that the feed reports may be its own. */
  hasWritten: boolean;
  /** The copy was current when its comparison began, and the key has not been written since. */
  shouldBeEqual?: boolean;
}

export class CopyState {
  /** Written on the source since they were copied. */
  readonly dirty = new DirtyKeys();
  /** Written on the sink, by anyone, since they were compared. */
  readonly unverified = new DirtyKeys();
  /** Written on the source after their slot's commit was sent. */
  readonly late = new DirtyKeys();
  /** Every database that has had keys. It only grows, since the copy of a database's last key must be deleted too. */
  readonly databases = new Set<number>();
  private readonly states = new Array<SlotState | undefined>(SLOT_COUNT).fill(undefined);
  /** Slots that have been stale, and not ready since. */
  private readonly outdated = new Set<number>();
  private readonly bigKeys = new Map<number, Map<string, FollowedKey[]>>();

  constructor(private readonly maxBytes: number) {}

  of(slot: number): SlotState | undefined {
    return this.states[slot];
  }

  set(slots: readonly number[], state: SlotState): void {
    for (const slot of slots) {
      this.states[slot] = state;
      if (state === 'stale') this.outdated.add(slot);
      else if (state === 'ready') this.outdated.delete(slot);
      if (this.follows(slot)) continue;
      this.dirty.take(slot);
      this.unverified.take(slot);
      this.bigKeys.delete(slot);
    }
  }

  /** Keys that are still dirty were written under the lock, or have expired. `LateWriteDetector` tells which. */
  beginSwitch(slots: readonly number[]): void {
    this.dirty.moveTo(this.late, slots);
    this.set(slots, 'switching');
  }

  /** The given slots that are in one of these states. */
  among(slots: readonly number[], ...states: SlotState[]): number[] {
    return slots.filter((slot) => states.includes(this.states[slot] as SlotState));
  }

  follows(slot: number): boolean {
    const state = this.states[slot];
    return state === 'copying' || state === 'comparing' || state === 'ready';
  }

  /** Whether missed writes can explain a difference in the slot. */
  isOutdated(slot: number): boolean {
    return this.outdated.has(slot);
  }

  /** Half of the memory limit is used: time to process written keys, well before a slot must be marked stale. */
  get isOverHighWater(): boolean {
    return Math.max(this.dirty.bytes, this.unverified.bytes, this.late.bytes) > this.maxBytes / 2;
  }

  /** How many keys and parts of big keys are dirty. Infinity while a big key needs a whole pass. */
  dirtyCount(slots: readonly number[]): number {
    return this.dirty.count(slots) + sum(this.bigKeysOf(slots).map(({ big }) => big.dirtyCount));
  }

  /** Leaves out the big keys that must be copied in one step, since those wait for the lock. */
  dirtyCountBeforeLock(slots: readonly number[]): number {
    const due = this.bigKeysOf(slots).filter(({ big }) => big.wholeMs === 0 || big.dirtyCount === Infinity);
    return this.dirty.count(slots) + sum(due.map(({ big }) => big.dirtyCount));
  }

  /** Returns whether the write was to a slot that is followed. */
  sourceWrote(write: KeyWrite): boolean {
    const { key, database } = write;
    const slot = slotOfKey(key);
    const state = this.states[slot];
    if (state === undefined || isServerLocalKey(key)) return false;
    // After the switch, a removal is the purge's own or an expiry.
    const isExplained = write.isRemoval || write.mayBeFieldExpiry;
    if (state === 'switching' || (state === 'switched' && !isExplained)) this.late.add(slot, key, database);
    if (!this.follows(slot)) return false;
    const found = this.findBigKeys(slot, key, database);
    for (const followed of found) {
      followed.big.written(write);
      followed.shouldBeEqual = false;
    }
    // Another database may have a small key of the same name.
    if (found.length === 0 || database === undefined) this.markDirty(key, slot, database);
    return true;
  }

  sinkWrote(key: Buffer, slot = slotOfKey(key), database?: number): void {
    const state = this.states[slot];
    // A slot that is still being copied will be compared whole.
    if ((state !== 'comparing' && state !== 'ready' && state !== 'switching') || isServerLocalKey(key)) return;
    if (database !== undefined) this.databases.add(database);
    this.unverified.add(slot, key, database);
    if (this.unverified.bytes > this.maxBytes) this.markBusiestSlotsStale(this.unverified);
  }

  markDirty(key: Buffer, slot = slotOfKey(key), database?: number): void {
    if (!this.follows(slot)) return;
    this.dirty.add(slot, key, database);
    if (this.dirty.bytes > this.maxBytes) this.markBusiestSlotsStale();
  }

  /**
   * Stops following the slots that have half of these keys. They are compared in full later; the other slots are still
   * followed.
   */
  markBusiestSlotsStale(keys = this.dirty): void {
    const half = keys.bytes / 2;
    for (const slot of keys.busiestSlots()) {
      if (keys.bytes > half && this.follows(slot)) this.set([slot], 'stale');
    }
  }

  get hasBigKeys(): boolean {
    return this.bigKeys.size > 0;
  }

  /** Whether the key is copied in parts, in which case nothing else may write its copy. */
  isBig(database: number, key: Buffer): boolean {
    return this.hasBigKeys && this.findBigKeys(slotOfKey(key), key, database).length > 0;
  }

  findBigKeys(slot: number, key: Buffer, database?: number): readonly FollowedKey[] {
    const named = this.bigKeys.get(slot)?.get(key.toString('latin1')) ?? [];
    return database === undefined ? named : named.filter(({ big }) => big.database === database);
  }

  bigKeysOf(slots: readonly number[]): FollowedKey[] {
    return this.hasBigKeys ? slots.flatMap((slot) => [...(this.bigKeys.get(slot)?.values() ?? [])].flat()) : [];
  }

  addBigKey(big: BigKey): void {
    const slot = slotOfKey(big.key);
    // A scan can give a key twice.
    if (!this.follows(slot) || this.isBig(big.database, big.key)) return;
    if (this.states[slot] !== 'copying') big.compare();
    const named = this.bigKeys.get(slot) ?? new Map<string, FollowedKey[]>();
    named.set(big.key.toString('latin1'), [...this.findBigKeys(slot, big.key), { big, hasWritten: false }]);
    this.bigKeys.set(slot, named);
  }

  /** From here on it is copied like any other key. */
  endBigKey({ big }: FollowedKey): void {
    const slot = slotOfKey(big.key);
    const others = this.findBigKeys(slot, big.key).filter((each) => each.big !== big);
    this.bigKeys.get(slot)?.set(big.key.toString('latin1'), others);
    this.markDirty(big.key, slot);
  }
}

/** What the runtime spends on an entry of a map, beyond the name's bytes. */
const ENTRY_BYTES = 80;

interface SlotKeys {
  /** For each key name, a bit for each database in which the key may have been written. */
  readonly names: Map<string, number>;
  bytes: number;
}

/** An unknown database, or one too high to have a bit, sets all bits. */
const bitsOf = (database = Infinity): number => (database < 30 ? 1 << database : -1);

/** Names of written keys, by slot. They are kept as latin1 strings, which hold any bytes and can be looked up. */
export class DirtyKeys {
  private readonly bySlot = new Map<number, SlotKeys>();
  /** Estimated memory use. */
  bytes = 0;

  add(slot: number, key: Buffer, database?: number): void {
    this.addName(slot, key.toString('latin1'), bitsOf(database));
  }

  /** Whether the key may have been written: in `database` if one is given, or else in any. */
  has(slot: number, key: Buffer, database?: number): boolean {
    return ((this.bySlot.get(slot)?.names.get(key.toString('latin1')) ?? 0) & bitsOf(database)) !== 0;
  }

  count(slots: Iterable<number>): number {
    let count = 0;
    for (const slot of slots) count += this.bySlot.get(slot)?.names.size ?? 0;
    return count;
  }

  /** The slots that have dirty keys, those with the most first. */
  busiestSlots(): number[] {
    return [...this.bySlot].sort(([, a], [, b]) => b.bytes - a.bytes).map(([slot]) => slot);
  }

  /** The keys that may have been written in that database. */
  list(slots: readonly number[], database: number): Buffer[] {
    const entries = slots.flatMap((slot) => [...(this.bySlot.get(slot)?.names ?? [])]);
    return entries.filter(([, bits]) => bits & bitsOf(database)).map(([name]) => Buffer.from(name, 'latin1'));
  }

  /** Empties these slots into another set. */
  moveTo(other: DirtyKeys, slots: readonly number[]): void {
    for (const slot of slots) {
      const keys = this.bySlot.get(slot);
      if (keys === undefined) continue;
      if (other.bySlot.has(slot)) {
        for (const [name, bits] of keys.names) other.addName(slot, name, bits);
      } else {
        other.bySlot.set(slot, keys);
        other.bytes += keys.bytes;
      }
      this.take(slot);
    }
  }

  /** Empties a slot. */
  take(slot: number): Iterable<string> {
    const { names, bytes = 0 } = this.bySlot.get(slot) ?? {};
    this.bytes -= bytes;
    this.bySlot.delete(slot);
    return names?.keys() ?? [];
  }

  /** Empties each slot when its turn comes. Names become buffers `max` at a time, since those take far more memory. */
  *takeInBatches(slots: readonly number[], max: number): Generator<Buffer[]> {
    let keys: Buffer[] = [];
    for (const slot of slots) {
      for (const name of this.take(slot)) {
        if (keys.push(Buffer.from(name, 'latin1')) < max) continue;
        yield keys;
        keys = [];
      }
    }
    if (keys.length > 0) yield keys;
  }

  private addName(slot: number, name: string, bits: number): void {
    let keys = this.bySlot.get(slot);
    if (keys === undefined) this.bySlot.set(slot, (keys = { names: new Map(), bytes: 0 }));
    const before = keys.names.get(name);
    keys.names.set(name, (before ?? 0) | bits);
    if (before !== undefined) return;
    keys.bytes += name.length + ENTRY_BYTES;
    this.bytes += name.length + ENTRY_BYTES;
  }
}
