/** What each command of a replication stream changes. A master rewrites many before it sends them, as SPOP to SREM. */
import { failed } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { quoteKey } from '../../model/key-name.js';
import { keyPositions } from '../../remote/command-table.js';
import type { CommandTable } from '../../remote/command-table.js';
import type { FeedListener, KeyWrite } from './feed.js';

/** A command's name, then its arguments. */
type Words = readonly Buffer[];
/** Gives the keys that a command changes. They are in the selected database, unless they say otherwise. */
type Rule = (words: Words) => (Omit<KeyWrite, 'database'> & { readonly database?: undefined })[];

const CHANGES_NO_KEY = new Set('PING MULTI EXEC REPLCONF PUBLISH SPUBLISH SCRIPT FUNCTION'.split(' '));
const FLUSHES = new Set('FLUSHALL FLUSHDB SWAPDB SLOTSDEL'.split(' '));
const SCRIPTS = new Set('EVAL EVALSHA FCALL'.split(' '));
const ZADD_OPTION = /^(NX|XX|GT|LT|CH|INCR)$/i;
const LONGEST_NAME_SHOWN = 64;

/** For commands that name members, that only read some of their keys, or whose keys COMMAND gets wrong. */
const RULES = new Map<string, Rule>(
  Object.entries<Rule>({
    'EXPIRE PEXPIRE EXPIREAT PEXPIREAT PERSIST': (words) => withMembers(words, []),
    'HSET HMSET HSETNX HINCRBY HINCRBYFLOAT': (words) => withMembers(words, every(2, words, 2)),
    'HDEL SADD SREM ZREM': (words) => withMembers(words, words.slice(2)),
    // Their options pass for fields too, which only costs a look.
    'HSETEX HGETEX HGETDEL HPERSIST HEXPIRE HPEXPIRE HEXPIREAT HPEXPIREAT': (words) =>
      withMembers(words, words.slice(2)),
    ZINCRBY: (words) => withMembers(words, words.slice(3)),
    ZADD: (words) => {
      const firstScore = words.findIndex((word, index) => index > 1 && !ZADD_OPTION.test(String(word)));
      return withMembers(words, every(2, words, firstScore + 1));
    },
    SMOVE: (words) => words.slice(1, 3).map((key) => ({ key, members: words.slice(3) })),
    'ZPOPMIN ZPOPMAX ZREMRANGEBYRANK ZREMRANGEBYLEX': (words) =>
      words.slice(1, 2).map((key) => ({ key, removedRange: 'other' })),
    ZREMRANGEBYSCORE: (words) =>
      words.slice(1, 2).map((key) => ({ key, removedRange: { min: String(words[2]), max: String(words[3]) } })),
    'SUNIONSTORE SINTERSTORE SDIFFSTORE ZUNIONSTORE ZINTERSTORE ZDIFFSTORE ZRANGESTORE GEOSEARCHSTORE': (words) =>
      whole(words.slice(1, 2)),
    'SORT GEORADIUS GEORADIUSBYMEMBER': (words) =>
      whole(words.filter((_, index) => /^STORE(DIST)?$/i.test(String(words[index - 1])))),
    MOVE: (words) => words.slice(1, 2).map((key) => ({ key, database: undefined })),
    COPY: (words) => words.slice(2, 3).map((key) => ({ key, database: undefined })),
    // A master sends these for a key that expires, even if they have been renamed.
    'DEL UNLINK': (words) => whole(words.slice(1)),
    SLOTSRESTORE: (words) => whole(every(3, words, 1)),
    'SLOTSRESTORE-ASYNC PFDEBUG': (words) => whole(words.slice(2, 3)),
  }).flatMap(([names, rule]) => names.split(' ').map((name) => [name, rule] as const)),
);

/** Gives a function to call with each command in turn. It throws `unknown-write` for one that it cannot account for. */
export function commandReporter(address: string, table: CommandTable, listener: FeedListener): (words: Words) => void {
  // A stream that is joined part-way names no database until a client writes to another one.
  let database: number | undefined;
  return (words) => {
    const name = String(words[0]).toUpperCase();
    if (name === 'SELECT') return void (database = Number(words[1]));
    if (CHANGES_NO_KEY.has(name)) return;
    if (FLUSHES.has(name)) return listener.flushed();
    if (SCRIPTS.has(name)) throw verbatimScript(address);
    const writes = RULES.get(name)?.(words) ?? keyPositions(table, words).map((at) => ({ key: words[at] as Buffer }));
    if (writes.length === 0) throw unknownCommand(address, words);
    for (const write of writes)
      listener.written({ database, command: words, isRemoval: name === 'DEL' || name === 'UNLINK', ...write });
  };
}

function withMembers(words: Words, members: Words): ReturnType<Rule> {
  return words.slice(1, 2).map((key) => ({ key, members }));
}

function whole(keys: Words): ReturnType<Rule> {
  return keys.map((key) => ({ key }));
}

function every(step: number, words: Words, first: number): Buffer[] {
  return words.filter((_, index) => index >= first && (index - first) % step === 0);
}

/** The keys that a script declares are no bound on those that it writes. */
function verbatimScript(address: string): CodisError {
  return failed('unknown-write', `server ${address} replicated a script, and not the writes that it made`, {
    hint:
      'let any move of its slots end, and allow DEBUG on it (on Redis 5 or 6, set lua-replicate-commands yes); ' +
      'then try again',
  });
}

function unknownCommand(address: string, [name = Buffer.alloc(0)]: Words): CodisError {
  const shown = quoteKey(name.subarray(0, LONGEST_NAME_SHOWN));
  return failed('unknown-write', `server ${address} ran ${shown}, and which keys that changes cannot be told`, {
    hint: 'stop the clients that send this renamed or module command, then try again',
  });
}
