/** Works out the memory of slots from those of their keys that were measured. */
import type { KeySize } from '../clients/key-size.js';
import { sum } from '../model/quantities.js';
import { ALL_SLOTS, slotOfKey } from '../model/slots.js';

export interface MeasuredKey extends KeySize {
  readonly database: number;
}

interface Sample {
  chosen: number;
  measured: number;
  bytes: number;
  largest: number;
}

/** Each slot of each database gets this many keys measured, even when the budget is spent. */
const LEAST_SAMPLE = 32;
const BIGGEST_KEPT = 5;

export class SlotScales {
  /** Largest first. */
  readonly biggest: MeasuredKey[] = [];
  private readonly samples = new Map<number, Sample[]>();
  private readonly wanted: ReadonlySet<number>;

  /** Every key of the slots is measured until the budget of keys is spent. */
  constructor(
    slots: readonly number[],
    private budget: number,
  ) {
    this.wanted = new Set(slots);
  }

  get measured(): number {
    return sum([...this.samples.values()].flat().map(({ measured }) => measured));
  }

  /** How many more keys of the slot it would take. */
  appetite(database: number, slot: number): number {
    return this.wanted.has(slot) ? Math.max(this.budget, LEAST_SAMPLE - this.sampleOf(database, slot).chosen) : 0;
  }

  /** Those of the keys that are to be measured. */
  choose(database: number, keys: readonly Buffer[]): Buffer[] {
    return keys.filter((key) => {
      const slot = slotOfKey(key);
      if (this.appetite(database, slot) <= 0) return false;
      this.sampleOf(database, slot).chosen++;
      this.budget--;
      return true;
    });
  }

  add(database: number, sizes: readonly KeySize[]): void {
    for (const size of sizes) {
      const sample = this.sampleOf(database, slotOfKey(size.key));
      sample.measured++;
      sample.bytes += size.bytes;
      sample.largest = Math.max(sample.largest, size.bytes);
      if (size.bytes <= (this.biggest[BIGGEST_KEPT - 1]?.bytes ?? 0)) continue;
      if (this.biggest.some((known) => known.database === database && known.key.equals(size.key))) continue;
      this.biggest.push({ ...size, key: Buffer.from(size.key), database });
      this.biggest.sort((a, b) => b.bytes - a.bytes).splice(BIGGEST_KEPT);
    }
  }

  /** A sample's largest key stands only for itself: one huge key would otherwise count for every key like it. */
  bytesOf(database: number, slot: number, keys: number): number {
    const { measured, bytes, largest } = this.sampleOf(database, slot);
    const usual = measured > 1 ? (bytes - largest) / (measured - 1) : bytes;
    return Math.round(bytes + Math.max(0, keys - measured) * usual);
  }

  private sampleOf(database: number, slot: number): Sample {
    const samples =
      this.samples.get(database) ?? ALL_SLOTS.map(() => ({ chosen: 0, measured: 0, bytes: 0, largest: 0 }));
    this.samples.set(database, samples);
    return samples[slot] as Sample;
  }
}
