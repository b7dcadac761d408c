import { readFileSync } from 'node:fs';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { formatCodisJson, parseCodisJson } from '../../src/model/codis-json.js';
import { toGroup, toProxy, toSentinels, toSlot } from '../../src/model/records.js';

const recording = (name: string) => readFileSync(new URL(`../recordings/znodes/${name}.json`, import.meta.url), 'utf8');

function reverseKeys(value: any): unknown {
  if (Array.isArray(value)) return value.map(reverseKeys);
  if (typeof value !== 'object') return value;
  return Object.fromEntries(
    Object.entries(value)
      .reverse()
      .map(([key, child]) => [key, reverseKeys(child)]),
  );
}

test.each([
  ['slot-offline', toSlot],
  ['slot-migrating', toSlot],
  ['group-empty', toGroup],
  ['group-with-replica', toGroup],
  ['group-promoting-prepared', toGroup],
  ['proxy', toProxy],
  ['sentinel', toSentinels],
])('%s comes out as the bytes that Codis wrote, whatever the order of its fields', (name, check) => {
  expect(formatCodisJson(check(reverseKeys(parseCodisJson(recording(name)))))).toBe(recording(name));
});

test('absent, null and empty fields mean what they mean to Go', () => {
  expect(formatCodisJson(toGroup({ id: 1, servers: null, promoting: { index: 0, state: '' } }))).toBe(
    recording('group-empty'),
  );
  expect(formatCodisJson(toSlot({ action: { index: undefined, return_trip: false } }))).toBe(recording('slot-offline'));
  expect(toSentinels({ servers: [] })).toStrictEqual({ out_of_sync: false });
});

test('a fault is named by its field', () => {
  expect(() => toGroup({ id: 1, servers: [{ server: 'a:1' }, { server: 5 }] })).toThrow('servers[1].server must be');
  expect(() => toSlot(parseCodisJson('{"id":1.0}'))).toThrow('id must be a whole number');
  expect(() => toProxy({ token: '../x' })).toThrow('token must be');
  expect(() => toSlot([])).toThrow('must be an object');
});

test('any JSON value survives, with the escapes of Go', () => {
  const property = fc.property(fc.jsonValue({ stringUnit: 'binary', maxDepth: 5 }), (value) => {
    const text = formatCodisJson(parseCodisJson(JSON.stringify(value)));
    expect(JSON.stringify(JSON.parse(text))).toBe(JSON.stringify(value));
  });
  fc.assert(property, { seed: 1 });
  expect(formatCodisJson('<&>\b\\b\u2028')).toBe('"\\u003c\\u0026\\u003e\\u0008\\\\b\\u2028"');
});

test('any number survives digit for digit', () => {
  const number = fc.stringMatching(/^-?(0|[1-9][0-9]{0,24})(\.[0-9]{1,24})?([eE][+-]?[0-9]{1,3})?$/);
  fc.assert(
    fc.property(number, (digits) => formatCodisJson(parseCodisJson(digits)) === digits),
    { seed: 1 },
  );
});

test('deep nesting is refused, but not brackets in a string', () => {
  expect(() => parseCodisJson('['.repeat(100_000))).toThrow('nested more than 64');
  expect(parseCodisJson(`"\\"${'['.repeat(100)}"`)).toHaveLength(101);
});
