import { crc32 } from 'node:zlib';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { formatSlots, parseSlot, parseSlots, slotOfKey, sortedSlots } from '../../src/model/slots.js';
import vectors from '../recordings/slot-vectors.json' with { type: 'json' };
import { check, expectUsageError, parsedOrRefused, spaces, textOf } from './properties.js';

const slot = fc.nat(1023);
const bytesWithout = (...banned: string[]) =>
  fc.uint8Array().map((bytes) => Buffer.from(bytes.filter((byte) => !banned.includes(String.fromCharCode(byte)))));

test('a key has the slot that codis-server gave it', () => {
  expect(vectors).toHaveLength(150);
  expect(vectors.map(({ key_hex }) => slotOfKey(Buffer.from(key_hex, 'hex')))).toEqual(vectors.map(({ slot }) => slot));
});

test("a key with no tag has the slot that zlib's checksum gives", () => {
  check(fc.property(bytesWithout('}'), (key) => slotOfKey(key) === crc32(key) % 1024));
});

test('only the first tag counts', () => {
  check(
    fc.property(bytesWithout('{'), bytesWithout('}'), bytesWithout(), (before, tag, after) => {
      expect(slotOfKey(Buffer.concat([before, Buffer.from('{'), tag, Buffer.from('}'), after]))).toBe(slotOfKey(tag));
    }),
  );
});

test('formatted slots read back the same', () => {
  check(
    fc.property(fc.array(slot, { minLength: 1, maxLength: 1500, size: 'max' }), (slots) => {
      expect(parseSlots(formatSlots(slots))).toEqual(sortedSlots(slots));
    }),
  );
});

test('ranges in any order, overlap and spacing give their union', () => {
  const range = fc.tuple(slot, slot).map((ends) => ends.sort((a, b) => a - b));
  check(
    fc.property(fc.array(range, { minLength: 1 }), spaces, (ranges, gap) => {
      const text = ranges.map(([from, to]) => ['', from, '-', to, ''].join(gap)).join(',');
      const union = [...Array(1024).keys()].filter((id) => ranges.some(([from, to]) => from <= id && id <= to));
      expect(parseSlots(text)).toEqual(union);
    }),
  );
});

test('any text gives real slots or a usage error', () => {
  check(
    fc.property(textOf('0', '1', '9', '-', ',', ' ', '.', 'e', 'x'), (text) => {
      const slots = parsedOrRefused(parseSlots, text) ?? [0];
      expect(slots.length > 0 && slots.every((id) => Number.isInteger(id) && id >= 0 && id < 1024)).toBe(true);
    }),
  );
});

test.each([
  '',
  '1024',
  '0-1024',
  '5-4',
  '-1',
  '1.5',
  '1e2',
  '0x10',
  '1,,2',
  '1--2',
  '1-2-3',
  '10²',
  '٣',
  '[0,9]',
  '0-',
])('%j is no slot', (text) => {
  expectUsageError(parseSlots, text);
  expectUsageError(parseSlot, text);
});

test.each([
  '0–9,20',
  '0-9，20',
  '0-9 20',
  '0-9,20,',
  '０－９、２０',
  '0 ~ 9; 20',
  '“0..9,\u00a020”',
  '0-9\r\n20\u200b',
  '000-009,020',
])('%j is read as meant', (text) => expect(formatSlots(parseSlots(text))).toBe('0-9,20'));

test('a comma that may group thousands is refused in a list, and read in one slot', () => {
  for (const text of ['0-1,023', '0-1，023', '0-1 023', '1,000-1,023', '0-2,048']) {
    expect(() => parseSlots(text)).toThrow('is ambiguous');
  }
  expect([parseSlots('1,100'), parseSlots('1,23'), parseSlot('1,023')]).toEqual([[1, 100], [1, 23], 1023]);
});
