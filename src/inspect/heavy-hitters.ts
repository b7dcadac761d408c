export interface Hitter {
  /** Counted since the name was last taken in, so never above the truth. */
  hits: number;
  /** The most hits that it can have had before that. */
  readonly uncounted: number;
  readonly hitsByKind: Map<string, number>;
}

/**
 * The most frequent names of a stream, in fixed memory: when the table is full, its colder half is forgotten. A name
 * with more than 2/capacity of all hits is always in it. (Space-Saving, evicting in batches.)
 */
export class HeavyHitters {
  private readonly table = new Map<string, Hitter>();
  /** No forgotten name has had more hits. */
  private forgotten = 0;

  constructor(private readonly capacity: number) {}

  add(name: string, kind: string): void {
    let hitter = this.table.get(name);
    if (hitter === undefined) {
      if (this.table.size >= this.capacity) this.forgetColderHalf();
      hitter = { hits: 0, uncounted: this.forgotten, hitsByKind: new Map() };
      this.table.set(name, hitter);
    }
    hitter.hits++;
    hitter.hitsByKind.set(kind, (hitter.hitsByKind.get(kind) ?? 0) + 1);
  }

  top(count: number): [name: string, hitter: Hitter][] {
    return [...this.table].sort(([, a], [, b]) => b.hits - a.hits).slice(0, count);
  }

  private forgetColderHalf(): void {
    const bounds = Float64Array.from(this.table.values(), ({ hits, uncounted }) => hits + uncounted).sort();
    this.forgotten = bounds[bounds.length >> 1] ?? 0;
    for (const [name, { hits, uncounted }] of this.table) {
      if (hits + uncounted <= this.forgotten) this.table.delete(name);
    }
  }
}
