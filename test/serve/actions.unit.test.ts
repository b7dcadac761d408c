import { expect, test, vi } from 'vitest';
import { RUN_NAMES, type RunKind } from '../../src/model/run.js';
import { lineOf, moveActions, reasonWords } from '../../src/serve/action-lines.js';
import { parseNetwork } from '../../src/serve/allowed-hosts.js';
import { splitHint } from '../../src/serve/hints.js';
import { parseToken, SignIn } from '../../src/serve/sign-in.js';

const TOKEN = 'correct-horse-battery-staple';
const newSignIn = () => new SignIn(TOKEN, [parseNetwork('192.0.2.1')], { note() {}, warn() {} });
const request = (remoteAddress: string, headers: object): any => ({ socket: { remoteAddress }, headers });

test.each([
  ['a line ending', Buffer.from(`${TOKEN}\r\n`)],
  ['a BOM', Buffer.from(`\ufeff${TOKEN}\n`)],
  ['UTF-16', Buffer.from(`\ufeff${TOKEN}\r\n`, 'utf16le')],
])('reads a token file with %s', (_, bytes) => expect(parseToken(bytes)).toBe(TOKEN));

test.each(['', 'fifteen-letters', `${TOKEN}\n${TOKEN}`])('refuses the token %j', (text) =>
  expect(() => parseToken(Buffer.from(text))).toThrow(/shorter than 16|one line/),
);

const HTTPS = { host: 'codis.example', 'x-forwarded-proto': 'https', 'x-forwarded-for': '203.0.113.5, 198.51.100.7' };

test.each([
  ['127.0.0.1', { host: 'localhost:18080' }, '127.0.0.1'],
  ['::1', { host: '[::1]:18080' }, '::1'],
  ['::ffff:192.0.2.1', HTTPS, '198.51.100.7'],
])('takes a token from %s with %j', (peer, headers, client) =>
  expect(newSignIn().requireSecure(request(peer, headers))).toBe(client),
);

test.each([
  ['192.0.2.9', { host: 'localhost' }],
  ['192.0.2.9', HTTPS],
  ['192.0.2.1', { host: 'codis.example' }],
  ['192.0.2.1', { ...HTTPS, 'x-forwarded-proto': 'https, http' }],
  ['127.0.0.1', { host: 'codis.example' }],
  ['127.0.0.1', { ...HTTPS, host: 'localhost' }],
])('takes no token from %s with %j', (peer, headers) =>
  expect(() => newSignIn().requireSecure(request(peer, headers))).toThrow('plain HTTP'),
);

test('limits wrong tokens by address and over all addresses, and ends a session after 12 hours', ({
  onTestFinished,
}) => {
  vi.useFakeTimers({ toFake: ['performance', 'Date'] });
  onTestFinished(() => void vi.useRealTimers());
  const signIn = newSignIn();
  for (let n = 0; n < 10; n++) signIn.open('a', TOKEN);
  for (let n = 0; n < 5; n++) expect(() => signIn.open('a', 'wrong')).toThrow('not the token');
  expect(() => signIn.open('a', TOKEN)).toThrow('too many');
  for (let n = 0; n < 95; n++) expect(() => signIn.open(`b${n}`, 'wrong')).toThrow('not the token');
  expect(() => signIn.open('c', 'wrong')).toThrow('too many');
  vi.advanceTimersByTime(5001);
  const signedIn = request('a', { 'codis-session': signIn.open('a', TOKEN) });
  signIn.requireSession(signedIn);
  vi.advanceTimersByTime(12 * 3_600_000);
  expect(() => signIn.requireSession(signedIn)).toThrow('not signed in');
});

test('no value becomes a flag', () => {
  expect(lineOf('server-add', { address: 'a:1', group: '2', datacenter: '--force' })).toEqual([
    ...['server', 'add', 'a:1', '--group', '2', '--datacenter=--force'],
  ]);
  expect(reasonWords('--force\nnow')).toEqual(['--reason=--force now']);
  for (const address of ['--force', '/tmp/redis.sock', 'a:1 --force']) {
    expect(() => lineOf('server-promote', { address })).toThrow();
  }
  expect(() => lineOf('server-promote', { address: 'a:1', force: 'true' })).toThrow('nothing else');
});

test('the page resumes nothing that deletes or overwrites keys', () => {
  const resumed = (state: 'paused' | 'stopped') =>
    (Object.keys(RUN_NAMES) as RunKind[]).filter((kind) => moveActions({ kind, state }).includes('move-resume'));
  expect(resumed('paused')).toEqual(['move', 'dashboard-move', 'backup', 'key-list']);
  expect(resumed('stopped')).toEqual(['move', 'dashboard-move']);
});

test('a hint about another product keeps that product', () => {
  const settings: any = { coordinator: { kind: 'zookeeper', address: 'zk:2181' }, product: 'orders' };
  const hint = 'codis-admin server remove a:1 --product carts';
  expect(splitHint(hint, settings).map(({ text }) => text)).toEqual([`${hint} --zookeeper zk:2181`]);
});
