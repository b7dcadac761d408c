/**
 * Compares keys on two sides by what a client would read, whatever the encodings and versions. A big key is read in
 * pages, so no server blocks and memory is bounded. A key that is written meanwhile can get any verdict.
 */
import pLimit from 'p-limit';
import { allEnded, throwIfStopped } from '../../model/stop.js';
import { asText, isReplyError } from '../../remote/redis.js';
import { isMemberType, MemberReader } from '../member-reader.js';
import type { Collection } from '../member-reader.js';
import { differing, sameMembers, unmatchedMembers } from './collections.js';
import type { Readers } from './collections.js';
import { HEAD_BYTES, readHeads } from './heads.js';
import type { Head } from './heads.js';
import { sameDump, sameList, sameStream, sameString } from './sequences.js';
import type { CallBoth } from './sequences.js';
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
      return new MemberReader(async (command) => {
        if (signal !== undefined) throwIfStopped(signal);
        return call(command);
      });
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
    yield* unmatchedMembers(this.readers, collection);
    yield* unmatchedMembers([this.readers[1], this.readers[0]], collection);
  }

  /** Gives those of the members that differ. Pass a page of them at most. */
  async compareMembers(collection: Collection, names: readonly Buffer[]): Promise<Buffer[]> {
    const members = await Promise.all(this.readers.map((reader) => reader.lookUp(collection, names)));
    return differing(this.readers, collection, members);
  }

  private async compareBatch(keys: readonly Buffer[]): Promise<Verdict[]> {
    const start = performance.now();
    const [firsts, seconds] = await Promise.all([readHeads(this.first, keys), readHeads(this.second, keys)]);
    const toleranceMs = toleranceSince(start);
    const deeper: Promise<void>[] = [];
    const verdicts = keys.map((key, index): Verdict => {
      const [first, second] = [firsts[index] as Head, seconds[index] as Head];
      const verdict = compareHeads(first, second, toleranceMs);
      const isWhole = first.start !== undefined && first.start.length < HEAD_BYTES;
      if (!isWhole && (verdict === 'same' || verdict === 'ttl')) {
        deeper.push(this.inTurn(async () => void (verdicts[index] = (await this.findDifference(key)) ?? verdict)));
      }
      return verdict;
    });
    await allEnded(deeper);
    return verdicts;
  }

  private async findDifference(key: Buffer): Promise<Verdict | undefined> {
    const both: CallBoth = (command) => Promise.all([this.readers[0].call(command), this.readers[1].call(command)]);
    const [type = '', otherType] = (await both(['TYPE', key])).map(asText);
    if (type === 'none') return otherType === 'none' ? 'gone' : 'only-second';
    if (type !== otherType) return otherType === 'none' ? 'only-first' : 'type';
    try {
      return (await this.sameValue(both, key, type)) ? undefined : 'value';
    } catch (error) {
      // The key was replaced while it was read.
      if (isReplyError(error, /WRONGTYPE|NOGROUP|no such key/)) return 'value';
      throw error;
    }
  }

  private sameValue(both: CallBoth, key: Buffer, type: string): Promise<boolean> {
    if (isMemberType(type)) return sameMembers(this.readers, { key, type });
    if (type === 'string') return sameString(both, key);
    if (type === 'list') return sameList(both, key);
    return type === 'stream' ? sameStream(both, key) : sameDump(both, key);
  }
}

function compareHeads(first: Head, second: Head, toleranceMs: number): Verdict {
  if (first.ttl === -2) return isEnding(second.ttl, toleranceMs) ? 'gone' : 'only-second';
  if (second.ttl === -2) return isEnding(first.ttl, toleranceMs) ? 'gone' : 'only-first';
  if (first.start === undefined || second.start === undefined) {
    if (first.start !== second.start) return 'type';
  } else if (!first.start.equals(second.start)) return 'value';
  return sameTtl(first.ttl, second.ttl, toleranceMs) ? 'same' : 'ttl';
}
