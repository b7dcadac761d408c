/** Key names, which are arbitrary bytes: how to print them, and which belong to this tool. */
import { isUtf8 } from 'node:buffer';
import { formatNumber } from './quantities.js';

/** A key in a JSON document. */
export interface KeyFields {
  /** The name itself if it is UTF-8, and else its quoted form. */
  readonly key: string;
  readonly keyHex: string;
}

/** Besides the quoting's own marks: whatever is invisible, looks like a space, or would act on a terminal. */
const UNSAFE_IN_TEXT = /["\\]|(?! )[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}]/gu;
/** Nearly every name, and several times quicker to tell. */
const PLAIN_ASCII = /^[!#-&(-[\]-~]+$/;
const UNSAFE_IN_BYTES = /["\\]|[^ -~]/g;

export function keyFields(key: Buffer): KeyFields {
  return { key: isUtf8(key) ? key.toString() : quoteKey(key), keyHex: key.toString('hex') };
}

/** A plain name as it is, and any other in double quotes, as redis-cli reads it. No two keys come out alike. */
export function quoteKey(key: Buffer): string {
  const bytes = key.toString('latin1');
  if (PLAIN_ASCII.test(bytes)) return bytes;
  const encoding = isUtf8(key) ? 'utf8' : 'latin1';
  const escaped = key
    .toString(encoding)
    .replace(encoding === 'utf8' ? UNSAFE_IN_TEXT : UNSAFE_IN_BYTES, (character) =>
      '"\\'.includes(character)
        ? `\\${character}`
        : Buffer.from(character, encoding).toString('hex').replace(/../g, '\\x$&'),
    );
  return /^[^\\ ']+$/.test(escaped) ? escaped : `"${escaped}"`;
}

const LONGEST_QUOTED_NAME = 200;
const MAX_QUOTED_NAMES = 3;

/** A key's name for a message. */
export function describeKey(key: Buffer): string {
  return quoteKey(key.subarray(0, LONGEST_QUOTED_NAME)) + (key.length > LONGEST_QUOTED_NAME ? '...' : '');
}

/** The first few names, for a message. */
export function describeKeys(keys: readonly Buffer[]): string {
  const more = keys.length - MAX_QUOTED_NAMES;
  return (
    keys.slice(0, MAX_QUOTED_NAMES).map(describeKey).join(', ') + (more > 0 ? ` and ${formatNumber(more)} more` : '')
  );
}

/** The prefix of the keys that this tool keeps on servers for itself. Every copy, count and comparison skips them. */
export const OWN_KEY_PREFIX = 'codis-admin:';

/** The record of the settings that write feeds have changed on a server. */
export const SETTINGS_KEY = `${OWN_KEY_PREFIX}feed:settings`;

/** A key that a restore is building, and that has yet to get its name. */
export const RESTORE_PREFIX = `${OWN_KEY_PREFIX}restore:`;

/** A big key that `key delete` has taken from its clients, and is freeing in parts. */
export const TRASH_PREFIX = `${OWN_KEY_PREFIX}trash:`;

/** A big key that an undo is building, and that has yet to get its name. */
export const STAGED_PREFIX = `${OWN_KEY_PREFIX}staged:`;

const SERVER_LOCAL_NAMES = ['restore:', 'staged:', 'trash:', 'probe:', 'receipt:', 'feed:'].map((kind) =>
  Buffer.from(OWN_KEY_PREFIX + kind),
);
const OWN_NAMES = [...SERVER_LOCAL_NAMES, Buffer.from(`${OWN_KEY_PREFIX}cutover:`)];

export function isOwnKey(key: Buffer): boolean {
  return startsWithAny(key, OWN_NAMES);
}

/** The own keys that describe one server. The others describe the keys of their slot, so a move takes them along. */
export function isServerLocalKey(key: Buffer): boolean {
  return startsWithAny(key, SERVER_LOCAL_NAMES);
}

function startsWithAny(key: Buffer, names: readonly Buffer[]): boolean {
  return key[0] === OWN_KEY_PREFIX.charCodeAt(0) && names.some((name) => name.equals(key.subarray(0, name.length)));
}

export function isReceiptKey(key: Buffer): boolean {
  return key.toString('latin1').startsWith(`${OWN_KEY_PREFIX}receipt:`);
}

export function isTrashKey(key: Buffer): boolean {
  return key.toString('latin1', 0, TRASH_PREFIX.length) === TRASH_PREFIX;
}
