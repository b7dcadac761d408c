/** Reads keys from the source of a copy. It changes nothing there. */
import { headroomOf } from '../../clients/headroom.js';
import type { Headroom } from '../../clients/headroom.js';
import { isBig, LENGTH_COMMANDS, MEASURE_FUNCTION, WHOLE_BYTES, WHOLE_MEMBERS } from '../../clients/key-size.js';
import { ownScript, packNames } from '../../clients/lua.js';
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { asList, asNumber, asText } from '../../clients/resp.js';
import type { Argument, Reply } from '../../clients/resp.js';
import { readExpireTime } from './expiry.js';
import type { ExpireTime } from './expiry.js';
import { bytesIn, COMMANDS, isMemberType, PAGE_BYTES, PageReader, PageSize, SCAN_START } from './page-reader.js';
import type { ServerTraits } from './server-traits.js';
import { CONTENTS_FUNCTION, readCommand } from './value-commands.js';
import type { CollectionType, Contents } from './value-commands.js';

/** A value that has grown by more since it was measured is not read. */
const GROWTH_BYTES = 64 * 1024;
/** Far below any real rate, so that a large value is given time in proportion and never a false timeout. */
const SLOWEST_BYTES_PER_MS = 2000;
/** Values that a script left unread are fetched in groups of this size. */
const GROUP_BYTES = 2 * 1024 * 1024;
/** However full the source is, a value of this size is not worth reading in parts. */
const ALWAYS_WHOLE_BYTES = 128 * 1024;

/** How a value other than a string travels. */
export type Encoding = 'dumps' | 'commands';

export interface KeyValue {
  readonly key: Buffer;
  /** A string as it is, or any value as DUMP gives it. */
  readonly value: Buffer;
  readonly isDump: boolean;
  readonly expireTime: ExpireTime;
}

export interface SizedKey {
  readonly key: Buffer;
  readonly type: string;
  /** The number of members, or the bytes of a string. */
  readonly length: number;
  /** An estimate, for a big value. */
  readonly bytes: number;
}

const PACKINGS = ['nothing', 'all', 'strings'] as const;
export type Packing = (typeof PACKINGS)[number];

export interface BatchReadResult {
  /** The small keys: listed, or packed for `STORE_PACK`. */
  readonly values: KeyValue[] | Buffer;
  /** The strings that never expire, if they were packed apart from `values`. */
  readonly strings?: PackedStrings;
  readonly valueCount: number;
  /** The small collections that go by commands and are not in a pack. `valueCount` leaves them out. */
  readonly contents: Contents[];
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

  get room(): Headroom {
    return headroomOf(this.source);
  }

  /** Reads those of the keys that are small, up to about `maxBytes`, and measures the others. */
  async readBatch(
    database: number,
    keys: readonly Buffer[],
    packing: Packing,
    maxBytes = PAGE_BYTES,
    encoding: Encoding = 'dumps',
  ): Promise<BatchReadResult> {
    const { hasScripts, hasMemoryUsage, hasExpireTime, hasFieldExpiry } = this.traits;
    if (!hasScripts) return this.measureAll(database, keys);
    const flags = [hasMemoryUsage, hasExpireTime, PACKINGS.indexOf(packing)].map(Number);
    const how = [encoding === 'commands', hasFieldExpiry].map(Number);
    const reply = await this.room.use(Math.min(PAGE_BYTES, maxBytes), (bytes) => {
      const names = packNames(bytes < PAGE_BYTES ? firstNames(keys, bytes / 2) : keys);
      return this.source.callIn(database, ['EVAL', READ_KEYS, 0, names, database, ...flags, bytes, ...how]);
    });
    const [count, values, absent, unread, streams, visited, contents] = asList(reply);
    const [persistent] = asList(values);
    const keyAt = (position: Reply | undefined): Buffer => keys[asNumber(position) - 1] as Buffer;
    return {
      values: Buffer.isBuffer(values) ? values : listValues(asList(values)),
      strings: Buffer.isBuffer(persistent) ? new PackedStrings(persistent) : undefined,
      valueCount: asNumber(count),
      contents: asList(contents)
        .map(asList)
        .map(([position, expireTime, ...rest]) => ({
          ...parseContents(keyAt(position), rest),
          expireTime: BigInt(asText(expireTime)) || 'never',
        })),
      absent: asList(absent).map(keyAt),
      unread: asList(unread).map((facts) => parseSizedKey(keyAt(asList(facts)[0]), asList(facts).slice(1))),
      unvisited: keys.slice(asNumber(visited)),
      streams: asList(streams).map(keyAt),
    };
  }

  /**
   * Undefined if the key is gone, has grown much, or is no longer a string. That took a write, so it is copied again.
   */
  readValue(database: number, { key, bytes }: SizedKey, isDump: boolean): Promise<KeyValue | undefined> {
    const { hasScripts, hasMemoryUsage } = this.traits;
    const maxBytes = bytes + GROWTH_BYTES;
    // A script would hold a second copy of a big dump.
    const isGuarded = hasScripts && bytes <= WHOLE_BYTES;
    const dump = isGuarded
      ? ['EVAL', DUMP_KEY, 1, key, Number(hasMemoryUsage), WHOLE_BYTES + GROWTH_BYTES]
      : ['DUMP', key];
    const command = isDump ? dump : ['GETRANGE', key, 0, maxBytes];
    return this.room.use(bytes, async () => {
      const [value, expireTime] = await Promise.all([
        this.source.callIn(database, command, this.timeoutFor(bytes)).catch(unlessRetyped),
        this.readExpireTime(database, key, bytes),
      ]);
      if (!Buffer.isBuffer(value) || expireTime === undefined) return undefined;
      // GETRANGE also answers for a key that does not exist.
      const isWhole = isDump || (value.length <= maxBytes && (value.length > 0 || bytes === 0));
      return isWhole ? { key, value, isDump, expireTime } : undefined;
    });
  }

  /** For a collection that is not big. Undefined if it is gone, has grown much, or has another type now. */
  readContents(database: number, size: SizedKey): Promise<Contents | undefined> {
    const { key, type, bytes } = size;
    const { hasScripts, hasMemoryUsage, hasFieldExpiry } = this.traits;
    const call = (command: readonly Argument[]): Promise<Reply> =>
      this.source.callIn(database, command, this.timeoutFor(bytes)).catch(unlessRetyped);
    const oneByOne = async (): Promise<Reply> => {
      const elements = asList(await call(readCommand(key, type as CollectionType)));
      const fields = type === 'hash' && hasFieldExpiry ? (elements.filter((_, at) => at % 2 === 0) as Buffer[]) : [];
      const times = fields.length > 0 ? await call(['HPEXPIRETIME', key, 'FIELDS', fields.length, ...fields]) : [];
      return [Buffer.from(type), elements, asList(times).some((time) => asNumber(time) !== -1) ? times : null];
    };
    const flags = [hasMemoryUsage, hasFieldExpiry].map(Number);
    return this.room.use(bytes, async () => {
      const [reply, expireTime] = await Promise.all([
        hasScripts ? call(['EVAL', READ_CONTENTS, 1, key, ...flags, WHOLE_BYTES + GROWTH_BYTES]) : oneByOne(),
        this.readExpireTime(database, key, bytes),
      ]);
      const contents = parseContents(key, asList(reply));
      return contents.elements.length === 0 || expireTime === undefined ? undefined : { ...contents, expireTime };
    });
  }

  /** Whether the value is too large for one step. `maxBytes` is what the destination has room for. */
  needsParts(size: SizedKey, encoding: Encoding, maxBytes = Infinity): boolean {
    if (encoding === 'commands' && size.type === 'stream' && !this.traits.hasFullStreamInfo) return true;
    return isBig(size) || size.bytes > Math.max(ALWAYS_WHOLE_BYTES, Math.min(this.room.limit, maxBytes));
  }

  /** The type is `none` for a key that does not exist. */
  async measure(database: number, key: Buffer): Promise<SizedKey> {
    const { hasScripts, hasMemoryUsage } = this.traits;
    const call = (...command: Argument[]): Promise<Reply> => this.source.callIn(database, command);
    if (hasScripts) return parseSizedKey(key, asList(await call('EVAL', MEASURE_KEY, 1, key, Number(hasMemoryUsage))));
    const type = asText(await call('TYPE', key));
    const lengthCommand = LENGTH_COMMANDS[type];
    const length = lengthCommand === undefined ? 0 : asNumber(await call(lengthCommand, key).catch(unlessRetyped));
    if (type === 'string' || type === 'none') return { key, type, length, bytes: length };
    const bytes = hasMemoryUsage
      ? await call('MEMORY', 'USAGE', key, 'SAMPLES', length > WHOLE_MEMBERS ? 16 : 0)
      : await this.addUpMembers(database, { key, type, length }).catch(unlessRetyped);
    return { key, type, length, bytes: asNumber(bytes) };
  }

  readExpireTime(database: number, key: Buffer, behindBytes = 0): Promise<ExpireTime | undefined> {
    return readExpireTime(
      (command) => this.source.callIn(database, command, this.timeoutFor(behindBytes)),
      this.traits,
      key,
    );
  }

  timeoutFor(bytes: number): number {
    return this.timeoutMs + Math.round(bytes / SLOWEST_BYTES_PER_MS);
  }

  private async measureAll(database: number, keys: readonly Buffer[]): Promise<BatchReadResult> {
    const measured = await Promise.all(keys.map((key) => this.measure(database, key)));
    const unread = measured.filter(({ type }) => type !== 'none');
    const namesOf = (wanted: string): Buffer[] => measured.filter(({ type }) => type === wanted).map(({ key }) => key);
    const [absent, streams] = [namesOf('none'), namesOf('stream')];
    return { values: [], valueCount: 0, contents: [], absent, unread, streams, unvisited: [] };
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

/** Groups keys that are read together, within the room that the servers have. */
export function inGroups(keys: readonly SizedKey[], roomBytes: number): { members: SizedKey[]; bytes: number }[] {
  const groups: { members: SizedKey[]; bytes: number }[] = [];
  const maxBytes = Math.min(GROUP_BYTES, roomBytes);
  for (const each of keys) {
    const last = groups.at(-1);
    if (last === undefined || last.bytes + each.bytes > maxBytes) groups.push({ members: [each], bytes: each.bytes });
    else {
      last.members.push(each);
      last.bytes += each.bytes;
    }
  }
  return groups;
}

function parseContents(key: Buffer, [type, elements, times]: Reply[]): Omit<Contents, 'expireTime'> {
  const fieldExpireTimes = asList(times).map((time) => Math.min(asNumber(time), Number.MAX_SAFE_INTEGER));
  return { key, type: asText(type) as CollectionType, elements: asList(elements), fieldExpireTimes };
}

/** The first keys whose names fit in `maxBytes`, and always at least one. */
function firstNames(keys: readonly Buffer[], maxBytes: number): readonly Buffer[] {
  let bytes = 0;
  return keys.filter((key, index) => (bytes += key.length) <= maxBytes || index === 0);
}

function parseSizedKey(key: Buffer, [type, length, bytes]: Reply[]): SizedKey {
  return { key, type: asText(type), length: asNumber(length), bytes: asNumber(bytes) };
}

function listValues([persistentReply, restReply]: Reply[]): KeyValue[] {
  const [persistent, rest] = [asList(persistentReply), asList(restReply)];
  const values: KeyValue[] = [];
  for (let at = 0; at < persistent.length; at += 2) {
    values.push({
      key: persistent[at] as Buffer,
      value: persistent[at + 1] as Buffer,
      isDump: false,
      expireTime: 'never',
    });
  }
  for (let at = 0; at < rest.length; at += 4) {
    const expireTime = BigInt(asText(rest[at + 2])) || 'never';
    values.push({
      key: rest[at] as Buffer,
      value: rest[at + 1] as Buffer,
      isDump: asNumber(rest[at + 3]) === 1,
      expireTime,
    });
  }
  return values;
}

function unlessRetyped(error: unknown): null {
  if (isReplyError(error, /WRONGTYPE|no such key/)) return null;
  throw error;
}

const SHORT_ARRAY = { marker: 0x90, mask: 0xf0 };
const SHORT_STRING = { marker: 0xa0, mask: 0xe0 };
/** For each MessagePack marker, how many bytes hold the length. */
const LENGTH_BYTES: Readonly<Record<number, number>> = { 0xd9: 1, 0xda: 2, 0xdb: 4, 0xdc: 2, 0xdd: 4 };

/** Names and values of strings, in the MessagePack array that `READ_KEYS` made. It allocates no object per key. */
export class PackedStrings {
  readonly count: number;
  /** For each string: where its name starts and ends in `bytes`, then its value. */
  private readonly bounds: Uint32Array;

  constructor(readonly bytes: Buffer) {
    let at = 0;
    const readLength = (short: typeof SHORT_STRING): number => {
      const marker = bytes.readUInt8(at++);
      if ((marker & short.mask) === short.marker) return marker & ~short.mask;
      const size = LENGTH_BYTES[marker] ?? 0;
      return bytes.readUIntBE((at += size) - size, size);
    };
    this.count = readLength(SHORT_ARRAY) / 2;
    this.bounds = new Uint32Array(4 * this.count);
    for (let index = 0; index < this.bounds.length; index += 2) {
      const length = readLength(SHORT_STRING);
      this.bounds[index] = at;
      this.bounds[index + 1] = at += length;
    }
  }

  keyStart(index: number): number {
    return this.bounds[4 * index] ?? 0;
  }

  keyEnd(index: number): number {
    return this.bounds[4 * index + 1] ?? 0;
  }

  valueStart(index: number): number {
    return this.bounds[4 * index + 2] ?? 0;
  }

  valueEnd(index: number): number {
    return this.bounds[4 * index + 3] ?? 0;
  }

  key(index: number): Buffer {
    return this.bytes.subarray(this.keyStart(index), this.keyEnd(index));
  }

  /** Some values, one after another, each with its MessagePack header. */
  packedValues(first: number, count: number): Buffer {
    const joined = Buffer.from(this.bytes.subarray(this.keyEnd(first), this.valueEnd(first + count - 1)));
    let length = 0;
    for (let index = first, offset = this.keyEnd(first); index < first + count; index++) {
      joined.copyWithin(length, this.keyEnd(index) - offset, this.valueEnd(index) - offset);
      length += this.valueEnd(index) - this.keyEnd(index);
    }
    return joined.subarray(0, length);
  }

  value(index: number): Buffer {
    return this.bytes.subarray(this.valueStart(index), this.valueEnd(index));
  }
}

// Most keys are small, and a command for each would cost more than its bytes. So a script reads a batch of them, and
// where the destination runs scripts too, they travel as one packed value that this process hands on unread.

/** A key with its name up to this size is read by the script. */
const SMALL_BYTES = 8192;
/** So is a larger string, if a batch has room for this many of its size. */
const STRINGS_IN_BATCH = 16;
/** A script ends once it has gone through this many members, which takes some milliseconds. */
const SCRIPT_MEMBERS = 4 * WHOLE_MEMBERS;
/** This many bytes cost a script about as much time as one member. */
const MEMBER_BYTES = 200;
/** What a member takes in a reply, beyond what it takes in a packed value. */
const MEMBER_FRAME_BYTES = 16;
/** Lua's numbers are exact only up to 2^53, so a longer time to live is left to `readExpireTime`. */
const LONGEST_TTL_MS = 2 ** 50;

/**
 * Takes the packed names, the database, three flags, and the bytes after which to stop. The flags say that the server
 * has MEMORY USAGE, that it has PEXPIRETIME, and what to pack (1 for all, 2 for the strings that never expire). Two
 * more flags follow: that values go by commands, and that the server has fields that expire. Returns:
 * 1. how many keys it read;
 * 2. the strings that never expire, as name and value, and the rest, as name, value, expire time or 0, and 0 for a
 * string, 1 for a dump, or the type of the elements that stand for the value;
 * 3. the positions of the keys that do not exist;
 * 4. for each key that it left: position, type, length and bytes;
 * 5. the positions of the streams;
 * 6. how many keys it looked at;
 * 7. for each collection that is in no pack: position, expire time or 0, type, elements, and its fields' expire times.
 */
export const READ_KEYS = ownScript(`
${MEASURE_FUNCTION}
${CONTENTS_FUNCTION}
local call, pcall = redis.call, redis.pcall
local keys = cmsgpack.unpack(ARGV[1])
local lasting, rest, absent, left, streams, unpacked = {}, {}, {}, {}, {}, {}
local room, members, words, seen = tonumber(ARGV[6]), 0, 0, #keys
local keyspace = pcall('INFO', 'keyspace')
local noneExpire = type(keyspace) == 'string' and keyspace:find('db' .. ARGV[2] .. ':keys=%d+,expires=0,')
local counts = type(keyspace) == 'string' and keyspace:match('db' .. ARGV[2] .. ':%S+') or ''
local fieldsMayExpire = ARGV[8] == '1' and not (counts:find('subexpiry=0') or counts:find('volatile_items=0'))

local function keep(index, value, kind, fieldTimes)
  local key = keys[index]
  local ttl = noneExpire and -1 or call('PTTL', key)
  if not value or ttl == -2 then
    absent[#absent + 1] = index
  elseif ttl > ${LONGEST_TTL_MS} then
    left[#left + 1] = {index, kind, 0, #value}
  elseif ttl == -1 and kind == 'string' then
    lasting[words + 1], lasting[words + 2], words = key, value, words + 2
  else
    local n, deadline = #rest, 0
    if ttl >= 0 and ARGV[4] == '1' then
      deadline = call('PEXPIRETIME', key)
    elseif ttl >= 0 then
      local time = call('TIME')
      deadline = time[1] * 1000 + math.floor(time[2] / 1000) + ttl
    end
    local form = type(value) == 'table' and kind or (kind == 'string' and 0 or 1)
    if form == kind and (ARGV[5] ~= '1' or kind == 'stream' or fieldTimes) then
      unpacked[#unpacked + 1] = {index, deadline, kind, value, fieldTimes}
    else
      rest[n + 1], rest[n + 2], rest[n + 3], rest[n + 4] = key, value, deadline, form
    end
  end
end

local function readOther(index, key)
  local kind = call('TYPE', key).ok
  if kind == 'none' then return keep(index, false) end
  if kind == 'stream' then streams[#streams + 1] = index end
  local length, bytes = measure(key, kind, ARGV[3] == '1')
  local isSmall, elements, fieldTimes = bytes + #key <= ${SMALL_BYTES} and length <= ${WHOLE_MEMBERS}
  if isSmall and ARGV[7] == '1' then elements, fieldTimes = contents(key, kind, fieldsMayExpire) end
  if elements then
    room = room - #key - bytes - length * ${MEMBER_FRAME_BYTES}
    keep(index, #elements > 0 and elements, kind, fieldTimes)
  elseif isSmall and ARGV[7] ~= '1' then
    local dump = call('DUMP', key)
    room = room - #key - (dump and #dump or 0)
    keep(index, dump, kind)
  else
    left[#left + 1] = {index, kind, length, bytes}
  end
  members = members + math.min(${WHOLE_MEMBERS}, ARGV[3] == '1' and length or length + bytes / ${MEMBER_BYTES})
  if members > ${SCRIPT_MEMBERS} then room = 0 end
end

local type, longest = type, math.max(${SMALL_BYTES}, math.floor(room / ${STRINGS_IN_BATCH}))
local lastByte = tostring(longest)
for index = 1, #keys do
  local key = keys[index]
  -- One lookup gives a small string whole, and only the start of a large one.
  local value = pcall('GETRANGE', key, '0', lastByte)
  local bytes = type(value) == 'string' and #value + #key
  if not bytes then
    readOther(index, key)
  elseif bytes > longest then
    -- Its start took time, though it takes no room in the reply.
    room = room - longest / 8
    local length = call('STRLEN', key)
    left[#left + 1] = {index, 'string', length, length}
  else
    room = room - bytes
    keep(index, (value ~= '' or call('EXISTS', key) == 1) and value, 'string')
  end
  if room <= 0 then
    seen = index
    break
  end
end
local read = ARGV[5] == '1' and cmsgpack.pack(lasting, rest) or {ARGV[5] == '2' and cmsgpack.pack(lasting) or lasting, rest}
return {#lasting / 2 + #rest / 4, read, absent, left, streams, seen, unpacked}`);

/** Takes a key, and the flag for MEMORY USAGE. Returns its type, length and bytes. */
const MEASURE_KEY = ownScript(`
${MEASURE_FUNCTION}
local kind = redis.call('TYPE', KEYS[1]).ok
return {kind, measure(KEYS[1], kind, ARGV[1] == '1')}`);

/** Takes the same, and the most bytes. Returns nothing for a key that has outgrown them since it was measured. */
export const DUMP_KEY = ownScript(`
${MEASURE_FUNCTION}
local _, bytes = measure(KEYS[1], redis.call('TYPE', KEYS[1]).ok, ARGV[1] == '1')
return bytes <= tonumber(ARGV[2]) and redis.call('DUMP', KEYS[1])`);

/** Takes a key, the flags for MEMORY USAGE and for fields that expire, and the most bytes, as `DUMP_KEY` does. */
const READ_CONTENTS = ownScript(`
${MEASURE_FUNCTION}
${CONTENTS_FUNCTION}
local kind = redis.call('TYPE', KEYS[1]).ok
local _, bytes = measure(KEYS[1], kind, ARGV[1] == '1')
return bytes <= tonumber(ARGV[3]) and {kind, contents(KEYS[1], kind, ARGV[2] == '1')}`);
