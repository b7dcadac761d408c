/** Reads keys from the source of a copy. It changes nothing there. */
import { packNames } from '../../clients/lua.js';
import { LENGTH_COMMANDS, WHOLE_BYTES, WHOLE_MEMBERS } from '../../clients/measure.js';
import { asList, asNumber, asText, isReplyError } from '../../clients/redis.js';
import type { Argument, RedisConnection, Reply } from '../../clients/redis.js';
import { roomOf } from '../../clients/room.js';
import type { Room } from '../../clients/room.js';
import { readDeadline } from './deadlines.js';
import type { Deadline } from './deadlines.js';
import { COMMANDS, isMemberType, SCAN_START } from './member-reader.js';
import { PackedStrings } from './packed-strings.js';
import { bytesIn, PageReader } from './page-reader.js';
import { PAGE_BYTES, PageSize } from './page-size.js';
import { DUMP_KEY, MEASURE_KEY, READ_KEYS } from './scripts.js';
import type { ServerTraits } from './server-traits.js';

/** A value that has grown by more since it was measured is not read. */
const GROWTH_BYTES = 64 * 1024;
/** Far below any real rate, so that a large value is given time in proportion and never a false timeout. */
const SLOWEST_BYTES_PER_MS = 2000;

export interface KeyValue {
  readonly key: Buffer;
  /** A string as it is, or any value as DUMP gives it. */
  readonly value: Buffer;
  readonly isDump: boolean;
  readonly deadline: Deadline;
}

export interface SizedKey {
  readonly key: Buffer;
  readonly type: string;
  /** Members, or the bytes of a string. */
  readonly length: number;
  /** An estimate, for a big value. */
  readonly bytes: number;
}

const PACKINGS = ['nothing', 'all', 'strings'] as const;
export type Packing = (typeof PACKINGS)[number];

export interface Batch {
  /** The small keys: listed, or packed for `STORE_PACK`. */
  readonly values: KeyValue[] | Buffer;
  /** Those that never expire, if they were packed apart from `values`. */
  readonly strings?: PackedStrings;
  readonly valueCount: number;
  readonly absent: Buffer[];
  /** The keys that exist and have yet to be read. */
  readonly unread: SizedKey[];
  readonly streams: Buffer[];
  /** The last keys, which did not fit into the batch. */
  readonly unvisited: Buffer[];
}

export class KeyReader {
  /** The connection must give exact integers. */
  constructor(
    readonly source: RedisConnection,
    readonly traits: ServerTraits,
    private readonly timeoutMs: number,
  ) {}

  get room(): Room {
    return roomOf(this.source);
  }

  /** Reads those of the keys that are small, up to about `mostBytes`, and measures the others. */
  async readBatch(database: number, keys: readonly Buffer[], packing: Packing, mostBytes = PAGE_BYTES): Promise<Batch> {
    const { hasScripts, hasMemoryUsage, hasExpireTime } = this.traits;
    if (!hasScripts) return this.measureAll(database, keys);
    const flags = [hasMemoryUsage, hasExpireTime, PACKINGS.indexOf(packing)].map(Number);
    const reply = await this.room.use(Math.min(PAGE_BYTES, mostBytes), (bytes) => {
      const names = packNames(bytes < PAGE_BYTES ? firstNames(keys, bytes / 2) : keys);
      return this.source.callIn(database, ['EVAL', READ_KEYS, 0, names, database, ...flags, bytes]);
    });
    const [count, values, absent, unread, streams, visited] = asList(reply);
    const [lasting] = asList(values);
    const keyAt = (position: Reply | undefined): Buffer => keys[asNumber(position) - 1] as Buffer;
    return {
      values: Buffer.isBuffer(values) ? values : listValues(asList(values)),
      strings: Buffer.isBuffer(lasting) ? new PackedStrings(lasting) : undefined,
      valueCount: asNumber(count),
      absent: asList(absent).map(keyAt),
      unread: asList(unread).map((facts) => sized(keyAt(asList(facts)[0]), asList(facts).slice(1))),
      unvisited: keys.slice(asNumber(visited)),
      streams: asList(streams).map(keyAt),
    };
  }

  /** Undefined if the key is gone, has grown much, or is no longer a string. That took a write, so it is copied again. */
  readValue(database: number, { key, bytes }: SizedKey, isDump: boolean): Promise<KeyValue | undefined> {
    const { hasScripts, hasMemoryUsage } = this.traits;
    const mostBytes = bytes + GROWTH_BYTES;
    // A script would hold a second copy of a big dump.
    const isGuarded = hasScripts && bytes <= WHOLE_BYTES;
    const dump = isGuarded
      ? ['EVAL', DUMP_KEY, 1, key, Number(hasMemoryUsage), WHOLE_BYTES + GROWTH_BYTES]
      : ['DUMP', key];
    const command = isDump ? dump : ['GETRANGE', key, 0, mostBytes];
    return this.room.use(bytes, async () => {
      const [value, deadline] = await Promise.all([
        this.source.callIn(database, command, this.timeoutFor(bytes)).catch(unlessRetyped),
        this.readDeadline(database, key, bytes),
      ]);
      if (!Buffer.isBuffer(value) || deadline === undefined) return undefined;
      // GETRANGE also answers for a key that does not exist.
      const isWhole = isDump || (value.length <= mostBytes && (value.length > 0 || bytes === 0));
      return isWhole ? { key, value, isDump, deadline } : undefined;
    });
  }

  /** The type is `none` for a key that does not exist. */
  async measure(database: number, key: Buffer): Promise<SizedKey> {
    const { hasScripts, hasMemoryUsage } = this.traits;
    const call = (...command: Argument[]): Promise<Reply> => this.source.callIn(database, command);
    if (hasScripts) return sized(key, asList(await call('EVAL', MEASURE_KEY, 1, key, Number(hasMemoryUsage))));
    const type = asText(await call('TYPE', key));
    const lengthCommand = LENGTH_COMMANDS[type];
    const length = lengthCommand === undefined ? 0 : asNumber(await call(lengthCommand, key).catch(unlessRetyped));
    if (type === 'string' || type === 'none') return { key, type, length, bytes: length };
    const bytes = hasMemoryUsage
      ? await call('MEMORY', 'USAGE', key, 'SAMPLES', length > WHOLE_MEMBERS ? 16 : 0)
      : await this.addUpMembers(database, { key, type, length }).catch(unlessRetyped);
    return { key, type, length, bytes: asNumber(bytes) };
  }

  readDeadline(database: number, key: Buffer, behindBytes = 0): Promise<Deadline | undefined> {
    return readDeadline(
      (command) => this.source.callIn(database, command, this.timeoutFor(behindBytes)),
      this.traits,
      key,
    );
  }

  timeoutFor(bytes: number): number {
    return this.timeoutMs + Math.round(bytes / SLOWEST_BYTES_PER_MS);
  }

  private async measureAll(database: number, keys: readonly Buffer[]): Promise<Batch> {
    const measured = await Promise.all(keys.map((key) => this.measure(database, key)));
    const unread = measured.filter(({ type }) => type !== 'none');
    const namesOf = (wanted: string): Buffer[] => measured.filter(({ type }) => type === wanted).map(({ key }) => key);
    return { values: [], valueCount: 0, absent: namesOf('none'), unread, streams: namesOf('stream'), unvisited: [] };
  }

  /** What the script does, for a server that has neither scripts nor MEMORY USAGE. */
  private async addUpMembers(database: number, { key, type, length }: Omit<SizedKey, 'bytes'>): Promise<number> {
    if (type !== 'list' && !isMemberType(type)) return 0;
    const reader = new PageReader((command) => this.source.callIn(database, command), {
      room: this.room,
      hasScripts: false,
    });
    const [command, size] = [type === 'list' ? 'LRANGE' : COMMANDS[type].scan, new PageSize()] as const;
    for (let bytes = 0, seen = 0, cursor = SCAN_START; ;) {
      const page = await reader.read({ command, key, from: type === 'list' ? seen : cursor }, size);
      bytes += bytesIn(page.elements);
      seen += page.elements.length / (type === 'hash' || type === 'zset' ? 2 : 1);
      cursor = page.cursor;
      const isKnown = page.isLast || bytes > WHOLE_BYTES || length > WHOLE_MEMBERS;
      if (isKnown) return Math.ceil(bytes * Math.max(1, length / Math.max(1, seen)));
    }
  }
}

/** At least one. */
function firstNames(keys: readonly Buffer[], mostBytes: number): readonly Buffer[] {
  let bytes = 0;
  return keys.filter((key, index) => (bytes += key.length) <= mostBytes || index === 0);
}

function sized(key: Buffer, [type, length, bytes]: Reply[]): SizedKey {
  return { key, type: asText(type), length: asNumber(length), bytes: asNumber(bytes) };
}

function listValues([lastingReply, restReply]: Reply[]): KeyValue[] {
  const [lasting, rest] = [asList(lastingReply), asList(restReply)];
  const values: KeyValue[] = [];
  for (let at = 0; at < lasting.length; at += 2) {
    values.push({ key: lasting[at] as Buffer, value: lasting[at + 1] as Buffer, isDump: false, deadline: 'never' });
  }
  for (let at = 0; at < rest.length; at += 4) {
    const deadline = BigInt(asText(rest[at + 2])) || 'never';
    values.push({
      key: rest[at] as Buffer,
      value: rest[at + 1] as Buffer,
      isDump: asNumber(rest[at + 3]) === 1,
      deadline,
    });
  }
  return values;
}

function unlessRetyped(error: unknown): null {
  if (isReplyError(error, /WRONGTYPE/)) return null;
  throw error;
}
