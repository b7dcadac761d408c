/** Codis and the target, opened for reading side by side. */
import { ValueComparer } from '../../transfer/values/comparer.js';
import { serverSide } from '../../transfer/values/side.js';
import type { ValueSide } from '../../transfer/values/side.js';
import type { Context } from '../../live/context.js';
import { SLOT_COUNT, slotOfKey } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import { asNumber } from '../../remote/redis.js';
import type { RedisConnection } from '../../remote/redis.js';
import type { Databases } from '../databases.js';
import type { Source } from '../sources.js';
import { targetSide } from '../target/reading.js';
import type { Target } from '../target/target.js';

/** Keys of one database, whose slots have one owner or none. */
export interface KeyBatch {
  readonly source: Source | undefined;
  readonly database: number;
  readonly keys: readonly Buffer[];
}

export interface Ends {
  readonly sources: readonly Source[];
  readonly target: Target;
  readonly databases: Databases;
}

export class Sides implements Ends {
  readonly sources: readonly Source[];
  readonly target: Target;
  readonly databases: Databases;
  private readonly owners = new Array<Source | undefined>(SLOT_COUNT).fill(undefined);
  private readonly connections = new Map<Source, RedisConnection>();
  private readonly comparers = new Map<string, ValueComparer>();

  private constructor(
    private readonly signal: AbortSignal,
    ends: Ends,
  ) {
    ({ sources: this.sources, target: this.target, databases: this.databases } = ends);
    for (const source of this.sources) for (const slot of source.slots) this.owners[slot] = source;
  }

  static async use<T>({ remotes, signal }: Context, ends: Ends, work: (sides: Sides) => Promise<T>): Promise<T> {
    const sides = new Sides(signal, ends);
    try {
      await allEnded(
        ends.sources.map(async (source) =>
          sides.connections.set(source, await remotes.connect(source.master, { exactIntegers: true })),
        ),
      );
      return await work(sides);
    } finally {
      for (const connection of sides.connections.values()) connection.close();
    }
  }

  ownerOf(key: Buffer): Source | undefined {
    return this.owners[slotOfKey(key)];
  }

  connection(source: Source): RedisConnection {
    return this.connections.get(source) as RedisConnection;
  }

  /** Codis comes first. */
  valueSides(source: Source, database: number): [ValueSide, ValueSide] {
    return [serverSide(this.connection(source), database), targetSide(this.target, this.databases.onTarget(database))];
  }

  comparer(source: Source, database: number): ValueComparer {
    const name = `${source.group}/${database}`;
    const comparer = this.comparers.get(name) ?? new ValueComparer(...this.valueSides(source, database), this.signal);
    this.comparers.set(name, comparer);
    return comparer;
  }

  byOwner(database: number, keys: readonly Buffer[]): KeyBatch[] {
    const batches = new Map<Source | undefined, Buffer[]>();
    for (const key of keys) {
      const source = this.ownerOf(key);
      if (batches.get(source)?.push(key) === undefined) batches.set(source, [key]);
    }
    return [...batches].map(([source, owned]) => ({ source, database, keys: owned }));
  }

  /** Those of the keys that Codis does not serve. */
  async absent({ source, database, keys }: KeyBatch): Promise<readonly Buffer[]> {
    if (source === undefined) return keys;
    const connection = this.connection(source);
    const found = asNumber(await connection.callIn(database, ['EXISTS', ...keys]));
    if (found === keys.length) return [];
    if (found === 0) return keys;
    const replies = await Promise.all(keys.map((key) => connection.callIn(database, ['EXISTS', key])));
    return keys.filter((_, index) => asNumber(replies[index]) === 0);
  }
}
