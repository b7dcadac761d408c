/**
 * Copies a hash, set or sorted set by members while it is written. A pass deletes the copy and scans the key. Then:
 * - a write that names members has those read again, with the key's TTL;
 * - a range removal has the copy searched for the members that it took;
 * - any other write, such as RENAME, a store or DEL, starts a new pass.
 * A script counts as the writes that it made. Each round ends by comparing the two lengths.
 */
import { asText, isReplyError } from '../../remote/redis.js';
import type { KeyWrite } from '../feeds/feed.js';
import { isMemberType, MemberReader } from '../member-reader.js';
import { MemberCopier } from './member-copier.js';
import type { BigKeyEnds, Lengths } from './member-copier.js';
import { membersByRank, membersInRanges } from './removed-members.js';
import { WrittenMembers } from './written-members.js';

/** To dump and restore this many takes some 20 ms. */
const MANY_MEMBERS = 10_000;
const MANY_BYTES = 4 * 1024 * 1024;
const RANGES_AT_ONCE = 200;

export function isBigKey({ type, length, bytes }: { type: string; length: number; bytes: number }): boolean {
  return isMemberType(type) && (length > MANY_MEMBERS || (length > 1 && bytes > MANY_BYTES));
}

export class BigKeyCopy {
  /** How many have begun. */
  passes = 0;
  /** The key is now a string, list or stream. Its copy has been deleted, and the caller must copy it whole. */
  isOtherType = false;
  private readonly reader: MemberReader;
  private needsPass = true;
  /** Undefined while the source has no such key. */
  private copier: MemberCopier | undefined;
  private members = new WrittenMembers();
  /** The key was written after the last round began, so its TTL and length must be read again. */
  private needsRound = false;
  private hadRangeRemoved = false;
  /** Set while the copy has members that a range removal took. */
  private unfound: Lengths | undefined;

  constructor(
    private readonly key: Buffer,
    private readonly ends: BigKeyEnds,
  ) {
    this.reader = new MemberReader(ends.source.call);
  }

  /** About how many members are left to copy; Infinity during a pass. At 0 after a barrier, the copy is exact. */
  get backlog(): number {
    if (this.needsPass || this.copier?.isScanned === false) return Infinity;
    return Math.max(this.members.count + (this.unfound?.surplus ?? 0), Number(this.needsRound));
  }

  /** Takes every write that the feed reports for this key, from before the first step. */
  written({ members, removedRange }: KeyWrite): void {
    if (this.needsPass) return;
    this.needsRound = true;
    this.members.add(members ?? []);
    if (typeof removedRange === 'object') this.members.addRange(removedRange);
    this.hadRangeRemoved ||= removedRange !== undefined;
    this.needsPass = (members === undefined && removedRange === undefined) || this.members.isFull;
  }

  /**
   * Does a few round trips of work, none of which holds a server for more than some milliseconds. Gives how many
   * members it copied, less those that it found to be left. Steps must not overlap.
   */
  async step(): Promise<{ members: number }> {
    if (this.backlog === 0) return { members: 0 };
    try {
      if (this.needsPass || this.copier === undefined) await this.beginPass();
      const { copier } = this;
      if (copier === undefined) return { members: 0 };
      const scanned = copier.isScanned ? 0 : await copier.copyPages();
      const isDue = !this.needsPass && (copier.isScanned || this.members.count >= copier.pageSize.count);
      return { members: scanned + (isDue ? await this.copyRound(copier) : 0) };
    } catch (error) {
      // What was taken from the log has not been copied.
      this.needsPass = true;
      // A key that is emptied member by member can come back as another type, with no write but those of members.
      if (isReplyError(error, /WRONGTYPE/)) return { members: 0 };
      throw error;
    }
  }

  private async beginPass(): Promise<void> {
    const { key, ends } = this;
    this.needsPass = true;
    this.passes++;
    // After the barrier, no earlier write can be reported late and cost another pass.
    await Promise.all([ends.deleter.deleteKeys([key]), ends.barrier()]);
    this.needsPass = this.hadRangeRemoved = false;
    this.needsRound = true;
    this.copier = this.unfound = undefined;
    const members = (this.members = new WrittenMembers());
    const type = asText(await ends.source.call(['TYPE', key]));
    this.isOtherType = type !== 'none' && !isMemberType(type);
    if (isMemberType(type)) this.copier = new MemberCopier({ key, type }, this.reader, ends);
    else this.needsRound = members.count > 0;
  }

  private async copyRound(copier: MemberCopier): Promise<number> {
    const { key, ends, members, unfound, hadRangeRemoved } = this;
    const isSorted = copier.collection.type === 'zset';
    this.needsRound = this.hadRangeRemoved = false;
    const names = members.take(copier.pageSize.count);
    const ranges = members.takeRanges(RANGES_AT_ONCE);
    const guesses = await Promise.all([
      isSorted ? membersInRanges(ends.target.send, key, ranges) : [],
      unfound === undefined ? [] : membersByRank(ends.source.call, ends.target.send, key, unfound),
    ]);
    const lengths = await copier.copyMembers(names.concat(...guesses));
    const mayBeRemoved = isSorted && lengths !== undefined && lengths.surplus > 0 && copier.isScanned;
    this.unfound = mayBeRemoved && (hadRangeRemoved || unfound !== undefined) ? lengths : undefined;

    if (lengths === undefined) this.needsPass = true;
    else if (lengths.surplus !== 0 && !copier.hasExpiringFields && (await this.isStill(copier))) {
      // No write explains the difference: removed members are left to find, or something else changed the copy.
      const searchFailed = names.length === 0 && unfound !== undefined && lengths.length >= unfound.length;
      if (mayBeRemoved && !searchFailed) this.unfound = lengths;
      else this.needsPass = true;
    }
    const taken = Math.max(names.length + ranges.length, unfound === undefined ? 1 : 0);
    return taken + (unfound?.surplus ?? 0) - (this.unfound?.surplus ?? 0);
  }

  /** Whether every write so far has been copied. */
  private async isStill(copier: MemberCopier): Promise<boolean> {
    const isBehind = (): boolean => this.needsRound || this.members.count > 0 || !copier.isScanned;
    if (!isBehind()) await this.ends.barrier();
    return !isBehind();
  }
}
