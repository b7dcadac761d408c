/** Copies a hash, set or sorted set by a scan. A write names members, which are read again, or removes a range. */
import { asList, asNumber } from '../../clients/resp.js';
import { allEnded } from '../../model/stop.js';
import { everyNth } from '../feeds/feed.js';
import type { Words } from '../feeds/feed.js';
import { compareMembers, sameValue } from '../redis/compare-by-type.js';
import type { KeyCommand } from '../redis/destination.js';
import { isAboutToExpire, toleranceSince } from '../redis/expiry.js';
import { PAGE_ELEMENTS, PageSize, SCAN_START } from '../redis/page-reader.js';
import type { Collection, Member } from '../redis/page-reader.js';
import type { ClockOffset } from '../redis/server-traits.js';
import { CopyInvalid } from './part-copier.js';
import type { KeyPair, PartCopier, StepFeed } from './part-copier.js';

const PAGES_AT_ONCE = 4;
const ADD = { hash: 'HMSET', set: 'SADD', zset: 'ZADD' } as const;

/** `copy` and `compare` go through the source. `sweep` goes through the copy, for members that only it has. */
type Scan = { readonly kind: 'copy' | 'compare' | 'sweep'; readonly cursor: string };

export class MemberCopier implements PartCopier {
  hasSameLength = true;
  /** The queue of scans; the first is in progress. */
  private scans: Scan[] = [{ kind: 'copy', cursor: SCAN_START }];
  private readonly members = new WrittenMembers();
  private readonly expireTimes: FieldExpiries;
  private readonly pageSize = new PageSize();
  /** Fields that expire leave each server at its own time, so the two lengths prove nothing. */
  private hasExpiringFields = false;
  /** How many members that range removals deleted from the source are still in the copy. */
  private surplusMembers = 0;

  constructor(
    private readonly pair: KeyPair,
    private readonly collection: Collection,
  ) {
    this.expireTimes = new FieldExpiries(pair.server.reader.traits.clock);
  }

  get dirtyCount(): number {
    return this.scans.length > 0 ? Infinity : this.members.count + this.surplusMembers;
  }

  get isExpiring(): boolean {
    return this.expireTimes.hasRecentExpiry;
  }

  isExpiry(name: string, words: Words): boolean {
    return this.hasExpiringFields && this.expireTimes.isExpiry(name, membersOf(name, words) ?? []);
  }

  written(name: string, words: Words): boolean {
    return this.members.add(name, words);
  }

  adopt(): Promise<boolean> {
    this.scans = [{ kind: 'compare', cursor: SCAN_START }];
    return Promise.resolve(true);
  }

  compare(): void {
    this.scans = [...this.scans.filter(({ kind }) => kind === 'copy'), { kind: 'compare', cursor: SCAN_START }];
  }

  async step(feed: StepFeed): Promise<number> {
    const { members, pair } = this;
    let parts = await this.scan(feed);
    if (this.scans.length > 0 && members.count < PAGE_ELEMENTS) return parts;
    const names = members.take(PAGE_ELEMENTS, pair.source.pageBytes);
    await this.copyMembers(feed, names);
    if (this.scans.length === 0) parts += await this.reconcileLengths(feed, names.length === 0);
    return Math.max(1, parts + names.length);
  }

  private async scan(feed: StepFeed): Promise<number> {
    const { pair, collection, pageSize } = this;
    const [scan] = this.scans;
    if (scan === undefined) return 0;
    const { kind } = scan;
    const [from, to] = kind === 'sweep' ? [pair.target, pair.source] : [pair.source, pair.target];
    const handle = async (members: readonly Member[]): Promise<void> => {
      if (kind === 'copy') return this.store(feed, members);
      const { differing, hasExpiringFields } = await compareMembers([from, to], collection, members, pageSize);
      this.hasExpiringFields ||= hasExpiringFields;
      await this.copyMembers(feed, differing);
    };
    let page = await from.scan(collection, scan.cursor, pageSize);
    let parts = page.members.length;
    // Each page is read while the one before is handled.
    for (let pages = 1; pages < PAGES_AT_ONCE && page.cursor !== SCAN_START; pages++) {
      const next = from.scan(collection, page.cursor, pageSize);
      await allEnded<unknown>([handle(page.members), next]);
      page = await next;
      parts += page.members.length;
    }
    await handle(page.members);
    this.scans.shift();
    if (page.cursor !== SCAN_START) this.scans.unshift({ kind, cursor: page.cursor });
    else if (kind === 'compare' && (this.hasExpiringFields || (await this.lengths()).surplus > 0)) {
      this.scans.push({ kind: 'sweep', cursor: SCAN_START });
    }
    return parts;
  }

  /** Returns how many removed members it found. */
  private async reconcileLengths(feed: StepFeed, wasIdle: boolean): Promise<number> {
    const { pair, members } = this;
    let lengths = await this.lengths();
    let found = 0;
    if (members.hasRemovedRanges && lengths.surplus > 0) {
      const guesses = await guessRemovedMembers(pair, lengths, this.pageSize.count);
      const gone: Buffer[] = [];
      for await (const page of pair.source.pagesOf(this.collection, guesses, this.pageSize)) {
        gone.push(...page.filter(({ value }) => value === undefined).map(({ name }) => name));
      }
      await pair.deleteMembers(feed, 'zset', gone);
      [found, lengths] = [gone.length, await this.lengths()];
    }
    // If a step that only searched found nothing, stop searching: the length check then decides.
    const isWorthSearching = members.hasRemovedRanges && (found > 0 || !wasIdle);
    this.surplusMembers = isWorthSearching ? Math.max(0, lengths.surplus) : 0;
    this.hasSameLength = lengths.surplus === 0 || this.hasExpiringFields;
    return found;
  }

  private async lengths(): Promise<{ length: number; surplus: number }> {
    const { source, target } = this.pair;
    const [original, length] = await Promise.all([source.length(this.collection), target.length(this.collection)]);
    return { length, surplus: length - original };
  }

  private async copyMembers(feed: StepFeed, names: readonly Buffer[]): Promise<void> {
    for await (const page of this.pair.source.pagesOf(this.collection, names, this.pageSize))
      await this.store(feed, page);
  }

  /** Makes these members of the copy what they were on the source. */
  private async store(feed: StepFeed, members: readonly Member[]): Promise<void> {
    const { pair, collection } = this;
    const { key, type } = collection;
    const expireTimes = await pair.source.expiries(collection, members, 'HPEXPIRETIME');
    const [words, expiries, gone] = [[] as Buffer[], [] as KeyCommand[], [] as Buffer[]];
    members.forEach(({ name, value }, index) => {
      const expireTime = expireTimes[index] ?? -1;
      // The expire time of a field that was written since it was read is unknown.
      if (expireTime < 0 || !this.members.has(name)) this.expireTimes.set(name, expireTime);
      if (value === undefined || expireTime === -2) return void gone.push(name);
      if (type === 'set') words.push(name);
      else if (type === 'hash') words.push(name, value);
      else words.push(value, name);
      if (expireTime >= 0)
        expiries.push(['HPEXPIREAT', key, expireTime + pair.writer.shiftFor(key), 'FIELDS', 1, name]);
    });
    if (expiries.length > 0) pair.writer.requireSupported(pair.database, { key, type, hasExpiringFields: true });
    this.hasExpiringFields ||=
      expiries.length > 0 || expireTimes.some((expireTime, at) => expireTime === -2 && members[at]?.value);
    // Added first, so that the copy does not lose its TTL with its last member.
    if (words.length > 0) await pair.write([[ADD[type], key, ...words], ...expiries]);
    await pair.deleteMembers(feed, type, gone);
    if (pair.verifiesWrites) await this.readBack(members, expireTimes);
  }

  private async readBack(members: readonly Member[], expireTimes: readonly number[]): Promise<void> {
    const { pair, collection } = this;
    const names = members.map(({ name }) => name);
    let at = 0;
    for await (const page of pair.target.pagesOf(collection, names, this.pageSize)) {
      for (const { value } of page) {
        const [expireTime = -1, expected] = [expireTimes[at], members[at++]?.value];
        const hasExpired = expireTime >= 0 && value === undefined && this.isDue(expireTime);
        if (!hasExpired && !sameValue(collection, expireTime === -2 ? undefined : expected, value)) {
          throw new CopyInvalid('differs');
        }
      }
    }
  }

  private isDue(expireTime: number): boolean {
    const ttl = expireTime - Date.now() - this.pair.server.reader.traits.clock.aheadMs;
    return isAboutToExpire(Math.max(0, ttl), toleranceSince(performance.now()));
  }
}

/** What a name costs in a `Set`, beyond its bytes. */
const NAME_OVERHEAD_BYTES = 50;
const MAX_BYTES = 24 * 1024 * 1024;
const ZADD_OPTION = /^(NX|XX|GT|LT|CH|INCR)$/i;
const RANGE_REMOVALS = new Set('ZPOPMIN ZPOPMAX ZREMRANGEBYRANK ZREMRANGEBYLEX ZREMRANGEBYSCORE'.split(' '));

/** The members that a command names. A master rewrites many before it replicates them, as SPOP to SREM. */
const MEMBERS = new Map<string, (words: Words) => Words>(
  Object.entries<(words: Words) => Words>({
    'HSET HMSET HSETNX HINCRBY HINCRBYFLOAT': (words) => everyNth(2, words, 2),
    'HDEL SADD SREM ZREM': (words) => words.slice(2),
    HSETEX: (words) => everyNth(2, words, firstField(words)),
    'HGETEX HGETDEL HPERSIST HEXPIRE HPEXPIRE HEXPIREAT HPEXPIREAT': (words) => words.slice(firstField(words)),
    'ZINCRBY SMOVE': (words) => words.slice(3),
    ZADD: (words) => everyNth(2, words, words.findIndex((word, at) => at > 1 && !ZADD_OPTION.test(String(word))) + 1),
    // Seen only from a script under MONITOR: Redis replicates it as ZADD.
    GEOADD: (words) => everyNth(3, words, 4),
  }).flatMap(([names, rule]) => names.split(' ').map((name) => [name, rule] as const)),
);

/** Undefined for a command that does not name what it changes. */
export function membersOf(command: string, words: Words): Words | undefined {
  return MEMBERS.get(command)?.(words);
}

/** The members of one hash, set or sorted set that were written since they were last read, in bounded memory. */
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
    return members !== undefined && this.bytes <= MAX_BYTES;
  }

  /** Takes written members out of the set, the oldest first. */
  take(most: number, maxBytes: number): Buffer[] {
    const taken: Buffer[] = [];
    const least = this.bytes - maxBytes;
    for (const name of this.names) {
      if (taken.length === most || this.bytes < least) break;
      this.names.delete(name);
      this.bytes -= name.length + NAME_OVERHEAD_BYTES;
      taken.push(Buffer.from(name, 'latin1'));
    }
    return taken;
  }
}

/** The index of a command's first field, which follows `FIELDS` and the number of fields. */
function firstField(words: Words): number {
  return words.findIndex((word, index) => index > 1 && /^FIELDS$/i.test(word.toString('latin1', 0, 7))) + 2;
}

/** This many fields take some 20 MB of our memory. The expiry of any further field is treated as a write. */
const MAX_FIELDS = 200_000;
/** For this long after a field has left the source, it may also leave the copy. */
const RECENT_MS = 2000;

/**
 * When the fields of a hash's copy expire. A master replicates the expiry of a field as HDEL, even while its slot is
 * locked. The copy loses that field by itself, so such a write must not hold up a switch.
 */
class FieldExpiries {
  private readonly byField = new Map<string, number>();
  private expiredAt = -Infinity;

  /** Takes the source's clock. */
  constructor(private readonly clock: ClockOffset) {}

  get hasRecentExpiry(): boolean {
    return performance.now() - this.expiredAt < RECENT_MS;
  }

  /** `expireTime` is by the source's clock, and negative for a field that does not expire. */
  set(field: Buffer, expireTime: number): void {
    if (expireTime < 0 && this.byField.size > 0) this.byField.delete(field.toString('latin1'));
    else if (expireTime >= 0 && this.byField.size < MAX_FIELDS) this.byField.set(field.toString('latin1'), expireTime);
  }

  /** Takes each write, in order. `fields` are those that it names, whose expire times are no longer known. */
  isExpiry(command: string, fields: Words): boolean {
    if (this.byField.size === 0) return false;
    const now = Date.now() + this.clock.aheadMs + this.clock.errorMs;
    // eslint-disable-next-line no-restricted-syntax -- The command is only recognized here, and never sent.
    let areDue = command === 'HDEL';
    for (const field of fields.map((name) => name.toString('latin1'))) {
      areDue &&= (this.byField.get(field) ?? Infinity) <= now;
      this.byField.delete(field);
    }
    if (areDue) this.expiredAt = performance.now();
    return areDue;
  }
}

/** A rank of the copy. `removedBefore` is undefined if its member is itself gone. */
interface Probe {
  readonly rank: number;
  readonly removedBefore: number | undefined;
}
type Span = readonly [low: Probe, high: Probe];

/** A span of this length is read whole. */
const LISTED_RANKS = 64;
const PROBES_PER_SPAN = 32;
const PAGES_OF_GUESSES = 4;

/**
 * Finds the members that range removals took from a sorted set, which its copy still has. A member's rank is higher in
 * the copy by the number of removed members before it. So this probes some ranks, and narrows to the spans over
 * which that number grows. These are only guesses: each is looked up on the source before it is deleted.
 * `pageCount` is how many members fill a page.
 */
async function guessRemovedMembers(
  pair: KeyPair,
  { length, surplus }: { readonly length: number; readonly surplus: number },
  pageCount: number,
): Promise<Buffer[]> {
  const listed = Math.min(LISTED_RANKS, pageCount);
  const maxSpans = Math.ceil((PAGES_OF_GUESSES * pageCount) / listed);
  const isShort = ([low, high]: Span): boolean => high.rank - low.rank <= listed;
  let spans: Span[] = [
    [
      { rank: -1, removedBefore: 0 },
      { rank: length, removedBefore: surplus },
    ],
  ];
  while (!spans.every(isShort)) {
    const ranks = spans.map(([low, high]) => {
      const parts = Math.min(PROBES_PER_SPAN, Math.ceil((high.rank - low.rank) / listed));
      return Array.from(
        { length: parts - 1 },
        (_, n) => low.rank + Math.round(((n + 1) * (high.rank - low.rank)) / parts),
      );
    });
    const probes = await probe(pair, ranks.flat(), pageCount);
    spans = spans
      .flatMap(([low, high], index) => {
        const points = [low, ...probes.splice(0, ranks[index]?.length), high];
        return points.slice(1).map((point, at): Span => [points[at] as Probe, point]);
      })
      .filter(([low, high]) => (high.removedBefore ?? Infinity) > (low.removedBefore ?? -Infinity))
      .slice(0, maxSpans);
  }
  const ranges = spans.map(([low, high]) => [low.rank + 1, high.rank] as const);
  return (await list(pair, ranges, Math.floor(pageCount / listed))).flat();
}

async function probe(pair: KeyPair, ranks: readonly number[], pageCount: number): Promise<Probe[]> {
  const probes: Probe[] = [];
  const size = new PageSize();
  while (probes.length < ranks.length) {
    const some = ranks.slice(probes.length, probes.length + pageCount);
    const found = await list(
      pair,
      some.map((rank) => [rank, rank]),
      pageCount,
    );
    for (let names = found.map(([name]) => name ?? Buffer.alloc(0)); names.length > 0;) {
      const replies = await pair.source.lookUp('ZRANK', pair.key, names, size);
      for (const reply of replies) {
        const rank = ranks[probes.length] as number;
        probes.push({ rank, removedBefore: reply === null ? undefined : rank - asNumber(reply) });
      }
      names = names.slice(replies.length);
    }
  }
  return probes;
}

async function list(
  { target, key }: KeyPair,
  ranges: readonly (readonly [number, number])[],
  atOnce: number,
): Promise<Buffer[][]> {
  const members: Buffer[][] = [];
  while (members.length < ranges.length) {
    const commands = ranges.slice(members.length, members.length + atOnce).map((range) => ['ZRANGE', key, ...range]);
    members.push(...((await target.callAll(target.pageBytes, commands)).map(asList) as Buffer[][]));
  }
  return members;
}
