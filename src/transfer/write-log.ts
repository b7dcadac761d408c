/** What the runtime spends on an entry of a set, beyond the name's bytes. */
const ENTRY_BYTES = 80;

interface SlotLog {
  readonly names: Set<string>;
  bytes: number;
}

/** Key names by slot. They are kept as latin1 strings, which hold any bytes and can be compared in a set. */
export class WriteLog {
  private readonly bySlot = new Map<number, SlotLog>();
  /** The memory that it takes. */
  bytes = 0;

  add(slot: number, key: Buffer): void {
    let log = this.bySlot.get(slot);
    if (log === undefined) this.bySlot.set(slot, (log = { names: new Set(), bytes: 0 }));
    const before = log.names.size;
    if (log.names.add(key.toString('latin1')).size === before) return;
    log.bytes += key.length + ENTRY_BYTES;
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

  bytesOf(slot: number): number {
    return this.bySlot.get(slot)?.bytes ?? 0;
  }

  list(slot: number): Buffer[] {
    return Array.from(this.bySlot.get(slot)?.names ?? [], (name) => Buffer.from(name, 'latin1'));
  }

  /** Empties a slot's log. The names become buffers only as they are used, since a buffer takes far more memory. */
  take(slot: number): Iterable<string> {
    const names = this.bySlot.get(slot)?.names ?? [];
    this.bytes -= this.bytesOf(slot);
    this.bySlot.delete(slot);
    return names;
  }
}
