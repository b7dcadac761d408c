/** Parses TOML within size limits, with errors that name the cause and quote no password. */
import { usage } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { formatNumber } from '../../model/quantities.js';
import { describeLookAlike } from '../../model/user-input.js';

const MAX_DEPTH = 32;
/** Bounds the number of values by their punctuation marks. 9,999 groups of five servers have about 150,000. */
const MAX_PUNCTUATION = 250_000;
const MAX_TOKEN_LENGTH = 1000;

/** A string ends at the end of its line, or of the file, if not before. */
const STRING = /"""(?:\\[^]|[^\\])*?(?:"{3,5}|$)|'''[^]*?(?:'{3,5}|$)|"[^"\\\r\n]*(?:\\.[^"\\\r\n]*)*"?|'[^'\r\n]*'?/;
const STRING_OR_COMMENT = new RegExp(`${STRING.source}|#[^\\r\\n]*`, 'g');

/** Fails with code `bad-toml`, naming the file, the place and the cause. */
export async function parseToml(text: string, fileName: string): Promise<Record<string, unknown>> {
  const tooDeep = `${fileName} has values nested more than ${MAX_DEPTH} levels deep`;
  // The parser has no such limits, and would spend minutes on a long number and all memory on a long dotted key.
  let [punctuation, dots] = [0, 0];
  for (const [token] of text.replace(STRING_OR_COMMENT, ' ').matchAll(/[.=,[\]{}]|[^\s.=,[\]{}]+/g)) {
    if (token.length > MAX_TOKEN_LENGTH) {
      throw badToml(`${fileName} has a key or number of more than ${formatNumber(MAX_TOKEN_LENGTH)} characters`);
    }
    if (!'.=,[]{}'.includes(token)) continue;
    dots = token === '.' ? dots + 1 : 0;
    if (dots > MAX_DEPTH) throw badToml(tooDeep);
    if (++punctuation > MAX_PUNCTUATION)
      throw badToml(`${fileName} has more than ${formatNumber(MAX_PUNCTUATION)} keys and values`);
  }

  const { parse, TomlError } = await import('smol-toml');
  let document: Record<string, unknown>;
  try {
    document = parse(text, { maxDepth: MAX_DEPTH, integersAsBigInt: 'asNeeded' });
  } catch (error) {
    if (!(error instanceof TomlError)) throw error;
    // The rest of the message quotes nearby lines, passwords included. So the error is not kept as a cause either.
    const cause =
      describeBadCharacter(text, error) ?? error.message.split('\n', 1).join('').replace('Invalid TOML document: ', '');
    throw badToml(`${fileName} is not valid TOML: line ${error.line}, column ${error.column}: ${cause}`);
  }
  // The parser's own limit does not count dotted keys.
  if (isDeeperThan(document, MAX_DEPTH)) throw badToml(tooDeep);
  return document;
}

/**
 * Rewrites what Codis's parser accepts and TOML forbids: CR alone, leading zeros, and control characters in a comment.
 */
export function fromCodisToml(text: string): string {
  const leadingZeros = /([=,[][ \t]*)([+-]?)(0{1,40})(?=\d[\d_]{0,40}(?![\d_:-]))/;
  const pattern = new RegExp(`${STRING_OR_COMMENT.source}|${leadingZeros.source}`, 'g');
  return text.replace(/\r(?!\n)/g, '\n').replace(pattern, (found, before?: string, sign?: string, zeros?: string) => {
    // Spaces keep the columns of a later message true.
    if (zeros !== undefined) return `${before}${' '.repeat(zeros.length)}${sign}`;
    return found.startsWith('#') ? '' : found;
  });
}

/** Text pasted from a web page or a chat can look right in an editor, so the parser's own words would not help. */
function describeBadCharacter(text: string, { line, column }: { line: number; column: number }): string | undefined {
  const whole = text.split(/\r?\n/, line)[line - 1] ?? '';
  const character = whole[column - 1] ?? '';
  if (character === '\r') return 'the line ends with CR alone; save the file with LF or CRLF';
  if (whole.startsWith('```')) return 'this is the fence of a Markdown block; delete the line';
  if (character === '\ufffd' || whole.includes('\0')) return 'it is not UTF-8 text; save it as UTF-8';
  const withoutComment = whole.replace(STRING_OR_COMMENT, (found) => (found.startsWith('#') ? '' : found));
  return describeLookAlike(character) ?? describeLookAlike(withoutComment);
}

function isDeeperThan(value: unknown, levels: number): boolean {
  if (typeof value !== 'object' || value === null) return false;
  return levels < 0 || Object.values(value).some((child) => isDeeperThan(child, levels - 1));
}

function badToml(message: string): CodisError {
  return usage('bad-toml', message, { hint: 'correct the file, and run the command again' });
}
