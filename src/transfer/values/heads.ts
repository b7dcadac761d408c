/** The first look at a batch of keys. It is all that a small string needs. */
import { OWN_SCRIPT, packNames } from '../../clients/lua.js';
import { asList, asNumber } from '../../clients/redis.js';
import type { Reply } from '../../clients/redis.js';
import type { PageReader } from '../redis/page-reader.js';
import { replyOf } from './side.js';
import type { ReadCommand, ValueSide } from './side.js';

export const HEAD_BYTES = 4096;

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
const READ_HEADS = `${OWN_SCRIPT}
local heads, room = {}, tonumber(ARGV[2])
for index, key in ipairs(cmsgpack.unpack(ARGV[1])) do
  local start = redis.pcall('GETRANGE', key, 0, ${HEAD_BYTES - 1})
  if type(start) == 'table' and not start.err:find('WRONGTYPE') then return start end
  heads[2 * index - 1], heads[2 * index] = type(start) == 'string' and start, redis.call('PTTL', key)
  room = room - #start - 32
  if room <= 0 then break end
end
return heads`;

export async function readHeads(side: ValueSide, reader: PageReader, keys: readonly Buffer[]): Promise<Head[]> {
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
export function sameStart(first: Buffer, second: Buffer): boolean {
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
