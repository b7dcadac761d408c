import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import {
  formatBytes,
  formatDuration,
  formatNumber,
  parseBytes,
  parseDuration,
  parseWholeNumber,
} from '../../src/model/quantities.js';
import { check, expectUsageError, parsedOrRefused, spaces, textOf } from './properties.js';

const LONGEST_MS = 24 * 24 * 3_600_000;

describe('durations', () => {
  test('parts add up, in any case and spacing', () => {
    check(
      fc.property(fc.nat(99), fc.nat(99), fc.nat(99), fc.nat(999), spaces, fc.boolean(), (h, m, s, ms, gap, upper) => {
        const text = [h, 'h', m, 'm', s, 's', ms, 'ms'].join(gap);
        expect(parseDuration(upper ? text.toUpperCase() : text)).toBe(((h * 60 + m) * 60 + s) * 1000 + ms);
      }),
    );
  });

  test('a bare number is seconds', () => {
    check(fc.property(fc.nat(10_000_000), (ms) => parseDuration((ms / 1000).toFixed(3)) === ms));
  });

  test('a formatted one reads back within its rounding', () => {
    check(
      fc.property(fc.oneof(fc.nat(100_000), fc.nat(LONGEST_MS)), (ms) => {
        expect(Math.abs(parseDuration(formatDuration(ms)) - ms)).toBeLessThanOrEqual(ms * 0.05);
      }),
    );
  });

  test('any text gives what a timer can hold, or a usage error', () => {
    check(
      fc.property(textOf('1', '999', '.', 'h', 'm', 's', '-', ' ', 'e'), (text) => {
        const ms = parsedOrRefused(parseDuration, text) ?? 0;
        expect(Number.isInteger(ms) && ms >= 0 && ms <= LONGEST_MS).toBe(true);
      }),
    );
  });

  test.each(['', 's', '-1s', '1y', '1.2.3', '1m30', '1e3', '577h', '1 5s', '1,5s', '1,500s'])('%j is refused', (text) =>
    expectUsageError(parseDuration, text),
  );
});

test.each([
  ['5 min', 300_000],
  ['2 Hours 30 mins', 9_000_000],
  ['.5s', 500],
  ['５分钟', 300_000],
  ['1。5s', 1500],
  ['1,500ms', 1500],
  ['7d', 604_800_000],
  ['400us', 1],
])('the duration %j is %d ms', (text, milliseconds) => expect(parseDuration(text)).toBe(milliseconds));

test('digits may be grouped by thousands, but not with a point', () => {
  const parse = (text: string) => parsedOrRefused((each) => parseWholeNumber(each, 'it', 0), text);
  for (const text of ['10,000', '10 000', '10_000', '１０，０００', '+10000']) expect(parse(text)).toBe(10_000);
  for (const text of ['10.000', '1,00', '1,0000', '1,000 000', '0,100', '1e4']) expect(parse(text)).toBeUndefined();
});

describe('sizes', () => {
  test('units are powers of 1024, in any case and spacing', () => {
    check(
      fc.property(fc.nat(4096), fc.nat(4), spaces, fc.constantFrom('', 'b', 'B'), (amount, power, gap, suffix) => {
        expect(parseBytes(['', amount, ['', 'k', 'M', 'g', 'T'][power] + suffix, ''].join(gap))).toBe(
          amount * 1024 ** power,
        );
      }),
    );
  });

  test('a formatted one reads back within its rounding', () => {
    check(
      fc.property(fc.oneof(fc.nat(5000), fc.nat(), fc.nat(2 ** 50)), (bytes) => {
        expect(Math.abs(parseBytes(formatBytes(bytes)) - bytes)).toBeLessThanOrEqual(bytes * 0.05);
      }),
    );
  });

  test('any text gives an exact number of bytes, or a usage error', () => {
    check(
      fc.property(textOf('1', '999999', '.', 'k', 't', 'b', '-', ' '), (text) => {
        const bytes = parsedOrRefused(parseBytes, text) ?? 0;
        expect(Number.isSafeInteger(bytes) && bytes >= 0).toBe(true);
      }),
    );
  });

  test.each(['', 'mb', '-1', '1eb', '1,5mb', '1e3', '9999999tb'])('%j is refused', (text) =>
    expectUsageError(parseBytes, text),
  );
});

test('a whole number is taken exactly when it is in range', () => {
  check(
    fc.property(fc.integer({ min: -5, max: 25 }), (value) => {
      const parsed = parsedOrRefused((text) => parseWholeNumber(text, 'it', 1, 20), String(value));
      expect(parsed).toBe(value >= 1 && value <= 20 ? value : undefined);
    }),
  );
});

test('numbers are grouped by thousands', () => {
  check(fc.property(fc.maxSafeNat(), (value) => formatNumber(value) === value.toLocaleString('en-US')));
});
