/** What each command of a replication stream changes. A master rewrites many before it sends them, as SPOP to SREM. */
import { keyPositions } from '../../clients/command-table.js';
import type { CommandTable } from '../../clients/command-table.js';
import type { KeyWrite, Words } from './feed.js';

/** Gives the keys that a command changes. They are in the selected database, unless they say otherwise. */
type Rule = (words: Words) => (Omit<KeyWrite, 'database'> & { readonly database?: undefined })[];

/** For commands that only read some of their keys, or whose keys COMMAND gets wrong. */
const RULES = new Map<string, Rule>(
  Object.entries<Rule>({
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

function whole(keys: Words): ReturnType<Rule> {
  return keys.map((key) => ({ key }));
}

function every(step: number, words: Words, first: number): Buffer[] {
  return words.filter((_, index) => index >= first && (index - first) % step === 0);
}
