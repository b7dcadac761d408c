/** SCAN, and the slot commands of a codis-server that count and list keys. */
import { SLOT_COUNT } from '../model/slots.js';
import { headroomOf } from './headroom.js';
import type { RedisConnection } from './redis.js';
import { asList, asNumber, asText } from './resp.js';
import type { Reply } from './resp.js';

/** What a long key name takes in a reply. */
const NAME_BYTES = 128;
const SCAN_COUNT = 1000;
/** A SCAN with this COUNT takes some 5 ms of a server's time. */
const MAX_SCAN_COUNT = 10_000;

/** SCAN calls cannot be pipelined, so a distant server is asked for bigger pages. */
export function pageSizeFor(roundTripMs: number): number {
  return Math.min(MAX_SCAN_COUNT, SCAN_COUNT * Math.max(1, Math.floor(roundTripMs)));
}

/** Caps `wanted` at the number of key names that the server has the memory to list at once. */
export function namesThatFit(connection: RedisConnection, wanted: number): number {
  return Math.min(wanted, Math.floor(headroomOf(connection).limit / NAME_BYTES));
}

/**
 * The keys of the selected database, a page at a time; a key can come twice. The next page is on its way while the
 * caller works on this one, so the caller must not select another database on this connection meanwhile.
 */
export async function* scanKeys(
  connection: RedisConnection,
  count = SCAN_COUNT,
  glob?: string,
): AsyncGenerator<Buffer[]> {
  const options = ['COUNT', count, ...(glob === undefined ? [] : ['MATCH', glob])];
  let page: Promise<Reply> | undefined = connection.call(['SCAN', 0, ...options]);
  while (page !== undefined) {
    const [cursor, keys]: Reply[] = asList(await page);
    page = asText(cursor) === '0' ? undefined : connection.call(['SCAN', asText(cursor), ...options]);
    // Should the caller leave early, nobody awaits this page.
    page?.catch(() => undefined);
    yield asList(keys) as Buffer[];
  }
}

/**
 * The keys of one database, a page at a time; a key can come twice. The connection may be used for anything meanwhile.
 */
export async function* scanDatabase(
  connection: RedisConnection,
  database: number,
  roundTripMs: number,
): AsyncGenerator<Buffer[]> {
  await headroomOf(connection).refresh();
  const ask = (cursor: string): Promise<Reply> =>
    connection.callIn(database, ['SCAN', cursor, 'COUNT', namesThatFit(connection, pageSizeFor(roundTripMs))]);
  for (let page: Promise<Reply> | undefined = ask('0'); page !== undefined;) {
    const [cursor, keys]: Reply[] = asList(await page);
    page = asText(cursor) === '0' ? undefined : ask(asText(cursor));
    page?.catch(() => undefined);
    yield asList(keys) as Buffer[];
  }
}

interface SlotRange {
  /** The selected one, if absent. */
  readonly database?: number;
  readonly first?: number;
  readonly last?: number;
}

/** Keys by slot on a codis-server; only slots that have any. */
export async function readSlotCounts(
  connection: RedisConnection,
  { database, first = 0, last = SLOT_COUNT - 1 }: SlotRange = {},
): Promise<Map<number, number>> {
  const command = ['SLOTSINFO', first, last - first + 1];
  const reply = await (database === undefined ? connection.call(command) : connection.callIn(database, command));
  return new Map(
    asList(reply)
      .map(asList)
      .map(([slot, keys]) => [asNumber(slot), asNumber(keys)]),
  );
}

export interface SlotInDatabase {
  readonly slot: number;
  readonly database: number;
  /** How many keys it had when it was last counted. */
  readonly keys: number;
}

const MAX_SCANS_OF_A_SLOT = 3;

/** Lists one slot of a codis-server, with the keys that its SLOTSSCAN skips. A key can come twice. */
export class SlotScan {
  isDone = false;
  private cursor = 0;
  /** How many keys the slot had when the scan began, and how many names have come since. */
  private expected: number;
  private seen = 0;
  private scans = 1;
  private lastPage: readonly Buffer[] = [];

  constructor(
    private readonly connection: RedisConnection,
    readonly of: SlotInDatabase,
  ) {
    this.expected = of.keys;
  }

  /** An estimate. */
  get keysLeft(): number {
    return Math.max(1, this.expected - this.seen);
  }

  /** About `count` more keys. Calls must not overlap. */
  async next(count: number): Promise<Buffer[]> {
    const { slot, database } = this.of;
    const from = this.cursor;
    const [{ cursor, keys: listed }, counts] = await Promise.all([
      this.readPage(from, count),
      from === 0 ? undefined : readSlotCounts(this.connection, { database, first: slot, last: slot }),
    ]);
    const present = counts?.get(slot) ?? 0;
    const keys = present > 0 ? listed.concat(await this.skippedKeys(listed, present, count)) : listed;
    [this.cursor, this.lastPage] = [cursor, cursor === 0 ? [] : keys];
    this.seen += keys.length;
    if (cursor !== 0) return keys;
    // The count may have dipped and risen between two pages, so a scan that came up short is repeated too.
    const isShort = from !== 0 && this.seen < this.expected && (this.seen < present || present < this.expected / 2);
    if (isShort && this.scans++ < MAX_SCANS_OF_A_SLOT) [this.expected, this.seen] = [present, 0];
    else this.isDone = true;
    return keys;
  }

  /**
   * While a table shrinks, Redis 3.2 lists only a part of the bucket at which a scan resumes, if the cursor is too large
   * for the new table. No count shows that, since duplicates and deleted keys make up for it. But a table never shrinks
   * to fewer buckets than keys, so such a cursor can be told, and its bucket is read again from the start.
   */
  private async skippedKeys(page: readonly Buffer[], present: number, count: number): Promise<Buffer[]> {
    const fewestBuckets = 2 ** Math.ceil(Math.log2(Math.max(1, Math.min(present, this.expected))));
    if (this.cursor < fewestBuckets) return [];
    const listed = new Set([...this.lastPage, ...page].map((key) => key.toString('latin1')));
    const skipped: Buffer[] = [];
    let cursor = this.cursor % fewestBuckets;
    do {
      const again = await this.readPage(cursor, count);
      for (const key of again.keys) if (!listed.has(key.toString('latin1'))) skipped.push(key);
      cursor = again.cursor;
    } while (cursor !== 0 && scanOrderOf(cursor) <= scanOrderOf(this.cursor));
    return skipped;
  }

  private async readPage(cursor: number, count: number): Promise<{ cursor: number; keys: Buffer[] }> {
    const command = ['SLOTSSCAN', this.of.slot, cursor, 'COUNT', namesThatFit(this.connection, count)];
    const [next, names]: Reply[] = asList(await this.connection.callIn(this.of.database, command));
    return { cursor: asNumber(next), keys: asList(names) as Buffer[] };
  }
}

/** A scan visits buckets in the order of their reversed bits. */
function scanOrderOf(cursor: number): number {
  return Number.parseInt([...cursor.toString(2).padStart(32, '0')].reverse().join(''), 2);
}

/** The keys of slots, one slot after another and one page at a time. */
export async function* scanSlotsInTurn(
  connection: RedisConnection,
  slots: readonly SlotInDatabase[],
  count: number,
): AsyncGenerator<Buffer[]> {
  for (const slot of slots) for (const scan = new SlotScan(connection, slot); !scan.isDone;) yield scan.next(count);
}

/** The same in fewer round trips: slots are read side by side, and the next pages are on their way meanwhile. */
export async function* scanSlotsAhead(
  connection: RedisConnection,
  slots: readonly SlotInDatabase[],
  roundTripMs: number,
): AsyncGenerator<Buffer[]> {
  const waiting = slots.map((slot) => new SlotScan(connection, slot));
  const readPage = async (scan: SlotScan): Promise<Buffer[]> => {
    const keys = await scan.next(SCAN_COUNT);
    if (!scan.isDone) waiting.unshift(scan);
    return keys;
  };
  const ask = (): Promise<Buffer[][]> | undefined => {
    const asked: Promise<Buffer[]>[] = [];
    for (let keys = 0; keys < namesThatFit(connection, 2 * pageSizeFor(roundTripMs)) && waiting.length > 0;) {
      const scan = waiting.shift() as SlotScan;
      keys += Math.min(SCAN_COUNT, scan.keysLeft);
      asked.push(readPage(scan));
    }
    const replies = asked.length === 0 ? undefined : Promise.all(asked);
    // Should the caller leave early, nobody awaits these replies.
    replies?.catch(() => undefined);
    return replies;
  };
  for (let next = ask(); next !== undefined;) {
    const replies = await next;
    next = ask();
    yield replies.flat();
  }
}

/** Those of the slots that `counts` has, in their order. */
export function populatedSlots(
  database: number,
  slots: Iterable<number>,
  counts: ReadonlyMap<number, number>,
): SlotInDatabase[] {
  return [...slots].flatMap((slot) => (counts.has(slot) ? { slot, database, keys: counts.get(slot) ?? 0 } : []));
}

/** Counts the slots, and scans in turn those that have keys. */
export async function* scanEachSlot(
  connection: RedisConnection,
  database: number,
  slots: Iterable<number>,
  count: number,
): AsyncGenerator<Buffer[]> {
  const counts = await readSlotCounts(connection, { database });
  yield* scanSlotsInTurn(connection, populatedSlots(database, slots, counts), count);
}
