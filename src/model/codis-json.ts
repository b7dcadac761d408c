/** JSON as Codis reads and writes it. */
import { LosslessNumber, parse, stringify } from 'lossless-json';

const MAX_DEPTH = 64;

/** Go escapes these, and JavaScript does not. Other escapes match too, so that `\\b` is not taken for `\b`. */
const ESCAPED_BY_GO = /\\.|[<>&\u2028\u2029]/g;
const GO_ESCAPES: Readonly<Record<string, string>> = {
  '<': '\\u003c',
  '>': '\\u003e',
  '&': '\\u0026',
  '\u2028': '\\u2028',
  '\u2029': '\\u2029',
  '\\b': '\\u0008',
  '\\f': '\\u000c',
};

/**
 * A number that JavaScript would not write back digit for digit, such as a 64-bit offset, becomes a `LosslessNumber`.
 * Throws a plain error that gives the cause.
 */
export function parseCodisJson(text: string): unknown {
  checkDepth(text);
  return parse(text, null, {
    parseNumber: (digits) => (String(Number(digits)) === digits ? Number(digits) : new LosslessNumber(digits)),
    onDuplicateKey: ({ newValue }) => newValue,
  });
}

/** Four spaces of indent, Go's escapes and no final newline. */
export function formatCodisJson(value: unknown): string {
  return (stringify(value, undefined, 4) ?? 'null').replace(ESCAPED_BY_GO, (found) => GO_ESCAPES[found] ?? found);
}

export function isJsonObject(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && Object.getPrototypeOf(value) === Object.prototype;
}

/** The parser recurses, so deep input would end in a stack overflow. */
function checkDepth(text: string): void {
  let depth = 0;
  let quoted = false;
  for (let index = 0; index < text.length; index++) {
    const character = text[index];
    if (character === '"') quoted = !quoted;
    else if (quoted) index += character === '\\' ? 1 : 0;
    else if (character === '}' || character === ']') depth--;
    else if ((character === '{' || character === '[') && ++depth > MAX_DEPTH) {
      throw new Error(`values are nested more than ${MAX_DEPTH} levels deep`);
    }
  }
}
