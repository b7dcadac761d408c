/**
 * Returns strays to their owner, a page at a time. The order keeps them safe: WATCH the strays, store them on the
 * owner, wait for its replicas, then delete.
 */
import { randomUUID } from 'node:crypto';
import pLimit from 'p-limit';
import type { Context } from '../../clients/context.js';
import { LENGTH_COMMANDS, measureKeys } from '../../clients/key-size.js';
import type { KeySize } from '../../clients/key-size.js';
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { asList, asText } from '../../clients/resp.js';
import type { Argument, Reply } from '../../clients/resp.js';
import { readInfo } from '../../clients/server-info.js';
import type { DeletionPermit } from '../../deletion/guard.js';
import { freeMemory } from '../../migrate/memory-guard.js';
import type { MemoryGuard } from '../../migrate/memory-guard.js';
import { failed, messageOf } from '../../model/errors.js';
import { describeKey, OWN_KEY_PREFIX } from '../../model/keys.js';
import { sum } from '../../model/quantities.js';
import type { StrayCleanup } from '../../model/reports.js';
import { allEnded, throwIfStopped } from '../../model/stop.js';
import { clockShiftMs, shiftedExpireTime } from '../../transfer/redis/expiry.js';
import type { ExpireTime } from '../../transfer/redis/expiry.js';
import { KeyReader } from '../../transfer/redis/key-reader.js';
import type { KeyValue } from '../../transfer/redis/key-reader.js';
import { isMemberType, MemberReader, PageSize, SCAN_START } from '../../transfer/redis/page-reader.js';
import type { Call, Collection } from '../../transfer/redis/page-reader.js';
import type { MasterConnection, SlotSet, StrayComparer } from './find.js';

interface ReturnJob {
  readonly group: number;
  readonly slotSet: SlotSet;
  readonly comparer: StrayComparer;
  readonly stray: MasterConnection;
  readonly owner: MasterConnection;
  readonly memory: MemoryGuard;
  readonly permit: DeletionPermit;
}

export class PageReturner {
  private readonly restorer: KeyRestorer;

  constructor(
    context: Context,
    private readonly job: ReturnJob,
    private readonly work: StrayCleanup,
  ) {
    this.restorer = new KeyRestorer(context, job.stray, job.owner);
  }

  async returnPage(database: number, keys: readonly Buffer[]): Promise<void> {
    const { group, slotSet, comparer, stray, owner, memory, permit } = this.job;
    const { absent, equal } = await comparer.classify(group, slotSet, database, keys);
    if (absent.length + equal.length === 0) return;
    // Whatever made the strays may still write them. Conflicts are not watched, or one would hold up its whole page.
    const [, info] = await Promise.all([
      stray.server.callIn(database, ['WATCH', ...absent, ...equal]),
      readInfo(stray.server, 'memory'),
    ]);
    const sizes = await measureKeys(stray.server, [...absent, ...equal]);
    const incoming = sizes.slice(0, absent.length);
    if (absent.length > 0) await memory.admit(sum(incoming.map(({ bytes }) => bytes)));
    const stored = await this.restorer.store(database, incoming);
    this.work.returned += stored.length;
    const safe = [...stored, ...(await comparer.classify(group, slotSet, database, equal)).equal];

    await Promise.all([permit.confirmKeepers(), memory.confirmNoEviction()]);
    // Detects a restart of the owner: the deletion guard would reconnect, and this connection does not.
    await owner.server.call(['PING']);
    // A transaction would free a large key in one go, and a full server queues no command in one.
    const largeNames = new Set(sizes.filter(isLarge).map(({ key }) => key.toString('latin1')));
    const isWatched = (key: Buffer): boolean => freeMemory(info) > 0 && !largeNames.has(key.toString('latin1'));
    const [watched, rest] = [safe.filter(isWatched), safe.filter((key) => !isWatched(key))];
    const deleted = watched.length > 0 ? await permit.deleteWatchedKeys(watched) : 0;
    this.work.deleted += deleted;
    const isUnwritten = watched.length > 0 ? deleted > 0 : await endWatch(stray.server);
    if (!isUnwritten) return;
    await permit.deleteKeys(database, rest);
    this.work.deleted += rest.length;
  }
}

/** Returns true if no watched key was written. */
async function endWatch(server: RedisConnection): Promise<boolean> {
  const [, replies] = await Promise.all([server.call(['MULTI']), server.call(['EXEC'])]);
  return replies !== null;
}

type Command = readonly Argument[];

const MAX_BYTES_AT_ONCE = 4 * 1024 * 1024;
const MAX_MEMBERS_AT_ONCE = 10_000;
const LARGE_KEY_CONCURRENCY = 16;
const MAX_WARNINGS = 10;

/** Whether reading, storing or freeing the key in one command would block a server. */
function isLarge(size: KeySize): boolean {
  return (isMemberType(size.type) && size.length > MAX_MEMBERS_AT_ONCE) || size.bytes > MAX_BYTES_AT_ONCE;
}

/**
 * Stores strays on their owner, and never over a key that is there, however recently a client wrote it. A key that
 * takes more than one command to store is built under a temporary name, and RENAMENX then puts it in place.
 */
class KeyRestorer {
  private readonly reader: KeyReader;
  private warnings = 0;

  constructor(
    private readonly context: Context,
    private readonly stray: MasterConnection,
    private readonly owner: MasterConnection,
  ) {
    this.reader = new KeyReader(stray.server, stray.traits, context.settings.timeoutMs);
  }

  /** Returns the keys that are confirmed to be stored on the owner. */
  async store(database: number, sizes: readonly KeySize[]): Promise<Buffer[]> {
    const needsParts = (size: KeySize): boolean => isLarge(size) && size.type !== 'stream';
    const whole = sizes.filter((size) => !needsParts(size)).map(({ key }) => key);
    const stored: Buffer[] = [];
    const inParts = sizes.filter(needsParts).map(({ key }) => key);
    for await (const values of this.read(database, whole)) {
      const fits = ({ value }: KeyValue): boolean => value.length <= this.owner.traits.sizeLimit.largestValue;
      inParts.push(...values.filter((value) => !fits(value)).map(({ key }) => key));
      const sent = values.filter(fits);
      const outcomes = await this.transact(
        database,
        sent.map((value) => this.commandsFor(value)),
      );
      for (const [index, { key }] of sent.entries()) {
        if (outcomes[index] === 'stored') stored.push(key);
        // An older server cannot load a newer one's dump.
        else if (outcomes[index] === 'missing') inParts.push(key);
      }
    }
    const limit = pLimit(LARGE_KEY_CONCURRENCY);
    const arrived = await allEnded(inParts.map((key) => limit(() => this.storeInParts(database, key))));
    return [...stored, ...inParts.filter((_, index) => arrived[index])];
  }

  private async *read(database: number, keys: readonly Buffer[]): AsyncGenerator<KeyValue[]> {
    if (keys.length === 0) return;
    const { values, unread, unvisited } = await this.reader.readBatch(database, keys, 'nothing');
    yield values as KeyValue[];
    while (unread.length > 0) {
      let bytes = 0;
      const over = unread.findIndex((each, index) => (bytes += each.bytes) > MAX_BYTES_AT_ONCE && index > 0);
      const some = unread.splice(0, over < 0 ? unread.length : over);
      const read = await Promise.all(some.map((each) => this.reader.readValue(database, each, each.type !== 'string')));
      yield read.filter((value) => value !== undefined);
    }
    yield* this.read(database, unvisited);
  }

  private commandsFor({ key, value, isDump, expireTime }: KeyValue): Command[] {
    const create = (name: Buffer): Command => (isDump ? ['RESTORE', name, 0, value] : ['SETNX', name, value]);
    if (expireTime === 'never') return [create(key), ['EXISTS', key]];
    const tempKey = newTempKey();
    return [create(tempKey), ...this.renaming(tempKey, key, expireTime)];
  }

  private renaming(tempKey: Buffer, key: Buffer, expireTime: ExpireTime): Command[] {
    const shiftMs = clockShiftMs(this.stray.traits.clock, this.owner.traits.clock);
    return [
      expireTime === 'never' ? ['PERSIST', tempKey] : ['PEXPIREAT', tempKey, shiftedExpireTime(expireTime, shiftMs)],
      ['RENAMENX', tempKey, key],
      ['PEXPIRE', tempKey, 0],
      ['EXISTS', key],
    ];
  }

  private async storeInParts(database: number, key: Buffer): Promise<boolean> {
    const { stray, owner, context } = this;
    const tempKey = newTempKey();
    try {
      const isBuilt = await buildInParts(
        { key, tempKey, signal: context.signal },
        (command) => stray.server.callIn(database, command),
        (command) => owner.server.callIn(database, command),
      );
      const expireTime = isBuilt ? await this.reader.readExpireTime(database, key) : undefined;
      if (expireTime === undefined) return false;
      return (await this.transact(database, [this.renaming(tempKey, key, expireTime)]))[0] === 'stored';
    } catch (error) {
      if (!isReplyError(error)) throw error;
      if (this.warnings++ < MAX_WARNINGS) context.report.warn(`key ${describeKey(key)} stays: ${messageOf(error)}`);
      return false;
    } finally {
      await owner.server.callIn(database, ['PEXPIRE', tempKey, 0]).catch(() => undefined);
    }
  }

  /**
   * Each list stores one key and ends with its EXISTS. All run in one MULTI, so that reply is about our write and no
   * client's.
   */
  private async transact(database: number, lists: readonly Command[][]): Promise<('stored' | 'taken' | 'missing')[]> {
    if (lists.length === 0) return [];
    const { server } = this.owner;
    await server.select(database);
    const timeoutMs = this.reader.timeoutFor(2 * MAX_BYTES_AT_ONCE);
    const commands = [['MULTI'], ...lists.flat(), ['EXEC']];
    const replies = asList((await allEnded(commands.map((command) => server.call(command, timeoutMs)))).at(-1));
    let start = 0;
    return lists.map((list) => {
      const own: Reply[] = replies.slice(start, (start += list.length));
      const renamed = list.findIndex(([name]) => name === 'RENAMENX');
      if (asText(own.at(-1)) !== '1') return 'missing';
      return ['OK', '1'].includes(asText(own[Math.max(0, renamed)])) ? 'stored' : 'taken';
    });
  }
}

function newTempKey(): Buffer {
  return Buffer.from(`${OWN_KEY_PREFIX}probe:${randomUUID()}`);
}

interface PartsCopy {
  readonly key: Buffer;
  /** The name under which the copy is built. */
  readonly tempKey: Buffer;
  readonly signal: AbortSignal;
}

type Parts = AsyncGenerator<Argument[][]>;

/** A temporary key that a killed run leaves behind expires after this. */
const TEMP_KEY_TTL_MS = 600_000;
const STRING_PART_BYTES = 512 * 1024;

/**
 * Copies a key into `tempKey` by plain commands, which any version accepts and none of which blocks a server. False if
 * the lengths then differ: the key was written, or the copy evicted, meanwhile.
 */
async function buildInParts(job: PartsCopy, read: Call, write: Call): Promise<boolean> {
  const { key, tempKey, signal } = job;
  const type = asText(await read(['TYPE', key]));
  if (type === 'none') return false;
  for await (const commands of partsOf(job, type, read)) {
    await Promise.all([...commands, ['PEXPIRE', tempKey, TEMP_KEY_TTL_MS]].map(write));
    throwIfStopped(signal);
  }
  const length = LENGTH_COMMANDS[type] ?? 'EXISTS';
  const [original, copy] = await Promise.all([read([length, key]), write([length, tempKey])]);
  return asText(original) === asText(copy);
}

function partsOf(job: PartsCopy, type: string, read: Call): Parts {
  if (isMemberType(type)) return memberParts(job.tempKey, { key: job.key, type }, new MemberReader(read));
  if (type === 'list') return listParts(job, read);
  if (type === 'string') return stringParts(job, read);
  throw failed('redis-error', `its owner does not load the dump of this ${type}`);
}

async function* stringParts({ key, tempKey }: PartsCopy, read: Call): Parts {
  for (let start = 0; ; start += STRING_PART_BYTES) {
    const part = (await read(['GETRANGE', key, start, start + STRING_PART_BYTES - 1])) as Buffer;
    yield [['APPEND', tempKey, part]];
    if (part.length < STRING_PART_BYTES) return;
  }
}

async function* listParts({ key, tempKey }: PartsCopy, read: Call): Parts {
  const size = new PageSize();
  for (let start = 0; ;) {
    const elements = asList(await read(['LRANGE', key, start, start + size.count - 1])) as Buffer[];
    if (elements.length === 0) return;
    yield [['RPUSH', tempKey, ...elements]];
    start += elements.length;
    size.adjust(elements.length, sum(elements.map(({ length }) => length)));
  }
}

async function* memberParts(tempKey: Buffer, collection: Collection, reader: MemberReader): Parts {
  const size = new PageSize();
  const name = { hash: 'HMSET', set: 'SADD', zset: 'ZADD' }[collection.type];
  let cursor = SCAN_START;
  do {
    const { members, ...page } = await reader.scan(collection, cursor, size);
    cursor = page.cursor;
    if (members.length === 0) continue;
    const words = members.flatMap(
      ({ name: member, value = '' }) => ({ HMSET: [member, value], ZADD: [value, member] })[name] ?? [member],
    );
    const expireTimes = await reader.expiries(collection, members, 'HPEXPIRETIME');
    const expiries = members.flatMap(({ name: field }, index) => {
      const expireTime = expireTimes[index] ?? -1;
      return expireTime < 0 ? [] : [['HPEXPIREAT', tempKey, expireTime, 'FIELDS', 1, field]];
    });
    yield [[name, tempKey, ...words], ...expiries];
  } while (cursor !== SCAN_START);
}
