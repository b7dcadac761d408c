/** Key names are arbitrary bytes. */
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
const UNSAFE_IN_BYTES = /["\\]|[^ -~]/g;

export function keyFields(key: Buffer): KeyFields {
  return { key: isUtf8(key) ? key.toString() : quoteKey(key), keyHex: key.toString('hex') };
}

/** A plain name as it is, and any other in double quotes, as redis-cli reads it. No two keys come out alike. */
export function quoteKey(key: Buffer): string {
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
const MOST_QUOTED_NAMES = 3;

/** A key's name for a message. */
export function nameOf(key: Buffer): string {
  return quoteKey(key.subarray(0, LONGEST_QUOTED_NAME)) + (key.length > LONGEST_QUOTED_NAME ? '...' : '');
}

/** The first few names, for a message. */
export function namesOf(keys: readonly Buffer[]): string {
  const more = keys.length - MOST_QUOTED_NAMES;
  return keys.slice(0, MOST_QUOTED_NAMES).map(nameOf).join(', ') + (more > 0 ? ` and ${formatNumber(more)} more` : '');
}
