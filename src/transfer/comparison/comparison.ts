/**
 * Compares the targets of a copy with its source, whatever the copy believes that it has done. Each target is scanned,
 * and its keys counted by slot and database. Where the counts differ from those of the source's scan, as they do once
 * clients add or delete keys, each key of those slots is looked up on the other side.
 */
import { lookUp } from '../../live/deletion/evidence.js';
import { isOwnKey } from '../../model/own-keys.js';
import { slotOfKey } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import type { RedisConnection } from '../../remote/redis.js';
import { scanDatabase } from '../../remote/scan.js';
import { readDatabases } from '../../remote/server-info.js';
import type { Follower } from '../follower.js';
import { SlotSums } from './slot-sums.js';
import type { Suspects } from './suspects.js';

/** Which target's suspects each slot that differs belongs to. */
type Differing = Map<number, Suspects>;

export class NameComparison {
  constructor(
    private readonly follower: Follower,
    readonly targets: readonly Suspects[],
  ) {}

  /** For after the source's scan, which `copied` comes from. `isUnsure`: it may skip keys. The targets must be watched. */
  async compareCounts(copied: SlotSums, isUnsure: boolean): Promise<void> {
    const { source } = this.follower.reader;
    // A key that the copy's scan skipped is missing from its counts too, so only another scan shows it.
    const sourceSums = isUnsure
      ? await this.count(
          source,
          this.targets.flatMap(({ target }) => target.slots),
        )
      : copied;
    const byDatabase = new Map<number, Differing>();
    for (const suspects of this.targets) {
      const followed = suspects.target.slots.filter((slot) => this.follower.follows([slot]));
      const targetSums = await this.count(suspects.target.connection, followed, suspects.databases);
      const differences = sourceSums.differences(targetSums, followed);
      for (const [database, slots] of differences) {
        const differing = byDatabase.get(database) ?? new Map<number, Suspects>();
        for (const slot of slots) differing.set(slot, suspects);
        byDatabase.set(database, differing);
      }
    }
    for (const [database, differing] of byDatabase) await this.compareKeys(database, differing);
    for (const suspects of this.targets) await this.check(suspects);
  }

  /** A safe point, which also keeps the log and the suspects from filling up. */
  async relieve(): Promise<void> {
    await this.checkpoint();
    await this.follower.relieve();
    for (const suspects of this.targets) if (suspects.isCrowded) await this.check(suspects);
  }

  private check(suspects: Suspects): Promise<void> {
    return suspects.check(suspects.target.slots, () => this.checkpoint());
  }

  private checkpoint(): Promise<void> {
    const { meter, signal } = this.follower.context;
    return meter.pace(0, performance.now(), signal);
  }

  /** Adds each database that has keys to `databases`. */
  private async count(
    connection: RedisConnection,
    slots: readonly number[],
    databases?: Set<number>,
  ): Promise<SlotSums> {
    const [sums, wanted] = [new SlotSums(), new Set(slots)];
    for (const database of await readDatabases(connection)) {
      databases?.add(database);
      for await (const page of this.scan(connection, database)) {
        for (const key of page) {
          const slot = slotOfKey(key);
          if (wanted.has(slot) && !isOwnKey(key)) sums.add(database, slot, key);
        }
      }
    }
    return sums;
  }

  /** One more scan of the source serves all the targets. */
  private async compareKeys(database: number, differing: Differing): Promise<void> {
    const source = this.follower.databases.has(database) ? this.follower.reader.source : undefined;
    for await (const page of source === undefined ? [] : this.scan(source, database)) {
      const looks = [...groupBy(page, differing)].map(([suspects, keys]) =>
        this.suspectAbsent(suspects, suspects.target.connection, database, keys),
      );
      await allEnded(looks);
    }
    for (const suspects of new Set(differing.values())) {
      for await (const page of this.scan(suspects.target.connection, database)) {
        await this.suspectAbsent(suspects, source, database, groupBy(page, differing).get(suspects) ?? []);
      }
    }
  }

  /** `server` is undefined for a source that has no keys in the database. */
  private async suspectAbsent(
    suspects: Suspects,
    server: RedisConnection | undefined,
    database: number,
    keys: readonly Buffer[],
  ): Promise<void> {
    const { follower } = this;
    const copied = keys.filter((key) => !isOwnKey(key) && !follower.isPending(key));
    const absent =
      server === undefined || copied.length === 0 ? copied : (await lookUp(server, database, copied)).absent;
    for (const key of absent) suspects.add(key);
  }

  private async *scan(connection: RedisConnection, database: number): AsyncGenerator<Buffer[]> {
    for await (const page of scanDatabase(connection, database, this.follower.farthestMs)) {
      yield page;
      await this.relieve();
    }
  }
}

function groupBy(keys: readonly Buffer[], differing: Differing): Map<Suspects, Buffer[]> {
  const groups = new Map<Suspects, Buffer[]>();
  for (const key of keys) {
    const suspects = differing.get(slotOfKey(key));
    if (suspects === undefined) continue;
    if (!groups.get(suspects)?.push(key)) groups.set(suspects, [key]);
  }
  return groups;
}
