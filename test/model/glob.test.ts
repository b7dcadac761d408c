import fc from 'fast-check';
import { expect, test } from 'vitest';
import { KeyFilter } from '../../src/model/glob.js';
import { startServer } from '../support/index.js';

const LETTERS = [...'abc-]^[\\*?\n'];
const patterns = fc.string({
  unit: fc.constantFrom(...LETTERS, '*', '*', '[', ']', 'a-c', '[^'),
  minLength: 1,
  maxLength: 7,
});
const bytes = fc.constantFrom(...LETTERS.map((letter) => letter.charCodeAt(0)), 0, 0xff);
const names = fc
  .sample(fc.array(bytes, { minLength: 1, maxLength: 4 }), { seed: 32, numRuns: 600 })
  .map((name) => Buffer.from(name));

test.each(['codis', 'redis'] as const)('a pattern takes the keys that KEYS gives on %s', async (kind) => {
  const client = (await startServer(kind)).client();
  await client.mset(...names.flatMap((name) => [name, '']));
  const hexOf = (keys: Buffer[]) => [...new Set(keys.map((key) => key.toString('hex')))].sort();
  let withMatches = 0;
  const property = fc.asyncProperty(patterns, async (pattern) => {
    // Redis 3.2 reads past the end of a class that is left open after a backslash.
    fc.pre(kind !== 'codis' || !/\[.*\\$/s.test(pattern));
    const filter = new KeyFilter([pattern]);
    const expected = hexOf(await client.keysBuffer(pattern));
    expect(hexOf(names.filter((name) => filter.matches(name)))).toEqual(expected);
    if (filter.matchesAll) expect(expected).toEqual(hexOf(names));
    withMatches += Number(expected.length > 0);
  });
  await fc.assert(property, { seed: 32, numRuns: 1500 });
  expect(withMatches).toBeGreaterThan(300);
});

test('a pattern is bytes, and any of several may match', () => {
  const filter = new KeyFilter(['订单:*', 'x???']);
  const found = ['订单:1', '订:1', 'x单', 'xab'].map((name) => filter.matches(Buffer.from(name)));
  expect(found).toEqual([true, false, true, false]);
});

test('it knows the patterns that leave no key out', () => {
  const matchesAll = (...globs: string[]) => new KeyFilter(globs).matchesAll;
  expect(['*', '**', '?*', '*?*', '*[^]'].filter((glob) => !matchesAll(glob))).toEqual([]);
  expect(['?', '??*', 'a*', '\\*', '[*]'].filter((glob) => matchesAll(glob))).toEqual([]);
  expect(matchesAll('a*', '*')).toBe(true);
  expect(matchesAll('a*', '[^a]*')).toBe(true);
});

// With backtracking, none of these would end within the age of the universe.
test.each(['a*'.repeat(100) + 'b', '*?'.repeat(100) + 'b', '[' + 'a-'.repeat(5000) + '\\', '[\\'.repeat(5000)])(
  'hostile pattern %# ends',
  (pattern) => expect(new KeyFilter([pattern]).matches(Buffer.alloc(10_000, 'a'))).toBe(false),
);
