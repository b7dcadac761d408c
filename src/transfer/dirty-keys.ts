/** What the runtime spends on an entry of a set, beyond the name's bytes. */
const ENTRY_BYTES = 80;

interface SlotKeys {
  readonly names: Set<string>;
  bytes: number;
}

/** Names of written keys, by slot. They are kept as latin1 strings, which hold any bytes and can be compared in a set. */
export class DirtyKeys {
  private readonly bySlot = new Map<number, SlotKeys>();
  /** The memory that it takes. */
  bytes = 0;

  add(slot: number, key: Buffer): void {
    let keys = this.bySlot.get(slot);
    if (keys === undefined) this.bySlot.set(slot, (keys = { names: new Set(), bytes: 0 }));
    const before = keys.names.size;
    if (keys.names.add(key.toString('latin1')).size === before) return;
    keys.bytes += key.length + ENTRY_BYTES;
    this.bytes += key.length + ENTRY_BYTES;
  }

  has(slot: number, key: Buffer): boolean {
    return this.bySlot.get(slot)?.names.has(key.toString('latin1')) ?? false;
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

  list(slot: number): Buffer[] {
    return Array.from(this.bySlot.get(slot)?.names ?? [], (name) => Buffer.from(name, 'latin1'));
  }

  /** Empties a slot. */
  take(slot: number): Iterable<string> {
    const { names = [], bytes = 0 } = this.bySlot.get(slot) ?? {};
    this.bytes -= bytes;
    this.bySlot.delete(slot);
    return names;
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
}
