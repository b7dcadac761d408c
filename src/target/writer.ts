/** Writes copies to the target, and never onto a key that someone else put there. */
import { exists, hasFlag } from '@ioredis/commands';
import type { BulkReply } from '../clients/bulk.js';
import type { Reply } from '../clients/resp.js';
import { deleteMembersOfCopy } from '../deletion/target-copies.js';
import { failed, hasCode } from '../model/errors.js';
import { quoteKey } from '../model/keys.js';
import { keyOf } from '../transfer/redis/destination.js';
import type { Destination, KeyCommand } from '../transfer/redis/destination.js';
import type { PackedStrings } from '../transfer/redis/key-reader.js';
import type { MemberType } from '../transfer/redis/page-reader.js';
import type { ServerTraits } from '../transfer/redis/server-traits.js';
import type { TargetClient } from './client.js';
import type { Databases } from './databases.js';
import { fingerprintOf, Ledger } from './ledger.js';
import type { LedgerEviction } from './ledger.js';
import { repliesOf } from './node.js';
import { growthOf, KEY_OVERHEAD_BYTES } from './room.js';
import type { TargetRoom } from './room.js';
import { stageKey } from './staged-keys.js';
import { createStrings } from './strings.js';

/** Every database here is one of Codis's. */
export class TargetDestination implements Destination {
  readonly hasEarlierCopies: boolean;
  /** Gets the fingerprints of keys when work on them has ended, however it has. */
  onWritten: ((fingerprints: readonly number[]) => void) | undefined;
  private readonly writers = new Map<number, CopyWriter>();

  constructor(
    readonly target: TargetClient,
    readonly databases: Databases,
    readonly mayEvict: boolean,
    private readonly ledgerEviction: LedgerEviction,
    /** This is the first copy, so the ledger is asked only about keys that exist. */
    public expectNew: boolean,
  ) {
    // An undo repairs no big key in place: cut short, that would leave Codis with a mix of two values.
    this.hasEarlierCopies = !expectNew && !target.access.ownsEveryKey;
  }

  get name(): string {
    return this.target.describe();
  }

  get storeStrings(): Destination['storeStrings'] {
    return this.expectNew ? (database, strings) => this.writerOf(database).storeStrings(strings) : undefined;
  }

  get stage(): Destination['stage'] {
    return this.target.access.ownsEveryKey ? (database, key) => stageKey(this.target, database, key) : undefined;
  }

  async admit(bytes: number): Promise<void> {
    await this.guardedRoom()?.use(bytes, () => Promise.resolve());
  }

  send(database: number, commands: readonly KeyCommand[], timeoutMs?: number): Promise<Reply[]> {
    return this.writerOf(database).send(commands, { expectNew: this.expectNew, timeoutMs });
  }

  deleteKeys(database: number, keys: readonly Buffer[]): Promise<void> {
    return this.writerOf(database).deleteKeys(keys);
  }

  deleteMembers(database: number, key: Buffer, type: MemberType, members: readonly Buffer[]): Promise<void> {
    return this.writerOf(database).deleteMembers(key, type, members);
  }

  traitsFor(key: Buffer): ServerTraits {
    return this.target.traitsFor(key);
  }

  get allTraits(): ServerTraits[] {
    return this.target.allTraits;
  }

  ledgerOf(database: number): Ledger {
    return this.writerOf(database).ledger;
  }

  private guardedRoom(): TargetRoom | undefined {
    return !this.mayEvict && this.target.room.canEvict ? this.target.room : undefined;
  }

  private writerOf(database: number): CopyWriter {
    const writer =
      this.writers.get(database) ??
      new CopyWriter(
        this.target,
        this.databases.onTarget(database),
        this.ledgerEviction,
        () => this.guardedRoom(),
        this.onWritten,
      );
    this.writers.set(database, writer);
    return writer;
  }
}

/** A key's first write in a batch. */
interface FirstWrite {
  readonly index: number;
  readonly command: KeyCommand;
  readonly fingerprint: number;
}

export interface WriteOptions {
  /** The target probably has none of the keys. Only the speed depends on whether that is so. */
  readonly expectNew: boolean;
  readonly timeoutMs?: number;
}

/** For one database of the target. */
class CopyWriter {
  readonly ledger: Ledger;
  /** By fingerprint, the last work on each key. A write takes several round trips, so the next has to wait for it. */
  private readonly underWay = new Map<number, Promise<unknown>>();

  constructor(
    private readonly target: TargetClient,
    database: number,
    private readonly ledgerEviction: LedgerEviction,
    /** Undefined unless a write could make the target evict. */
    private readonly guardedRoom: () => TargetRoom | undefined,
    private readonly onWritten: TargetDestination['onWritten'],
  ) {
    this.ledger = new Ledger(target, database);
  }

  send(commands: readonly KeyCommand[], options: WriteOptions): Promise<Reply[]> {
    const fingerprints = commands.map((command) => fingerprintOf(keyOf(command)));
    return this.inOrder(fingerprints, async () => {
      const room = this.guardedRoom();
      if (room === undefined) return this.write(commands, fingerprints, options);
      const growths = commands.map((command) => (isWrite(command) ? growthOf(command) : 0));
      let replies: Reply[] = [];
      for (let start = 0, end = 1; start < commands.length; start = end++) {
        let bytes = growths[start] ?? 0;
        while (end < commands.length && bytes + (growths[end] ?? 0) <= room.batchBytes) bytes += growths[end++] ?? 0;
        const write = (): Promise<Reply[]> =>
          this.write(commands.slice(start, end), fingerprints.slice(start, end), options);
        replies = replies.concat(await room.use(bytes, write));
      }
      return replies;
    });
  }

  private async write(
    commands: readonly KeyCommand[],
    fingerprints: readonly number[],
    { expectNew, timeoutMs }: WriteOptions,
  ): Promise<Reply[]> {
    const replies = new Array<Reply | undefined>(commands.length).fill(undefined);
    const firstWrites = firstWritesOf(commands, fingerprints);
    try {
      await this.claim(await this.unclaimed(firstWrites, expectNew), replies, timeoutMs);
    } catch (error) {
      const keys = firstWrites.map(({ command }) => keyOf(command));
      if (!hasCode(error, 'key-conflict') || !(await this.claimAgain(keys))) throw error;
    }
    const rest = commands.filter((_, index) => replies[index] === undefined);
    const later = await this.target.call(this.ledger.database, rest, timeoutMs);
    let next = 0;
    return replies.map((reply) => reply ?? later[next++] ?? null);
  }

  /** For keys that the target probably lacks. No other write of them may be under way. */
  async storeStrings(strings: PackedStrings): Promise<void> {
    const room = this.guardedRoom();
    const bytes = 2 * strings.bytes.length + strings.count * KEY_OVERHEAD_BYTES;
    const create = (): Promise<number[]> =>
      createStrings(this.target, this.ledger, strings).finally(() =>
        this.onWritten?.(all().map((index) => fingerprintOf(strings.key(index)))),
      );
    const all = (): number[] => Array.from({ length: strings.count }, (_, index) => index);
    const left = await (room === undefined ? create() : bytes <= room.batchBytes ? room.use(bytes, create) : all());
    await this.send(
      left.map((index) => ['SET', strings.key(index), strings.value(index)]),
      { expectNew: false },
    );
  }

  deleteKeys(keys: readonly Buffer[]): Promise<void> {
    return this.inOrder(
      keys.map((key) => fingerprintOf(key)),
      async () => {
        await this.claimAgain(keys);
        await this.ledger.deleteCopies(keys);
      },
    );
  }

  deleteMembers(key: Buffer, type: MemberType, members: readonly Buffer[]): Promise<void> {
    return this.inOrder([fingerprintOf(key)], async () => {
      await this.claimAgain([key]);
      await deleteMembersOfCopy(this.ledger, key, type, members);
    });
  }

  /** Only if the target may have evicted their claims. Says whether it did so. */
  private async claimAgain(keys: readonly Buffer[]): Promise<boolean> {
    if (keys.length === 0 || !(await this.ledgerEviction.isPossibleOn(this.target))) return false;
    await this.ledger.call(keys.map((key) => this.ledger.entry('SADD', key)));
    return true;
  }

  /** Leaves out the keys that are ours already, and fails on one that is someone else's. */
  private async unclaimed(firstWrites: readonly FirstWrite[], expectNew: boolean): Promise<readonly FirstWrite[]> {
    const { ledger } = this;
    if (this.target.access.ownsEveryKey) return [];
    if (expectNew && (await this.existing(firstWrites)).length === 0) return firstWrites;
    const claims = await ledger.call(
      firstWrites.map(({ command, fingerprint }) => ledger.entry('SISMEMBER', keyOf(command), fingerprint)),
    );
    const unclaimed = firstWrites.filter((_, index) => claims[index] === 0);
    this.refuseForeign(await this.existing(unclaimed));
    return unclaimed;
  }

  private async existing(firstWrites: readonly FirstWrite[]): Promise<Buffer[]> {
    const keys = firstWrites.map(({ command }) => keyOf(command));
    const found = await this.ledger.call(keys.map((key) => ['EXISTS', key]));
    return keys.filter((_, index) => found[index] === 1);
  }

  /**
   * For keys that were just seen to be absent. Claims each and, where its command can, creates it only if it still is.
   * Fills in the replies of those.
   */
  private async claim(
    firstWrites: readonly FirstWrite[],
    replies: (Reply | undefined)[],
    timeoutMs?: number,
  ): Promise<void> {
    const { ledger, target } = this;
    const batch: KeyCommand[] = [];
    for (const { command, fingerprint } of firstWrites) {
      batch.push(ledger.entry('SADD', keyOf(command), fingerprint), ifAbsent(command));
    }
    const answers = await target.send(ledger.database, batch, timeoutMs);
    const foreign: Buffer[] = [];
    firstWrites.forEach(({ index, command }, position) => {
      const [claim, answer = null] = [answers[2 * position], answers[2 * position + 1]];
      if (Buffer.isBuffer(answer)) replies[index] = answer;
      if (!foundKey(answer)) return;
      answers[2 * position + 1] = null;
      if (claim === 1) foreign.push(keyOf(command));
    });
    await ledger.withdraw(foreign);
    this.refuseForeign(foreign);
    repliesOf(target.describe(), batch, answers);
  }

  private refuseForeign([key]: readonly Buffer[]): void {
    if (key === undefined) return;
    throw failed(
      'key-conflict',
      `${this.target.name} has a key ${quoteKey(key)} that this copy did not put there, and the source has one of that name`,
      {
        hint: 'rename or delete one of the two, then run the command again',
      },
    );
  }

  private async inOrder<T>(fingerprints: readonly number[], work: () => Promise<T>): Promise<T> {
    const earlier = new Set<Promise<unknown>>();
    for (const fingerprint of fingerprints) {
      const other = this.underWay.get(fingerprint);
      if (other !== undefined) earlier.add(other);
    }
    const result = Promise.allSettled(earlier).then(work);
    for (const fingerprint of fingerprints) this.underWay.set(fingerprint, result);
    try {
      return await result;
    } finally {
      this.onWritten?.(fingerprints);
      for (const fingerprint of fingerprints)
        if (this.underWay.get(fingerprint) === result) this.underWay.delete(fingerprint);
    }
  }
}

function isWrite([name]: KeyCommand): boolean {
  return name === 'SET' || !exists(name.toLowerCase()) || !hasFlag(name.toLowerCase(), 'readonly');
}

function firstWritesOf(commands: readonly KeyCommand[], fingerprints: readonly number[]): FirstWrite[] {
  const seen = new Set<number>();
  const firstWrites: FirstWrite[] = [];
  commands.forEach((command, index) => {
    const fingerprint = fingerprints[index] ?? 0;
    if (seen.has(fingerprint) || !isWrite(command)) return;
    seen.add(fingerprint);
    firstWrites.push({ index, command, fingerprint });
  });
  return firstWrites;
}

/** The form of a write that leaves an existing key alone; where there is none, the question whether it exists. */
function ifAbsent(command: KeyCommand): KeyCommand {
  const key = keyOf(command);
  const [name, , first = '', second = ''] = command;
  if (name === 'SET' && command.length === 3) return [name, key, first, 'NX'];
  if (name === 'RESTORE' && command.length === 5 && command[4] === 'REPLACE') return [name, key, first, second];
  return ['EXISTS', key];
}

function foundKey(answer: BulkReply): boolean {
  return answer === null || answer === 1 || (answer instanceof Error && answer.message.startsWith('BUSYKEY'));
}
