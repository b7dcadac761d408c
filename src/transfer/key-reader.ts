/** Reads keys from the source of a copy. It changes nothing there. */
import { asList, asNumber, asText, isReplyError } from '../remote/redis.js';
import type { RedisConnection, Reply } from '../remote/redis.js';
import { readDeadline } from './deadlines.js';
import type { Deadline } from './deadlines.js';
import { packNames } from '../remote/lua.js';
import { PackedStrings } from './packed-strings.js';
import { LENGTH_COMMANDS, READ_KEYS } from './scripts.js';
import type { ServerTraits } from './server-traits.js';

/** For a key whose size a server cannot tell. */
const GUESSED_MEMBER_BYTES = 200;
/** One huge key does not make each unmeasured key of its batch travel alone. */
const MOST_GUESSED_KEY_BYTES = 256 * 1024;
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
  /** May be a guess. */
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
}

export class KeyReader {
  /** The connection must give exact integers. */
  constructor(
    readonly source: RedisConnection,
    readonly traits: ServerTraits,
    private readonly timeoutMs: number,
  ) {}

  /** Reads those of the keys that are small, in bounded memory, and measures the others. */
  async readBatch(database: number, keys: readonly Buffer[], packing: Packing): Promise<Batch> {
    const { hasScripts, hasMemoryUsage, hasExpireTime } = this.traits;
    if (!hasScripts) return this.measure(database, keys);
    const flags = [hasMemoryUsage, hasExpireTime, PACKINGS.indexOf(packing)].map(Number);
    const reply = await this.source.callIn(database, ['EVAL', READ_KEYS, 0, packNames(keys), database, ...flags]);
    const [count, values, absent, unread, streams] = asList(reply);
    const [lasting] = asList(values);
    const keyAt = (position: Reply | undefined): Buffer => keys[asNumber(position) - 1] as Buffer;
    const left = asList(unread).map(asList);
    // A few members can be large too, so a key that was not measured is taken to be like the largest that was.
    const measured = left.map(([, type, , bytes]) => (asText(type) === 'string' ? 0 : asNumber(bytes)));
    const leastGuess = Math.min(MOST_GUESSED_KEY_BYTES, Math.max(0, ...measured));
    return {
      values: Buffer.isBuffer(values) ? values : listValues(asList(values)),
      strings: Buffer.isBuffer(lasting) ? new PackedStrings(lasting) : undefined,
      valueCount: asNumber(count),
      absent: asList(absent).map(keyAt),
      unread: left.map(([position, type, length, bytes]) =>
        sized(keyAt(position), asText(type), length, bytes, leastGuess),
      ),
      streams: asList(streams).map(keyAt),
    };
  }

  /** Undefined if the key is gone or no longer a string. That took a write, so it will be copied again. */
  async readValue(database: number, { key, bytes }: SizedKey, isDump: boolean): Promise<KeyValue | undefined> {
    const [value, deadline] = await Promise.all([
      this.source.callIn(database, [isDump ? 'DUMP' : 'GET', key], this.timeoutFor(bytes)).catch(unlessRetyped),
      this.readDeadline(database, key, bytes),
    ]);
    return Buffer.isBuffer(value) && deadline !== undefined ? { key, value, isDump, deadline } : undefined;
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

  private async measure(database: number, keys: readonly Buffer[]): Promise<Batch> {
    const measured = await Promise.all(keys.map((key) => this.measureKey(database, key)));
    const unread = measured.filter(({ type }) => type !== 'none');
    const namesOf = (wanted: string): Buffer[] => measured.filter(({ type }) => type === wanted).map(({ key }) => key);
    return { values: [], valueCount: 0, absent: namesOf('none'), unread, streams: namesOf('stream') };
  }

  private async measureKey(database: number, key: Buffer): Promise<SizedKey> {
    const type = asText(await this.source.callIn(database, ['TYPE', key]));
    const lengthCommand = LENGTH_COMMANDS[type];
    const asksUsage = this.traits.hasMemoryUsage && type !== 'string' && type !== 'none';
    const [length, bytes] = await Promise.all([
      lengthCommand === undefined ? 0 : this.source.callIn(database, [lengthCommand, key]).catch(unlessRetyped),
      asksUsage ? this.source.callIn(database, ['MEMORY', 'USAGE', key]) : -1,
    ]);
    return sized(key, type, length, type === 'string' ? length : bytes);
  }
}

function sized(
  key: Buffer,
  type: string,
  lengthReply: Reply | undefined,
  bytesReply: Reply | undefined,
  leastGuess = 0,
): SizedKey {
  const [length, bytes] = [asNumber(lengthReply), asNumber(bytesReply)];
  return { key, type, length, bytes: bytes < 0 ? Math.max(leastGuess, length * GUESSED_MEMBER_BYTES) : bytes };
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
