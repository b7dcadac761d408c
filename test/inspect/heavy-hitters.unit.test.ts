import fc from 'fast-check';
import { expect, test } from 'vitest';
import { HeavyHitters } from '../../src/inspect/hot-keys.js';

const CAPACITY = 20;
const stream = fc.array(fc.oneof(fc.nat(2), fc.nat(500)).map(String), { maxLength: 2000, size: 'max' });

test('keeps every frequent name, within its stated error and its capacity', () => {
  fc.assert(
    fc.property(stream, (names) => {
      const summary = new HeavyHitters(CAPACITY);
      const truth = new Map<string, number>();
      for (const name of names) {
        summary.add(name, 'GET');
        truth.set(name, (truth.get(name) ?? 0) + 1);
      }
      const kept = new Map(summary.top(Infinity));
      expect(kept.size).toBeLessThanOrEqual(CAPACITY);
      for (const [name, { hits, uncounted }] of kept) {
        expect(hits).toBeLessThanOrEqual(truth.get(name)!);
        expect(hits + uncounted).toBeGreaterThanOrEqual(truth.get(name)!);
      }
      expect([...truth].filter(([name, hits]) => hits > (2 * names.length) / CAPACITY && !kept.has(name))).toEqual([]);
    }),
    { seed: 7 },
  );
});
