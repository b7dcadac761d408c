/** Digests a large value on its server, a page at a time, so that an equal copy is found without sending either. */
import { LENGTH_COMMANDS, MEMBERS_PER_CALL } from '../../clients/key-size.js';
import { ownScript } from '../../clients/lua.js';
import { isReplyError } from '../../clients/redis.js';
import { asList, asNumber, asText } from '../../clients/resp.js';
import type { PageReaders } from './compare-by-type.js';
import { PAGE_BYTES, SCAN_START } from './page-reader.js';
import type { PageReader } from './page-reader.js';

const TYPES = new Set(['string', 'list', 'hash', 'set', 'zset']);
/** To read less than this takes fewer bytes than the script has. */
const MIN_LENGTH = { members: 100, bytes: 16 * 1024 };
/** A member costs the server as much time as this many bytes. */
const MEMBER_BYTES = 400;
/** Lua adds a page's hashes exactly only while they are this short. */
const HEX_DIGITS = 10;
const SUMS = 3;

/**
 * Takes the type and a cursor. Gives the next cursor and sums of the members' hashes, which do not depend on their
 * order; or nothing, for a hash whose fields expire. A list's items and a string's pages are hashed with their positions.
 */
const DIGEST_PAGE = ownScript(`
local key, kind, cursor = KEYS[1], ARGV[1], ARGV[2]
local sums, room, count = {0, 0, 0}, ${PAGE_BYTES}, 1
local function add(name, value)
  local hash = redis.sha1hex(#name .. ':' .. name .. value)
  for n = 1, ${SUMS} do sums[n] = sums[n] + tonumber(hash:sub((n - 1) * ${HEX_DIGITS} + 1, n * ${HEX_DIGITS}), 16) end
  room = room - #name - #value - ${MEMBER_BYTES}
end
repeat
  local page
  if kind == 'string' then
    page = redis.call('GETRANGE', key, cursor, cursor + ${PAGE_BYTES - 1})
    add(cursor, page)
    cursor = #page < ${PAGE_BYTES} and '0' or tostring(cursor + #page)
  elseif kind == 'list' then
    page = redis.call('LRANGE', key, cursor, cursor + count - 1)
    for n = 1, #page do add(tostring(cursor + n), page[n]) end
    cursor = #page < count and '0' or tostring(cursor + count)
  else
    cursor, page = unpack(redis.call(kind:sub(1, 1) .. 'SCAN', key, cursor, 'COUNT', count))
    for n = 1, #page, kind == 'set' and 1 or 2 do
      add(page[n], kind == 'set' and '' or kind == 'hash' and page[n + 1] or string.format('%.17g', page[n + 1] + 0))
      if ARGV[3] == '1' and redis.call('HPTTL', key, 'FIELDS', 1, page[n])[1] ~= -1 then return {} end
    end
  end
  count = math.min(4 * count, ${MEMBERS_PER_CALL})
until cursor == '0' or room <= 0
for n = 1, ${SUMS} do sums[n] = string.format('%.0f', sums[n]) end
return {cursor, sums}`);

/** False proves nothing: a scan can give a member twice, and a server can refuse scripts. */
export async function haveSameDigest(readers: PageReaders, key: Buffer, type: string): Promise<boolean> {
  if (!TYPES.has(type)) return false;
  const length = asNumber(await readers[0].call([LENGTH_COMMANDS[type] as string, key]));
  if (length < (type === 'string' ? MIN_LENGTH.bytes : MIN_LENGTH.members)) return false;
  const [first, second] = await Promise.all(readers.map((reader) => digestOf(reader, key, type)));
  return first !== undefined && first === second;
}

async function digestOf({ call }: PageReader, key: Buffer, type: string): Promise<string | undefined> {
  const totals = new Array<bigint>(SUMS).fill(0n);
  const hasFieldTtls = type === 'hash' && (await call(['HPTTL', key, 'FIELDS', 1, '']).then(Boolean, unlessRefused));
  let cursor = SCAN_START;
  do {
    const reply = await call(['EVAL', DIGEST_PAGE, 1, key, type, cursor, hasFieldTtls ? 1 : 0]).catch(unlessRefused);
    const [next, sums] = asList(reply);
    if (next === undefined) return undefined;
    asList(sums).forEach((each, index) => (totals[index] = (totals[index] ?? 0n) + BigInt(asText(each))));
    cursor = asText(next);
  } while (cursor !== SCAN_START);
  return totals.join();
}

function unlessRefused(error: unknown): undefined {
  if (!isReplyError(error)) throw error;
}
