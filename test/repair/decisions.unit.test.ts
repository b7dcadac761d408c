import { expect, test } from 'vitest';
import { SlotMemoryEstimator } from '../../src/keyspace/census.js';
import { withOwner } from '../../src/model/moves.js';
import { ALL_SLOTS, slotOfKey } from '../../src/model/slots.js';
import { emptyTopology, withJournal } from '../../src/model/topology.js';
import { type ProxyRoute, rebuildSlots } from '../../src/repair/rebuild/slots.js';

const EMPTY = emptyTopology('p');
const to = (group: number, more: Partial<ProxyRoute> = {}): ProxyRoute => ({ group, locked: false, ...more });

/** Evidence about slot 0. `keys` are those of groups 1, 2 and so on. */
function decide(routes: ProxyRoute[], keys: (number | undefined)[], stored = EMPTY) {
  const counts = keys.map((count, index) => [index + 1, count === undefined ? undefined : [count]] as const);
  return rebuildSlots(stored, { proxyRoutes: [routes], copiedSlots: [], keys: new Map(counts) });
}

test.each<[string, ProxyRoute[], number[], number, string | undefined]>([
  ['proxies that agree', [to(2), to(2)], [0, 5], 2, undefined],
  ['proxies over keys', [to(2)], [9, 0], 2, 'claimed-twice'],
  ['a switch over a lock', [to(1, { locked: true }), to(1, { locked: true }), to(2)], [9, 8], 2, 'proxies-disagree'],
  ['keys over votes', [to(1), to(1), to(2)], [0, 1], 2, 'proxies-disagree'],
  ['votes over more keys', [to(1), to(2), to(2)], [9, 1], 2, 'proxies-disagree'],
  ['a split over both of its ends', [to(1), to(2), to(2, { from: 1 })], [1, 1], 1, 'moving'],
  ['the source of a split that never opened', [to(1), to(2, { from: 1, locked: true })], [4, 0], 1, undefined],
  ['the only keys', [], [0, 3], 2, undefined],
  ['the most keys', [], [2, 3], 2, 'claimed-twice'],
])('a rebuild goes by %s', (_, routes, keys, owner, doubt) => {
  const { topology, decisions } = decide(routes, keys);
  expect(topology.slots[0].group_id).toBe(owner);
  expect(decisions.find(({ slots }) => slots === '0')?.doubt).toBe(doubt);
});

test('with no keys at all the slots are split evenly, and a silent group keeps its own', () => {
  expect(decide([], [0, 0]).decisions).toMatchObject([{ slots: '0-511' }, { slots: '512-1023' }]);
  expect(decide([], [3, undefined], withOwner(EMPTY, [0], 2)).topology.slots[0].group_id).toBe(2);
});

test('of two groups with as many keys of a slot, the one with the neighbouring slots gets it', () => {
  const keys = new Map([
    [1, [5, 0, 0, 1, 0]],
    [2, [0, 0, 4, 1, 4]],
  ]);
  expect(rebuildSlots(EMPTY, { proxyRoutes: [], copiedSlots: [], keys }).topology.slots[3].group_id).toBe(2);
});

test('a recorded copy stays only while it agrees with the proxies and has copies to deal with', () => {
  const stored = withJournal(withOwner(EMPTY, [0], 1), { copies: [{ source: 1, target: 2, slots: [0] }] });
  const copiesAfter = (claim: ProxyRoute, keys: number[]) =>
    decide([claim], keys, stored).topology.journal.copies.length;
  expect([copiesAfter(to(1), [5, 5]), copiesAfter(to(1), [5, 0]), copiesAfter(to(2), [5, 5])]).toEqual([1, 0, 0]);
});

test('a huge key in a sample stands only for itself', () => {
  const scales = new SlotMemoryEstimator(ALL_SLOTS, 0);
  const keys = Array.from({ length: 1000 }, (_, index) => Buffer.from(`{t}${index}`));
  const sizes = scales.choose(0, keys).map((key, index) => ({
    key,
    type: 'string',
    length: 1,
    bytes: index === 5 ? 1e7 : 100,
    ttlMs: null,
  }));
  scales.add(0, sizes);
  expect([scales.measured, scales.bytesOf(0, slotOfKey(keys[0]), 1000)]).toEqual([32, 1e7 + 999 * 100]);
  expect(scales.biggest[0].key).toEqual(keys[5]);
});
