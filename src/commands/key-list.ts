/** The keys that `key locate` is given, as bytes. */
import { hasCode, usage } from '../model/errors.js';
import { formatNumber } from '../model/quantities.js';
import type { Io } from '../terminal/terminal.js';
import { readInputBytes } from './input-file.js';

const MOST_KEYS = 100_000;
const MOST_BYTES = 16 * 1024 ** 2;
const SPLIT_HINT = 'give the keys in several runs';

/** A word `-` stands for the lines of stdin. */
export async function readKeyList(io: Io, words: readonly string[], hex: boolean): Promise<Buffer[]> {
  const lines = words.includes('-') ? await readLines(io) : [];
  const stdinAt = words.indexOf('-');
  const keys = words.flatMap((word, index) => (index === stdinAt ? lines : word === '-' ? [] : [fromArgument(word)]));
  if (keys.length === 0) throw usage('no-keys', 'stdin holds no key', { hint: 'write one key to a line' });
  return hex ? keys.map(fromHex) : keys;
}

async function readLines(io: Io): Promise<Buffer[]> {
  const bytes = await readInputBytes('-', io, MOST_BYTES).catch((error: unknown) => {
    throw hasCode(error, 'too-large') ? error.withHint(SPLIT_HINT) : error;
  });
  // Latin-1 keeps every byte. A byte order mark belongs to the file, not to its first key.
  const text = bytes.toString('latin1').replace(/^\xef\xbb\xbf/, '');
  const lines = text.split(/\r?\n/).filter((line) => line !== '');
  if (lines.length > MOST_KEYS) {
    throw usage('too-large', `stdin holds more than ${formatNumber(MOST_KEYS)} keys`, { hint: SPLIT_HINT });
  }
  return lines.map((line) => Buffer.from(line, 'latin1'));
}

/** Node has already replaced an argument's bytes that are not UTF-8, which would give another key's slot. */
function fromArgument(word: string): Buffer {
  if (!word.includes('\ufffd')) return Buffer.from(word);
  throw usage('bad-key', `the key "${word}" is not UTF-8`, { hint: 'give it on stdin with -, or in hex with --hex' });
}

function fromHex(word: Buffer, index: number): Buffer {
  const digits = word.toString().trim();
  const key = Buffer.from(digits, 'hex');
  if (key.length * 2 === digits.length) return key;
  throw usage('bad-key', `key ${index + 1} is not pairs of hex digits`, { hint: 'for plain names, leave out --hex' });
}
