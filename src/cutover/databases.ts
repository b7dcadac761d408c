/** Which of Codis's databases go to the target, and to which of its own. */
import type { ServerInfo } from '../clients/server-info.js';
import { sum } from '../model/quantities.js';

/** A single server gets each database under its own number. A cluster has only database 0, and so gets one. */
export class Databases {
  /** Undefined for all. */
  readonly only: number | undefined;

  constructor(
    /** `--database`. */
    readonly chosen: number | undefined,
    private readonly toCluster: boolean,
  ) {
    this.only = chosen ?? (toCluster ? 0 : undefined);
  }

  onTarget(database: number): number {
    return this.toCluster ? 0 : database;
  }

  /** Those that have keys on either side. */
  inUse(sources: readonly ServerInfo[], targets: readonly ServerInfo[]): number[] {
    if (this.only !== undefined) return [this.only];
    return [...new Set([...sources, ...targets].flatMap(({ keyspace }) => [...keyspace.keys()]))].sort((a, b) => a - b);
  }

  countKeys(sources: readonly ServerInfo[]): number {
    return sum(this.inUse(sources, []).flatMap((database) => sources.map((info) => info.keyspace.get(database) ?? 0)));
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
