/** Compares the types whose parts come in one order on every server: strings, lists and streams. */
import { isDeepStrictEqual } from 'node:util';
import pLimit from 'p-limit';
import { sum } from '../../model/quantities.js';
import { asFields, asList, asText } from '../../remote/redis.js';
import type { Argument, Reply } from '../../remote/redis.js';
import { PageSize } from '../page-size.js';

/** Sends one command to both sides. */
export type CallBoth = (command: readonly Argument[]) => Promise<[Reply, Reply]>;

const FIRST_PAGE_BYTES = 32 * 1024;
const STRING_PAGE_BYTES = 256 * 1024;
/** Memory belongs to the process, so every comparison in it shares this limit. */
const fewLongStringsAtOnce = pLimit(16);
/** A dump ends with the version of its format, and a checksum. */
const DUMP_FOOTER_BYTES = 10;
const LAST_SEQUENCE = 2n ** 64n - 1n;
/** The fields of XINFO that are state, and not layout or the age of something. Some exist only from Redis 7. */
const STREAM_FIELDS = ['length', 'last-generated-id', 'max-deleted-entry-id', 'entries-added'];
const GROUP_FIELDS = ['name', 'pending', 'last-delivered-id'];
const CONSUMER_FIELDS = ['name', 'pending'];

export async function sameString(both: CallBoth, key: Buffer): Promise<boolean> {
  /** Undefined if the page is the same, and more may follow. */
  const comparePage = async (start: number, bytes: number): Promise<boolean | undefined> => {
    const [first, second] = await both(['GETRANGE', key, start, start + bytes - 1]);
    if (!isDeepStrictEqual(first, second)) return false;
    return bytesIn(first) < bytes ? true : undefined;
  };
  const compareRest = async (): Promise<boolean> => {
    for (let start = FIRST_PAGE_BYTES; ; start += STRING_PAGE_BYTES) {
      const isSame = await comparePage(start, STRING_PAGE_BYTES);
      if (isSame !== undefined) return isSame;
    }
  };
  return (await comparePage(0, FIRST_PAGE_BYTES)) ?? fewLongStringsAtOnce(compareRest);
}

export function sameList(both: CallBoth, key: Buffer): Promise<boolean> {
  return samePages(both, (count, read) => ['LRANGE', key, read, read + count - 1]);
}

export async function sameStream(both: CallBoth, key: Buffer): Promise<boolean> {
  const [summaries, groups] = await Promise.all([both(['XINFO', 'STREAM', key]), both(['XINFO', 'GROUPS', key])]);
  if (!sameFields(summaries, STREAM_FIELDS) || !sameRecords(groups, GROUP_FIELDS)) return false;
  for (const group of asList(groups[0])) {
    if (!(await sameGroup(both, key, asFields(group).get('name') as Buffer))) return false;
  }
  return samePages(both, (count, _, last) => ['XRANGE', key, idAfter(last), '+', 'COUNT', count]);
}

/** For a module's type, which has no commands that we know. */
export async function sameDump(both: CallBoth, key: Buffer): Promise<boolean> {
  const [first, second] = await both(['DUMP', key]);
  if (!Buffer.isBuffer(first) || !Buffer.isBuffer(second)) return false;
  return first.subarray(0, -DUMP_FOOTER_BYTES).equals(second.subarray(0, -DUMP_FOOTER_BYTES));
}

async function sameGroup(both: CallBoth, key: Buffer, group: Buffer): Promise<boolean> {
  if (!sameRecords(await both(['XINFO', 'CONSUMERS', key, group]), CONSUMER_FIELDS)) return false;
  const withoutIdleTime = (entry: Reply): Reply => {
    const [id = null, consumer = null, , deliveries] = asList(entry);
    return [id, consumer, Number(asText(deliveries))];
  };
  return samePages(both, (count, _, last) => ['XPENDING', key, group, idAfter(last), '+', count], withoutIdleTime);
}

/** `command` gets how many elements to ask for, how many have been read, and the last of those. */
async function samePages(
  both: CallBoth,
  command: (count: number, read: number, last: Reply | undefined) => Argument[],
  comparable = (element: Reply): Reply => element,
): Promise<boolean> {
  const size = new PageSize();
  for (let read = 0, last: Reply | undefined; ;) {
    const pages = await both(command(size.count, read, last));
    const [first = [], second] = pages.map((page) => asList(page).map(comparable));
    if (!isDeepStrictEqual(first, second)) return false;
    if (first.length < size.count) return true;
    [read, last] = [read + first.length, first.at(-1)];
    size.adjust(first.length, bytesIn(first));
  }
}

/** Redis 5 has no exclusive ranges. */
function idAfter(entry: Reply | undefined): string {
  if (entry === undefined) return '-';
  const [time = 0n, sequence = 0n] = asText(asList(entry)[0]).split('-').map(BigInt);
  return sequence === LAST_SEQUENCE ? `${time + 1n}-0` : `${time}-${sequence + 1n}`;
}

function sameRecords([first, second]: [Reply, Reply], names: readonly string[]): boolean {
  const others = asList(second);
  return (
    asList(first).length === others.length &&
    asList(first).every((record, index) => sameFields([record, others[index] ?? null], names))
  );
}

function sameFields(records: [Reply, Reply], names: readonly string[]): boolean {
  const [first, second] = [asFields(records[0]), asFields(records[1])];
  // One connection may give integers as text.
  const exactly = (reply: Reply | undefined): string =>
    Buffer.isBuffer(reply) ? reply.toString('latin1') : asText(reply);
  return names.every(
    (name) => !first.has(name) || !second.has(name) || exactly(first.get(name)) === exactly(second.get(name)),
  );
}

function bytesIn(reply: Reply): number {
  if (Array.isArray(reply)) return sum(reply.map(bytesIn));
  return Buffer.isBuffer(reply) ? reply.length : 0;
}
