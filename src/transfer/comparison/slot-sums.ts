import { SLOT_COUNT } from '../../model/slots.js';

const FNV_BASIS = 0x811c9dc5;
const FNV_PRIME = 0x01000193;

/** For each database and slot, how many keys a scan found, and a checksum of their names. */
export class SlotSums {
  /** The counts, followed by the checksums. */
  private readonly byDatabase = new Map<number, Uint32Array>();

  add(database: number, slot: number, key: Buffer): void {
    let sums = this.byDatabase.get(database);
    if (sums === undefined) this.byDatabase.set(database, (sums = new Uint32Array(2 * SLOT_COUNT)));
    let hash = FNV_BASIS;
    for (let at = 0; at < key.length; at++) hash = Math.imul(hash ^ (key[at] as number), FNV_PRIME);
    sums[slot] = (sums[slot] as number) + 1;
    sums[SLOT_COUNT + slot] = (sums[SLOT_COUNT + slot] as number) + (hash ^ (hash >>> 15));
  }

  count(slots: readonly number[]): number {
    let count = 0;
    for (const sums of this.byDatabase.values()) for (const slot of slots) count += sums[slot] ?? 0;
    return count;
  }

  /** By database, those of the slots in which the two scans found different keys. */
  differences(other: SlotSums, slots: readonly number[]): Map<number, Set<number>> {
    const differences = new Map<number, Set<number>>();
    for (const database of new Set([...this.byDatabase.keys(), ...other.byDatabase.keys()])) {
      const [here, there] = [this.byDatabase.get(database), other.byDatabase.get(database)];
      const differsAt = (index: number): boolean => (here?.[index] ?? 0) !== (there?.[index] ?? 0);
      const differing = slots.filter((slot) => differsAt(slot) || differsAt(SLOT_COUNT + slot));
      if (differing.length > 0) differences.set(database, new Set(differing));
    }
    return differences;
  }
}
