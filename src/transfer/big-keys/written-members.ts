/** What was written to one big key since it was last read, in bounded memory. */
import type { ScoreRange } from '../feeds/feed.js';

/** What a name costs in a `Set`, beyond its bytes. */
const NAME_OVERHEAD_BYTES = 50;
const MOST_BYTES = 24 * 1024 * 1024;
/** Further ranges are dropped, and their members found by rank. */
const MOST_RANGES = 10_000;

export class WrittenMembers {
  private readonly names = new Set<string>();
  private readonly ranges = new Map<string, ScoreRange>();
  private bytes = 0;

  get count(): number {
    return this.names.size + this.ranges.size;
  }

  get isFull(): boolean {
    return this.bytes > MOST_BYTES;
  }

  add(names: readonly Buffer[]): void {
    for (const name of names) {
      const before = this.names.size;
      if (this.names.add(name.toString('latin1')).size > before) this.bytes += name.length + NAME_OVERHEAD_BYTES;
    }
  }

  addRange(range: ScoreRange): void {
    if (this.ranges.size < MOST_RANGES) this.ranges.set(`${range.min} ${range.max}`, range);
  }

  /** The oldest first. */
  take(most: number): Buffer[] {
    const taken: Buffer[] = [];
    for (const name of this.names) {
      if (taken.length === most) break;
      this.names.delete(name);
      this.bytes -= name.length + NAME_OVERHEAD_BYTES;
      taken.push(Buffer.from(name, 'latin1'));
    }
    return taken;
  }

  takeRanges(most: number): ScoreRange[] {
    const taken = [...this.ranges].slice(0, most);
    for (const [id] of taken) this.ranges.delete(id);
    return taken.map(([, range]) => range);
  }
}
