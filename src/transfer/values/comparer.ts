/**
 * Compares keys on two sides by what a client would read, whatever the encodings and versions. A big key is read in
 * pages, so no server blocks and memory is bounded. A key that is written meanwhile can get any verdict.
 */
import pLimit from 'p-limit';
import { asText, isReplyError } from '../../clients/redis.js';
import { allEnded, throwIfStopped } from '../../model/stop.js';
import { isMemberType, MemberReader } from '../redis/member-reader.js';
import type { Call, Collection } from '../redis/member-reader.js';
import { compareMembers, comparePages, sameMembers } from './collections.js';
import type { Readers } from './collections.js';
import { isEndingHash } from './expiring-fields.js';
import { HEAD_BYTES, readHeads, sameStart } from './heads.js';
import type { Head } from './heads.js';
import { sameModuleValue } from './modules.js';
import { callBoth, sameList, sameStream, sameString } from './sequences.js';
import { batchedCall } from './side.js';
import type { ValueSide } from './side.js';
import { isEnding, sameTtl, toleranceSince } from './ttl.js';

/** `gone`: neither side has the key, or one has and it expires within a second. `ttl`: the values are equal. */
export type Verdict = 'same' | 'gone' | 'only-first' | 'only-second' | 'type' | 'value' | 'ttl';

const KEYS_AT_ONCE = 1000;
/** Each may hold a page from either side. */
const DEEP_KEYS_AT_ONCE = 64;

export class ValueComparer {
  private readonly readers: Readers;
  private readonly inTurn = pLimit(DEEP_KEYS_AT_ONCE);

  constructor(
    private readonly first: ValueSide,
    private readonly second: ValueSide,
    signal?: AbortSignal,
  ) {
    const readerOf = (side: ValueSide): MemberReader => {
      const call = batchedCall(side);
      const read: Call = async (command) => {
        if (signal !== undefined) throwIfStopped(signal);
        return call(command);
      };
      return new MemberReader(read, { name: side.name, room: side.room });
    };
    this.readers = [readerOf(first), readerOf(second)];
  }

  /** A verdict for each key, in order. A thousand small strings take one round trip. Calls may overlap. */
  async compare(keys: readonly Buffer[]): Promise<Verdict[]> {
    const verdicts: Verdict[] = [];
    for (let at = 0; at < keys.length; at += KEYS_AT_ONCE) {
      verdicts.push(...(await this.compareBatch(keys.slice(at, at + KEYS_AT_ONCE))));
    }
    return verdicts;
  }

  /** For a big key that is never still: the members that differ, page by page. Look again with `compareMembers`. */
  async *differingMembers(collection: Collection): AsyncGenerator<Buffer[]> {
    for (const readers of [this.readers, [this.readers[1], this.readers[0]] as const]) {
      for await (const { differing } of comparePages(readers, collection)) yield differing;
    }
  }

  /** Gives those of the members that differ. */
  async compareMembers(collection: Collection, names: readonly Buffer[]): Promise<Buffer[]> {
    const found: Buffer[] = [];
    for await (const members of this.readers[0].pagesOf(collection, names)) {
      found.push(...(await compareMembers(this.readers, collection, members)).differing);
    }
    return found;
  }

  private async compareBatch(keys: readonly Buffer[]): Promise<Verdict[]> {
    const start = performance.now();
    const [firsts, seconds] = await Promise.all([
      readHeads(this.first, this.readers[0], keys),
      readHeads(this.second, this.readers[1], keys),
    ]);
    const toleranceMs = toleranceSince(start);
    const deeper: Promise<void>[] = [];
    const verdicts = keys.map((key, index): Verdict => {
      const [first, second] = [firsts[index] as Head, seconds[index] as Head];
      const verdict = compareHeads(first, second, toleranceMs);
      const isWhole = first.start !== undefined && first.start.length < HEAD_BYTES;
      const mayBeHash = (verdict === 'only-first' && !first.start) || (verdict === 'only-second' && !second.start);
      if (mayBeHash || (!isWhole && (verdict === 'same' || verdict === 'ttl'))) {
        deeper.push(this.inTurn(async () => void (verdicts[index] = (await this.findDifference(key)) ?? verdict)));
      }
      return verdict;
    });
    await allEnded(deeper);
    return verdicts;
  }

  private async findDifference(key: Buffer): Promise<Verdict | undefined> {
    const start = performance.now();
    const [type = '', otherType] = (await callBoth(this.readers, ['TYPE', key])).map(asText);
    if (type === 'none' || otherType === 'none') {
      const [reader, left] = type === 'none' ? [this.readers[1], otherType] : [this.readers[0], type];
      if (left === 'none' || (left === 'hash' && (await isEndingHash(reader, key, toleranceSince(start)))))
        return 'gone';
      return type === 'none' ? 'only-second' : 'only-first';
    }
    if (type !== otherType) return 'type';
    try {
      return (await this.sameValue(key, type)) ? undefined : 'value';
    } catch (error) {
      // The key was replaced while it was read.
      if (isReplyError(error, /WRONGTYPE|NOGROUP|no such key/)) return 'value';
      throw error;
    }
  }

  private sameValue(key: Buffer, type: string): Promise<boolean> {
    if (isMemberType(type)) return sameMembers(this.readers, { key, type });
    if (type === 'string') return sameString(this.readers, key, HEAD_BYTES);
    if (type === 'list') return sameList(this.readers, key);
    return type === 'stream' ? sameStream(this.readers, key) : sameModuleValue(this.readers, key, type);
  }
}

function compareHeads(first: Head, second: Head, toleranceMs: number): Verdict {
  if (first.ttl === -2) return isEnding(second.ttl, toleranceMs) ? 'gone' : 'only-second';
  if (second.ttl === -2) return isEnding(first.ttl, toleranceMs) ? 'gone' : 'only-first';
  if (first.start === undefined || second.start === undefined) {
    if (first.start !== second.start) return 'type';
  } else if (!sameStart(first.start, second.start)) return 'value';
  return sameTtl(first.ttl, second.ttl, toleranceMs) ? 'same' : 'ttl';
}
