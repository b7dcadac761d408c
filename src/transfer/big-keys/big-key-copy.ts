/**
 * Copies a big key in parts while it is written. A pass deletes the copy and goes through the value. Then a write costs
 * what it changed, by the rules of its type. Any other write, such as RENAME, a store or DEL, calls for a new pass.
 * Once passes keep being lost, the next one waits for the lock of the key's slot.
 */
import { asNumber, isReplyError } from '../../clients/redis.js';
import { failed } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { nameOf } from '../../model/key-name.js';
import type { KeyWrite } from '../feeds/feed.js';
import type { BigKey } from '../interfaces.js';
import type { Deadline } from '../redis/deadlines.js';
import type { SizedKey } from '../redis/key-reader.js';
import { isMemberType } from '../redis/member-reader.js';
import { PAGE_BYTES, PAGE_ELEMENTS } from '../redis/page-size.js';
import { sameTtl, toleranceSince } from '../values/ttl.js';
import { CopyInvalid } from './key-ends.js';
import type { KeyEnds, PartCopier, StepFeed } from './key-ends.js';
import { ListCopier } from './list-copier.js';
import { MemberCopier } from './member-copier.js';
import type { PassBudget } from './pass-budget.js';
import { StreamCopier } from './stream-copier.js';
import { StringCopier } from './string-copier.js';
import { mustGoWhole, WholeCopier } from './whole-copier.js';

const TTL_COMMANDS = new Set('EXPIRE PEXPIRE EXPIREAT PEXPIREAT PERSIST'.split(' '));
/** What a key answers that has been replaced, and what its copy does once someone has changed it. */
const REPLACED = /WRONGTYPE|NOGROUP|BUSYGROUP|no such key|requires the key|index out of range|ID specified in X/;
/** About what a pass manages that reads its writes back. */
const BYTES_PER_MS = 50_000;
const MEMBERS_PER_MS = 300;
const ROUND_TRIPS_PER_PAGE = 3;
const MOST_DIFFERENCES_AT_REST = 3;

export class BigKeyCopy implements BigKey {
  readonly database: number;
  readonly key: Buffer;
  hasEnded = false;
  /** How many have begun. */
  passes = 0;
  /** Undefined while a new pass is needed. */
  private copier: PartCopier | undefined;
  /** The key was written after the last round began, so its TTL and length must be read again. */
  private needsRound = false;
  private needsComparison = false;
  /** What the copy has been given. It gets no TTL during a pass, which it might not outlive. */
  private deadline: Deadline = 'never';
  /** A pass is being made in one step. */
  private isInOneStep = false;
  /** The value has a type that goes only by DUMP, and has been copied once. */
  private isDumped = false;
  /** Passes in one step that nothing wrote beside, and that gave a copy which differed. */
  private differences = 0;
  /** The commands that have cost a pass. They show that a key which waits for its next pass is still being rewritten. */
  private readonly unfollowed = new Set<string>();
  private hasCommands: Promise<boolean> | undefined;

  constructor(
    private readonly ends: KeyEnds,
    size: SizedKey,
    private readonly budget: PassBudget,
    private readonly isBig: (size: SizedKey) => boolean,
  ) {
    [this.database, this.key] = [ends.database, ends.key];
    budget.passMs = this.estimateMs(size);
  }

  get backlog(): number {
    if (this.hasEnded) return 0;
    if (this.wholeMs > 0) return 1;
    if (this.copier === undefined || this.needsComparison) return Infinity;
    return Math.max(this.copier.backlog, Number(this.needsRound));
  }

  get wholeMs(): number {
    const waitsForLock = this.copier === undefined && (this.isDumped || this.budget.isSpent);
    return waitsForLock || this.isInOneStep ? this.budget.passMs : 0;
  }

  get isExpiring(): boolean {
    return this.copier?.isExpiring ?? false;
  }

  written({ command, changedOnly }: KeyWrite): void {
    const { copier, budget } = this;
    if (command === undefined) {
      this.needsRound = true;
      const asked = this.ends.server.wantDetail(this.key);
      this.hasCommands ??= asked;
      void asked.then((hasCommands) => hasCommands || budget.spend());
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
    const { ends, budget } = this;
    const isAgain = ends.readsBack;
    ends.readsBack = true;
    if (this.copier === undefined) return;
    this.needsComparison = true;
    // Something else keeps writing to the copy.
    if (isAgain) budget.addSetback(true);
    if (isAgain && budget.isSpent) this.invalidate();
  }

  async step(feed: StepFeed): Promise<{ parts: number; hasWritten: boolean }> {
    const { ends } = this;
    const since = performance.now();
    const isInPass = this.backlog === Infinity;
    let parts = 0;
    ends.hasWritten = false;
    this.isInOneStep = this.wholeMs > 0;
    try {
      if (this.backlog > 0) parts = await this.advance(feed);
      while (this.isInOneStep && this.copier?.backlog === Infinity) parts += await this.advance(feed);
    } catch (error) {
      // What was taken from the written parts has not been copied.
      const wasValid = this.copier !== undefined;
      this.invalidate();
      if (!(error instanceof CopyInvalid) && !isReplyError(error, REPLACED)) throw error;
      const isAtRest = wasValid && this.isInOneStep && !(error instanceof CopyInvalid && error.reason === 'outrun');
      if (isAtRest && ++this.differences === MOST_DIFFERENCES_AT_REST) throw this.keepsDiffering();
    } finally {
      if (isInPass || this.isInOneStep) this.budget.addWork(performance.now() - since);
      this.isInOneStep = false;
    }
    return { parts, hasWritten: ends.hasWritten };
  }

  private async advance(feed: StepFeed): Promise<number> {
    const copier = this.copier ?? (await this.beginPass(feed));
    if (copier === undefined) return 0;
    if (this.needsComparison) copier.compare();
    this.needsComparison = this.needsRound = false;
    const parts = await copier.step(feed);
    if (copier !== this.copier || copier.backlog === Infinity) return parts;
    if (!(await this.copyTtl())) {
      await this.end(feed);
      return parts;
    }
    if (copier.backlog === 0 && !copier.hasSameLength && !this.needsRound) {
      await feed.barrier();
      if (!this.needsRound) throw new CopyInvalid('differs');
    }
    if (copier.backlog === 0) this.differences = 0;
    return parts;
  }

  private async beginPass(feed: StepFeed): Promise<PartCopier | undefined> {
    const { ends, key } = this;
    // Else the pass would be lost to the first write.
    await this.hasCommands;
    // Behind its barrier, no earlier write can be reported late and cost another pass.
    await ends.deleteCopy(feed);
    const size = await ends.server.reader.measure(this.database, key);
    this.hasEnded = !this.isBig(size);
    if (this.hasEnded) return undefined;
    this.passes++;
    this.budget.passMs = this.estimateMs(size);
    this.isDumped = mustGoWhole(size, ends.writer.destination.traitsFor(key).sizeLimit);
    [this.deadline, this.needsComparison] = ['never', false];
    return (this.copier = this.copierFor(size));
  }

  private copierFor(size: SizedKey): PartCopier {
    const { ends, key } = this;
    const { type } = size;
    if (this.isDumped) return new WholeCopier(ends, size);
    if (isMemberType(type)) return new MemberCopier(ends, { key, type });
    if (type === 'list') return new ListCopier(ends);
    return type === 'stream' ? new StreamCopier(ends) : new StringCopier(ends);
  }

  /** False if the key is gone. */
  private async copyTtl(): Promise<boolean> {
    const { ends, key } = this;
    const { reader } = ends.server;
    const since = performance.now();
    const [deadline, reply] = await Promise.all([
      reader.readDeadline(this.database, key),
      ends.target.call(['PTTL', key]),
    ]);
    if (deadline === undefined) return false;
    const ttl = asNumber(reply);
    // The copy can expire before it hears that the key's life was extended, and a part then creates it anew.
    if (this.deadline !== 'never' && ttl < 0) throw new CopyInvalid('outrun');
    const wanted = (): number =>
      deadline === 'never' ? -1 : Math.max(0, Number(deadline) - Date.now() - reader.traits.clock.aheadMs);
    if (deadline === this.deadline && (ttl === -2 || sameTtl(wanted(), ttl, toleranceSince(since)))) return true;
    const command = deadline === 'never' ? (['PERSIST', key] as const) : ends.writer.expiryCommand(key, deadline);
    const [, stored] = await ends.write([command, ['PTTL', key]], 0);
    if (asNumber(stored) === -2) throw new CopyInvalid('outrun');
    if (!sameTtl(wanted(), asNumber(stored), toleranceSince(since))) throw new CopyInvalid('differs');
    this.deadline = deadline;
    return true;
  }

  private async end(feed: StepFeed): Promise<void> {
    // To replace a big copy would free it in one go.
    await this.ends.deleteCopy(feed);
    this.hasEnded = true;
  }

  private invalidate(): void {
    this.budget.addSetback(this.copier !== undefined);
    this.copier = undefined;
  }

  private estimateMs({ type, length, bytes }: SizedKey): number {
    const members = type === 'string' ? 0 : length;
    const pages = Math.max(bytes / PAGE_BYTES, members / PAGE_ELEMENTS, 1);
    return (
      bytes / BYTES_PER_MS + members / MEMBERS_PER_MS + pages * ROUND_TRIPS_PER_PAGE * this.ends.server.roundTripMs
    );
  }

  private keepsDiffering(): CodisError {
    const { server, writer } = this.ends;
    const cause = `${writer.destination.name} has another value for key ${nameOf(this.key)} in database ${this.database}`;
    return failed('copy-differs', `the copy differs from ${server.name} each time that it is made: ${cause}`, {
      hint: 'the source still serves this key; stop whatever changes keys on the target',
    });
  }
}
