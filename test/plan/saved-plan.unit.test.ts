import { expect, test } from 'vitest';
import { type Change, describeChange } from '../../src/model/change.js';
import { withOwner } from '../../src/model/moves.js';
import { slotRange } from '../../src/model/slots.js';
import { withGroup } from '../../src/model/topology.js';
import { remainingChanges, toSavedPlan } from '../../src/plan/replay.js';
import { formatSavedPlan, parseSavedPlan } from '../../src/plan/formats/saved-plan.js';
import { addServer, carryOut, differenceOf, group, topologyOf, withPending } from './topologies.js';

const before = topologyOf({ 1: '0-511', 2: '512-1023' });
const { changes } = await differenceOf(before, group(1) + group(3), true);
const plan = toSavedPlan(before, changes);
const text = formatSavedPlan(plan);

test('a plan reads back as it was saved, however it is spaced', () => {
  expect(parseSavedPlan(text.replaceAll('\n', '\r\n'), 'p')).toEqual(plan);
});

test('a rerun after any number of changes does the rest', () => {
  expect(changes).toHaveLength(6);
  for (let done = 0; done <= changes.length; done++) {
    expect(remainingChanges(carryOut(before, changes.slice(0, done)), plan)).toEqual(changes.slice(done));
  }
});

test('a rerun finishes a move that was only partly stored', () => {
  const ready = carryOut(before, changes.slice(0, 3));
  const partly = withPending(withOwner(ready, slotRange(512, 599), 3), slotRange(600, 699), 3);
  expect(remainingChanges(partly, plan).flatMap(describeChange)).toEqual([
    'move 100 slots (600-699) from group 2 to group 3',
    'move 324 slots (700-1023) from group 2 to group 3',
    'remove server r2:1 from group 2',
    'remove group 2',
  ]);
});

test('a rerun of the plan, or of its file, finishes a replica that was recorded and has not synced', async () => {
  const added = [addServer(1, 'r1b:1')];
  const killed = withGroup(carryOut(before, added), 1, (record) => ({
    ...record,
    servers: record.servers.map((member, index) => (index ? { ...member, action: { state: 'syncing' } } : member)),
  }));
  const sync = [{ kind: 'sync-server', group: 1, server: 'r1b:1', wait: true, force: false }];
  expect(remainingChanges(killed, toSavedPlan(before, added))).toEqual(sync);
  expect((await differenceOf(killed, group(1, '', ['r1:1', 'r1b:1']) + group(2))).changes).toEqual(sync);
});

test.each<Change>([
  { kind: 'add-group', group: 9 },
  addServer(1, 'r1b:1'),
  { kind: 'add-sentinel', address: 's:1' },
  { kind: 'set-drained', group: 1, drained: true },
  { kind: 'move-slots', moves: [{ source: 2, target: 1, slots: [600] }] },
])('$kind by someone else makes the plan stale at every step', (other) => {
  for (let done = 0; done <= changes.length; done++) {
    const topology = carryOut(before, [...changes.slice(0, done), other]);
    expect(() => remainingChanges(topology, plan)).toThrow('has changed since the plan was saved');
  }
});

test.each([
  [text.slice(0, 100), 'cut short'],
  ['{"slots": []}', 'not a saved plan'],
  [text.replace('"version": 1', '"version": 2'), 'version 2'],
  [text.replace('"force": false', '"force": true'), 'changes.1.force is wrong'],
  [text.replace('add-group', 'remove-product'), 'changes.0.kind is wrong'],
  [text.replace('512-1023', '512-1024'), 'changes.3.moves.0.slots is wrong'],
  [text.replace('512-1023', '513-1023'), 'edited after it was saved'],
])('a damaged plan is a usage error (%#)', (damaged, message) => {
  expect(() => parseSavedPlan(damaged, 'p')).toThrow(
    expect.objectContaining({ kind: 'usage', message: expect.stringContaining(message) }),
  );
});
