/** The first look at a page of keys, which settles the small strings. They are most keys. */
import type { KeyReader } from '../../transfer/key-reader.js';
import { matchStrings } from '../target/strings.js';
import type { Ends } from './sides.js';

/** Keys that are compared together have their values in memory together. */
const GROUP_BYTES = 2 * 1024 * 1024;

export interface Page {
  readonly database: number;
  readonly keys: readonly Buffer[];
  /** No key of that database of the target has a TTL. */
  readonly noneExpire: boolean;
}

/** Gives the keys that need a closer look, in groups that fit in memory. */
export async function siftKeys(
  { target, databases }: Ends,
  reader: KeyReader,
  { database, keys, noneExpire }: Page,
): Promise<Buffer[][]> {
  const { strings, values, unread } = await reader.readBatch(database, keys, 'strings');
  const unmatched = strings ? await matchStrings(target, databases.onTarget(database), strings, noneExpire) : [];
  let group = Buffer.isBuffer(values) ? [] : values.map(({ key }) => key);
  if (strings) group.push(...unmatched.map((index) => strings.key(index)));
  const groups = [group];
  let room = GROUP_BYTES;
  for (const { key, bytes } of unread) {
    if (room <= 0) groups.push((group = []));
    room = (room <= 0 ? GROUP_BYTES : room) - bytes;
    group.push(key);
  }
  return groups;
}
