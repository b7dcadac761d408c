import { expect, test } from 'vitest';
import { AllowedHosts, parseNetwork } from '../../src/serve/allowed.js';
import { splitHint } from '../../src/serve/page/hints.js';
import { TrendLog } from '../../src/serve/page/trends.js';
import { RateLimit } from '../../src/serve/rate-limit.js';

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
    splitHint(hint)
      .filter(({ isCommand }) => isCommand)
      .map(({ text }) => text),
  ).toEqual(commands);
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

test('the plots take rates from the growth of counts, and a restarted proxy is no spike', () => {
  const reading = (seconds: number, calls: number, fails: number): any => ({
    begunAtMs: seconds * 1000,
    status: { groups: [], proxies: [] },
    proxies: new Map([['token', { ops: { total: calls, fails, cmd: [{ calls, usecs: calls * 250 }] } }]]),
  });
  const log = new TrendLog();
  for (const [seconds, calls, fails] of [
    [0, 100, 0],
    [5, 600, 10],
    [10, 3, 0],
  ]) {
    log.add(reading(seconds!, calls!, fails!), new Date(seconds! * 1000));
  }
  expect(log.trends).toMatchObject({ latency: [null, 0.25, null], errors: [null, 2, null] });
});
