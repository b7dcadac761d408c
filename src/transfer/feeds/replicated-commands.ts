/** What each command of a replication stream changes. A master rewrites many before it sends them, as SPOP to SREM. */
import { keyPositions } from '../../remote/command-table.js';
import type { CommandTable } from '../../remote/command-table.js';
import type { KeyWrite, Words } from './feed.js';

/** Gives the keys that a command changes. They are in the selected database, unless they say otherwise. */
type Rule = (words: Words) => (Omit<KeyWrite, 'database'> & { readonly database?: undefined })[];

const ZADD_OPTION = /^(NX|XX|GT|LT|CH|INCR)$/i;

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
    'SUNIONSTORE SINTERSTORE SDIFFSTORE ZUNIONSTORE ZINTERSTORE ZDIFFSTORE ZRANGESTORE GEOSEARCHSTORE PFMERGE': (
      words,
    ) => whole(words.slice(1, 2)),
    'SORT GEORADIUS GEORADIUSBYMEMBER': (words) =>
      whole(words.filter((_, index) => /^STORE(DIST)?$/i.test(String(words[index - 1])))),
    MOVE: (words) => words.slice(1, 2).map((key) => ({ key, database: undefined })),
    COPY: (words) => words.slice(2, 3).map((key) => ({ key, database: undefined })),
    // A master sends these for a key that expires, even if they have been renamed.
    'DEL UNLINK': (words) => words.slice(1).map((key) => ({ key, isRemoval: true })),
    SLOTSRESTORE: (words) => whole(every(3, words, 1)),
    'SLOTSRESTORE-ASYNC PFDEBUG BITOP': (words) => whole(words.slice(2, 3)),
  }).flatMap(([names, rule]) => names.split(' ').map((name) => [name, rule] as const)),
);

/** `name` is the command's, in capitals. Gives none for a command whose keys cannot be told. */
export function writesOf(table: CommandTable, name: string, words: Words, database: number | undefined): KeyWrite[] {
  const writes = RULES.get(name)?.(words) ?? keyPositions(table, words).map((at) => ({ key: words[at] as Buffer }));
  return writes.map((write) => ({ database, command: words, ...write }));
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
