/**
 * Tracking names each key that a purge deletes, and cannot tell that from a client's write. To remember them all would
 * cost more than the purge. So names that the purge has announced are looked up a page at a time, and reported only if
 * they exist. A write to a key that it has yet to reach is reported at once, and so keeps that key.
 */
import type { KeyWrite } from '../interfaces.js';
import { inPages, PAGE_KEYS } from '../step-queue.js';

/** Many times the keys that a purge has in flight. One that loses its place is reported like any other. */
const TABLE_SIZE = 1 << 17;

export class DeletionFilter {
  /** Hashes of the announced names. */
  private expected: Int32Array | undefined;
  private held: Buffer[] = [];
  private readonly lookUps = new Set<Promise<void>>();

  /** `existing` gives those of the keys that are in any database. */
  constructor(
    private readonly existing: (keys: readonly Buffer[]) => Promise<readonly Buffer[]>,
    private readonly report: (write: KeyWrite) => void,
  ) {}

  expect(keys: readonly Buffer[]): void {
    const expected = (this.expected ??= new Int32Array(TABLE_SIZE));
    for (const key of keys) {
      const hash = hashOf(key);
      expected[hash % TABLE_SIZE] = hash;
    }
  }

  /** False for a write that must be reported at once. */
  hold({ key, database }: KeyWrite): boolean {
    if (this.expected === undefined || database !== undefined) return false;
    const hash = hashOf(key);
    if (this.expected[hash % TABLE_SIZE] !== hash) return false;
    this.expected[hash % TABLE_SIZE] = 0;
    if (this.held.push(key) >= PAGE_KEYS) this.lookUpHeld();
    return true;
  }

  /** Once this returns, each write that was held before has been reported, unless its key is gone. Never fails. */
  async flush(): Promise<void> {
    this.expected?.fill(0);
    this.lookUpHeld();
    await Promise.all(this.lookUps);
  }

  private lookUpHeld(): void {
    for (const keys of inPages(this.held)) {
      const lookUp = this.existing(keys)
        // In doubt, a client wrote them.
        .catch(() => keys)
        .then((written) => {
          this.lookUps.delete(lookUp);
          for (const key of written) this.report({ key, database: undefined });
        });
      this.lookUps.add(lookUp);
    }
    this.held = [];
  }
}

/** FNV-1a, made positive. */
function hashOf(key: Buffer): number {
  let hash = 0x811c9dc5 | 0;
  for (let at = 0; at < key.length; at++) hash = Math.imul(hash ^ (key[at] as number), 0x01000193);
  return hash >>> 2 || 1;
}
