/** One master, as a restore writes and reads it. */
import { randomUUID } from 'node:crypto';
import { bulkRequestOf } from '../clients/bulk.js';
import type { BulkReply, Command } from '../clients/bulk.js';
import type { Context } from '../clients/context.js';
import type { RedisConnection } from '../clients/redis.js';
import { encodeCommand, FRAME_BYTES, RespWriter } from '../clients/resp.js';
import { countSlotTransfers, dropStagedKey, publishKey, STAGING_TTL_MS, storeKeys } from '../deletion/restored-keys.js';
import type { Placement, RestoreTarget } from '../deletion/restored-keys.js';
import { failed } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { describeKey, RESTORE_PREFIX } from '../model/keys.js';
import { sum } from '../model/quantities.js';
import type { SourceGroup } from '../product/sources.js';
import type { RoomBudget } from '../target/room.js';
import { sameElements } from '../transfer/redis/compare-by-type.js';
import { readTraits } from '../transfer/redis/server-traits.js';
import type { ServerTraits } from '../transfer/redis/server-traits.js';
import { describeTooLarge } from '../transfer/redis/large-values.js';
import { WORDS_PER_CALL } from '../transfer/redis/value-commands.js';
import { keyIndexOf } from './file/format.js';
import type { FileCommand } from './file/format.js';
import type { FileRecord } from './file/records.js';
import { checkOfTtl, checksOfKey, checksOfLength, checksOfPart, passes } from './read-back.js';
import type { Check } from './read-back.js';
import { roomOf } from './room.js';

/** A key that is being built under another name, so that no client sees a part of it. */
export interface StagedKey {
  readonly name: Buffer;
  readonly database: number;
  readonly key: Buffer;
  exists: boolean;
}

/** With the rest of its page, it stays below the lowest limit that a server can put on one argument. */
const MAX_PACKED_BYTES = 256 * 1024;
/** What a word of a command can cost a server beyond its bytes. */
const WORD_OVERHEAD_BYTES = 64;
/** How often a server holds the bytes at once: in a query, a script, the key and a reply; or in the first and last. */
const COPIES = { write: 4, read: 2 };
/** Keys that are this close to their expiry may be gone when they are read. */
const EXPIRY_SLACK_MS = 1000;
const SLOWEST_BYTES_PER_MS = 2000;
const NUMBERS = Array.from({ length: WORDS_PER_CALL + 3 }, (_, number) => Buffer.from(String(number)));
const PEXPIREAT = Buffer.from('PEXPIREAT');
const FRAMES = {
  getRange: Buffer.from('*4\r\n$8\r\nGETRANGE\r\n'),
  ttl: Buffer.from('*2\r\n$4\r\nPTTL\r\n'),
  ok: Buffer.from('+OK\r\n'),
  neverExpires: Buffer.from(':-1\r\n'),
};

export function isLastingString({ kind, type, expireAt }: FileRecord): boolean {
  return type === 'string' && expireAt === undefined && kind !== 'end';
}

export class Owner {
  private readonly staged = new Set<StagedKey>();
  /** Undefined without a `maxmemory`. */
  private readonly room: RoomBudget | undefined;

  private constructor(
    readonly group: SourceGroup,
    private readonly target: RestoreTarget,
    private readonly bulk: RedisConnection,
    readonly traits: ServerTraits,
    private readonly timeoutMs: number,
  ) {
    this.room = group.info.maxMemory === 0 ? undefined : roomOf(target.server);
  }

  /** The connections never reconnect, so a restart cannot go unseen. The caller must `close` it. */
  static async open({ remotes, settings }: Context, group: SourceGroup, replaces: boolean): Promise<Owner> {
    const server = await remotes.connect(group.master);
    let bulk: RedisConnection | undefined;
    try {
      bulk = await remotes.connect(group.master);
      const [traits, slotTransfers] = await Promise.all([
        readTraits(server),
        countSlotTransfers(server),
        bulk.startBulk(),
      ]);
      return new Owner(group, { server, slotTransfers, replaces }, bulk, traits, settings.timeoutMs);
    } catch (error) {
      server.close();
      bulk?.close();
      throw error;
    }
  }

  get server(): RedisConnection {
    return this.target.server;
  }

  /** By the server's clock. */
  get now(): number {
    return Date.now() + this.traits.clock.aheadMs;
  }

  /** Whether `store` takes the key. Any other is staged. */
  fitsScript({ bytes, words, commands }: FileRecord): boolean {
    if (this.target.slotTransfers === undefined || bytes > MAX_PACKED_BYTES) return false;
    return words <= WORDS_PER_CALL || commands.every((command) => command.words.length <= WORDS_PER_CALL + 2);
  }

  /** Stores whole keys, and reads each back in the same step, so before any client can have written it. */
  async store(
    database: number,
    records: readonly FileRecord[],
    onPlaced: (record: FileRecord, placement: Placement) => void,
  ): Promise<void> {
    const [lasting, others] = [[] as FileRecord[], [] as FileRecord[]];
    const [strings, words] = [[] as Buffer[], [] as Buffer[]];
    const checked: { writes: number; checks: Check[] }[] = [];
    for (const record of records) {
      const { key, commands, expireAt } = record;
      if (isLastingString(record)) {
        lasting.push(record);
        strings.push(key, commands[0]?.words[2] as Buffer);
        continue;
      }
      others.push(record);
      const all = commands.map((command) => this.forVersion(command));
      if (expireAt !== undefined) all.push([PEXPIREAT, key, Buffer.from(expireAt)]);
      const checks = checksOfKey(record, this.now);
      checked.push({ writes: all.length, checks });
      for (const { read } of checks)
        all.push(read.map((word) => (Buffer.isBuffer(word) ? word : Buffer.from(String(word)))));
      words.push(key, NUMBERS[all.length] ?? Buffer.from(String(all.length)));
      for (const command of all) words.push(NUMBERS[command.length] as Buffer, ...command);
    }
    const { placements, replies, error } = await this.withRoom(COPIES.write * costOf(records), () =>
      storeKeys(this.target, database, strings, words, newName()),
    );
    const recordAt = (index: number): FileRecord => (lasting[index] ?? others[index - lasting.length]) as FileRecord;
    let at = 0;
    const isAsSent = (index: number): boolean => {
      if (index < lasting.length) return sameElements(strings[2 * index + 1], replies[at++] ?? null);
      const { writes, checks } = checked[index - lasting.length] as (typeof checked)[number];
      const first = at + writes;
      at = first + checks.length;
      return checks.every((check, n) => passes(check, replies[first + n]));
    };
    placements.slice(0, error === undefined ? undefined : -1).forEach((placement, index) => {
      const record = recordAt(index);
      const isStored = placement === 'created' || placement === 'replaced';
      if (isStored && !isAsSent(index) && !this.mayHaveExpired(record)) throw this.storedWrong(record.key);
      onPlaced(record, placement);
    });
    if (error !== undefined) throw this.cannotBuild(recordAt(placements.length - 1).key, error);
  }

  stage({ database, key }: FileRecord): StagedKey {
    const staged = { name: newName(), database, key: Buffer.from(key), exists: false };
    this.staged.add(staged);
    return staged;
  }

  /** Runs the commands on the staged key, and reads back what each has added. */
  async build(staged: StagedKey, parts: readonly FileCommand[]): Promise<void> {
    const { name, database, key } = staged;
    const steps = parts.map((part) => ({
      write: this.forVersion(part).with(keyIndexOf(part.name), name),
      checks: checksOfPart(name, part),
    }));
    const words = parts.flatMap((part) => part.words);
    const largest = words.reduce((most, { length }) => Math.max(most, length), 0);
    if (largest > this.traits.sizeLimit.largestValue) {
      const { reason, hint } = describeTooLarge(this.traits, largest);
      throw failed('key-too-large', `key ${describeKey(key)} ${reason}`, { hint });
    }
    // A string is allocated whole by its first part.
    const allocated = !staged.exists && parts[0]?.name === 'SETRANGE' ? Number(String(parts[0].words[2])) : 0;
    const bytes = sum(words.map(({ length }) => length + WORD_OVERHEAD_BYTES));
    const commands = steps.flatMap(({ write, checks }) => [write, ...checks.map(({ read }) => read)]);
    const [existed, ...replies] = await this.withRoom(COPIES.write * bytes + allocated, () =>
      this.send(database, [['EXISTS', name], ...commands, ['PEXPIRE', name, STAGING_TTL_MS]], bytes),
    );
    if (existed !== Number(staged.exists)) throw this.lost(key);
    let at = 0;
    for (const { checks } of steps) {
      const answer = replies[at++];
      if (answer instanceof Error) throw this.cannotBuild(key, answer.message);
      if (!checks.every((check) => passes(check, replies[at++]))) throw this.differs(key);
    }
    staged.exists = replies[at] === 1;
  }

  /** `last` has the key's TTL, and its length if it is big. Undefined if all its fields have expired. */
  async publish(staged: StagedKey, last: FileRecord): Promise<Placement | undefined> {
    const { name, database, key } = staged;
    const checks = checksOfLength(name, last.type, last.length);
    const [exists, ...replies] = await this.send(database, [['EXISTS', name], ...checks.map(({ read }) => read)]);
    if (exists !== Number(staged.exists)) throw this.lost(key);
    if (!checks.every((check, at) => passes(check, replies[at]))) throw this.differs(key);
    const result = staged.exists ? await publishKey(this.target, database, name, key, last.expireAt) : undefined;
    if (result?.error !== undefined) throw this.lost(key);
    this.staged.delete(staged);
    const placement = result?.placements[0];
    const hasItsTtl = passes(checkOfTtl(key, last.expireAt, this.now), result?.replies[0]);
    if (placement === undefined || placement === 'kept' || hasItsTtl) return placement;
    if (this.mayHaveExpired(last)) return placement;
    throw this.storedWrong(key);
  }

  /** The keys that are not as their records say. The end of a big key says only its length and TTL. */
  findDiffering(database: number, all: readonly FileRecord[]): Promise<FileRecord[]> {
    return this.withRoom(COPIES.read * costOf(all), async () => {
      const areStringsEqual = await this.hasStrings(database, all.filter(isLastingString));
      const records = areStringsEqual ? all.filter((record) => !isLastingString(record)) : all;
      if (records.length === 0) return [];
      const { now } = this;
      const checks = records.map((record) => {
        const { kind, key, expireAt, type, length } = record;
        return kind === 'end'
          ? [checkOfTtl(key, expireAt, now), ...checksOfLength(key, type, length)]
          : checksOfKey(record, now);
      });
      const replies = await this.send(
        database,
        checks.flatMap((some) => some.map(({ read }) => read)),
      );
      let at = 0;
      return records.filter((record, index) => {
        const failing = checks[index]?.filter((check) => !passes(check, replies[at++]));
        return failing?.length !== 0 && !this.mayHaveExpired(record);
      });
    });
  }

  async drop(staged: StagedKey): Promise<void> {
    await dropStagedKey(this.server, staged.database, staged.name);
    this.staged.delete(staged);
  }

  /** Whether it has all these strings, with no TTL. Comparing the bytes of the replies is far cheaper than parsing them. */
  private async hasStrings(database: number, records: readonly FileRecord[]): Promise<boolean> {
    const room = sum(records.map(({ bytes }) => bytes + 8 * FRAME_BYTES)) + 4 * FRAME_BYTES;
    const [request, expected] = [new RespWriter(2 * room), new RespWriter(room)];
    request.raw(encodeCommand(['SELECT', database]));
    expected.raw(FRAMES.ok);
    for (const { key, commands } of records) {
      const value = commands[0]?.words[2] as Buffer;
      request.raw(FRAMES.getRange);
      request.word(key);
      request.wholeNumber(0);
      request.wholeNumber(value.length);
      request.raw(FRAMES.ttl);
      request.word(key);
      expected.word(value);
      expected.raw(FRAMES.neverExpires);
    }
    const bulk = { frames: request.bytes, size: 1 + 2 * records.length, expected: expected.bytes };
    return (await this.bulk.callInBulk(bulk, this.timeoutMs + Math.round(room / SLOWEST_BYTES_PER_MS))).length === 0;
  }

  /** An error reply is a value, unless it says that the server as a whole cannot answer. */
  async send(database: number, commands: readonly Command[], bytes = 0): Promise<BulkReply[]> {
    const request = bulkRequestOf([['SELECT', database], ...commands]);
    const replies = await this.bulk.callInBulk(request, this.timeoutMs + Math.round(bytes / SLOWEST_BYTES_PER_MS));
    const isFatal = (reply: BulkReply, at: number): reply is Error =>
      reply instanceof Error &&
      (at === 0 || /^(LOADING|BUSY |MASTERDOWN|READONLY|NOAUTH|NOPERM|OOM|MISCONF)/.test(reply.message));
    const cause = replies.find(isFatal)?.message;
    if (cause === undefined) return replies.slice(1);
    throw failed('redis-error', `server ${this.group.master} answered ${cause}`, { hint: 'codis-admin check', cause });
  }

  /** Never fails. A staged key that cannot be dropped expires. */
  async close(): Promise<void> {
    for (const staged of this.staged) await this.drop(staged).catch(() => undefined);
    this.server.close();
    this.bulk.close();
  }

  /** Before Redis 7 a stream has no counters. */
  private forVersion({ name, words }: FileCommand): Buffer[] {
    if (this.traits.hasStreamCounters) return words;
    if (name === 'XSETID') return words.slice(0, 3);
    return name === 'XGROUP' && String(words[1]) === 'SETID' ? words.slice(0, 5) : words;
  }

  private withRoom<T>(bytes: number, work: () => Promise<T>): Promise<T> {
    return this.room?.use(bytes, work) ?? work();
  }

  private mayHaveExpired({ expireAt }: FileRecord): boolean {
    return expireAt !== undefined && Number(expireAt) <= this.now + EXPIRY_SLACK_MS;
  }

  private cannotBuild(key: Buffer, cause: string): CodisError {
    return failed(
      'key-unsupported',
      `key ${describeKey(key)} cannot be built: ${this.group.master} answered ${cause}`,
      {
        hint: 'restore into servers that can hold it, or leave it out with --match',
        cause,
      },
    );
  }

  private lost(key: Buffer): CodisError {
    return failed('target-changed', `${this.group.master} has lost the parts of key ${describeKey(key)}`, {
      hint: 'run the command again',
    });
  }

  private storedWrong(key: Buffer): CodisError {
    return failed(
      'copy-differs',
      `key ${describeKey(key)} differs from the backup as ${this.group.master} has stored it`,
      {
        hint: 'keys restored with it may be wrong too; run the command again with --replace, and --match to narrow it',
      },
    );
  }

  private differs(key: Buffer): CodisError {
    return failed(
      'copy-differs',
      `key ${describeKey(key)} was built on ${this.group.master}, and differs from the backup`,
      {
        hint: 'it was not restored; run the command again',
      },
    );
  }
}

function costOf(records: readonly FileRecord[]): number {
  return sum(records.map(({ bytes, words }) => bytes + words * WORD_OVERHEAD_BYTES));
}

function newName(): Buffer {
  return Buffer.from(RESTORE_PREFIX + randomUUID());
}
