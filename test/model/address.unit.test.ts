import fc from 'fast-check';
import { expect, test } from 'vitest';
import { formatAddress, normalizeAddress, parseAddress, parseAddressList } from '../../src/model/address.js';
import { check, expectUsageError, parsedOrRefused, spaces, textOf } from './properties.js';

const address = fc.record(
  { host: fc.oneof(fc.domain(), fc.ipV4(), fc.ipV6()), port: fc.integer({ min: 1, max: 65535 }) },
  { noNullPrototype: true },
);

test('a name, IPv4 or IPv6 address reads back the same', () => {
  check(
    fc.property(
      address,
      spaces,
      (each, gap) => void expect(parseAddress(gap + formatAddress(each) + gap)).toEqual(each),
    ),
  );
});

test('a list takes spaces around its commas', () => {
  check(
    fc.property(fc.array(address, { minLength: 1, maxLength: 5 }), spaces, (list, gap) => {
      expect(parseAddressList(list.map(formatAddress).join(`${gap},${gap}`))).toEqual(list);
    }),
  );
});

test('the default port stands in only for a missing one', () => {
  expect(parseAddressList('zk1, [::1], zk2:7', 2181).map(formatAddress)).toEqual(['zk1:2181', '[::1]:2181', 'zk2:7']);
});

test('any text gives an address that can be stored, or a usage error', () => {
  check(
    fc.property(textOf('a', '1', '65536', ':', ':80', '[', ']', '[::1]', '.', ' ', '/'), (text) => {
      const parsed = parsedOrRefused(parseAddress, text);
      if (parsed !== undefined) expect(parseAddress(formatAddress(parsed))).toEqual(parsed);
    }),
  );
});

test.each([
  '',
  'host',
  'host:',
  ':80',
  'host:0',
  'host:65536',
  '::1:80',
  '[host]:80',
  'a b:80',
  'https://a:80',
  'rediss://a:80',
  'redis://a:80/3',
  'http://a',
  '-a:80',
])('%j is no address', (text) => expectUsageError(parseAddress, text));

test.each([
  'redis://r1:6379/',
  'REDIS://r1',
  'redis://r1:6379/0',
  'http://r1:6379/',
  'r1：6379',
  'r1: 6379',
  '“r1:6379”',
])('%j is read as meant', (text) => expect(normalizeAddress(text)).toBe('r1:6379'));

test.each(['a:1，b:2', 'a:1; b:2;', 'a:1 b:2', 'a:1\nb:2'])('%j is a list', (text) =>
  expect(parseAddressList(text, 9).map(formatAddress)).toEqual(['a:1', 'b:2']),
);

test.each(['010.0.0.1:80', '10.0.1:80', '10.0.0.256:80'])('%j is not handed to a resolver', (text) =>
  expectUsageError(normalizeAddress, text),
);
