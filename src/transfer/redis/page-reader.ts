/**
 * Reads a page of one key. A count cannot bound a reply, since any element may be large, so a script fills the page up
 * to a number of bytes. Where there are no scripts, the count follows the size of the last page.
 */
import { Headroom } from '../../clients/headroom.js';
import { MEMBERS_PER_CALL } from '../../clients/key-size.js';
import { ownScript, packNames } from '../../clients/lua.js';
import { isReplyError } from '../../clients/redis.js';
import { asList, asNumber, asText } from '../../clients/resp.js';
import type { Argument, Reply } from '../../clients/resp.js';
import { failed } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { describeKey } from '../../model/keys.js';
import { formatBytes, sum } from '../../model/quantities.js';

/** Sends a command to one database. Calls made without waiting are pipelined, in order. */
export type Call = (command: readonly Argument[]) => Promise<Reply>;

export interface PageRequest {
  readonly command: 'HSCAN' | 'SSCAN' | 'ZSCAN' | 'LRANGE' | 'XRANGE';
  readonly key: Buffer;
  /** A cursor, an index or an id. */
  readonly from: string | number;
  /** The last id of a stream. */
  readonly to?: string;
  /** The most elements of a list or a stream. */
  readonly count?: number;
}

export interface ElementPage {
  /** As the command gives them. */
  readonly elements: Reply[];
  /** The next cursor, for a scan. */
  readonly cursor: string;
  readonly isLast: boolean;
}

/** What the protocol adds to each string. */
const FRAME_BYTES = 12;

/**
 * Takes the command, where to begin and end, the most elements, the bytes of a page, and the most bytes of one element.
 * Returns the page's bytes, its elements, the cursor, and 1 at the end; or only the bytes, if they are too many.
 */
const READ_PAGE = ownScript(`
local key, command, cursor = KEYS[1], ARGV[1], ARGV[2]
local most, room = tonumber(ARGV[4]), tonumber(ARGV[5])
local elements, bytes, taken, count, isLast = {}, 0, 0, 1, false

local function sizeOf(reply)
  local size = 0
  for n = 1, #reply do size = size + ${FRAME_BYTES} + (type(reply[n]) == 'table' and sizeOf(reply[n]) or #reply[n]) end
  return size
end

local function read()
  if command == 'LRANGE' then
    local page = redis.call(command, key, cursor, cursor + count - 1)
    return cursor + #page, page, #page < count
  elseif command == 'XRANGE' then
    -- Redis 6.0 has no exclusive ranges.
    local page = redis.call(command, key, cursor, ARGV[3], 'COUNT', taken > 0 and count + 1 or count)
    if taken > 0 then table.remove(page, 1) end
    return #page > 0 and page[#page][1] or cursor, page, #page < count
  end
  local after, page = unpack(redis.call(command, key, cursor, 'COUNT', count))
  return after, page, after == '0'
end

while not isLast and taken < most do
  count = math.min(count, most - taken)
  local after, page, isEnd = read()
  local size = sizeOf(page)
  if bytes + size <= room or (bytes == 0 and count == 1) then
    for n = 1, #page do elements[#elements + 1] = page[n] end
    cursor, isLast, bytes, taken = after, isEnd, bytes + size, taken + count
    count = math.min(4 * count, ${MEMBERS_PER_CALL}, math.floor((room - bytes) * taken / (bytes + 1)))
    if count < 1 then break end
  elseif bytes > 0 then
    break
  else
    count = 1
  end
end
if bytes > tonumber(ARGV[6]) then return {bytes} end
return {bytes, elements, tostring(cursor), isLast and 1 or 0}`);

/** Takes a command, packed names, and the same two limits. Returns the bytes, and the replies for the first names. */
const LOOK_UP = ownScript(`
local replies, bytes = {}, 0
for n, name in ipairs(cmsgpack.unpack(ARGV[2])) do
  local reply = redis.call(ARGV[1], KEYS[1], name)
  local size = ${FRAME_BYTES} + (type(reply) == 'string' and #reply or 0)
  if n > 1 and bytes + size > tonumber(ARGV[3]) then break end
  replies[n], bytes = reply, bytes + size
end
if bytes > tonumber(ARGV[4]) then return {bytes} end
return {bytes, replies}`);

export interface PageReaderOptions {
  /** What errors call the server. */
  readonly name?: string;
  readonly room?: Headroom;
  /** The room of the server that the pages are written to. */
  readonly targetRoom?: Headroom;
  /** If undefined, scripts are tried first. */
  readonly hasScripts?: boolean;
}

export class PageReader {
  readonly name: string;
  readonly room: Headroom;
  private hasScripts: boolean;

  constructor(
    readonly call: Call,
    private readonly options: PageReaderOptions = {},
  ) {
    this.name = options.name ?? 'its server';
    this.room = options.room ?? new Headroom();
    this.hasScripts = options.hasScripts ?? true;
  }

  /** The most that a page should hold just now. */
  get pageBytes(): number {
    return Math.min(PAGE_BYTES, this.room.limit, this.options.targetRoom?.limit ?? Infinity);
  }

  /** For reads whose size is known. */
  callAll(bytes: number, commands: readonly (readonly Argument[])[]): Promise<Reply[]> {
    return this.room.use(bytes, () => Promise.all(commands.map((command) => this.call(command))));
  }

  /** 0 where the server does not tell. */
  async memoryUsage(key: Buffer): Promise<number> {
    try {
      return asNumber(await this.call(['MEMORY', 'USAGE', key]));
    } catch (error) {
      if (isReplyError(error)) return 0;
      throw error;
    }
  }

  /** The page may have fewer elements than were asked for. `call` can put the read into a transaction. */
  read(request: PageRequest, size: PageSize, call = this.call): Promise<ElementPage> {
    const { command, key, from, to = '+', count = PAGE_ELEMENTS } = request;
    return this.room.use(this.pageBytes, async (bytes) => {
      const reply = await this.evaluate(call, READ_PAGE, key, [command, from, to, count, bytes]);
      const page = reply
        ? { elements: asList(reply[1]), cursor: asText(reply[2]), isLast: asNumber(reply[3]) === 1 }
        : await readByCount(call, request, Math.min(count, size.count));
      const wordsEach = command === 'HSCAN' || command === 'ZSCAN' ? 2 : 1;
      size.adjust(page.elements.length / wordsEach, reply ? asNumber(reply[0]) : bytesIn(page.elements), bytes);
      return page;
    });
  }

  /** Runs a command such as HGET for the first of the names, and for as many more as fit into a page. */
  lookUp(command: string, key: Buffer, names: readonly Buffer[], size: PageSize): Promise<Reply[]> {
    return this.room.use(this.pageBytes, async (bytes) => {
      let nameBytes = 0;
      const over = names.findIndex(({ length }, at) => at === PAGE_ELEMENTS || (nameBytes += length) > bytes / 2);
      const asked = over < 0 ? names : names.slice(0, Math.max(1, over));
      const reply = await this.evaluate(this.call, LOOK_UP, key, [command, packNames(asked), bytes]);
      if (reply !== undefined) return asList(reply[1]);
      const replies = await Promise.all(asked.slice(0, size.count).map((name) => this.call([command, key, name])));
      size.adjust(replies.length, bytesIn(replies), bytes);
      return replies;
    });
  }

  /** Undefined where there are no scripts. */
  private async evaluate(call: Call, script: string, key: Buffer, args: Argument[]): Promise<Reply[] | undefined> {
    if (!this.hasScripts) return undefined;
    try {
      const reply = asList(await call(['EVAL', script, 1, key, ...args, this.room.largestReply]));
      if (reply.length === 1) throw noRoomToRead(this.name, key, asNumber(reply[0]));
      return reply;
    } catch (error) {
      if (!isReplyError(error, /^(ERR unknown command|NOPERM)/i)) throw error;
      this.hasScripts = false;
      return undefined;
    }
  }
}

async function readByCount(call: Call, request: PageRequest, count: number): Promise<ElementPage> {
  const { command, key, from, to = '+' } = request;
  if (command === 'LRANGE' || command === 'XRANGE') {
    const end = command === 'LRANGE' ? [Number(from) + count - 1] : [to, 'COUNT', count];
    const elements = asList(await call([command, key, from, ...end]));
    return { elements, cursor: '', isLast: elements.length < count };
  }
  const [cursor, elements] = asList(await call([command, key, from, 'COUNT', count]));
  return { elements: asList(elements), cursor: asText(cursor), isLast: asText(cursor) === '0' };
}

/** The approximate size of a reply or a command in the protocol. */
export function bytesIn(reply: Reply | Argument | readonly Argument[]): number {
  if (Buffer.isBuffer(reply)) return FRAME_BYTES + reply.length;
  return Array.isArray(reply) ? sum(reply.map(bytesIn)) : FRAME_BYTES;
}

export function noRoomToRead(server: string, key: Buffer, bytes: number): CodisError {
  const size = formatBytes(bytes);
  const cause = `${size} of it can only be read at once, and ${server} is too near its maxmemory for that`;
  return failed('key-too-large', `key ${describeKey(key)} cannot be read: ${cause}`, {
    hint: `raise its maxmemory until twice ${size} is free, and run the command again`,
  });
}

const FIRST_COUNT = 4;
const MAX_GROWTH = 8;
/** A few milliseconds of a server's time. */
export const PAGE_ELEMENTS = 2000;
/** Half of the lowest value that `proto-max-bulk-len` can have. */
export const PAGE_BYTES = 512 * 1024;

/** How many elements to ask for at once: few at first, since any may be large, and then as many as fill a page. */
export class PageSize {
  count = FIRST_COUNT;

  /** Takes the size of the last page. */
  adjust(elements: number, bytes: number, pageBytes = PAGE_BYTES): void {
    if (elements === 0) return;
    const fitting = Math.floor((pageBytes * elements) / bytes);
    this.count = Math.max(1, Math.min(fitting, Math.max(this.count, elements * MAX_GROWTH), PAGE_ELEMENTS));
  }
}

export type MemberType = 'hash' | 'set' | 'zset';

export interface Collection {
  readonly key: Buffer;
  readonly type: MemberType;
}

export interface Member {
  readonly name: Buffer;
  /** A field's value, a score as the server prints it, or empty in a set. Undefined if there is no such member. */
  readonly value: Buffer | undefined;
}

export const COMMANDS = {
  hash: { length: 'HLEN', scan: 'HSCAN', lookUp: 'HGET' },
  set: { length: 'SCARD', scan: 'SSCAN', lookUp: 'SISMEMBER' },
  zset: { length: 'ZCARD', scan: 'ZSCAN', lookUp: 'ZSCORE' },
} as const;

export const SCAN_START = '0';
const NO_VALUE = Buffer.alloc(0);

export function isMemberType(type: string): type is MemberType {
  return Object.hasOwn(COMMANDS, type);
}

/** Reads hashes, sets and sorted sets a few members at a time, on a server of any version. */
export class MemberReader extends PageReader {
  private hasFieldTtls = true;

  async length({ key, type }: Collection): Promise<number> {
    return asNumber(await this.call([COMMANDS[type].length, key]));
  }

  /** The cursor is `SCAN_START` again after the last page. A member can come twice. */
  async scan({ key, type }: Collection, from: string, size: PageSize): Promise<{ cursor: string; members: Member[] }> {
    const { cursor, elements } = await this.read({ command: COMMANDS[type].scan, key, from }, size);
    const words = elements as Buffer[];
    const members: Member[] = [];
    for (let at = 0; at < words.length; at += type === 'set' ? 1 : 2) {
      members.push({ name: words[at] as Buffer, value: type === 'set' ? NO_VALUE : words[at + 1] });
    }
    return { cursor, members };
  }

  /** The named members in order, a page at a time. */
  async *pagesOf({ key, type }: Collection, names: readonly Buffer[], size = new PageSize()): AsyncGenerator<Member[]> {
    const valueOf = (reply: Reply): Buffer | undefined => {
      if (type === 'set') return asNumber(reply) === 1 ? NO_VALUE : undefined;
      return Buffer.isBuffer(reply) ? reply : undefined;
    };
    for (let left = names; left.length > 0;) {
      const replies = await this.lookUp(COMMANDS[type].lookUp, key, left, size);
      yield replies.map((reply, at) => ({ name: left[at] as Buffer, value: valueOf(reply) }));
      left = left.slice(replies.length);
    }
  }

  /** For each member, -1 if it never expires and -2 if it is gone. Only fields expire, from Redis 7.4 and Valkey 9. */
  async expiries(
    { key, type }: Collection,
    members: readonly Member[],
    command: 'HPTTL' | 'HPEXPIRETIME',
  ): Promise<number[]> {
    let replies: Reply[] = [];
    try {
      if (type === 'hash' && members.length > 0 && this.hasFieldTtls) {
        replies = asList(await this.call([command, key, 'FIELDS', members.length, ...members.map(({ name }) => name)]));
      }
    } catch (error) {
      if (!isReplyError(error, /unknown command/i)) throw error;
      this.hasFieldTtls = false;
    }
    return members.map((_, index) => asNumber(replies[index] ?? -1));
  }
}
