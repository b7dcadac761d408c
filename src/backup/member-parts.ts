/** Appends a big hash, set or sorted set to a file: a scan, and then each member that a write has named. */
import { asList } from '../clients/resp.js';
import { WrittenMembers } from '../transfer/big-keys/member-copier.js';
import { CopyInvalid } from '../transfer/big-keys/part-copier.js';
import type { KeyPair, PartCopier, StepFeed } from '../transfer/big-keys/part-copier.js';
import type { Words } from '../transfer/feeds/feed.js';
import type { KeyCommand } from '../transfer/redis/destination.js';
import { PAGE_ELEMENTS, PageSize, SCAN_START } from '../transfer/redis/page-reader.js';
import type { Collection, Member } from '../transfer/redis/page-reader.js';
import { REMOVE_MEMBERS } from './file/format.js';

const ADD = { hash: 'HMSET', set: 'SADD', zset: 'ZADD' } as const;
const MAX_WAITING_RANGES = 100_000;
const FIRST_MEMBERS_OF_AN_END = 16;

type End = 'low' | 'high';

export class MemberParts implements PartCopier {
  readonly hasSameLength = true;
  private cursor: string | undefined = SCAN_START;
  private readonly members = new WrittenMembers();
  /** Removals by score or by name, which do to the file what they did to the source. */
  private readonly ranges: KeyCommand[] = [];
  /** Each end of a sorted set that has lost members by rank, with the members that were written since. */
  private readonly trimmed = new Map<End, WrittenMembers>();
  /** The same, for the end that is being read. */
  private reading: WrittenMembers | undefined;
  private readonly pageSize = new PageSize();
  private hasExpiringFields = false;

  constructor(
    private readonly pair: KeyPair,
    private readonly collection: Collection,
    private readonly copy: { length: number | null },
  ) {}

  get dirtyCount(): number {
    return this.cursor === undefined ? this.members.count + this.ranges.length + this.trimmed.size : Infinity;
  }

  written(name: string, words: Words): boolean {
    if (name === 'ZREMRANGEBYSCORE' || name === 'ZREMRANGEBYLEX') {
      const range = words.slice(2).map((word) => Buffer.from(word));
      return this.ranges.push([name, this.pair.key, ...range]) <= MAX_WAITING_RANGES;
    }
    const isByRank = name === 'ZREMRANGEBYRANK';
    const isLow = name === 'ZPOPMIN' || (isByRank && String(words[2]) === '0');
    if (isLow || name === 'ZPOPMAX' || (isByRank && String(words[3]) === '-1')) {
      const end = isLow ? 'low' : 'high';
      this.trimmed.set(end, this.trimmed.get(end) ?? new WrittenMembers());
      return true;
    }
    const sets = [this.members, ...this.trimmed.values(), ...(this.reading ? [this.reading] : [])];
    return !isByRank && sets.every((set) => set.add(name, words));
  }

  compare(): void {}

  async step(feed: StepFeed): Promise<number> {
    const { pair, collection, pageSize } = this;
    // Taken together, so that a member which was written after a removal goes into the file after it too.
    const [ranges, names] = [this.ranges.splice(0), this.members.take(PAGE_ELEMENTS, pair.source.pageBytes)];
    let parts = ranges.length + names.length;
    await pair.write(ranges);
    for await (const page of pair.source.pagesOf(collection, names, pageSize)) await this.store(page);
    for (const end of [...this.trimmed.keys()]) await this.replaceEnd(end, feed);
    if (this.cursor !== undefined) {
      const page = await pair.source.scan(collection, this.cursor, pageSize);
      await this.store(page.members);
      this.cursor = page.cursor === SCAN_START ? undefined : page.cursor;
      parts += page.members.length;
    }
    if (this.cursor === undefined)
      this.copy.length = this.hasExpiringFields ? null : await pair.source.length(collection);
    return Math.max(1, parts);
  }

  /**
   * A removal by rank names no member. But one that has not been written since has outlived it, so all that went lay
   * between the end and that member's score. That range is cleared, and written afresh.
   */
  private async replaceEnd(end: End, feed: StepFeed): Promise<void> {
    const { key, source } = this.pair;
    const written = (this.reading = this.trimmed.get(end) as WrittenMembers);
    this.trimmed.delete(end);
    for (let count = FIRST_MEMBERS_OF_AN_END; ; count *= 4) {
      const read = [end === 'low' ? 'ZRANGE' : 'ZREVRANGE', key, 0, count - 1, 'WITHSCORES'];
      const words = asList((await source.callAll(source.pageBytes, [read]))[0]) as Buffer[];
      await feed.barrier();
      const members = words.flatMap((name, at) => (at % 2 === 0 ? [{ name, value: words[at + 1] as Buffer }] : []));
      const score = members.find(({ name }) => !written.has(name))?.value;
      const within = members.slice(0, members.findLastIndex(({ value }) => score?.equals(value)) + 1);
      if (score !== undefined && within.length < members.length) {
        await this.pair.write([['ZREMRANGEBYSCORE', key, ...(end === 'low' ? ['-inf', score] : [score, '+inf'])]]);
        await this.store(within);
        return void (this.reading = undefined);
      }
      if (count >= this.pageSize.count) throw new CopyInvalid('outrun');
    }
  }

  private async store(members: readonly Member[]): Promise<void> {
    const { key, type } = this.collection;
    const expireTimes = await this.pair.source.expiries(this.collection, members, 'HPEXPIRETIME');
    const [words, expiries, gone] = [[] as Buffer[], [] as KeyCommand[], [] as Buffer[]];
    members.forEach(({ name, value }, index) => {
      const expireTime = expireTimes[index] ?? -1;
      this.hasExpiringFields ||= value !== undefined && expireTime !== -1;
      if (value === undefined || expireTime === -2) return void gone.push(name);
      words.push(...{ set: [name], hash: [name, value], zset: [value, name] }[type]);
      if (expireTime >= 0) expiries.push(['HPEXPIREAT', key, expireTime, 'FIELDS', 1, name]);
    });
    const additions: KeyCommand[] = words.length > 0 ? [[ADD[type], key, ...words]] : [];
    const removals: KeyCommand[] = gone.length > 0 ? [[REMOVE_MEMBERS[type], key, ...gone]] : [];
    await this.pair.write([...additions, ...expiries, ...removals]);
  }
}
