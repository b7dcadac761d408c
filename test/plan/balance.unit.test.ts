import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { describeChange } from '../../src/model/change.js';
import { sum } from '../../src/model/quantities.js';
import { ALL_SLOTS, slotRange } from '../../src/model/slots.js';
import { balanceLoad, findHeavySlot } from '../../src/plan/balance.js';
import { balanceSlots } from '../../src/plan/balance.js';
import { countSlots, type Layout, layoutOf } from '../../src/plan/layout.js';
import { planDrain, planRebalance } from '../../src/plan/slot-requests.js';
import { carryOut, topologyOf, withPending } from './topologies.js';

const SEEDED = { seed: 7, numRuns: 60 };
const even = (groups: number) => ALL_SLOTS.map((slot) => 1 + Math.floor((slot * groups) / 1024));
const equalWeights = (groups: number) => new Map(Array.from({ length: groups }, (_, index) => [index + 1, 1]));
const moved = (a: Layout, b: Layout) => ALL_SLOTS.filter((slot) => a[slot] !== b[slot]).length;
const loadOf = (layout: Layout, loads: number[], id: number) => sum(loads.filter((_, slot) => layout[slot] === id));
const perSlot = (value: fc.Arbitrary<number>) => fc.array(value, { minLength: 1024, maxLength: 1024 });

const clusters = fc
  .oneof(fc.integer({ min: 1, max: 8 }), fc.integer({ min: 9, max: 1024 }), fc.constantFrom(201, 1024))
  .chain((groups) =>
    fc.record({
      layout: fc.oneof(perSlot(fc.nat(groups)), fc.integer({ min: 1, max: groups }).map(even)),
      weights: fc
        .array(fc.constantFrom(0, 0.5, 1, 1, 1, 2, 7), { minLength: groups, maxLength: groups })
        .filter((all) => all.some((weight) => weight > 0))
        .map((all) => new Map(all.map((weight, index) => [index + 1, weight]))),
    }),
  );

describe('by slots', () => {
  test('every slot is placed, each group is within one slot of its share, and a second plan is empty', () => {
    const property = fc.property(clusters, ({ layout, weights }) => {
      const after = balanceSlots(layout, ALL_SLOTS, weights);
      const counts = countSlots(after);
      const total = sum(weights.values());
      expect(sum([...weights.keys()].map((id) => counts.get(id) ?? 0))).toBe(1024);
      expect([...weights].filter(([id, w]) => Math.abs((counts.get(id) ?? 0) - (1024 * w) / total) >= 1)).toEqual([]);
      expect([...weights].filter(([id, weight]) => weight === 0 && counts.has(id))).toEqual([]);
      expect(balanceSlots(after, ALL_SLOTS, weights)).toEqual(after);
      expect(balanceSlots(layout, ALL_SLOTS, new Map([...weights].reverse()))).toEqual(after);
    });
    fc.assert(property, SEEDED);
  });

  test('no way of rounding the shares moves fewer slots', () => {
    const weightLists = fc.array(fc.integer({ min: 1, max: 9 }), { minLength: 6, maxLength: 6 });
    const property = fc.property(perSlot(fc.nat(6)), weightLists, (layout, list) => {
      const held = countSlots(layout);
      const costs = Array.from({ length: 64 }, (_, bits) =>
        list.map((weight, index) => ((bits >> index) & 1 ? Math.ceil : Math.floor)((1024 * weight) / sum(list))),
      )
        .filter((quotas) => sum(quotas) === 1024)
        .map((quotas) => sum(quotas.map((quota, index) => Math.max(0, quota - (held.get(index + 1) ?? 0)))));
      const weights = new Map(list.map((weight, index) => [index + 1, weight]));
      expect(moved(layout, balanceSlots(layout, ALL_SLOTS, weights))).toBe(Math.min(...costs));
    });
    fc.assert(property, SEEDED);
  });

  test('24 groups grow to 72, and only the new ones receive slots', () => {
    const after = balanceSlots(even(24), ALL_SLOTS, equalWeights(72));
    expect(new Set(countSlots(after).values())).toEqual(new Set([14, 15]));
    expect(moved(even(24), after)).toBe(48 * 14);
  });

  test('a new group gets one range', () => {
    const { changes } = planRebalance(topologyOf({ 1: '0-511', 2: '512-1023', 3: '' }), new Map());
    expect(changes.flatMap(describeChange)).toEqual([
      'move 170 slots (342-511) from group 1 to group 3',
      'move 171 slots (512-682) from group 2 to group 3',
    ]);
  });

  test('an interrupted run is finished, and nothing is added to it', () => {
    const interrupted = withPending(topologyOf({ 1: '0-1023', 2: '' }), slotRange(0, 511), 2);
    expect(planRebalance(interrupted, new Map()).changes.flatMap(describeChange)).toEqual([
      'move 512 slots (0-511) from group 1 to group 2',
    ]);
  });

  test('slots with no group are assigned, and a group with no server gets none', () => {
    const topology = carryOut(topologyOf({ 1: '', 2: '' }), [{ kind: 'add-group', group: 3 }]);
    expect(planRebalance(topology, new Map()).changes.flatMap(describeChange)).toEqual([
      'assign 512 slots (0-511) to group 1',
      'assign 512 slots (512-1023) to group 2',
    ]);
    expect(() => planRebalance(topology, new Map([[3, 1]]))).toThrow('group 3 has no server');
  });
});

describe('drain', () => {
  const three = topologyOf({ 1: '0-299', 2: '300-699', 3: '700-1023' });

  test('empties a group into its neighbours, which a rebalance then leaves alone until it has a weight', () => {
    const changes = planDrain(three, [2]);
    expect(changes.flatMap(describeChange)).toEqual([
      'mark group 2 as drained',
      'move 212 slots (300-511) from group 2 to group 1',
      'move 188 slots (512-699) from group 2 to group 3',
    ]);
    const drained = carryOut(three, changes);
    expect(planDrain(drained, [2])).toEqual([]);
    expect(planRebalance(drained, new Map()).changes).toEqual([]);
    const refilled = carryOut(drained, planRebalance(drained, new Map([[2, 1]])).changes);
    expect(countSlots(layoutOf(refilled)).get(2)).toBe(341);
    expect(refilled.journal.drained).toEqual([]);
  });

  test('moves all the slots of the drained groups, and no other', () => {
    const empty = topologyOf({ 1: '', 2: '', 3: '', 4: '', 5: '' });
    const property = fc.property(perSlot(fc.nat(5)), fc.subarray([1, 2, 3, 4], { minLength: 1 }), (layout, ids) => {
      const topology = { ...empty, slots: layout.map((group_id, id) => ({ id, group_id, action: {} })) };
      const after = layoutOf(carryOut(topology, planDrain(topology, ids)));
      expect(after.filter((owner) => ids.includes(owner))).toEqual([]);
      expect(moved(layout, after)).toBe(layout.filter((owner) => ids.includes(owner)).length);
    });
    fc.assert(property, SEEDED);
  });

  test('refuses to drain every group', () => {
    expect(() => planDrain(three, [1, 2, 3])).toThrow('no other group can take the slots');
  });
});

describe('by load', () => {
  const goalOf = (loads: number[], groups: number) => ({ loads, weights: equalWeights(groups), threshold: 0.05 });

  test('weight 0 gives 0, the fullest group never gets fuller, and a second plan is empty', () => {
    const loadLists = fc.oneof(perSlot(fc.nat(1000)), perSlot(fc.nat(20).map((n) => (n < 15 ? 0 : 4 ** n))));
    const property = fc.property(clusters, loadLists, ({ layout, weights }, loads) => {
      const goal = { loads, weights, threshold: 0.05 };
      const after = balanceLoad(layout, ALL_SLOTS, goal);
      expect(after.filter((owner) => !weights.get(owner))).toEqual([]);
      expect(balanceLoad(after, ALL_SLOTS, goal)).toEqual(after);
      const peak = (of: Layout) => Math.max(...[...new Set(of)].map((id) => loadOf(of, loads, id) / weights.get(id)!));
      if (layout.every((owner) => weights.get(owner))) expect(peak(after)).toBeLessThanOrEqual(peak(layout));
    });
    fc.assert(property, { ...SEEDED, numRuns: 30 });
  });

  test('light slots always end within the threshold', () => {
    const property = fc.property(fc.integer({ min: 2, max: 8 }), perSlot(fc.nat(100)), (groups, loads) => {
      const after = balanceLoad(even(1), ALL_SLOTS, goalOf(loads, groups));
      const errors = [...equalWeights(groups).keys()].map((id) => (loadOf(after, loads, id) * groups) / sum(loads) - 1);
      expect(Math.max(...errors.map(Math.abs))).toBeLessThanOrEqual(0.05);
    });
    fc.assert(property, { ...SEEDED, numRuns: 20 });
  });

  test('moves one heavy slot sooner than many light ones', () => {
    const loads = ALL_SLOTS.map((slot) => (slot < 2 ? 300 : 1));
    expect(moved(even(2), balanceLoad(even(2), ALL_SLOTS, goalOf(loads, 2)))).toBe(1);
  });

  test('moves nothing within the threshold, or when there is no data', () => {
    for (const loads of [ALL_SLOTS.map((slot) => (slot < 512 ? 104 : 96)), ALL_SLOTS.map(() => 0)]) {
      expect(balanceLoad(even(2), ALL_SLOTS, goalOf(loads, 2))).toEqual(even(2));
      expect(findHeavySlot(even(2), goalOf(loads, 2))).toBeUndefined();
    }
  });

  test('keeps ranges whole when the slots are alike', () => {
    const loads = ALL_SLOTS.map((slot) => 1000 + ((slot * 37) % 21));
    expect(balanceLoad(even(1), ALL_SLOTS, goalOf(loads, 2))).toEqual(even(2));
  });

  test('names a slot that is too heavy, evens out the rest, and does not chase later writes', () => {
    const loads = ALL_SLOTS.map((slot) => (slot === 7 ? 50_000 : slot % 2 ? 20 : 0));
    const after = balanceLoad(even(3), ALL_SLOTS, goalOf(loads, 3));
    expect(findHeavySlot(after, goalOf(loads, 3))).toMatchObject({ slot: 7, load: 50_000, group: 1 });
    expect(loadOf(after, loads, 1)).toBe(50_000);
    expect(Math.abs(loadOf(after, loads, 2) - loadOf(after, loads, 3))).toBeLessThan(500);
    const later = loads.map((load, slot) => load + (slot % 10 === 0 ? 1 : 0));
    expect(balanceLoad(after, ALL_SLOTS, goalOf(later, 3))).toEqual(after);
  });
});
