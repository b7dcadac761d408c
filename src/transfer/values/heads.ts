/** The first look at a batch of keys. It takes one round trip, and is all that a small string needs. */
import { asList, asNumber } from '../../remote/redis.js';
import type { Reply } from '../../remote/redis.js';
import { packNames } from '../../remote/lua.js';
import { replyOf } from './side.js';
import type { ReadCommand, ValueSide } from './side.js';

export const HEAD_BYTES = 4096;

export interface Head {
  /** As PTTL gives it: -1 if the key never expires, -2 if there is none. */
  readonly ttl: number;
  /** The first `HEAD_BYTES` of a string; undefined for another type. */
  readonly start: Buffer | undefined;
}

const READ_HEADS = `
local heads = {}
for index, key in ipairs(cmsgpack.unpack(ARGV[1])) do
  local start = redis.pcall('GETRANGE', key, 0, ${HEAD_BYTES - 1})
  if type(start) == 'table' and not start.err:find('WRONGTYPE') then return start end
  heads[2 * index - 1], heads[2 * index] = type(start) == 'string' and start, redis.call('PTTL', key)
end
return heads`;

export async function readHeads(side: ValueSide, keys: readonly Buffer[]): Promise<Head[]> {
  const [scripted] = side.isOneServer ? await side.send([['EVAL', READ_HEADS, 0, packNames(keys)]]) : [];
  const replies = Array.isArray(scripted) ? asList(scripted) : await readOneByOne(side, keys);
  return keys.map((_, index) => {
    const start = replies[2 * index];
    return { start: Buffer.isBuffer(start) ? start : undefined, ttl: asNumber(replies[2 * index + 1]) };
  });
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
