/** Writes copies to one database of the target, and never onto a key that someone else put there. */
import { exists, hasFlag } from '@ioredis/commands';
import type { Answer } from '../../clients/bulk.js';
import type { Reply } from '../../clients/redis.js';
import { deleteMembersOfCopy } from '../../deletion/target-copies.js';
import { failed, hasCode } from '../../model/errors.js';
import { quoteKey } from '../../model/key-name.js';
import { keyOf } from '../../transfer/redis/destination.js';
import type { KeyCommand, MemberType } from '../../transfer/redis/destination.js';
import type { PackedStrings } from '../../transfer/redis/packed-strings.js';
import { fingerprintOf, Ledger } from './ledger.js';
import type { LostClaims } from './lost-claims.js';
import { repliesOf } from './node.js';
import { createStrings } from './strings.js';
import type { Target } from './target.js';

/** A key's first write in a batch. */
interface Opening {
  readonly index: number;
  readonly command: KeyCommand;
  readonly fingerprint: number;
}

export interface WriteOptions {
  /** The target probably has none of the keys. Only the speed depends on whether that is so. */
  readonly expectNew: boolean;
  readonly timeoutMs?: number;
}

export class CopyWriter {
  readonly ledger: Ledger;
  /** By fingerprint, the last work on each key. A write takes several round trips, so the next has to wait for it. */
  private readonly underWay = new Map<number, Promise<unknown>>();

  constructor(
    private readonly target: Target,
    database: number,
    private readonly lostClaims: LostClaims,
  ) {
    this.ledger = new Ledger(target, database);
  }

  send(commands: readonly KeyCommand[], { expectNew, timeoutMs }: WriteOptions): Promise<Reply[]> {
    const fingerprints = commands.map((command) => fingerprintOf(keyOf(command)));
    return this.inOrder(fingerprints, async () => {
      const replies = new Array<Reply | undefined>(commands.length).fill(undefined);
      const openings = openingsOf(commands, fingerprints);
      try {
        await this.claim(expectNew ? openings : await this.unclaimed(openings), replies, timeoutMs);
      } catch (error) {
        const keys = openings.map(({ command }) => keyOf(command));
        if (!hasCode(error, 'key-conflict') || !(await this.claimAgain(keys))) throw error;
      }
      const rest = commands.filter((_, index) => replies[index] === undefined);
      const later = await this.target.call(this.ledger.database, rest, timeoutMs);
      let next = 0;
      return replies.map((reply) => reply ?? later[next++] ?? null);
    });
  }

  /** For keys that the target probably lacks. No other write of them may be under way. */
  async storeStrings(strings: PackedStrings): Promise<void> {
    const left = await createStrings(this.target, this.ledger, strings);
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
    if (keys.length === 0 || !(await this.lostClaims.arePossibleOn(this.target))) return false;
    await this.ledger.call(keys.map((key) => this.ledger.entry('SADD', key)));
    return true;
  }

  /** Leaves out the keys that are ours already, and fails on one that is someone else's. */
  private async unclaimed(openings: readonly Opening[]): Promise<Opening[]> {
    const { ledger } = this;
    const claims = await ledger.call(
      openings.map(({ command, fingerprint }) => ledger.entry('SISMEMBER', keyOf(command), fingerprint)),
    );
    const unclaimed = openings.filter((_, index) => claims[index] === 0);
    const found = await ledger.call(unclaimed.map(({ command }) => ['EXISTS', keyOf(command)]));
    this.refuseForeign(unclaimed.filter((_, index) => found[index] === 1).map(({ command }) => keyOf(command)));
    return unclaimed;
  }

  /** Claims each key and, where its command can, creates it only if it is absent. Fills in the replies of those. */
  private async claim(openings: readonly Opening[], replies: (Reply | undefined)[], timeoutMs?: number): Promise<void> {
    const { ledger, target } = this;
    const batch: KeyCommand[] = [];
    for (const { command, fingerprint } of openings) {
      batch.push(ledger.entry('SADD', keyOf(command), fingerprint), ifAbsent(command));
    }
    const answers = await target.send(ledger.database, batch, timeoutMs);
    const foreign: Buffer[] = [];
    openings.forEach(({ index, command }, position) => {
      const [claim, answer = null] = [answers[2 * position], answers[2 * position + 1]];
      if (Buffer.isBuffer(answer)) replies[index] = answer;
      if (!foundKey(answer)) return;
      answers[2 * position + 1] = null;
      if (claim === 1) foreign.push(keyOf(command));
    });
    await ledger.withdraw(foreign);
    this.refuseForeign(foreign);
    repliesOf(target.name, batch, answers);
  }

  private refuseForeign([key]: readonly Buffer[]): void {
    if (key === undefined) return;
    throw failed(
      'key-conflict',
      `${this.target.name} has a key ${quoteKey(key)} that the cutover did not put there, and Codis has one of that name`,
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
      for (const fingerprint of fingerprints)
        if (this.underWay.get(fingerprint) === result) this.underWay.delete(fingerprint);
    }
  }
}

function isWrite([name]: KeyCommand): boolean {
  return name === 'SET' || !exists(name.toLowerCase()) || !hasFlag(name.toLowerCase(), 'readonly');
}

function openingsOf(commands: readonly KeyCommand[], fingerprints: readonly number[]): Opening[] {
  const seen = new Set<number>();
  const openings: Opening[] = [];
  commands.forEach((command, index) => {
    const fingerprint = fingerprints[index] ?? 0;
    if (seen.has(fingerprint) || !isWrite(command)) return;
    seen.add(fingerprint);
    openings.push({ index, command, fingerprint });
  });
  return openings;
}

/** The form of a write that leaves an existing key alone; where there is none, the question whether it exists. */
function ifAbsent(command: KeyCommand): KeyCommand {
  const key = keyOf(command);
  const [name, , first = '', second = ''] = command;
  if (name === 'SET' && command.length === 3) return [name, key, first, 'NX'];
  if (name === 'RESTORE' && command.length === 5 && command[4] === 'REPLACE') return [name, key, first, second];
  return ['EXISTS', key];
}

function foundKey(answer: Answer): boolean {
  return answer === null || answer === 1 || (answer instanceof Error && answer.message.startsWith('BUSYKEY'));
}
