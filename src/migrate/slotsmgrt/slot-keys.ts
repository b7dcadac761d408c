/** Counts and lists a codis-server's keys by slot, and groups them into batches. */
import { crc32 } from 'node:zlib';
import type { RedisConnection } from '../../clients/redis.js';
import { populatedSlots, readSlotCounts, SlotScan } from '../../clients/scan.js';
import type { SlotInDatabase } from '../../clients/scan.js';
import { readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { sum } from '../../model/quantities.js';

export interface SlotKeyCounts {
  /** The slots that have keys, by database. */
  readonly slots: readonly SlotInDatabase[];
  /** The server's whole INFO, read after the counts. */
  readonly info: ServerInfo;
}

const databasesSeen = new WeakMap<RedisConnection, readonly number[]>();

/** One round trip, unless a database has keys for the first time. It changes the selected database. */
export async function countSlotKeys(server: RedisConnection, slots: readonly number[]): Promise<SlotKeyCounts> {
  const count = async (database: number): Promise<SlotInDatabase[]> => {
    if (slots.length === 0) return [];
    const [, counts] = await Promise.all([
      server.select(database),
      readSlotCounts(server, { first: Math.min(...slots), last: Math.max(...slots) }),
    ]);
    return populatedSlots(database, slots, counts);
  };
  for (;;) {
    const databases = databasesSeen.get(server) ?? [0];
    const [counts, info] = await Promise.all([Promise.all(databases.map(count)), readInfo(server, 'all')]);
    const unseen = [...info.keyspace.keys()].filter((database) => !databases.includes(database));
    if (unseen.length === 0) return { slots: counts.flat(), info };
    databasesSeen.set(
      server,
      [...databases, ...unseen].sort((a, b) => a - b),
    );
  }
}

export function within({ slots, info }: SlotKeyCounts, some: readonly number[]): SlotKeyCounts {
  const wanted = new Set(some);
  return { slots: slots.filter(({ slot }) => wanted.has(slot)), info };
}

export function keysIn({ slots }: Pick<SlotKeyCounts, 'slots'>): number {
  return sum(slots.map(({ keys }) => keys));
}

export function hasExpiries({ fields }: ServerInfo, database: number): boolean {
  return /\bexpires=[1-9]/.test(fields.get(`db${database}`) ?? '');
}

export function averageKeyBytes({ usedMemory, keyspace }: ServerInfo): number {
  return usedMemory / Math.max(1, sum(keyspace.values()));
}

/** A batch of names can span slots, which saves round trips. */
export interface MigrationBatch {
  readonly database: number;
  readonly keys: readonly Buffer[];
  /** Each key takes all the others of its hash tag along. */
  readonly withTags: boolean;
  /** No other batch can have moved one of its keys. */
  readonly isExact: boolean;
}

export interface KeyNames {
  readonly keys: Buffer[];
  /** False if a slot has more keys than these, so that a hash tag may have too. */
  readonly isComplete: boolean;
}

/** The most key names to hold in memory. */
const MAX_NAMES = 50_000;

const OPEN_BRACE = 0x7b;
const CLOSE_BRACE = 0x7d;

/** A codis-server tells hash tags apart by their checksums. */
export function tagChecksumOf(key: Buffer): number | undefined {
  const open = key.indexOf(OPEN_BRACE);
  const close = open < 0 ? -1 : key.indexOf(CLOSE_BRACE, open + 1);
  return close < 0 ? undefined : crc32(key.subarray(open + 1, close));
}

/** The keys of slots of one database. The source is asked for about `roundKeys` at a time. */
export async function* scanSlots(
  source: RedisConnection,
  slots: readonly SlotInDatabase[],
  roundKeys: number,
): AsyncGenerator<KeyNames> {
  for (const round of inRounds(slots, roundKeys)) {
    const scans = round.map((slot) => new SlotScan(source, slot));
    let keys = (await Promise.all(scans.map((scan) => scan.next(roundKeys)))).flat();
    // Only a scan of several pages can give a key twice.
    const isPaged = scans.some(({ isDone }) => !isDone);
    let isComplete = true;
    for (const scan of scans) {
      while (!scan.isDone) {
        if (keys.length >= MAX_NAMES) {
          isComplete = false;
          yield { keys: distinct(keys.splice(0)), isComplete };
        }
        keys = keys.concat(await scan.next(roundKeys));
      }
    }
    yield { keys: isPaged ? distinct(keys) : keys, isComplete };
  }
}

/**
 * `size` is asked again for each batch. With `maxTagKeys`, a hash tag that has more keys than that is parted, so that no
 * batch is larger than the greater of the two.
 */
export function* inBatches(
  database: number,
  { keys, isComplete }: KeyNames,
  size: () => number,
  maxTagKeys?: number,
): Generator<MigrationBatch> {
  const untagged: Buffer[][] = [];
  const tags = new Map<number, Buffer[]>();
  for (const key of keys) {
    const tag = tagChecksumOf(key);
    if (tag === undefined) untagged.push([key]);
    else if (tags.get(tag)?.push(key) === undefined) tags.set(tag, [key]);
  }
  const staysWhole = (tag: Buffer[]): boolean => maxTagKeys === undefined || (isComplete && tag.length <= maxTagKeys);
  const parted = [...tags.values()].filter((tag) => !staysWhole(tag)).flat();
  const common = { database, isExact: isComplete };
  yield* fill({ ...common, withTags: true }, [...untagged, ...[...tags.values()].filter(staysWhole)], size);
  yield* fill(
    { ...common, withTags: false },
    parted.map((key) => [key]),
    size,
  );
}

function* fill(
  like: Omit<MigrationBatch, 'keys'>,
  units: readonly Buffer[][],
  size: () => number,
): Generator<MigrationBatch> {
  let most = 0;
  let keys: Buffer[] = [];
  for (const unit of units) {
    if (keys.length > 0 && keys.length + unit.length > most) {
      yield { ...like, keys };
      keys = [];
    }
    if (keys.length === 0) most = size();
    for (const key of unit) keys.push(key);
  }
  if (keys.length > 0) yield { ...like, keys };
}

function distinct(keys: readonly Buffer[]): Buffer[] {
  return [...new Map(keys.map((key) => [key.toString('latin1'), key])).values()];
}

function inRounds(slots: readonly SlotInDatabase[], roundKeys: number): SlotInDatabase[][] {
  const rounds: SlotInDatabase[][] = [];
  let keys = Infinity;
  for (const slot of slots) {
    if (keys + slot.keys > roundKeys) {
      rounds.push([]);
      keys = 0;
    }
    keys += slot.keys;
    rounds.at(-1)?.push(slot);
  }
  return rounds;
}
