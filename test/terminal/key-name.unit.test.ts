import fc from 'fast-check';
import { expect, test } from 'vitest';
import { keyFields, quoteKey } from '../../src/model/keys.js';
import { printable } from '../../src/terminal/printable.js';
import { check, textOf } from '../model/properties.js';

const key = fc
  .oneof(fc.uint8Array(), textOf('"', '\\', 'x41', ' ', '\n', 'é', '\u202e'))
  .map((source) => Buffer.from(source));

function unquote(shown: string): Buffer {
  const bytes = Buffer.from(shown).toString('latin1');
  if (!bytes.startsWith('"')) return Buffer.from(shown);
  const unescape = (_, hex, plain) => plain ?? String.fromCharCode(parseInt(hex, 16));
  return Buffer.from(bytes.slice(1, -1).replace(/\\(?:x(..)|(.))/g, unescape), 'latin1');
}

test('a shown key is safe on a terminal, and gives its bytes back', () => {
  check(
    fc.property(key, (bytes) => {
      expect(printable(quoteKey(bytes))).toBe(quoteKey(bytes));
      expect(unquote(quoteKey(bytes))).toEqual(bytes);
      expect(Buffer.from(keyFields(bytes).keyHex, 'hex')).toEqual(bytes);
    }),
  );
});

test.each([
  ['user:{42}', 'user:{42}'],
  ['订单', '订单'],
  ['', '""'],
  ['a b', '"a b"'],
  ['a\u00a0', '"a\\xc2\\xa0"'],
  ['\\x41', '"\\\\x41"'],
])('%j is shown as %s', (name, shown) => expect(quoteKey(Buffer.from(name))).toBe(shown));
