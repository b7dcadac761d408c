/**
 * Copies a big key in parts while it is written. A pass deletes the copy and goes through the value. Then a write costs
 * what it changed, by the rules of its type. Any other write, such as RENAME, a store or DEL, calls for a new pass.
 * Once passes keep being lost, the next one waits for the lock of the key's slot.
 */
import { isReplyError } from '../../clients/redis.js';
import { asNumber, asText } from '../../clients/resp.js';
import { failed } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { describeKey } from '../../model/keys.js';
import type { BigKey, KeyWrite } from '../interfaces.js';
import { sameModuleValue, sameString } from '../redis/compare-by-type.js';
import { sameTtl, toleranceSince } from '../redis/expiry.js';
import type { ExpireTime } from '../redis/expiry.js';
import type { SizedKey } from '../redis/key-reader.js';
import { MAX_DUMPED_STRING_BYTES, mustGoWhole } from '../redis/large-values.js';
import { isMemberType, noRoomToRead, PAGE_BYTES, PAGE_ELEMENTS } from '../redis/page-reader.js';
import { ListCopier } from './list-copier.js';
import { MemberCopier } from './member-copier.js';
import { CopyInvalid } from './part-copier.js';
import type { KeyPair, PartCopier, StepFeed } from './part-copier.js';
import { StreamCopier } from './stream-copier.js';
import { StringCopier } from './string-copier.js';

const TTL_COMMANDS = new Set('EXPIRE PEXPIRE EXPIREAT PEXPIREAT PERSIST'.split(' '));
/** Error replies which show that the key was replaced, or that someone else changed its copy. */
const REPLACED = /WRONGTYPE|NOGROUP|BUSYGROUP|no such key|requires the key|index out of range|ID specified in X/;
/** Typical throughput of a pass that reads its writes back. */
const BYTES_PER_MS = 50_000;
const MEMBERS_PER_MS = 300;
const ROUND_TRIPS_PER_PAGE = 3;
const MAX_UNEXPLAINED_DIFFERENCES = 3;

export class BigKeyCopy implements BigKey {
  readonly database: number;
  readonly key: Buffer;
  hasEnded = false;
  /** How many passes have begun. */
  passes = 0;
  /** Undefined while a new pass is needed. */
  private copier: PartCopier | undefined;
  /** The key was written after the last round began, so its TTL and length must be read again. */
  private needsRound = false;
  private needsComparison = false;
  /** The expire time set on the copy. None is set during a pass, since the copy could expire before the pass ends. */
  private expireTime: ExpireTime = 'never';
  /** A pass is being made in one step. */
  private isInOneStep = false;
  /** The value has a type that goes only by DUMP, and has been copied once. */
  private isDumped = false;
  /** How many one-step passes gave a differing copy though nothing wrote the key meanwhile. */
  private differences = 0;
  /**
   * The commands that have cost a pass. They show that a key which waits for its next pass is still being rewritten.
   */
  private readonly unfollowed = new Set<string>();
  private hasCommands: Promise<boolean> | undefined;

  constructor(
    private readonly pair: KeyPair,
    size: SizedKey,
    private readonly budget: PassBudget,
    private readonly isBig: (size: SizedKey) => boolean,
  ) {
    [this.database, this.key] = [pair.database, pair.key];
    budget.passMs = this.estimateMs(size);
  }

  get dirtyCount(): number {
    if (this.hasEnded) return 0;
    if (this.wholeMs > 0) return 1;
    if (this.copier === undefined || this.needsComparison) return Infinity;
    return Math.max(this.copier.dirtyCount, Number(this.needsRound));
  }

  get wholeMs(): number {
    const waitsForLock = this.copier === undefined && (this.isDumped || this.budget.isExhausted);
    return waitsForLock || this.isInOneStep ? this.budget.passMs : 0;
  }

  get isExpiring(): boolean {
    return this.copier?.isExpiring ?? false;
  }

  written({ command, changedOnly }: KeyWrite): void {
    const { copier, budget } = this;
    if (command === undefined) {
      this.needsRound = true;
      const asked = this.pair.server.wantCommands(this.key);
      this.hasCommands ??= asked;
      void asked.then((hasCommands) => hasCommands || budget.exhaust());
      if (changedOnly === 'group') copier?.groupsWritten?.();
      // The next round reads the TTL, and the lengths show whether anything was trimmed.
      return changedOnly === undefined ? this.invalidate() : undefined;
    }
    const name = String(command[0]).toUpperCase();
    if (copier?.isExpiry?.(name, command)) return;
    this.needsRound = true;
    if (TTL_COMMANDS.has(name)) return;
    const isFollowed = copier === undefined ? !this.unfollowed.has(name) : copier.written(name, command);
    if (isFollowed) return;
    this.unfollowed.add(name);
    this.invalidate();
  }

  compare(): void {
    const { pair, budget } = this;
    const isAgain = pair.verifiesWrites;
    pair.verifiesWrites = true;
    if (this.copier === undefined) return;
    this.needsComparison = true;
    // Something else keeps writing to the copy.
    if (isAgain) budget.addRestart(true);
    if (isAgain && budget.isExhausted) this.invalidate();
  }

  async step(feed: StepFeed): Promise<{ parts: number; hasWritten: boolean }> {
    const { pair } = this;
    const since = performance.now();
    const isInPass = this.dirtyCount === Infinity;
    let parts = 0;
    pair.hasWritten = false;
    this.isInOneStep = this.wholeMs > 0;
    try {
      if (this.dirtyCount > 0) parts = await this.advance(feed);
      while (this.isInOneStep && this.copier?.dirtyCount === Infinity) parts += await this.advance(feed);
    } catch (error) {
      // What was taken from the written parts has not been copied.
      const wasValid = this.copier !== undefined;
      this.invalidate();
      if (!(error instanceof CopyInvalid) && !isReplyError(error, REPLACED)) throw error;
      const wasUnwritten = wasValid && this.isInOneStep && !(error instanceof CopyInvalid && error.reason === 'outrun');
      if (wasUnwritten && ++this.differences === MAX_UNEXPLAINED_DIFFERENCES) throw this.keepsDiffering();
    } finally {
      if (isInPass || this.isInOneStep) this.budget.addWork(performance.now() - since);
      this.isInOneStep = false;
    }
    return { parts, hasWritten: pair.hasWritten };
  }

  private async advance(feed: StepFeed): Promise<number> {
    const copier = this.copier ?? (await this.beginPass(feed));
    if (copier === undefined) return 0;
    if (this.needsComparison) copier.compare();
    this.needsComparison = this.needsRound = false;
    const parts = await copier.step(feed);
    if (copier !== this.copier || copier.dirtyCount === Infinity) return parts;
    if (!(await this.copyTtl())) {
      await this.end(feed);
      return parts;
    }
    await this.pair.publish();
    if (copier.dirtyCount === 0 && !copier.hasSameLength && !this.needsRound) {
      await feed.barrier();
      if (!this.needsRound) throw new CopyInvalid('differs');
    }
    if (copier.dirtyCount === 0) this.differences = 0;
    return parts;
  }

  private async beginPass(feed: StepFeed): Promise<PartCopier | undefined> {
    const { pair, key } = this;
    // Wait until the feed has commands, or the first write would invalidate the pass.
    await this.hasCommands;
    if (this.passes === 0 && pair.writer.destination.hasEarlierCopies && (await this.adoptCopy(feed)))
      return this.copier;
    // This includes a barrier, so no earlier write can be reported late and cost another pass.
    await this.clear(feed);
    const size = await pair.server.reader.measure(this.database, key);
    this.hasEnded = !this.isBig(size);
    if (this.hasEnded) return undefined;
    pair.writer.requireSupported(this.database, size);
    this.passes++;
    this.budget.passMs = this.estimateMs(size);
    this.isDumped = mustGoWhole(size, pair.writer.destination.traitsFor(key).sizeLimit);
    if (pair.isStaging && !this.isDumped) await pair.stage(feed);
    [this.expireTime, this.needsComparison] = ['never', false];
    return (this.copier = this.copierFor(size));
  }

  /** The first pass compares the copy that an earlier run left, and sends only the parts that differ. */
  private async adoptCopy(feed: StepFeed): Promise<boolean> {
    const { pair, key } = this;
    const [type] = await Promise.all([pair.target.call(['TYPE', key]), feed.barrier()]);
    if (asText(type) === 'none') return false;
    const size = await pair.server.reader.measure(this.database, key);
    const isWhole = mustGoWhole(size, pair.writer.destination.traitsFor(key).sizeLimit);
    if (asText(type) !== size.type || !this.isBig(size) || isWhole) return false;
    const copier = this.copierFor(size);
    if (copier.adopt === undefined) return false;
    // As in any pass, the copy must not expire before the end.
    await pair.write([['PERSIST', key]], 0);
    if (!(await copier.adopt())) return false;
    this.passes++;
    this.copier = copier;
    return true;
  }

  protected copierFor(size: SizedKey): PartCopier {
    const { pair, key } = this;
    const { type } = size;
    if (this.isDumped) return new WholeCopier(pair, size);
    if (isMemberType(type)) return new MemberCopier(pair, { key, type });
    if (type === 'list') return new ListCopier(pair);
    return type === 'stream' ? new StreamCopier(pair) : new StringCopier(pair);
  }

  /** False if the key is gone. */
  private async copyTtl(): Promise<boolean> {
    const { pair, key } = this;
    const { reader } = pair.server;
    const since = performance.now();
    const [expireTime, reply] = await Promise.all([
      reader.readExpireTime(this.database, key),
      pair.target.call(['PTTL', key]),
    ]);
    if (expireTime === undefined) return false;
    const ttl = asNumber(reply);
    // The copy can expire before a longer TTL reaches it, and the next part then recreates it incomplete.
    if (this.expireTime !== 'never' && ttl < 0) throw new CopyInvalid('outrun');
    const wanted = (): number =>
      expireTime === 'never' ? -1 : Math.max(0, Number(expireTime) - Date.now() - reader.traits.clock.aheadMs);
    if (expireTime === this.expireTime && (ttl === -2 || sameTtl(wanted(), ttl, toleranceSince(since)))) return true;
    const command = expireTime === 'never' ? (['PERSIST', key] as const) : pair.writer.expiryCommand(key, expireTime);
    const [, stored] = await pair.write([command, ['PTTL', key]], 0);
    if (asNumber(stored) === -2) throw new CopyInvalid('outrun');
    if (!sameTtl(wanted(), asNumber(stored), toleranceSince(since))) throw new CopyInvalid('differs');
    this.expireTime = expireTime;
    return true;
  }

  private async end(feed: StepFeed): Promise<void> {
    // Overwriting a big copy would block the target while it is freed.
    await this.clear(feed);
    this.hasEnded = true;
  }

  private clear(feed: StepFeed): Promise<void> {
    return this.pair.isStaging ? this.pair.dropStaged(feed) : this.pair.deleteCopy(feed);
  }

  private invalidate(): void {
    this.budget.addRestart(this.copier !== undefined);
    this.copier = undefined;
  }

  private estimateMs({ type, length, bytes }: SizedKey): number {
    const members = type === 'string' ? 0 : length;
    const pages = Math.max(bytes / PAGE_BYTES, members / PAGE_ELEMENTS, 1);
    return (
      bytes / BYTES_PER_MS + members / MEMBERS_PER_MS + pages * ROUND_TRIPS_PER_PAGE * this.pair.server.roundTripMs
    );
  }

  private keepsDiffering(): CodisError {
    const { server, writer } = this.pair;
    const cause = `${writer.destination.name} has another value for key ${describeKey(this.key)} in database ${this.database}`;
    return failed('copy-differs', `the copy differs from ${server.name} each time that it is made: ${cause}`, {
      hint: `the source still serves this key; stop whatever changes keys on ${writer.destination.name}`,
    });
  }
}

const MAX_PASSES = 3;
/** A feed that lacks the commands is given this long to get them. */
const MIN_TRYING_MS = 1000;
/** A key counts as quiet once it has not been rewritten for the time of this many passes. */
const QUIET_PASSES = 4;
const MIN_QUIET_MS = 2000;

/** Bounds the passes over a key that is rewritten faster than a pass can follow. */
export class PassBudget {
  /** About how long a pass takes. */
  passMs = 0;
  private lostPasses = 0;
  private firstAt = -Infinity;
  private lastAt = -Infinity;
  private losesEveryPass = false;

  /** Another pass would be lost too, so the key must wait until nothing can write it. */
  get isExhausted(): boolean {
    if (this.isQuiet) return false;
    return this.losesEveryPass || (this.lostPasses >= MAX_PASSES && this.lastAt - this.firstAt >= MIN_TRYING_MS);
  }

  /** Takes each write that parts cannot follow, and anything else that calls for a new pass. */
  addRestart(hasLostPass: boolean): void {
    if (this.isQuiet) [this.lostPasses, this.firstAt, this.losesEveryPass] = [0, performance.now(), false];
    this.lastAt = performance.now();
    if (hasLostPass) this.lostPasses++;
  }

  /** Call this when every write is known to cost a new pass. */
  exhaust(): void {
    this.losesEveryPass = true;
  }

  /** Time spent in a pass does not count as quiet time, however slow the pass is. */
  addWork(milliseconds: number): void {
    if (!this.isQuiet) this.lastAt = Math.min(performance.now(), this.lastAt + milliseconds);
  }

  private get isQuiet(): boolean {
    return performance.now() - this.lastAt > Math.max(MIN_QUIET_MS, QUIET_PASSES * this.passMs);
  }
}

/** Copies by DUMP a value that commands cannot build: a module's type, or a string over the target's size limit. */
class WholeCopier implements PartCopier {
  readonly hasSameLength = true;
  private isCopied = false;
  private needsComparison = false;

  constructor(
    private readonly pair: KeyPair,
    private readonly size: SizedKey,
  ) {}

  get dirtyCount(): number {
    return this.isCopied && !this.needsComparison ? 0 : Infinity;
  }

  written(): boolean {
    return false;
  }

  compare(): void {
    this.needsComparison = true;
  }

  async step(): Promise<number> {
    const { pair, size } = this;
    if (!this.isCopied) await this.copy();
    if (this.needsComparison) {
      const readers = [pair.source, pair.target] as const;
      const isSame =
        size.type === 'string' ? sameString(readers, size.key, 0) : sameModuleValue(readers, size.key, size.type);
      if (!(await isSame)) throw new CopyInvalid('differs');
      this.needsComparison = false;
    }
    return 1;
  }

  private async copy(): Promise<void> {
    const { pair, size } = this;
    const { database, key, writer, server, source } = pair;
    const canDump = size.length <= MAX_DUMPED_STRING_BYTES && writer.takesDumpOf(key);
    if (size.type === 'string' && !canDump) throw writer.tooLarge(key, size.length);
    await source.room.refresh();
    if (size.bytes > source.room.largestReply) throw noRoomToRead(source.name, key, size.bytes);
    const value = await server.reader.readValue(database, size, true);
    if (value === undefined) throw new CopyInvalid('outrun');
    pair.hasWritten = true;
    await writer.store(database, [{ ...value, expireTime: 'never' }], server.reader.timeoutFor(size.bytes));
    [this.isCopied, this.needsComparison] = [true, pair.verifiesWrites];
  }
}
