/** Compares one key's value on two servers, a page at a time, with a function for each type. */
import { isDeepStrictEqual } from 'node:util';
import { isReplyError } from '../../clients/redis.js';
import { asFields, asList, asNumber, asText } from '../../clients/resp.js';
import type { Argument, Reply } from '../../clients/resp.js';
import { isAboutToExpire, sameTtl, toleranceSince } from './expiry.js';
import { noRoomToRead, PageSize, SCAN_START } from './page-reader.js';
import type { Collection, Member, MemberReader, PageReader, PageRequest } from './page-reader.js';

export type Readers = readonly [MemberReader, MemberReader];

export interface MemberComparison {
  readonly differing: Buffer[];
  /** Each server removes such fields in its own time, so the two lengths prove nothing. */
  readonly hasExpiringFields: boolean;
}

/** For hashes, sets and sorted sets, whose members come in a different order on each server. */
export async function sameMembers(readers: Readers, collection: Collection): Promise<boolean> {
  const [first, second] = await Promise.all(readers.map((reader) => reader.length(collection)));
  if (first !== second && collection.type !== 'hash') return false;
  let mayHaveMore = first !== second;
  for await (const { differing, hasExpiringFields } of comparePages(readers, collection)) {
    if (differing.length > 0) return false;
    mayHaveMore ||= hasExpiringFields;
  }
  if (!mayHaveMore) return true;
  for await (const { differing } of comparePages([readers[1], readers[0]], collection)) {
    if (differing.length > 0) return false;
  }
  return true;
}

/** Page by page, the members of the first side against those of the second. */
export async function* comparePages(readers: Readers, collection: Collection): AsyncGenerator<MemberComparison> {
  const size = new PageSize();
  let cursor = SCAN_START;
  do {
    const page = await readers[0].scan(collection, cursor, size);
    yield await compareMembers(readers, collection, page.members, size);
    cursor = page.cursor;
  } while (cursor !== SCAN_START);
}

/** Takes a page of members as the first side has them. */
export async function compareMembers(
  readers: Readers,
  collection: Collection,
  members: readonly Member[],
  size?: PageSize,
): Promise<MemberComparison> {
  const start = performance.now();
  const sameValues: boolean[] = [];
  const onSecond: boolean[] = [];
  const names = members.map(({ name }) => name);
  for await (const page of readers[1].pagesOf(collection, names, size)) {
    for (const { value } of page) {
      sameValues.push(sameValue(collection, members[sameValues.length]?.value, value));
      onSecond.push(value !== undefined);
    }
  }
  const [firstTtls = [], secondTtls = []] = await Promise.all(
    readers.map((reader) => reader.expiries(collection, members, 'HPTTL')),
  );
  const toleranceMs = toleranceSince(start);
  const isSame = ({ value }: Member, at: number): boolean => {
    const first = value === undefined ? -2 : (firstTtls[at] ?? -1);
    const second = onSecond[at] ? (secondTtls[at] ?? -1) : -2;
    if (first === -2 || second === -2)
      return isAboutToExpire(first, toleranceMs) && isAboutToExpire(second, toleranceMs);
    return sameValues[at] === true && sameTtl(first, second, toleranceMs);
  };
  return {
    differing: members.filter((member, at) => !isSame(member, at)).map(({ name }) => name),
    hasExpiringFields: members.some(({ value }, at) => value !== undefined && firstTtls[at] !== -1),
  };
}

export function sameValue({ type }: Collection, first: Buffer | undefined, second: Buffer | undefined): boolean {
  if (first === undefined || second === undefined) return first === second;
  return first.equals(second) || (type === 'zset' && scoreOf(first) === scoreOf(second));
}

/** Redis 7.0 prints 0.1 as 0.10000000000000001, and later versions do not. */
function scoreOf(text: Buffer): number {
  return Number(text.toString().replace('inf', 'Infinity'));
}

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

/** The id of a stream's entry, as one number that sorts as ids do. */
export type StreamId = bigint;

const SEQUENCE_BITS = 64n;

export function parseId(text: Reply | undefined): StreamId {
  const id = Buffer.isBuffer(text) ? text.toString('latin1') : asText(text);
  const dash = id.indexOf('-');
  if (dash < 0) return BigInt(id) << SEQUENCE_BITS;
  return (BigInt(id.slice(0, dash)) << SEQUENCE_BITS) + BigInt(id.slice(dash + 1));
}

/** Takes an entry of XRANGE or of XPENDING. */
export function idOf(entry: Reply | undefined): StreamId {
  return parseId(asList(entry)[0]);
}

export function formatId(id: StreamId): string {
  return `${id >> SEQUENCE_BITS}-${BigInt.asUintN(Number(SEQUENCE_BITS), id)}`;
}

export function byId(first: StreamId, second: StreamId): number {
  return Number(first > second) - Number(first < second);
}

/** A dump ends with the version of its format, and a checksum. */
const DUMP_FOOTER_BYTES = 10;
const VECTOR_SET_FIELDS = ['quant-type', 'vector-dim', 'projection-input-dim', 'size', 'attributes-count'];
const MAX_VECTORS_AT_ONCE = 500;
/** The allowance for the name and attributes of one element of a vector set. */
const ELEMENT_BYTES = 1024;

export function sameModuleValue(readers: PageReaders, key: Buffer, type: string): Promise<boolean> {
  return type === 'vectorset' ? sameVectorSet(readers, key) : sameDump(readers, key);
}

/** For a type that has no commands that we know. */
async function sameDump(readers: PageReaders, key: Buffer): Promise<boolean> {
  const [first, second] = await Promise.all(readers.map((reader) => readDump(reader, key)));
  if (!Buffer.isBuffer(first) || !Buffer.isBuffer(second)) return false;
  return first.subarray(0, -DUMP_FOOTER_BYTES).equals(second.subarray(0, -DUMP_FOOTER_BYTES));
}

async function readDump(reader: PageReader, key: Buffer): Promise<Reply | undefined> {
  const [usage] = await Promise.all([reader.memoryUsage(key), reader.room.refresh()]);
  if (usage > reader.room.largestReply) throw noRoomToRead(reader.name, key, usage);
  return (await reader.callAll(usage, [['DUMP', key]]))[0];
}

/** Dumps cannot be compared: a vector set's dump lists its index nodes in an order that changes with each load. */
async function sameVectorSet(readers: PageReaders, key: Buffer): Promise<boolean> {
  const [first, second] = (await callBoth(readers, ['VINFO', key])).map(asFields);
  if (!VECTOR_SET_FIELDS.every((name) => asText(first?.get(name)) === asText(second?.get(name)))) return false;
  const bytesEach = 4 * asNumber(first?.get('vector-dim')) + ELEMENT_BYTES;
  const pageBytes = Math.min(...readers.map((reader) => reader.pageBytes));
  const count = Math.max(1, Math.min(MAX_VECTORS_AT_ONCE, Math.floor(pageBytes / bytesEach)));
  for await (const names of elementsOf(readers[0], key, count, asNumber(first?.get('size')))) {
    const commands = names.flatMap((name): Argument[][] => [
      ['VEMB', key, name, 'RAW'],
      ['VGETATTR', key, name],
    ]);
    const [ours, theirs] = await Promise.all(readers.map((reader) => reader.callAll(count * bytesEach, commands)));
    if (!isDeepStrictEqual(ours, theirs)) return false;
  }
  return true;
}

async function* elementsOf(reader: PageReader, key: Buffer, count: number, size: number): AsyncGenerator<Buffer[]> {
  try {
    for (let from: Argument = '-'; ;) {
      const names = asList(await reader.call(['VRANGE', key, from, '+', count])) as Buffer[];
      yield names;
      if (names.length < count) return;
      from = Buffer.concat([Buffer.from('('), names.at(-1) as Buffer]);
    }
  } catch (error) {
    if (!isReplyError(error, /unknown command/i)) throw error;
  }
  // Before Redis 8.4, the names can only be listed all at once.
  const names = asList(await reader.call(['VRANDMEMBER', key, size])) as Buffer[];
  for (let at = 0; at < names.length; at += count) yield names.slice(at, at + count);
}
