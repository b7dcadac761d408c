import { describe, expect, test } from 'vitest';
import { findContradiction, type KeysBySlot } from '../../src/model/key-placement.js';
import { ALL_SLOTS, slotOfKey } from '../../src/model/slots.js';

type Placement = (slot: number) => number;

const evenly = (groups: number) => (slot: number) => Math.floor((slot * groups) / 1024);
const slotsOf = (prefix: string, count: number) =>
  Array.from({ length: count }, (_, index) => slotOfKey(Buffer.from(`${prefix}:${index}`)));

/** Each key is given as its slot, and the server that has it. */
function judge(routed: Placement, groups: number, keys: readonly (readonly [number, number])[], silent: string[] = []) {
  const counts = Array.from({ length: groups }, () => ALL_SLOTS.map(() => 0));
  for (const [slot, server] of keys) if (server < groups) counts[server]![slot]!++;
  return findContradiction(
    ALL_SLOTS.map((id) => ({ id, backend_addr: `s${routed(id)}` })),
    new Map(counts.map((seen, server) => [`s${server}`, { seen, keys: seen }])),
    silent,
  );
}

const placed = (count: number, at: Placement) => slotsOf('key', count).map((slot) => [slot, at(slot)] as const);

/** A script's second key lives with its first. */
function scripted(count: number, at: Placement, seed = 0) {
  const seconds = slotsOf(`balance${seed}`, count);
  return slotsOf(`payments${seed}`, count).flatMap((slot, index) => [
    [slot, at(slot)] as const,
    [seconds[index]!, at(slot)] as const,
  ]);
}

describe('routes are contradicted', () => {
  test.each<[string, number, Placement]>([
    ['half the slots', 4000, evenly(2)],
    ['half the slots of a tiny product', 60, evenly(2)],
    ['every slot', 4000, () => 1],
    ['five slots', 4000, (slot) => Number(slot >= 100 && slot < 105)],
    ['one slot', 50_000, (slot) => Number(slot === 7)],
    ['scattered slots with few keys', 4000, (slot) => Number(slot % 100 === 0)],
  ])('after a move of %s', (_, count, actual) => {
    expect(judge(() => 0, 2, placed(count, actual))).toMatchObject({ owner: 's0', holder: 's1' });
  });

  test('after a move between two of 100 groups', () => {
    const actual: Placement = (slot) => (slot >= 512 && slot < 515 ? 7 : evenly(100)(slot));
    expect(judge(evenly(100), 100, placed(20_000, actual))).toEqual({
      owner: 's50',
      holder: 's7',
      slots: [512, 513, 514],
    });
  });

  test('among strays', () => {
    const keys = [...placed(20_000, evenly(2)), ...scripted(2000, evenly(2))];
    expect(judge(() => 0, 2, keys)).toMatchObject({ owner: 's0', holder: 's1' });
  });

  test('by a gap, when the metadata is older than the group that has the keys', () => {
    const found = judge(() => 0, 1, placed(4000, evenly(2)));
    expect(found).toEqual({ owner: 's0', slots: expect.arrayContaining(ALL_SLOTS.slice(512)) });
  });
});

describe('with a silent master', () => {
  test.each<[string, Placement, Placement, object]>([
    ['its slots are on another', evenly(3), (slot) => evenly(3)(slot) % 2, { owner: 's2', holder: 's0' }],
    ['a few slots have gone to it', evenly(3), (slot) => (slot < 10 ? 2 : evenly(3)(slot)), { owner: 's0' }],
    ['a whole group has gone to it', evenly(2), (slot) => 2 * evenly(2)(slot), { owner: 's1' }],
  ])('the others show that %s', (_, routed, actual, found) => {
    expect(judge(routed, 2, placed(8000, actual))).toBeUndefined();
    expect(judge(routed, 2, placed(8000, actual), ['s2'])).toMatchObject(found);
  });

  test('strays and numbered keys contradict nothing', () => {
    for (const count of [10, 100, 300, 1000, 2000, 3000, 5000]) {
      for (let seed = 0; seed < 10; seed++) {
        const numbered = slotsOf(`user${'x'.repeat(seed)}`, count).map((slot) => [slot, evenly(3)(slot)] as const);
        for (const keys of [numbered, [...numbered, ...scripted(count / 10, evenly(3), seed)]])
          expect(judge(evenly(3), 2, keys, ['s2']), `${count} keys, seed ${seed}`).toBeUndefined();
      }
    }
  });
});

describe('routes are not contradicted', () => {
  test.each([2, 3, 10, 100])('by the strays of scripts, on %i groups', (groups) => {
    for (const count of [1, 10, 30, 60, 100, 200, 500, 2000]) {
      for (let seed = 0; seed < 5; seed++)
        expect(judge(evenly(groups), groups, scripted(count, evenly(groups), seed))).toBeUndefined();
    }
  });

  test('by the gaps that numbered keys leave', () => {
    for (const count of [200, 300, 1000]) {
      for (let suffix = ''; suffix.length < 20; suffix += 'x') {
        const names = Array.from({ length: count }, (_, index) => `user:${`${index}`.padStart(6, '0')}${suffix}`);
        expect(
          judge(
            () => 0,
            1,
            names.map((name) => [slotOfKey(Buffer.from(name)), 0]),
          ),
        ).toBeUndefined();
      }
    }
  });

  test('by copies', () => {
    expect(judge(() => 0, 2, [...placed(4000, () => 0), ...placed(4000, () => 1)])).toBeUndefined();
  });

  test('by a server that has come back empty, and has taken a few writes since', () => {
    const survivors = placed(4000, evenly(2)).filter(([, server]) => server === 0);
    expect(judge(evenly(2), 2, survivors)).toBeUndefined();
    expect(judge(evenly(2), 2, [...survivors, ...placed(6, evenly(2))])).toBeUndefined();
  });

  test('by one stray in a sample, which stands for many keys', () => {
    const sample = (slots: (slot: number) => boolean): KeysBySlot => {
      const seen = ALL_SLOTS.map((slot) => Number(slots(slot)));
      return { seen, keys: seen.map((count) => count * 10_000) };
    };
    const servers = new Map([
      ['s0', sample((slot) => slot !== 7)],
      ['s1', sample((slot) => slot === 7)],
    ]);
    const routes = ALL_SLOTS.map((id) => ({ id, backend_addr: 's0' }));
    expect(findContradiction(routes, servers)).toBeUndefined();
  });
});
