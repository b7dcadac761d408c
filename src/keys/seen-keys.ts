import { randomInt } from 'node:crypto';

/** 64 MB at the most. */
const MAX_BUCKETS = 2 ** 23;
const MAX_LOAD = 0.75;

/**
 * Tells a key that a scan finds again, by 63 bits of a hash of its name and database. Once it is full it takes no more,
 * so that memory stays bounded.
 */
export class SeenKeys {
  /** Two words to a bucket. The first is never 0 in one that is used. */
  private table = new Int32Array(2 * 1024);
  private size = 0;
  private readonly seeds = [randomInt(2 ** 31), randomInt(2 ** 31)] as const;

  get isFull(): boolean {
    return this.size >= MAX_BUCKETS * MAX_LOAD;
  }

  has(database: number, key: Buffer): boolean {
    return this.table[this.bucketOf(...this.hashOf(database, key))] !== 0;
  }

  /** Returns whether the key is new. */
  add(database: number, key: Buffer): boolean {
    const [first, second] = this.hashOf(database, key);
    const at = this.bucketOf(first, second);
    if (this.table[at] !== 0) return false;
    if (this.isFull) return true;
    this.table[at] = first;
    this.table[at + 1] = second;
    if (++this.size > (this.table.length / 2) * MAX_LOAD) this.grow();
    return true;
  }

  private hashOf(database: number, key: Buffer): [number, number] {
    let first = this.seeds[0] ^ Math.imul(database, 0x9e3779b1);
    let second = (this.seeds[1] + key.length) | 0;
    for (let at = 0; at < key.length; at++) {
      first = Math.imul(first ^ (key[at] as number), 0x85ebca6b);
      first ^= first >>> 15;
      second = Math.imul(second ^ first, 0xc2b2ae35);
      second ^= second >>> 13;
    }
    return [first | 1, second];
  }

  /** Where the hash is, or else where it belongs. */
  private bucketOf(first: number, second: number): number {
    const { table } = this;
    const mask = table.length - 1;
    let at = (second << 1) & mask;
    while (table[at] !== 0 && (table[at] !== first || table[at + 1] !== second)) at = (at + 2) & mask;
    return at;
  }

  private grow(): void {
    const old = this.table;
    this.table = new Int32Array(2 * old.length);
    for (let from = 0; from < old.length; from += 2) {
      if (old[from] === 0) continue;
      const to = this.bucketOf(old[from] as number, old[from + 1] as number);
      this.table[to] = old[from] as number;
      this.table[to + 1] = old[from + 1] as number;
    }
  }
}
