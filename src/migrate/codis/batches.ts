/** Parts the keys of a wave into batches. A batch of names can span slots, which saves round trips. */
import { asList, asText } from '../../remote/redis.js';
import type { RedisConnection } from '../../remote/redis.js';
import type { SlotInDatabase } from './holding.js';

export interface Batch {
  readonly database: number;
  readonly keys: readonly Buffer[];
  /** Each key takes all the others of its hash tag along. */
  readonly withTags: boolean;
}

export interface Names {
  readonly keys: Buffer[];
  /** False if a slot has more keys than these, so that a hash tag may have too. */
  readonly isComplete: boolean;
}

/** Bounds the names in memory. */
const MOST_NAMES = 50_000;

const OPEN_BRACE = 0x7b;
const CLOSE_BRACE = 0x7d;

export function tagOf(key: Buffer): string | undefined {
  const open = key.indexOf(OPEN_BRACE);
  const close = open < 0 ? -1 : key.indexOf(CLOSE_BRACE, open + 1);
  return close < 0 ? undefined : key.toString('latin1', open + 1, close);
}

/** The keys of slots of one database. The source is asked for about `roundKeys` at a time; a key can come twice. */
export async function* scanSlots(
  source: RedisConnection,
  slots: readonly SlotInDatabase[],
  roundKeys: number,
): AsyncGenerator<Names> {
  const scan = async ({ slot, database }: SlotInDatabase, cursor: string): Promise<[string, Buffer[]]> => {
    const [next, keys] = asList(await source.callIn(database, ['SLOTSSCAN', slot, cursor, 'COUNT', roundKeys]));
    return [asText(next), asList(keys) as Buffer[]];
  };
  for (const round of inRounds(slots, roundKeys)) {
    const firstPages = await Promise.all(round.map(async (each) => [each, ...(await scan(each, '0'))] as const));
    let keys = firstPages.flatMap(([, , page]) => page);
    let isComplete = true;
    for (const [slot, second] of firstPages) {
      for (let cursor = second, page: Buffer[]; cursor !== '0'; keys = keys.concat(page)) {
        if (keys.length >= MOST_NAMES) {
          isComplete = false;
          yield { keys: keys.splice(0), isComplete };
        }
        [cursor, page] = await scan(slot, cursor);
      }
    }
    yield { keys, isComplete };
  }
}

/**
 * `size` is asked again for each batch. With `mostOfTag`, a hash tag that has more keys than that is parted, so that no
 * batch is larger than the greater of the two.
 */
export function* inBatches(
  database: number,
  { keys, isComplete }: Names,
  size: () => number,
  mostOfTag?: number,
): Generator<Batch> {
  const untagged: Buffer[][] = [];
  const tags = new Map<string, Buffer[]>();
  for (const key of keys) {
    const tag = tagOf(key);
    if (tag === undefined) untagged.push([key]);
    else if (tags.get(tag)?.push(key) === undefined) tags.set(tag, [key]);
  }
  const staysWhole = (tag: Buffer[]): boolean => mostOfTag === undefined || (isComplete && tag.length <= mostOfTag);
  const parted = [...tags.values()].filter((tag) => !staysWhole(tag)).flat();
  yield* fill(database, [...untagged, ...[...tags.values()].filter(staysWhole)], size, true);
  yield* fill(
    database,
    parted.map((key) => [key]),
    size,
    false,
  );
}

function* fill(database: number, units: readonly Buffer[][], size: () => number, withTags: boolean): Generator<Batch> {
  for (let next = 0; next < units.length;) {
    const keys: Buffer[] = [];
    const most = size();
    for (
      let unit = units[next];
      unit && (keys.length === 0 || keys.length + unit.length <= most);
      unit = units[++next]
    ) {
      for (const key of unit) keys.push(key);
    }
    yield { database, keys, withTags };
  }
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
