/** The members of one hash, set or sorted set that were written since they were last read, in bounded memory. */
import type { Words } from './key-ends.js';

/** What a name costs in a `Set`, beyond its bytes. */
const NAME_OVERHEAD_BYTES = 50;
const MOST_BYTES = 24 * 1024 * 1024;
const ZADD_OPTION = /^(NX|XX|GT|LT|CH|INCR)$/i;
const RANGE_REMOVALS = new Set('ZPOPMIN ZPOPMAX ZREMRANGEBYRANK ZREMRANGEBYLEX ZREMRANGEBYSCORE'.split(' '));

/** The members that a command names. A master rewrites many before it replicates them, as SPOP to SREM. */
const MEMBERS = new Map<string, (words: Words) => Words>(
  Object.entries<(words: Words) => Words>({
    'HSET HMSET HSETNX HINCRBY HINCRBYFLOAT': (words) => every(2, words, 2),
    'HDEL SADD SREM ZREM': (words) => words.slice(2),
    HSETEX: (words) => every(2, words, firstField(words)),
    'HGETEX HGETDEL HPERSIST HEXPIRE HPEXPIRE HEXPIREAT HPEXPIREAT': (words) => words.slice(firstField(words)),
    'ZINCRBY SMOVE': (words) => words.slice(3),
    ZADD: (words) => every(2, words, words.findIndex((word, at) => at > 1 && !ZADD_OPTION.test(String(word))) + 1),
    // A script's own words, which Redis replicates as ZADD.
    GEOADD: (words) => every(3, words, 4),
  }).flatMap(([names, rule]) => names.split(' ').map((name) => [name, rule] as const)),
);

/** Undefined for a command that does not name what it changes. */
export function membersOf(command: string, words: Words): Words | undefined {
  return MEMBERS.get(command)?.(words);
}

export class WrittenMembers {
  /** The copy may have members that no write has named. */
  hasRemovedRanges = false;
  private readonly names = new Set<string>();
  private bytes = 0;

  get count(): number {
    return this.names.size;
  }

  has(name: Buffer): boolean {
    return this.names.has(name.toString('latin1'));
  }

  /** False if the command may have changed anything, or there is no room for its members. */
  add(command: string, words: Words): boolean {
    if (RANGE_REMOVALS.has(command)) return (this.hasRemovedRanges = true);
    const members = membersOf(command, words);
    for (const name of members ?? []) {
      const before = this.names.size;
      if (this.names.add(name.toString('latin1')).size > before) this.bytes += name.length + NAME_OVERHEAD_BYTES;
    }
    return members !== undefined && this.bytes <= MOST_BYTES;
  }

  /** The oldest first. */
  take(most: number, mostBytes: number): Buffer[] {
    const taken: Buffer[] = [];
    const least = this.bytes - mostBytes;
    for (const name of this.names) {
      if (taken.length === most || this.bytes < least) break;
      this.names.delete(name);
      this.bytes -= name.length + NAME_OVERHEAD_BYTES;
      taken.push(Buffer.from(name, 'latin1'));
    }
    return taken;
  }
}

function every(step: number, words: Words, first: number): Buffer[] {
  return words.filter((_, index) => index >= first && (index - first) % step === 0);
}

/** It follows `FIELDS` and their number. */
function firstField(words: Words): number {
  return words.findIndex((word, index) => index > 1 && /^FIELDS$/i.test(word.toString('latin1', 0, 7))) + 2;
}
