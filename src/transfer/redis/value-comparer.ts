/**
 * Compares keys on two sides by what a client would read, whatever the encodings and versions. A big key is read in
 * pages, so no server blocks and memory is bounded. A key that is written meanwhile can get any verdict.
 */
import pLimit from 'p-limit';
import { headroomOf } from '../../clients/headroom.js';
import type { Headroom } from '../../clients/headroom.js';
import { ownScript, packNames } from '../../clients/lua.js';
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { asList, asNumber, asText } from '../../clients/resp.js';
import type { Argument, Reply } from '../../clients/resp.js';
import { failed, messageOf } from '../../model/errors.js';
import { allEnded, throwIfStopped } from '../../model/stop.js';
import {
  callBoth,
  compareMembers,
  comparePages,
  sameList,
  sameMembers,
  sameModuleValue,
  sameStream,
  sameString,
} from './compare-by-type.js';
import type { Readers } from './compare-by-type.js';
import { isAboutToExpire, sameTtl, toleranceSince } from './expiry.js';
import { isMemberType, MemberReader, PageSize, SCAN_START } from './page-reader.js';
import type { Call, Collection, PageReader } from './page-reader.js';
import { haveSameDigest } from './paged-digest.js';

/** `gone`: neither side has the key, or one has and it expires within a second. `ttl`: the values are equal. */
export type Verdict = 'same' | 'gone' | 'only-first' | 'only-second' | 'type' | 'value' | 'ttl';

/** Gets each key that is a stream on both sides. */
type OnStream = (key: Buffer) => void;

const KEYS_AT_ONCE = 1000;
/** A bound on memory, since each key under comparison may hold a page from either side. */
const DEEP_KEYS_AT_ONCE = 64;

export class ValueComparer {
  private readonly readers: Readers;
  private readonly limit = pLimit(DEEP_KEYS_AT_ONCE);

  constructor(
    private readonly first: ValueSide,
    private readonly second: ValueSide,
    signal?: AbortSignal,
    /** Spares the network, at the cost of the servers' time. */
    private readonly prefersDigests = false,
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
  async compare(keys: readonly Buffer[], onStream?: OnStream): Promise<Verdict[]> {
    const verdicts: Verdict[] = [];
    for (let at = 0; at < keys.length; at += KEYS_AT_ONCE) {
      verdicts.push(...(await this.compareBatch(keys.slice(at, at + KEYS_AT_ONCE), onStream)));
    }
    return verdicts;
  }

  /**
   * For a big key that is written constantly: the members that differ, page by page. Recheck them with
   * `compareMembers`.
   */
  async *differingMembers(collection: Collection): AsyncGenerator<Buffer[]> {
    for (const readers of [this.readers, [this.readers[1], this.readers[0]] as const]) {
      for await (const { differing } of comparePages(readers, collection)) yield differing;
    }
  }

  /** Returns those of the members that differ. */
  async compareMembers(collection: Collection, names: readonly Buffer[]): Promise<Buffer[]> {
    const found: Buffer[] = [];
    for await (const members of this.readers[0].pagesOf(collection, names)) {
      found.push(...(await compareMembers(this.readers, collection, members)).differing);
    }
    return found;
  }

  private async compareBatch(keys: readonly Buffer[], onStream?: OnStream): Promise<Verdict[]> {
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
        deeper.push(
          this.limit(async () => void (verdicts[index] = (await this.findDifference(key, onStream)) ?? verdict)),
        );
      }
      return verdict;
    });
    await allEnded(deeper);
    return verdicts;
  }

  private async findDifference(key: Buffer, onStream?: OnStream): Promise<Verdict | undefined> {
    const start = performance.now();
    const [type = '', otherType] = (await callBoth(this.readers, ['TYPE', key])).map(asText);
    if (type === 'none' || otherType === 'none') {
      const [reader, left] = type === 'none' ? [this.readers[1], otherType] : [this.readers[0], type];
      if (left === 'none' || (left === 'hash' && (await isHashAboutToExpire(reader, key, toleranceSince(start)))))
        return 'gone';
      return type === 'none' ? 'only-second' : 'only-first';
    }
    if (type !== otherType) return 'type';
    if (type === 'stream') onStream?.(key);
    try {
      if (this.prefersDigests && (await haveSameDigest(this.readers, key, type))) return undefined;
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
  if (first.ttl === -2) return isAboutToExpire(second.ttl, toleranceMs) ? 'gone' : 'only-second';
  if (second.ttl === -2) return isAboutToExpire(first.ttl, toleranceMs) ? 'gone' : 'only-first';
  if (first.start === undefined || second.start === undefined) {
    if (first.start !== second.start) return 'type';
  } else if (!sameStart(first.start, second.start)) return 'value';
  return sameTtl(first.ttl, second.ttl, toleranceMs) ? 'same' : 'ttl';
}

const HEAD_BYTES = 4096;

export interface Head {
  /** As PTTL gives it: -1 if the key never expires, -2 if there is none. */
  readonly ttl: number;
  /** The first `HEAD_BYTES` of a string; undefined for another type. */
  readonly start: Buffer | undefined;
}

/** A HyperLogLog begins with one of these, as it is dense or sparse. Then comes the count that PFCOUNT has cached. */
const HYPERLOGLOG = ['HYLL\x00\x00\x00\x00', 'HYLL\x01\x00\x00\x00'];
const CACHED_COUNT = { start: 8, end: 16 };

/** Takes the packed names, and the bytes after which to stop. */
const READ_HEADS = ownScript(`
local heads, room = {}, tonumber(ARGV[2])
for index, key in ipairs(cmsgpack.unpack(ARGV[1])) do
  local start = redis.pcall('GETRANGE', key, 0, ${HEAD_BYTES - 1})
  if type(start) == 'table' and not start.err:find('WRONGTYPE') then return start end
  heads[2 * index - 1], heads[2 * index] = type(start) == 'string' and start, redis.call('PTTL', key)
  room = room - #start - 32
  if room <= 0 then break end
end
return heads`);

/** Reads each key's TTL and the start of its value, which is enough to compare a small string. */
async function readHeads(side: ValueSide, reader: PageReader, keys: readonly Buffer[]): Promise<Head[]> {
  const replies: Reply[] = [];
  for (let hasScripts = side.isOneServer; replies.length < 2 * keys.length;) {
    const left = keys.slice(replies.length / 2);
    const page = await reader.room.use(reader.pageBytes, async (bytes) => {
      const [scripted] = hasScripts ? await side.send([['EVAL', READ_HEADS, 0, packNames(left), bytes]]) : [];
      if (Array.isArray(scripted)) return asList(scripted);
      hasScripts = false;
      return readOneByOne(side, side.room === undefined ? left : left.slice(0, bytes / HEAD_BYTES));
    });
    replies.push(...page);
  }
  return keys.map((_, index) => {
    const start = replies[2 * index];
    return { start: Buffer.isBuffer(start) ? start : undefined, ttl: asNumber(replies[2 * index + 1]) };
  });
}

/** A read can change the cached count of a HyperLogLog, so that is no part of its value. */
function sameStart(first: Buffer, second: Buffer): boolean {
  if (first.equals(second)) return true;
  const { start, end } = CACHED_COUNT;
  return (
    first.length === second.length &&
    HYPERLOGLOG.includes(first.toString('latin1', 0, start)) &&
    first.subarray(0, start).equals(second.subarray(0, start)) &&
    first.subarray(end).equals(second.subarray(end))
  );
}

async function readOneByOne(side: ValueSide, keys: readonly Buffer[]): Promise<Reply[]> {
  const commands: ReadCommand[] = [];
  for (const key of keys) commands.push(['GETRANGE', key, 0, HEAD_BYTES - 1], ['PTTL', key]);
  return (await side.send(commands)).map((answer, index) =>
    answer instanceof Error && answer.message.includes('WRONGTYPE')
      ? null
      : replyOf(side, commands[index] ?? [], answer),
  );
}

/**
 * Whether the key is gone, or is a hash whose fields are all so close to expiry that a correct copy may be gone. From
 * Redis 7.4 and Valkey 9 a hash with no TTL is deleted with its last field, and each server does that in its own time.
 */
async function isHashAboutToExpire(reader: MemberReader, key: Buffer, toleranceMs: number): Promise<boolean> {
  const [hash, size] = [{ key, type: 'hash' } as const, new PageSize()];
  let cursor = SCAN_START;
  try {
    do {
      const page = await reader.scan(hash, cursor, size);
      const ttls = await reader.expiries(hash, page.members, 'HPTTL');
      if (!ttls.every((ttl) => isAboutToExpire(ttl, toleranceMs))) return false;
      cursor = page.cursor;
    } while (cursor !== SCAN_START);
    return true;
  } catch (error) {
    if (isReplyError(error, /WRONGTYPE/)) return false;
    throw error;
  }
}

export type ReadCommand = readonly Argument[];

/** One of the two places whose values are compared: a database of a server, or of a cluster. It is only read. */
export interface ValueSide {
  /** What errors call it. */
  readonly name: string;
  /** True for a single server, where one script can read any keys. */
  readonly isOneServer: boolean;
  /** Absent for a cluster. */
  readonly room?: Headroom;
  /** Pipelines the commands. An error reply is given as an `Error`. */
  send(commands: readonly ReadCommand[]): Promise<(Reply | Error)[]>;
}

/** It selects the database, so the connection must not be a shared one. */
export function serverSide(connection: RedisConnection, database: number): ValueSide {
  const answer = (command: ReadCommand): Promise<Reply | Error> =>
    connection.callIn(database, command).catch((error: unknown) => {
      if (isReplyError(error)) return new Error(messageOf((error as Error).cause));
      throw error;
    });
  return {
    name: `server ${connection.address}`,
    isOneServer: true,
    room: headroomOf(connection),
    send: (commands) => Promise.all(commands.map(answer)),
  };
}

function replyOf(side: ValueSide, [name]: ReadCommand, answer: Reply | Error | undefined): Reply {
  if (!(answer instanceof Error)) return answer ?? null;
  const cause = answer.message.replace(/,? with args beginning with.*/s, '');
  throw failed('redis-error', `${side.name} refused ${String(name)}: ${cause}`, { cause });
}

/** The calls of one turn of the event loop go out together, so that many keys share each round trip. */
export function batchedCall(side: ValueSide): Call {
  let batch: { commands: ReadCommand[]; answers: Promise<(Reply | Error)[]> } | undefined;
  return async (command) => {
    if (batch === undefined) {
      const commands: ReadCommand[] = [];
      const answers = new Promise((resolve) => setImmediate(resolve)).then(() => {
        batch = undefined;
        return side.send(commands);
      });
      batch = { commands, answers };
    }
    const index = batch.commands.push(command) - 1;
    return replyOf(side, command, (await batch.answers)[index]);
  };
}
