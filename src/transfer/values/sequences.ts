/** Compares the types whose parts come in one order on every server: strings, lists and streams. */
import { isDeepStrictEqual } from 'node:util';
import { asFields, asList, asText } from '../../clients/redis.js';
import type { Argument, Reply } from '../../clients/redis.js';
import type { PageReader, PageRequest } from '../redis/page-reader.js';
import { PageSize } from '../redis/page-size.js';
import { formatId, idOf } from './stream-ids.js';

export type PageReaders = readonly [PageReader, PageReader];

const FIRST_PAGE_BYTES = 32 * 1024;
/** An entry of XPENDING, with a consumer's name of some length. */
export const PENDING_ENTRY_BYTES = 256;

/** The fields of XINFO that are state, and not layout or the age of something. Some exist only from Redis 7. */
const STREAM_FIELDS = ['length', 'last-generated-id', 'max-deleted-entry-id', 'entries-added'];
const GROUP_FIELDS = ['name', 'pending', 'last-delivered-id'];
const CONSUMER_FIELDS = ['name', 'pending'];

/** For a command with a short reply. */
export function callBoth(readers: PageReaders, command: readonly Argument[]): Promise<[Reply, Reply]> {
  return Promise.all([readers[0].call(command), readers[1].call(command)]);
}

export async function sameString(readers: PageReaders, key: Buffer, from: number): Promise<boolean> {
  for (let start = from, bytes = FIRST_PAGE_BYTES; ; start += bytes, bytes = pageBytesOf(readers)) {
    const command = ['GETRANGE', key, start, start + bytes - 1];
    const [first, second] = (await Promise.all(readers.map((reader) => reader.callAll(bytes, [command])))).flat();
    if (!isDeepStrictEqual(first, second)) return false;
    if ((first as Buffer).length < bytes) return true;
  }
}

export function sameList(readers: PageReaders, key: Buffer): Promise<boolean> {
  return samePages(readers, (read) => ({ command: 'LRANGE', key, from: read }));
}

export async function sameStream(readers: PageReaders, key: Buffer): Promise<boolean> {
  const [summaries, groups] = await Promise.all([
    callBoth(readers, ['XINFO', 'STREAM', key]),
    callBoth(readers, ['XINFO', 'GROUPS', key]),
  ]);
  if (!sameFields(summaries, STREAM_FIELDS) || !sameRecords(groups, GROUP_FIELDS)) return false;
  for (const group of asList(groups[0])) {
    if (!(await sameGroup(readers, key, asFields(group).get('name') as Buffer))) return false;
  }
  return samePages(readers, (_, last) => ({ command: 'XRANGE', key, from: idAfter(last) }));
}

async function sameGroup(readers: PageReaders, key: Buffer, group: Buffer): Promise<boolean> {
  if (!sameRecords(await callBoth(readers, ['XINFO', 'CONSUMERS', key, group]), CONSUMER_FIELDS)) return false;
  const withoutIdleTime = (entry: Reply): Reply => {
    const [id = null, consumer = null, , deliveries] = asList(entry);
    return [id, consumer, Number(asText(deliveries))];
  };
  for (let last: Reply | undefined; ;) {
    const bytes = pageBytesOf(readers);
    const count = Math.floor(bytes / PENDING_ENTRY_BYTES);
    const command = ['XPENDING', key, group, idAfter(last), '+', count];
    const pages = await Promise.all(readers.map((reader) => reader.callAll(bytes, [command])));
    const [first = [], second] = pages.map(([page]) => asList(page).map(withoutIdleTime));
    if (!isDeepStrictEqual(first, second)) return false;
    if (first.length < count) return true;
    last = first.at(-1);
  }
}

/** `request` gets how many elements have been compared, and the last of those. The two pages can differ in length. */
async function samePages(
  readers: PageReaders,
  request: (read: number, last: Reply | undefined) => PageRequest,
): Promise<boolean> {
  const size = new PageSize();
  for (let read = 0, last: Reply | undefined; ;) {
    const asked = request(read, last);
    const [first, second] = await Promise.all([readers[0].read(asked, size), readers[1].read(asked, size)]);
    const count = Math.min(first.elements.length, second.elements.length);
    if (!sameElements(first.elements.slice(0, count), second.elements.slice(0, count))) return false;
    if (count === 0 || (first.isLast && second.isLast)) return first.elements.length === second.elements.length;
    [read, last] = [read + count, first.elements[count - 1]];
  }
}

/** For replies that hold only strings and lists. */
export function sameElements(first: Reply | undefined, second: Reply | undefined): boolean {
  if (Buffer.isBuffer(first)) return Buffer.isBuffer(second) && first.equals(second);
  if (!Array.isArray(first) || !Array.isArray(second) || first.length !== second.length) return false;
  return first.every((element, index) => sameElements(element, second[index]));
}

function pageBytesOf(readers: PageReaders): number {
  return Math.min(readers[0].pageBytes, readers[1].pageBytes);
}

/** Redis 6.0 has no exclusive ranges. */
function idAfter(entry: Reply | undefined): string {
  return entry === undefined ? '-' : formatId(idOf(entry) + 1n);
}

function sameRecords([first, second]: [Reply, Reply], names: readonly string[]): boolean {
  const others = asList(second);
  return (
    asList(first).length === others.length &&
    asList(first).every((record, index) => sameFields([record, others[index] ?? null], names))
  );
}

/** A field that one side lacks does not count. */
export function sameFields(records: readonly [Reply, Reply], names: readonly string[]): boolean {
  const [first, second] = [asFields(records[0]), asFields(records[1])];
  // One connection may give integers as text.
  const exactly = (reply: Reply | undefined): string =>
    Buffer.isBuffer(reply) ? reply.toString('latin1') : asText(reply);
  return names.every(
    (name) => !first.has(name) || !second.has(name) || exactly(first.get(name)) === exactly(second.get(name)),
  );
}
