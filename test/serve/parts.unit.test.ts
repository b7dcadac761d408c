import { expect, test } from 'vitest';
import { summarize } from '../../src/health/status.js';
import { withOwner } from '../../src/model/moves.js';
import { ALL_SLOTS } from '../../src/model/slots.js';
import { withJournal } from '../../src/model/topology.js';
import { AllowedHosts, parseNetwork } from '../../src/serve/allowed-hosts.js';
import { splitHint } from '../../src/serve/hints.js';
import { TrendLog } from '../../src/serve/trends.js';
import { RateLimit } from '../../src/serve/listener.js';
import { evenTopology, observed, PROXY } from '../health/observation.js';

const ORDERS: any = { coordinator: { kind: 'zookeeper', address: 'zk1:2181,zk2:2181' }, product: 'orders' };

test.each([
  ['codis-admin slot-migrate --resume, or --abort', ['codis-admin slot-migrate --resume']],
  ['codis-admin slot-init --slots 0-9,20 --group GID', ['codis-admin slot-init --slots 0-9,20 --group GID']],
  [
    'start it, then: codis-admin proxy add a:1; if gone: codis-admin proxy remove a:1 --force',
    ['codis-admin proxy add a:1', 'codis-admin proxy remove a:1 --force'],
  ],
  [
    `or: codis-admin server remove 'a; b'\\''s, c' --force, then wait`,
    [`codis-admin server remove 'a; b'\\''s, c' --force`],
  ],
  ['upgrade codis-admin', []],
])('the commands of the hint %s', (hint, commands) => {
  expect(
    splitHint(hint, ORDERS)
      .filter(({ isCommand }) => isCommand)
      .map(({ text }) => text),
  ).toEqual(commands.map((command) => `${command} --zookeeper zk1:2181,zk2:2181 --product orders`));
});

test('a command names its placeholders, and its coordinator without the password', () => {
  const coordinator = { kind: 'etcd', address: 'e1:2379', auth: 'root:s3cret' };
  expect(splitHint('codis-admin server add ADDR --group GID', { ...ORDERS, coordinator, auth: 's3cret' })).toEqual([
    {
      text: 'codis-admin server add ADDR --group GID --etcd e1:2379 --product orders',
      isCommand: true,
      placeholders: ['ADDR', 'GID'],
    },
  ]);
});

test('by default, loopback and the hosts of registered proxies are allowed; with --allow, only those networks', async () => {
  const registered = () => [{ admin_addr: '192.0.2.7:11080' }] as any;
  const allowedOf = (hosts: AllowedHosts) =>
    Promise.all(['127.0.0.1', '::1', '192.0.2.7', '::ffff:192.0.2.7', '192.0.2.8'].map((ip) => hosts.hasIp(ip)));
  expect(await allowedOf(new AllowedHosts([], registered, 1000))).toEqual([true, true, true, true, false]);
  const narrow = new AllowedHosts([parseNetwork('192.0.2.8/31')], registered, 1000);
  expect(await allowedOf(narrow)).toEqual([false, false, false, false, true]);
  expect(await narrow.hasAddress('not an address')).toBe(false);
});

test('a caller past its rate waits, and others do not', () => {
  const limit = new RateLimit(10, 3);
  expect([0, 0, 0, 0, 50, 100].map((nowMs) => limit.admits('a', nowMs))).toEqual([
    true,
    true,
    true,
    false,
    false,
    true,
  ]);
  expect(limit.admits('b', 100)).toBe(true);
});

test('the plots keep one hour, in order, even when the clock is set back', () => {
  const log = new TrendLog();
  for (let step = 0; step < 2000; step++) log.add(undefined, new Date(step * 5000));
  expect(Object.values(log.trends).map((column) => column.length)).toEqual(new Array(7).fill(720));
  log.add(undefined, new Date(9000_000));
  expect(log.trends.at.slice(-2)).toEqual([8995, 9000]);
  expect(log.trends.keys).toHaveLength(log.trends.at.length);
});

function reading(seconds: number, calls = 0, errors = 0, seen = observed(evenTopology(2))): any {
  const ops = { total: calls, fails: errors, redis: { errors }, cmd: [{ calls, usecs: calls * 250 }] };
  return { startedAtMs: seconds * 1000, seen, status: summarize(seen), proxies: new Map([['token', { ops }]]) };
}

function trendsOf(...readings: any[]) {
  const log = new TrendLog();
  for (const [step, each] of readings.entries()) log.add(each, new Date(step * 5000));
  return log.trends;
}

test('the plots take rates from the growth of counts, and a restarted proxy is no spike', () => {
  expect(trendsOf(reading(0, 100, 0), reading(5, 600, 10), reading(10, 3, 0))).toMatchObject({
    latency: [null, 0.25, null],
    errors: [null, 4, null],
  });
});

test('with a long interval, the rates last until the next observation', () => {
  const [first, second] = [reading(0, 100, 0), reading(30, 600, 30)];
  expect(trendsOf(first, first, second, second).errors).toEqual([null, null, 2, 2]);
});

test('a proxy that is held up is not plotted as idle', () => {
  const seen = observed(evenTopology(2));
  const heldUp = { proxy: PROXY, state: 'unreachable', cause: 'busy', error: '' } as const;
  const trends = trendsOf(reading(0), reading(5, 0, 0, { ...seen, proxies: [...seen.proxies, heldUp] }));
  expect(trends).toMatchObject({ commands: [100, null], clients: [3, null] });
});

test("a move's copies, and the keys of a group without slots, are not counted", () => {
  const drained = withOwner(evenTopology(2), ALL_SLOTS, 1);
  const copying = withJournal(evenTopology(2), { copies: [{ source: 1, target: 2, slots: [0] }] });
  const readings = [evenTopology(2), drained, copying].map((topology) => reading(0, 0, 0, observed(topology)));
  expect(trendsOf(...readings).keys).toEqual([3000, 1000, null]);
});
