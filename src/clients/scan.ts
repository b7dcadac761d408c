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

/** Keys by slot in the selected database of a codis-server; only slots that have any. */
export async function readSlotCounts(
  connection: RedisConnection,
  first = 0,
  last = SLOT_COUNT - 1,
): Promise<Map<number, number>> {
  const pairs = asList(await connection.call(['SLOTSINFO', first, last - first + 1])).map(asList);
  return new Map(pairs.map(([slot, keys]) => [asNumber(slot), asNumber(keys)]));
}

/** All the keys of one slot of a codis-server, a page at a time; a key can come twice. */
export async function* scanSlot(connection: RedisConnection, slot: number, count: number): AsyncGenerator<Buffer[]> {
  let cursor = '0';
  do {
    const [next, keys] = asList(await connection.call(['SLOTSSCAN', slot, cursor, 'COUNT', count]));
    cursor = asText(next);
    yield asList(keys) as Buffer[];
  } while (cursor !== '0');
}

/** As `scanSlot`, for several slots in turn. */
export async function* scanEachSlot(
  connection: RedisConnection,
  slots: Iterable<number>,
  count: number,
): AsyncGenerator<Buffer[]> {
  const populated = await readSlotCounts(connection);
  for (const slot of slots) if (populated.has(slot)) yield* scanSlot(connection, slot, count);
}
