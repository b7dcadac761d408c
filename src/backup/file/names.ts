/** What is remembered of millions of keys, by fingerprints of their names and in bounded memory. */
import { randomFillSync } from 'node:crypto';

/** New in each process, so that no choice of names makes them collide. */
const SEEDS = randomFillSync(new Int32Array(3));
const fingerprint = new Uint32Array(3);

/** Gives 96 bits, in an array that the next call overwrites. */
function fingerprintOf(database: number, key: Buffer): Uint32Array {
  let a = (SEEDS[0] as number) ^ Math.imul(database, 0x9e3779b1);
  let b = (SEEDS[1] as number) + database;
  let c = (SEEDS[2] as number) ^ key.length;
  for (let at = 0; at < key.length; at++) {
    const byte = key[at] as number;
    a = Math.imul(a ^ byte, 0x85ebca6b);
    a ^= a >>> 15;
    b = Math.imul(b ^ byte, 0xc2b2ae35) + a;
    b ^= b >>> 13;
    c = Math.imul(c ^ byte, 0x27d4eb2f) + b;
    c ^= c >>> 16;
  }
  fingerprint[0] = Math.imul(a ^ c, 0x9e3779b1) ^ (b >>> 16);
  fingerprint[1] = b;
  fingerprint[2] = c;
  return fingerprint;
}

const FILTER = { bitsPerKey: 16, probes: 3, minBits: 2 ** 23, maxBits: 2 ** 29 };

/** A Bloom filter: it knows every name that it was given, and seems to know a few in a thousand of the others. */
export class SeenNames {
  private readonly bits: Uint8Array;
  private readonly mask: number;

  constructor(expectedKeys: number) {
    const wanted = 2 ** Math.ceil(Math.log2(1 + expectedKeys * FILTER.bitsPerKey));
    this.mask = Math.min(FILTER.maxBits, Math.max(FILTER.minBits, wanted)) - 1;
    this.bits = new Uint8Array((this.mask + 1) / 8);
  }

  /** Returns whether the name was certainly new. */
  add(database: number, key: Buffer): boolean {
    return !this.probe(database, key, true);
  }

  mayHave(database: number, key: Buffer): boolean {
    return this.probe(database, key, false);
  }

  private probe(database: number, key: Buffer, adds: boolean): boolean {
    const parts = fingerprintOf(database, key);
    let hasAll = true;
    for (let index = 0; index < FILTER.probes; index++) {
      const bit = (parts[index] as number) & this.mask;
      const byte = this.bits[bit >>> 3] as number;
      const flag = 1 << (bit & 7);
      hasAll &&= (byte & flag) !== 0;
      if (adds) this.bits[bit >>> 3] = byte | flag;
    }
    return hasAll;
  }
}

/** One of `count` equal shares of all names. */
export interface Share {
  readonly index: number;
  readonly count: number;
}

export function isInShare({ index, count }: Share, database: number, key: Buffer): boolean {
  return count === 1 || (fingerprintOf(database, key)[2] as number) % count === index;
}

/** The fingerprint, and the record's number in two halves. */
const ENTRY_WORDS = 5;
const HALF = 2 ** 32;

/** For each key that a file has more than once, the number of the record that counts. */
export class LastRecords {
  size = 0;
  private table = new Uint32Array(1024 * ENTRY_WORDS);

  set(database: number, key: Buffer, record: number): void {
    if (this.size >= (0.75 * this.table.length) / ENTRY_WORDS) this.grow();
    const parts = fingerprintOf(database, key);
    const at = this.find(parts, 0);
    if (this.recordAt(at) === 0) this.size++;
    this.table.set(parts, at);
    this.table[at + 3] = record % HALF;
    this.table[at + 4] = record / HALF;
  }

  /** 0 for a key that was never set. */
  get(database: number, key: Buffer): number {
    return this.size === 0 ? 0 : this.recordAt(this.find(fingerprintOf(database, key), 0));
  }

  private recordAt(at: number, table = this.table): number {
    return (table[at + 3] as number) + (table[at + 4] as number) * HALF;
  }

  /** Where the fingerprint that begins at `from` is, or belongs. */
  private find(parts: Uint32Array, from: number): number {
    const { table } = this;
    const mask = table.length / ENTRY_WORDS - 1;
    for (let index = (parts[from] as number) & mask; ; index = (index + 1) & mask) {
      const at = index * ENTRY_WORDS;
      const isSame =
        table[at] === parts[from] && table[at + 1] === parts[from + 1] && table[at + 2] === parts[from + 2];
      if (isSame || this.recordAt(at) === 0) return at;
    }
  }

  private grow(): void {
    const old = this.table;
    this.table = new Uint32Array(2 * old.length);
    for (let at = 0; at < old.length; at += ENTRY_WORDS) {
      if (this.recordAt(at, old) !== 0) this.table.set(old.subarray(at, at + ENTRY_WORDS), this.find(old, at));
    }
  }
}
