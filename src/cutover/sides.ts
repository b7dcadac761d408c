/** Codis and the target, opened for reading side by side. */
import type { Context } from '../clients/context.js';
import type { RedisConnection } from '../clients/redis.js';
import { readInfo } from '../clients/server-info.js';
import { failed } from '../model/errors.js';
import { ALL_SLOTS, SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import { ServerSource } from '../transfer/redis/server-source.js';
import { ValueComparer } from '../transfer/values/comparer.js';
import { serverSide } from '../transfer/values/side.js';
import type { ValueSide } from '../transfer/values/side.js';
import type { Databases } from './databases.js';
import type { SourceGroup } from './sources.js';
import { targetSide } from './target/reading.js';
import type { Target } from './target/target.js';

/** Keys of one database, and the group that they are read from. */
export interface KeyBatch {
  readonly source: SourceGroup | undefined;
  readonly database: number;
  readonly keys: readonly Buffer[];
}

export interface Ends {
  readonly sources: readonly SourceGroup[];
  readonly target: Target;
  readonly databases: Databases;
}

export class Sides implements Ends {
  readonly sources: readonly SourceGroup[];
  readonly target: Target;
  readonly databases: Databases;
  private readonly owners = new Array<SourceGroup | undefined>(SLOT_COUNT).fill(undefined);
  private readonly servers = new Map<SourceGroup, ServerSource>();
  private readonly comparers = new Map<string, ValueComparer>();

  private constructor(
    private readonly signal: AbortSignal,
    ends: Ends,
  ) {
    ({ sources: this.sources, target: this.target, databases: this.databases } = ends);
    for (const source of this.sources) for (const slot of source.slots) this.owners[slot] = source;
  }

  static async use<T>(context: Context, ends: Ends, work: (sides: Sides) => Promise<T>): Promise<T> {
    const sides = new Sides(context.signal, ends);
    const sinkRoundTripMs = Math.max(0, ...(await ends.target.masters()).map(({ traits }) => traits.roundTripMs));
    const open = (source: SourceGroup): Promise<ServerSource> =>
      ServerSource.open(context, {
        address: source.master,
        // A script can leave a key on any group, whatever its slot.
        slots: ALL_SLOTS,
        database: ends.databases.only,
        sinkRoundTripMs,
        confirmMaster: () => sides.confirmMaster(source),
      });
    try {
      await allEnded(ends.sources.map(async (source) => sides.servers.set(source, await open(source))));
      return await work(sides);
    } finally {
      for (const server of sides.servers.values()) server.close();
    }
  }

  ownerOf(key: Buffer): SourceGroup | undefined {
    return this.owners[slotOfKey(key)];
  }

  server(source: SourceGroup): ServerSource {
    return this.servers.get(source) as ServerSource;
  }

  groupOf(server: ServerSource): SourceGroup {
    return this.sources.find((source) => this.server(source) === server) as SourceGroup;
  }

  connection(source: SourceGroup): RedisConnection {
    return this.server(source).reader.source;
  }

  /** Codis comes first. */
  valueSides(source: SourceGroup, database: number): [ValueSide, ValueSide] {
    return [serverSide(this.connection(source), database), targetSide(this.target, this.databases.onTarget(database))];
  }

  comparer(source: SourceGroup, database: number): ValueComparer {
    const name = `${source.group}/${database}`;
    const comparer = this.comparers.get(name) ?? new ValueComparer(...this.valueSides(source, database), this.signal);
    this.comparers.set(name, comparer);
    return comparer;
  }

  byOwner(database: number, keys: readonly Buffer[], sourceOf = (key: Buffer) => this.ownerOf(key)): KeyBatch[] {
    const batches = new Map<SourceGroup | undefined, Buffer[]>();
    for (const key of keys) {
      const source = sourceOf(key);
      if (batches.get(source)?.push(key) === undefined) batches.set(source, [key]);
    }
    return [...batches].map(([source, owned]) => ({ source, database, keys: owned }));
  }

  /** Those of the keys that the batch's group lacks. */
  async absent({ source, database, keys }: KeyBatch): Promise<readonly Buffer[]> {
    return source === undefined ? keys : this.server(source).absent({ database, keys });
  }

  private async confirmMaster(source: SourceGroup): Promise<void> {
    if ((await readInfo(this.connection(source), 'replication')).isMaster) return;
    throw failed('not-a-master', `${source.master} is no longer the master of group ${source.group}`, {
      hint: 'codis-admin check',
    });
  }
}
