import { usage } from '../model/errors.js';

const MAX_DEPTH = 32;

/** Fails with code `bad-toml`, naming the file, the place and the cause. */
export async function parseToml(text: string, fileName: string): Promise<Record<string, unknown>> {
  const { parse, TomlError } = await import('smol-toml');
  let document: Record<string, unknown>;
  try {
    document = parse(text, { maxDepth: MAX_DEPTH, integersAsBigInt: 'asNeeded' });
  } catch (error) {
    if (!(error instanceof TomlError)) throw error;
    // The rest of the message quotes nearby lines, passwords included. So the error is not kept as a cause either.
    const cause =
      invisibleAt(text, error) ?? error.message.split('\n', 1).join('').replace('Invalid TOML document: ', '');
    throw usage('bad-toml', `${fileName} is not valid TOML: line ${error.line}, column ${error.column}: ${cause}`);
  }
  // The parser's own limit does not count dotted keys.
  if (isDeeperThan(document, MAX_DEPTH)) {
    throw usage('bad-toml', `${fileName} has values nested more than ${MAX_DEPTH} levels deep`);
  }
  return document;
}

/** Text pasted from a web page or a chat can look right in an editor, so the parser's own words would not help. */
function invisibleAt(text: string, { line, column }: { line: number; column: number }): string | undefined {
  const character = text.split(/\r?\n/)[line - 1]?.[column - 1] ?? '';
  if (character === '\r') return 'the line ends with CR alone; save the file with LF or CRLF';
  if (!/(?! )[\p{Z}\p{Cf}]/u.test(character)) return undefined;
  const code = character.charCodeAt(0).toString(16).toUpperCase().padStart(4, '0');
  return `U+${code} is invisible or looks like a space; delete it, or type a plain space`;
}

function isDeeperThan(value: unknown, levels: number): boolean {
  if (typeof value !== 'object' || value === null) return false;
  return levels < 0 || Object.values(value).some((child) => isDeeperThan(child, levels - 1));
}
