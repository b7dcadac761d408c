/**
 * Lua scripts that compare values on the server, so that the values need not leave it: by a digest of each key, or of
 * a group of strings that this process has seen.
 *
 * Digests do not depend on the encoding or the version. Equal digests mean equal values, except for large keys.
 */
import { createHash } from 'node:crypto';
import { headroomOf } from './headroom.js';
import { MEMBERS_PER_CALL } from './key-size.js';
import { evalIfAllowed, ownScript, packNames } from './lua.js';
import type { RedisConnection } from './redis.js';
import { asList, asNumber } from './resp.js';

export const DIGEST_BYTES = 40;
/** The first byte of the digest of a key too large to read at once. Such a digest covers only the type and length. */
export const LARGE_MARK = '?'.charCodeAt(0);
const UNMATCHABLE_MARK = '!'.charCodeAt(0);

const MAX_VALUE_BYTES = 128 * 1024;
const MAX_MEMBERS = 1000;
/** What one script reads, beyond its last key: some milliseconds of a server's time. */
const SCRIPT_BYTES = 1024 * 1024;
/** A member costs as much time as this many bytes. */
const MEMBER_BYTES = 200;
/** What a key takes in a server's buffers: its name, its digest and its TTL. */
const KEY_BYTES = 128;

/** Defines `digest(key)`, `ABSENT`, and `room`, which is no longer above 0 once the script should end. */
export const DIGEST_FUNCTION = `
local call, pcall, sha = redis.call, redis.pcall, redis.sha1hex
local ABSENT, room, fieldsMayExpire = string.rep('-', ${DIGEST_BYTES}), ${SCRIPT_BYTES}, true
local lengthCommands = {hash = 'HLEN', set = 'SCARD', zset = 'ZCARD', list = 'LLEN', stream = 'XLEN'}
local function large(kind, length) return '?' .. sha(kind .. length):sub(2) end
-- One member comes first, since any may be large.
local function readMembers(key, kind, length)
  local words, bytes, cursor, at, count = {}, 0, '0', 0, 1
  repeat
    local page
    if kind == 'list' then page = call('LRANGE', key, at, at + count - 1)
    elseif kind == 'zset' then page = call('ZRANGE', key, at, at + count - 1, 'WITHSCORES')
    else cursor, page = unpack(call(kind == 'set' and 'SSCAN' or 'HSCAN', key, cursor, 'COUNT', count)) end
    for n = 1, #page do
      words[#words + 1], bytes, room = page[n], bytes + #page[n], room - #page[n] - ${MEMBER_BYTES}
    end
    if bytes > ${MAX_VALUE_BYTES} then return end
    at = at + count
    count = math.min(4 * count, ${MEMBERS_PER_CALL}, math.ceil(${MAX_VALUE_BYTES} * at / (bytes + 1)))
  until cursor == '0' and (at >= length or kind == 'set' or kind == 'hash')
  return words
end
local function hasExpiringFields(key, fields)
  local ttls = fieldsMayExpire and pcall('HPTTL', key, 'FIELDS', #fields, unpack(fields))
  fieldsMayExpire = ttls and not ttls.err
  for n = 1, fieldsMayExpire and #ttls or 0 do if ttls[n] ~= -1 then return true end end
end
local function digestOther(key)
  local kind = call('TYPE', key).ok
  local length = lengthCommands[kind] and call(lengthCommands[kind], key) or 0
  local words = kind ~= 'stream' and length > 0 and length <= ${MAX_MEMBERS} and readMembers(key, kind, length)
  if not words or #words == 0 then return large(kind, length) end
  if kind == 'hash' then
    local fields, entries = {}, {}
    for n = 1, #words, 2 do
      fields[#fields + 1], entries[#entries + 1] = words[n], #words[n] .. ':' .. words[n] .. words[n + 1]
    end
    if hasExpiringFields(key, fields) then return large(kind, length) end
    words = entries
  elseif kind == 'zset' then
    for n = 2, #words, 2 do words[n] = string.format('%.17g', tonumber(words[n]) + 0) end
  end
  if kind == 'hash' or kind == 'set' then table.sort(words) end
  return '#' .. sha(kind .. cmsgpack.pack(words)):sub(2)
end
local function digest(key)
  local value = pcall('GETRANGE', key, '0', '${MAX_VALUE_BYTES}')
  if type(value) ~= 'string' then return digestOther(key) end
  room = room - #value
  if #value > ${MAX_VALUE_BYTES} then return large('string', call('STRLEN', key)) end
  if value == '' and call('EXISTS', key) == 0 then return ABSENT end
  return sha(value)
end`;

/**
 * Takes the packed names, and the database if TTLs are wanted. Gives the digests, and the TTLs unless no key has one.
 */
const READ_DIGESTS = ownScript(`
${DIGEST_FUNCTION}
local keys, digests, ttls = cmsgpack.unpack(ARGV[1]), {}, {}
local keyspace = ARGV[2] and pcall('INFO', 'keyspace')
local asksTtl = ARGV[2] and not (type(keyspace) == 'string' and keyspace:find('db' .. ARGV[2] .. ':keys=%d+,expires=0,'))
for n = 1, #keys do
  digests[n] = digest(keys[n])
  if asksTtl then ttls[n] = math.min(call('PTTL', keys[n]), ${Number.MAX_SAFE_INTEGER}) end
  if room <= 0 then break end
end
return {table.concat(digests), ttls}`);

export interface PageDigest {
  /** `DIGEST_BYTES` for each key. */
  readonly digests: Buffer;
  /** Each key's PTTL, if TTLs were asked for. A key that has no entry never expires, or does not exist. */
  readonly ttls: readonly (number | undefined)[];
}

/** Digests the keys' values, and writes nothing. Where scripts are not allowed, every key counts as large. */
export async function readDigests(
  server: RedisConnection,
  database: number,
  keys: readonly Buffer[],
  withTtls = false,
): Promise<PageDigest> {
  const [parts, ttls] = [[] as Buffer[], [] as (number | undefined)[]];
  for (let done = 0; done < keys.length;) {
    const reply = await headroomOf(server).use((keys.length - done) * KEY_BYTES, (bytes) => {
      const names = packNames(keys.slice(done, done + Math.floor(bytes / KEY_BYTES)));
      return evalIfAllowed(server, database, READ_DIGESTS, names, ...(withTtls ? [database] : []));
    });
    const digests = (reply?.[0] as Buffer | undefined) ?? Buffer.alloc((keys.length - done) * DIGEST_BYTES, LARGE_MARK);
    asList(reply?.[1]).forEach((ttl, index) => (ttls[done + index] = asNumber(ttl)));
    parts.push(digests);
    done += digests.length / DIGEST_BYTES;
  }
  return { digests: parts.length === 1 ? (parts[0] as Buffer) : Buffer.concat(parts), ttls };
}

/** Whether the digests prove that the key at this position has one value on both servers, or is on neither. */
export function sameDigest(first: Buffer, second: Buffer, index: number): boolean {
  const [start, end] = [index * DIGEST_BYTES, (index + 1) * DIGEST_BYTES];
  return first[start] !== LARGE_MARK && first.compare(second, start, end, start, end) === 0;
}

/** Changes the digests of large keys so that they equal none, since they prove nothing about another server's. */
export function unmatchable(digests: Buffer): Buffer {
  for (let at = digests.indexOf(LARGE_MARK); at >= 0; at = digests.indexOf(LARGE_MARK, at))
    digests[at] = UNMATCHABLE_MARK;
  return digests;
}

/** Small strings that never expire, with one digest. To compare them costs a server half of what a digest of each does. */
export interface StringGroup {
  /** At most 255. */
  readonly keys: readonly Buffer[];
  readonly digest: string;
  /** Of the values. */
  readonly bytes: number;
}

const SHORT_ARRAY = { marker: 0x90, maxLength: 15 };
const ARRAY_MARKER = 0xdc;

/** Takes the values as MessagePack, and gives the digest that `MATCH_GROUPS` makes of a reply with the same values. */
export function digestOfStrings(count: number, values: Buffer): string {
  const header = count <= SHORT_ARRAY.maxLength ? [SHORT_ARRAY.marker | count] : [ARRAY_MARKER, 0, count];
  return createHash('sha1').update(Buffer.from(header)).update(values).digest('hex');
}

export function keysOfGroups(groups: readonly StringGroup[]): Buffer[] {
  return ([] as Buffer[]).concat(...groups.map(({ keys }) => keys));
}

/** Takes what `matchGroups` gives it. Calls `onMatch(keys, first, last)` for each group that is unchanged. */
export const MATCH_GROUPS = `
local keys, keyspace = cmsgpack.unpack(ARGV[1]), redis.pcall('INFO', 'keyspace')
local noneExpire = type(keyspace) == 'string' and keyspace:find('db' .. ARGV[4] .. ':keys=%d+,expires=0,')
local matched, last = {}, 0
for group = 1, #ARGV[2] do
  local first = last + 1
  last = last + ARGV[2]:byte(group)
  local digest = redis.sha1hex(cmsgpack.pack(redis.call('MGET', unpack(keys, first, last))))
  local isSame = digest == ARGV[3]:sub((group - 1) * ${DIGEST_BYTES} + 1, group * ${DIGEST_BYTES})
  for n = first, noneExpire and 0 or last do isSame = isSame and redis.call('PTTL', keys[n]) == -1 end
  if isSame then
    matched[#matched + 1] = group
    onMatch(keys, first, last)
  end
end
return matched`;

const COMPARE_GROUPS = ownScript(`
local function onMatch() end${MATCH_GROUPS}`);

/** Gives the groups that the server has unchanged. It reads the values whole, so no client may be using these keys. */
export async function matchGroups(
  server: RedisConnection,
  database: number,
  groups: readonly StringGroup[],
  script = COMPARE_GROUPS,
): Promise<StringGroup[]> {
  const batches: StringGroup[][] = [];
  let room = 0;
  for (const group of groups) {
    if (group.bytes > room) [batches[batches.length], room] = [[], SCRIPT_BYTES];
    batches.at(-1)?.push(group);
    room -= group.bytes;
  }
  const matched: StringGroup[] = [];
  // One after another, so that the server's clients get a turn in between.
  for (const batch of batches) {
    const names = packNames(keysOfGroups(batch));
    const [sizes, digests] = [Buffer.from(batch.map(({ keys }) => keys.length)), batch.map(({ digest }) => digest)];
    const command = ['EVAL', script, 0, names, sizes, digests.join(''), database];
    const positions = await headroomOf(server).use(names.length, () => server.callIn(database, command));
    matched.push(...asList(positions).map((position) => batch[asNumber(position) - 1] as StringGroup));
  }
  return matched;
}
