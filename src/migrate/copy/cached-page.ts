/** One page of a scan, kept in about the bytes of its names, with digests of the strings that were copied from it. */
import { digestOfStrings } from '../../clients/compare-scripts.js';
import type { StringGroup } from '../../clients/compare-scripts.js';
import type { Page } from '../../transfer/interfaces.js';
import type { PackedStrings } from '../../transfer/redis/key-reader.js';

/** A digest for each key would cost a server half as much again. One for a page would be lost to any write. */
const GROUP_KEYS = 32;
/** Before each name: the number of its group or 0, then its length. */
const GROUP_BYTES = 2;
const HEADER_BYTES = GROUP_BYTES + 4;
/** What the runtime spends on a group. */
const BYTES_PER_GROUP = 128;

export class CachedPage {
  readonly database: number;
  /** Each name is a view of this, by which its page and its group are found again. */
  readonly names: Buffer;
  private readonly groups: (Omit<StringGroup, 'keys'> & { readonly size: number })[] = [];

  constructor({ database, keys }: Page) {
    this.database = database;
    this.names = Buffer.allocUnsafeSlow(keys.reduce((bytes, key) => bytes + HEADER_BYTES + key.length, 0));
    let at = 0;
    for (const key of keys) {
      at = this.names.writeUInt32LE(key.length, this.names.writeUInt16LE(0, at));
      this.names.set(key, at);
      at += key.length;
    }
  }

  keys(): Buffer[] {
    const { names } = this;
    const keys: Buffer[] = [];
    for (let end = 0; end < names.length;) {
      const start = end + HEADER_BYTES;
      end = start + names.readUInt32LE(end + GROUP_BYTES);
      keys.push(names.subarray(start, end));
    }
    return keys;
  }

  /** `read` are the keys of this page from which the strings were packed. Returns the memory that this has taken. */
  addStrings(read: readonly Buffer[], strings: PackedStrings): number {
    let next = 0;
    const isNext = (key: Buffer): boolean => next < strings.count && key.equals(strings.key(next)) && ++next > 0;
    const keys = strings.count === read.length ? read : read.filter(isNext);
    if (!this.owns(keys)) return 0;
    for (let first = 0; first < keys.length; first += GROUP_KEYS) {
      const members = keys.slice(first, first + GROUP_KEYS);
      const values = strings.packedValues(first, members.length);
      const digest = digestOfStrings(members.length, values);
      const group = this.groups.push({ size: members.length, digest, bytes: values.length });
      for (const key of members) this.names.writeUInt16LE(group, key.byteOffset - HEADER_BYTES);
    }
    return Math.ceil(keys.length / GROUP_KEYS) * BYTES_PER_GROUP;
  }

  /** The groups that have all their keys among these. */
  wholeGroups(keys: readonly Buffer[]): StringGroup[] {
    if (!this.owns(keys)) return [];
    const members = this.groups.map((): Buffer[] => []);
    for (const key of keys) {
      const group = this.names.readUInt16LE(key.byteOffset - HEADER_BYTES);
      if (group > 0) members[group - 1]?.push(key);
    }
    return this.groups.flatMap(({ size, digest, bytes }, at) =>
      members[at]?.length === size ? { keys: members[at], digest, bytes } : [],
    );
  }

  private owns(keys: readonly Buffer[]): boolean {
    const { buffer } = this.names;
    return keys.every((key) => key.buffer === buffer);
  }
}
