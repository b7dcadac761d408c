/** Compares hashes, sets and sorted sets, whose members come in a different order on each server. */
import { SCAN_START } from '../redis/member-reader.js';
import type { Collection, Member, MemberReader } from '../redis/member-reader.js';
import { PageSize } from '../redis/page-size.js';
import { isEnding, sameTtl, toleranceSince } from './ttl.js';

export type Readers = readonly [MemberReader, MemberReader];

export interface MemberComparison {
  readonly differing: Buffer[];
  /** Each server removes such fields in its own time, so the two lengths prove nothing. */
  readonly hasExpiringFields: boolean;
}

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
    if (first === -2 || second === -2) return isEnding(first, toleranceMs) && isEnding(second, toleranceMs);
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
