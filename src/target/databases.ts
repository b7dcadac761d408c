/** Which of the source's databases go to the target, and to which of its own. */
import type { ServerInfo } from '../clients/server-info.js';
import { sum } from '../model/quantities.js';
import { TargetClient } from './client.js';

export class Databases {
  constructor(
    /** The only one that is copied; undefined for all. */
    readonly only: number | undefined,
    /** Its number on the target. */
    readonly renumberedTo = only,
    /** `--database`. */
    readonly chosen?: number,
  ) {}

  /** Each database goes under its own number. A cluster gets a chosen one as 0, and most clusters have no other. */
  static choose(chosen: number | undefined, target: TargetClient): Databases {
    const takesOne = target.isCluster && (chosen !== undefined || !target.hasDatabases);
    return takesOne ? new Databases(chosen ?? 0, 0, chosen) : new Databases(chosen, chosen, chosen);
  }

  onTarget(database: number): number {
    return this.renumberedTo ?? database;
  }

  /** Those that are copied and may have keys. */
  inUse(sources: readonly ServerInfo[]): number[] {
    if (this.only !== undefined) return [this.only];
    return [...new Set(sources.flatMap(({ keyspace }) => [...keyspace.keys()]))].sort((a, b) => a - b);
  }

  countKeys(sources: readonly ServerInfo[]): number {
    return sum(this.inUse(sources).flatMap((database) => sources.map((info) => info.keyspace.get(database) ?? 0)));
  }

  /** Keys by database, for those that are not copied. */
  leftBehind(sources: readonly ServerInfo[]): Map<number, number> {
    const left = new Map<number, number>();
    for (const [database, keys] of sources.flatMap(({ keyspace }) => [...keyspace])) {
      if (database !== (this.only ?? database)) left.set(database, (left.get(database) ?? 0) + keys);
    }
    return left;
  }
}
