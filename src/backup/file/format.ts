/** The format of a backup file, which docs/storage.md describes: gzip over Redis commands, with notes as ECHOs. */
import * as v from 'valibot';

export const FORMAT = 'codis-admin-backup';
export const VERSION = 1;

/** The most that Redis takes by default, for one word and for the words of a command. */
export const MAX_WORD_BYTES = 512 * 1024 * 1024;
export const MAX_WORDS = 1024 * 1024;
/** Of a key's name, of a note, and of all the function libraries. */
export const MAX_NAME_BYTES = 8 * 1024 * 1024;

/**
 * - `keys`: whole keys, each for the first time.
 * - `changes`: whole keys and deletions, which replace any other record of that name.
 * - `parts`: big keys, a part at a time.
 */
const SECTIONS = ['keys', 'changes', 'parts'] as const;
export type Section = (typeof SECTIONS)[number];

const count = v.pipe(v.number(), v.safeInteger(), v.minValue(0));
const time = v.pipe(v.string(), v.isoTimestamp());

export const HeaderSchema = v.object({
  format: v.literal(FORMAT),
  version: v.literal(VERSION),
  /** A `deletion` has what `key delete` was about to delete, and is of no one moment. */
  kind: v.picklist(['backup', 'deletion']),
  product: v.string(),
  startedAt: time,
  match: v.array(v.string()),
  /** How many keys the masters had at the start of a `backup`, whatever their names. */
  productKeys: v.optional(count),
  /** As `config dump` prints it. */
  metadata: v.nullable(v.looseObject({})),
});
export type Header = v.InferOutput<typeof HeaderSchema>;

/** The count and the checksum cover all that comes before the note. */
const CheckpointSchema = v.object({ commands: count, sha256: v.string(), at: time, isEnd: v.boolean() });
export type Checkpoint = v.InferOutput<typeof CheckpointSchema>;

export const NoteSchema = v.union([
  v.object({ section: v.picklist(SECTIONS) }),
  /** Comes before the last command of a big key. Null where fields expire. */
  v.object({ length: v.nullable(count) }),
  CheckpointSchema,
]);
export type Note = v.InferOutput<typeof NoteSchema>;

/* eslint-disable no-restricted-syntax -- They go to a file. A restore runs them only on a key that it is building. */
export const CLEAR = 'DEL';
export const REMOVE_MEMBERS = { hash: 'HDEL', set: 'SREM', zset: 'ZREM' } as const;
/* eslint-enable no-restricted-syntax */

export interface CommandRule {
  /** Of the value that it builds. */
  readonly type?: string;
  readonly leastWords: number;
  readonly mostWords: number;
  /** It changes what an earlier part has built. */
  readonly isEdit?: boolean;
}

const rule = (type: string | undefined, least: number, most = least): CommandRule => ({
  type,
  leastWords: least,
  mostWords: most,
});
const edit = (type: string, least: number, most = least): CommandRule => ({ ...rule(type, least, most), isEdit: true });

/** Every command that a file can have, beside ECHO, SELECT and FUNCTION LOAD. Each touches one key. */
export const COMMAND_RULES: ReadonlyMap<string, CommandRule> = new Map([
  [CLEAR, rule(undefined, 2)],
  ['PEXPIREAT', rule(undefined, 3)],
  ['PERSIST', rule(undefined, 2)],
  ['RESTORE', rule('dump', 4)],
  ['SET', rule('string', 3)],
  ['SETRANGE', edit('string', 4)],
  ['HMSET', rule('hash', 4, MAX_WORDS)],
  ['HPEXPIREAT', rule('hash', 6)],
  [REMOVE_MEMBERS.hash, edit('hash', 3, MAX_WORDS)],
  ['SADD', rule('set', 3, MAX_WORDS)],
  [REMOVE_MEMBERS.set, edit('set', 3, MAX_WORDS)],
  ['ZADD', rule('zset', 4, MAX_WORDS)],
  [REMOVE_MEMBERS.zset, edit('zset', 3, MAX_WORDS)],
  ['ZREMRANGEBYSCORE', edit('zset', 4)],
  ['ZREMRANGEBYLEX', edit('zset', 4)],
  ['RPUSH', rule('list', 3, MAX_WORDS)],
  ['LPUSH', edit('list', 3, MAX_WORDS)],
  ['LTRIM', edit('list', 4)],
  ['LSET', edit('list', 4)],
  ['XADD', rule('stream', 5, MAX_WORDS)],
  ['XDEL', rule('stream', 3, MAX_WORDS)],
  ['XTRIM', rule('stream', 4)],
  ['XSETID', rule('stream', 3, 7)],
  ['XGROUP', rule('stream', 4, 7)],
  ['XCLAIM', rule('stream', 12)],
]);

/** A command as it is read from a file. */
export interface FileCommand {
  readonly name: string;
  /** With the name first. */
  readonly words: Buffer[];
}

export function keyIndexOf(name: string): number {
  return name === 'XGROUP' ? 2 : 1;
}
