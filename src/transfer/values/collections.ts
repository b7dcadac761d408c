/** Compares hashes, sets and sorted sets, whose members come in a different order on each server. */
import { SCAN_START } from '../member-reader.js';
import type { Collection, Member, MemberReader } from '../member-reader.js';
import { PageSize } from '../page-size.js';
import { sameTtl, toleranceSince } from './ttl.js';

export type Readers = readonly [MemberReader, MemberReader];

export async function sameMembers(readers: Readers, collection: Collection): Promise<boolean> {
  const [first, second] = await Promise.all(readers.map((reader) => reader.length(collection)));
  if (first !== second) return false;
  for await (const names of unmatchedMembers(readers, collection)) if (names.length > 0) return false;
  return true;
}

/** Page by page, the members of the first side that the second lacks or holds differently. */
export async function* unmatchedMembers(readers: Readers, collection: Collection): AsyncGenerator<Buffer[]> {
  const size = new PageSize();
  let cursor = SCAN_START;
  do {
    const page = await readers[0].scan(collection, cursor, size);
    const names = page.members.map(({ name }) => name);
    yield await differing(readers, collection, [page.members, await readers[1].lookUp(collection, names)]);
    cursor = page.cursor;
  } while (cursor !== SCAN_START);
}

/** Takes the same members as each side has them, and gives the names of those that differ. */
export async function differing(
  readers: Readers,
  collection: Collection,
  [first = [], second = []]: readonly (readonly Member[])[],
): Promise<Buffer[]> {
  const start = performance.now();
  const [firstTtls = [], secondTtls = []] = await Promise.all(
    readers.map((reader) => reader.expiries(collection, first, 'HPTTL')),
  );
  const toleranceMs = toleranceSince(start);
  const isSame = ({ value }: Member, index: number): boolean => {
    const other = second[index]?.value;
    if (value === undefined || other === undefined) return value === other;
    if (collection.type === 'zset') return scoreOf(value) === scoreOf(other);
    return value.equals(other) && sameTtl(firstTtls[index] ?? -1, secondTtls[index] ?? -1, toleranceMs);
  };
  return first.filter((member, index) => !isSame(member, index)).map(({ name }) => name);
}

/** Redis 7.0 prints 0.1 as 0.10000000000000001, and later versions do not. */
function scoreOf(text: Buffer): number {
  return Number(text.toString().replace('inf', 'Infinity'));
}
