/** What the runtime spends on an entry of a map, beyond the name's bytes. */
const ENTRY_BYTES = 80;

interface SlotKeys {
  /** With a bit for each database in which it may have been written. */
  readonly names: Map<string, number>;
  bytes: number;
}

/** An unknown database, or one with no bit of its own, stands for any. */
const bitsOf = (database = Infinity): number => (database < 30 ? 1 << database : -1);

/** Names of written keys, by slot. They are kept as latin1 strings, which hold any bytes and can be looked up. */
export class DirtyKeys {
  private readonly bySlot = new Map<number, SlotKeys>();
  /** The memory that it takes. */
  bytes = 0;

  add(slot: number, key: Buffer, database?: number): void {
    this.addName(slot, key.toString('latin1'), bitsOf(database));
  }

  /** With a database: whether it may have been written in that one. */
  has(slot: number, key: Buffer, database?: number): boolean {
    return ((this.bySlot.get(slot)?.names.get(key.toString('latin1')) ?? 0) & bitsOf(database)) !== 0;
  }

  count(slots: Iterable<number>): number {
    let count = 0;
    for (const slot of slots) count += this.bySlot.get(slot)?.names.size ?? 0;
    return count;
  }

  /** The slots that have any, those with the most first. */
  busiestSlots(): number[] {
    return [...this.bySlot].sort(([, a], [, b]) => b.bytes - a.bytes).map(([slot]) => slot);
  }

  /** Those that may have been written in that database. */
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

  /** Empties each slot when its turn comes. Names become buffers `most` at a time, since those take far more memory. */
  *takeInBatches(slots: readonly number[], most: number): Generator<Buffer[]> {
    let keys: Buffer[] = [];
    for (const slot of slots) {
      for (const name of this.take(slot)) {
        if (keys.push(Buffer.from(name, 'latin1')) < most) continue;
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
