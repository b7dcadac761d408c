/**
 * Turns a value into the commands that build it. Any version takes those, while a dump loads only on a server that is
 * at least as new, and Redis and Valkey have parted ways.
 */
import { asFields, asList, asNumber, asText } from '../../clients/resp.js';
import type { Argument, Reply } from '../../clients/resp.js';
import { byId, formatId, idOf } from './compare-by-type.js';
import type { ExpireTime } from './expiry.js';

/** A command that names one key, which `keyOf` finds. It may be a read. */
export type KeyCommand =
  | readonly [name: string, key: Buffer, ...rest: Argument[]]
  | readonly [name: 'EVAL', script: string, keys: 1, key: Buffer, ...rest: Argument[]]
  | readonly [name: 'XGROUP' | 'XINFO', subcommand: string, key: Buffer, ...rest: Argument[]];

/** For each type, the command that reads all of it, with the key left out, and the one that adds to it. */
const COMMANDS = {
  list: { read: ['LRANGE', '0', '-1'], add: 'RPUSH' },
  set: { read: ['SMEMBERS'], add: 'SADD' },
  zset: { read: ['ZRANGE', '0', '-1', 'WITHSCORES'], add: 'ZADD' },
  hash: { read: ['HGETALL'], add: 'HMSET' },
} as const;

export type CollectionType = keyof typeof COMMANDS | 'stream';

/** Any other type, but for a string, has no commands that we know, and goes only as a dump. */
export function isCollectionType(type: string): type is CollectionType {
  return type === 'stream' || Object.hasOwn(COMMANDS, type);
}

/** A whole collection, as a client reads it. */
export interface Contents {
  readonly key: Buffer;
  readonly type: CollectionType;
  /** The reply to `readCommand`. */
  readonly elements: readonly Reply[];
  /** HPEXPIRETIME of each field of a hash. Empty if none expires. */
  readonly fieldExpireTimes: readonly number[];
  readonly expireTime: ExpireTime;
}

/** A stream can be read at once only from Redis 6. */
export function readCommand(key: Buffer, type: CollectionType): Argument[] {
  if (type === 'stream') return ['XINFO', 'STREAM', key, 'FULL', 'COUNT', 0];
  const [name, ...rest] = COMMANDS[type].read;
  return [name, key, ...rest];
}

/** Lua passes at most 8,000 arguments. The number is even, so that pairs stay together. */
export const WORDS_PER_CALL = 4000;

/**
 * Defines `contents(key, kind, fieldsMayExpire)`, which gives the elements, and the fields' expire times if there are
 * any. It gives nothing for a value that it cannot read.
 */
export const CONTENTS_FUNCTION = `
local function fieldExpireTimes(key, words)
  local times, expires = {}, false
  for first = 1, #words, ${WORDS_PER_CALL} do
    local fields = {}
    for n = first, math.min(#words, first + ${WORDS_PER_CALL - 1}), 2 do fields[#fields + 1] = words[n] end
    for _, time in ipairs(redis.call('HPEXPIRETIME', key, 'FIELDS', #fields, unpack(fields))) do
      times[#times + 1], expires = math.min(time, ${Number.MAX_SAFE_INTEGER}), expires or time ~= -1
    end
  end
  return expires and times
end

local function contents(key, kind, fieldsMayExpire)
  ${Object.entries(COMMANDS)
    .filter(([type]) => type !== 'hash')
    .map(([type, { read }]) => `if kind == '${type}' then return redis.call(${luaWords(read)}) end`)
    .join('\n  ')}
  if kind == 'hash' then
    local words = redis.call(${luaWords(COMMANDS.hash.read)})
    return words, fieldsMayExpire and fieldExpireTimes(key, words)
  end
  local stream = kind == 'stream' and redis.pcall('XINFO', 'STREAM', key, 'FULL', 'COUNT', '0')
  return stream and not stream.err and stream
end`;

function luaWords([name, ...rest]: readonly string[]): string {
  return [`'${name}'`, 'key', ...rest.map((word) => `'${word}'`)].join(', ');
}

/** Defines `add(key, kind, words)`, which builds what `contents` gave, if that is no stream and no field expires. */
export const ADD_FUNCTION = `
local addCommands = {${Object.entries(COMMANDS)
  .map(([type, { add }]) => `${type} = '${add}'`)
  .join(', ')}}
local function add(key, kind, words)
  if kind == 'zset' then for n = 1, #words, 2 do words[n], words[n + 1] = words[n + 1], words[n] end end
  for n = 1, #words, ${WORDS_PER_CALL} do
    redis.call(addCommands[kind], key, unpack(words, n, math.min(#words, n + ${WORDS_PER_CALL - 1})))
  end
end`;

export interface BuildOptions {
  /** What to add to a time of the source's clock. */
  readonly shiftMs: number;
  /** Whether to set what a stream counts from Redis 7 on, where the source has that too. */
  readonly hasStreamCounters: boolean;
}

/** The commands that build the value on a key that does not exist. They do not set the key's own expire time. */
export function commandsOf(contents: Contents, options: BuildOptions): KeyCommand[] {
  const { key, type, elements, fieldExpireTimes } = contents;
  if (type === 'stream') return streamCommands(key, asFields(elements as Reply[]), options);
  const words = (type === 'zset' ? elements.map((_, at) => elements[at ^ 1]) : elements) as Buffer[];
  const commands: KeyCommand[] = [];
  for (let at = 0; at < words.length; at += WORDS_PER_CALL) {
    commands.push([COMMANDS[type].add, key, ...words.slice(at, at + WORDS_PER_CALL)]);
  }
  fieldExpireTimes.forEach((time, index) => {
    // A field that has gone since it was read gets a time in the past.
    const shifted = time < 0 ? 1 : time + options.shiftMs;
    if (time !== -1) commands.push(['HPEXPIREAT', key, shifted, 'FIELDS', 1, words[2 * index] as Buffer]);
  });
  return commands;
}

/** Stands in for an entry that is pending and deleted, since only an entry that exists can be claimed. */
export const PLACEHOLDER_FIELDS = [Buffer.from('deleted'), Buffer.alloc(0)];

/** Only a group can create a stream that has no entries. */
export function createStream(key: Buffer): KeyCommand[] {
  return [
    ['XGROUP', 'CREATE', key, 'codis-admin', 0, 'MKSTREAM'],
    ['XGROUP', 'DESTROY', key, 'codis-admin'],
  ];
}

function streamCommands(key: Buffer, stream: ReadonlyMap<string, Reply>, options: BuildOptions): KeyCommand[] {
  const groups = asList(stream.get('groups')).map(asFields);
  const entries = new Map(asList(stream.get('entries')).map((entry) => [idOf(entry), asList(asList(entry)[1])]));
  const pending = groups.flatMap((group) => asList(group.get('pending')).map(idOf));
  const gone = [...new Set(pending)].filter((id) => !entries.has(id));
  const ids = [...entries.keys(), ...gone].sort(byId);
  const commands = ids.length === 0 ? createStream(key) : [];
  for (const id of ids) {
    commands.push(['XADD', key, formatId(id), ...((entries.get(id) as Buffer[] | undefined) ?? PLACEHOLDER_FIELDS)]);
  }
  for (const group of groups) for (const command of groupCommands(key, group, options)) commands.push(command);

  // XDEL raises the highest deleted id and trimming does not, so what may have been trimmed is trimmed here too.
  const [firstId] = entries.keys();
  const deleted = gone.filter((id) => firstId !== undefined && id > firstId);
  if (deleted.length < gone.length) commands.push(['XTRIM', key, 'MAXLEN', entries.size + deleted.length]);
  for (const id of deleted) commands.push(['XDEL', key, formatId(id)]);

  const text = (name: string): string => asText(stream.get(name));
  const isCounted = options.hasStreamCounters && stream.has('entries-added');
  const counters = ['ENTRIESADDED', text('entries-added'), 'MAXDELETEDID', text('max-deleted-entry-id')];
  commands.push(['XSETID', key, text('last-generated-id'), ...(isCounted ? counters : [])]);
  // After the stream's own counters, since a server limits `entries-read` by them.
  for (const group of isCounted ? groups : []) {
    const position = [asText(group.get('last-delivered-id')), 'ENTRIESREAD', asText(group.get('entries-read') ?? -1)];
    commands.push(['XGROUP', 'SETID', key, group.get('name') as Buffer, ...position]);
  }
  return commands;
}

function groupCommands(key: Buffer, group: ReadonlyMap<string, Reply>, { shiftMs }: BuildOptions): KeyCommand[] {
  const name = group.get('name') as Buffer;
  const claims = asList(group.get('pending')).map((entry): KeyCommand => {
    const [id, consumer, deliveredAt, deliveries] = asList(entry);
    const delivery = ['TIME', asNumber(deliveredAt) + shiftMs, 'RETRYCOUNT', asText(deliveries)];
    return ['XCLAIM', key, name, consumer as Buffer, 0, asText(id), ...delivery, 'FORCE', 'JUSTID'];
  });
  const idle = asList(group.get('consumers'))
    .map(asFields)
    .filter((consumer) => asNumber(consumer.get('pel-count')) === 0)
    .map((consumer): KeyCommand => ['XGROUP', 'CREATECONSUMER', key, name, consumer.get('name') as Buffer]);
  return [['XGROUP', 'CREATE', key, name, asText(group.get('last-delivered-id'))], ...claims, ...idle];
}
