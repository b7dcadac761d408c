/** Copies a hash, set or sorted set by a scan. A write names members, which are read again, or removes a range. */
import { allEnded } from '../../model/stop.js';
import type { KeyCommand } from '../redis/destination.js';
import { SCAN_START } from '../redis/member-reader.js';
import type { Collection, Member } from '../redis/member-reader.js';
import { PAGE_ELEMENTS, PageSize } from '../redis/page-size.js';
import { compareMembers, sameValue } from '../values/collections.js';
import { isEnding, toleranceSince } from '../values/ttl.js';
import { FieldDeadlines } from './field-deadlines.js';
import { CopyInvalid } from './key-ends.js';
import type { KeyEnds, PartCopier, StepFeed, Words } from './key-ends.js';
import { guessRemovedMembers } from './removed-members.js';
import { membersOf, WrittenMembers } from './written-members.js';

const PAGES_AT_ONCE = 4;
const ADD = { hash: 'HMSET', set: 'SADD', zset: 'ZADD' } as const;

/** `copy` and `compare` go through the source. `sweep` goes through the copy, for members that only it has. */
type Scan = { readonly kind: 'copy' | 'compare' | 'sweep'; readonly cursor: string };

export class MemberCopier implements PartCopier {
  hasSameLength = true;
  /** The first is under way. */
  private scans: Scan[] = [{ kind: 'copy', cursor: SCAN_START }];
  private readonly members = new WrittenMembers();
  private readonly deadlines: FieldDeadlines;
  private readonly pageSize = new PageSize();
  /** Fields that expire leave each server at its own time, so the two lengths prove nothing. */
  private hasExpiringFields = false;
  /** How many members the copy still has of those that range removals took. */
  private unfound = 0;

  constructor(
    private readonly ends: KeyEnds,
    private readonly collection: Collection,
  ) {
    this.deadlines = new FieldDeadlines(ends.server.reader.traits.clock);
  }

  get backlog(): number {
    return this.scans.length > 0 ? Infinity : this.members.count + this.unfound;
  }

  get isExpiring(): boolean {
    return this.deadlines.hasRecentExpiry;
  }

  isExpiry(name: string, words: Words): boolean {
    return this.hasExpiringFields && this.deadlines.isExpiry(name, membersOf(name, words) ?? []);
  }

  written(name: string, words: Words): boolean {
    return this.members.add(name, words);
  }

  compare(): void {
    this.scans = [...this.scans.filter(({ kind }) => kind === 'copy'), { kind: 'compare', cursor: SCAN_START }];
  }

  async step(feed: StepFeed): Promise<number> {
    const { members, ends } = this;
    let parts = await this.scan(feed);
    if (this.scans.length > 0 && members.count < PAGE_ELEMENTS) return parts;
    const names = members.take(PAGE_ELEMENTS, ends.source.pageBytes);
    await this.copyMembers(feed, names);
    if (this.scans.length === 0) parts += await this.settleLengths(feed, names.length === 0);
    return Math.max(1, parts + names.length);
  }

  private async scan(feed: StepFeed): Promise<number> {
    const { ends, collection, pageSize } = this;
    const [scan] = this.scans;
    if (scan === undefined) return 0;
    const { kind } = scan;
    const [from, to] = kind === 'sweep' ? [ends.target, ends.source] : [ends.source, ends.target];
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

  /** Gives how many removed members it found. */
  private async settleLengths(feed: StepFeed, wasIdle: boolean): Promise<number> {
    const { ends, members } = this;
    let lengths = await this.lengths();
    let found = 0;
    if (members.hasRemovedRanges && lengths.surplus > 0) {
      const guesses = await guessRemovedMembers(ends, lengths, this.pageSize.count);
      const gone: Buffer[] = [];
      for await (const page of ends.source.pagesOf(this.collection, guesses, this.pageSize)) {
        gone.push(...page.filter(({ value }) => value === undefined).map(({ name }) => name));
      }
      await ends.deleteMembers(feed, 'zset', gone);
      [found, lengths] = [gone.length, await this.lengths()];
    }
    // Where a search of its own finds nothing, it is the lengths that must decide.
    const isWorthSearching = members.hasRemovedRanges && (found > 0 || !wasIdle);
    this.unfound = isWorthSearching ? Math.max(0, lengths.surplus) : 0;
    this.hasSameLength = lengths.surplus === 0 || this.hasExpiringFields;
    return found;
  }

  private async lengths(): Promise<{ length: number; surplus: number }> {
    const { source, target } = this.ends;
    const [original, length] = await Promise.all([source.length(this.collection), target.length(this.collection)]);
    return { length, surplus: length - original };
  }

  private async copyMembers(feed: StepFeed, names: readonly Buffer[]): Promise<void> {
    for await (const page of this.ends.source.pagesOf(this.collection, names, this.pageSize))
      await this.store(feed, page);
  }

  /** Makes these members of the copy what they were on the source. */
  private async store(feed: StepFeed, members: readonly Member[]): Promise<void> {
    const { ends, collection } = this;
    const { key, type } = collection;
    const deadlines = await ends.source.expiries(collection, members, 'HPEXPIRETIME');
    const [words, expiries, gone] = [[] as Buffer[], [] as KeyCommand[], [] as Buffer[]];
    members.forEach(({ name, value }, index) => {
      const deadline = deadlines[index] ?? -1;
      // That of a field which has been written since it was read is not known.
      if (deadline < 0 || !this.members.has(name)) this.deadlines.set(name, deadline);
      if (value === undefined || deadline === -2) return void gone.push(name);
      if (type === 'set') words.push(name);
      else if (type === 'hash') words.push(name, value);
      else words.push(value, name);
      if (deadline >= 0) expiries.push(['HPEXPIREAT', key, deadline + ends.writer.shiftFor(key), 'FIELDS', 1, name]);
    });
    this.hasExpiringFields ||=
      expiries.length > 0 || deadlines.some((deadline, at) => deadline === -2 && members[at]?.value);
    // Added first, so that the copy does not lose its TTL with its last member.
    if (words.length > 0) await ends.write([[ADD[type], key, ...words], ...expiries]);
    await ends.deleteMembers(feed, type, gone);
    if (ends.readsBack) await this.readBack(members, deadlines);
  }

  private async readBack(members: readonly Member[], deadlines: readonly number[]): Promise<void> {
    const { ends, collection } = this;
    const names = members.map(({ name }) => name);
    let at = 0;
    for await (const page of ends.target.pagesOf(collection, names, this.pageSize)) {
      for (const { value } of page) {
        const [deadline = -1, expected] = [deadlines[at], members[at++]?.value];
        const hasExpired = deadline >= 0 && value === undefined && this.isDue(deadline);
        if (!hasExpired && !sameValue(collection, deadline === -2 ? undefined : expected, value)) {
          throw new CopyInvalid('differs');
        }
      }
    }
  }

  private isDue(deadline: number): boolean {
    const ttl = deadline - Date.now() - this.ends.server.reader.traits.clock.aheadMs;
    return isEnding(Math.max(0, ttl), toleranceSince(performance.now()));
  }
}
