import { stripVTControlCharacters } from 'node:util';
import { Chalk } from 'chalk';
import { expect, test } from 'vitest';
import { withOwner } from '../../src/model/moves.js';
import type { Observation } from '../../src/model/observation.js';
import { slotRange } from '../../src/model/slots.js';
import { withGroup, withSlots } from '../../src/model/topology.js';
import { summarize } from '../../src/health/status.js';
import { statusView } from '../../src/terminal/status.js';
import { evenTopology, masterName, observed, replicaName } from '../health/observation.js';

function show(seen: Observation, { width = 80, height = Infinity, level = 0 as 0 | 1 } = {}): string {
  return statusView({ style: new Chalk({ level }), width }, summarize(seen), height);
}

const mapOf = (text: string) => [...text.matchAll(/^ {1,3}\d+ (\S{64,})$/gm)].map(([, row]) => row).join('');
const widest = (text: string) => Math.max(...text.split('\n').map((line) => line.length));
const renamed = (server: string) =>
  withGroup(evenTopology(2), 1, (group) => ({ ...group, servers: [{ ...group.servers[0]!, server }] }));

test.each([1, 4, 30, 200].flatMap((groups) => [80, 140].map((width) => [groups, width])))(
  '%i groups fit %i columns, and each is a run of its own on a map with no colour',
  (groups, width) => {
    const seen = observed(evenTopology(groups), { servers: { [masterName(1)]: 'unreachable' } });
    const text = show(seen, { width });
    expect(widest(text)).toBeLessThanOrEqual(width);
    expect(mapOf(text).match(/(.)\1*/g)).toHaveLength(groups);
    expect(text).toContain(replicaName(groups));
    expect(stripVTControlCharacters(show(seen, { width, level: 1 })).replace(/ +$/gm, '')).toBe(text);
  },
);

test('the map marks even a single slot that is moving, queued, unassigned or alone in its group', () => {
  let topology = withOwner(withOwner(evenTopology(3), slotRange(600, 1023), 2), [901], 3);
  topology = withOwner(topology, [1022], 0);
  topology = withSlots(topology, [1], (slot) => ({ ...slot, action: { state: 'migrating', target_id: 2 } }));
  topology = withSlots(topology, [9], (slot) => ({ ...slot, action: { state: 'pending', target_id: 2 } }));
  const text = show(observed(topology));
  expect(new Set(mapOf(text))).toEqual(new Set('123>~.'));
  expect(text).toMatch(/1 > 2 +2 +1,9 +1 migrating, 1 pending/);
});

test('in a window, sound groups give way to the one in trouble', () => {
  const text = show(observed(evenTopology(200), { servers: { [masterName(150)]: 'unreachable' } }), { height: 23 });
  expect(text.split('\n').length).toBeLessThanOrEqual(23);
  expect(text).toMatch(/^150 .*DEAD/m);
  expect(text).toMatch(/and \d+ more groups[^]*LOCK/);
});

test('bars show skew, and a replica shows its lag', () => {
  const text = show(observed(evenTopology(2), { servers: { [masterName(1)]: { keys: 4e6 } } }));
  expect(text).toMatch(/4\.0M ███ /);
  expect(text).toMatch(/2\.0k ▏ /);
  expect(text).toContain('link up, lag 1000 B');
});

test('a long name keeps its port, and a control character is escaped', () => {
  const long = show(observed(renamed(`${'very-long-'.repeat(9)}name.example:6380`)));
  expect(widest(long)).toBeLessThanOrEqual(80);
  expect(long).toContain('…:6380');
  expect(show(observed(renamed('a\x1b[2J:1'), { servers: { 'a\x1b[2J:1': 'unreachable' } }))).not.toContain('\x1b');
});
