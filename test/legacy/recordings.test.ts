import { readFileSync } from 'node:fs';
import { expect, test } from 'vitest';
import { runInProcess, startRelay } from '../support/index.js';
import { STEPS } from './lines.js';
import { expectSameAsRecorded, type Recording } from './replay.js';
import { edits, type Exchange, playBack } from './tap.js';

const recordings: Recording[] = JSON.parse(readFileSync('test/recordings/legacy-cli/lines.json', 'utf8'));

test('every line has a recording', () => expect(recordings).toHaveLength(STEPS.length));

test.each(recordings.map((recording) => [recording.args.join(' '), recording] as const))('%s', (_, recording) =>
  expectSameAsRecorded(recording),
);

const get = (path: string, reply: unknown): Exchange => ({ method: 'GET', path, status: 200, reply });
const GREETING = recordings[0]!.exchanges.filter(({ path }) => /model|xping/.test(path));

test.each(['proxy', 'dashboard'])('--%s --shutdown', async (role) => {
  const { exchanges } = recordings.find(({ args }) => args.includes(role === 'proxy' ? '--forcegc' : '--reload'))!;
  const renamed = exchanges.map((each) => ({ ...each, path: each.path.replace(/forcegc|reload/, 'shutdown') }));
  const peer = await playBack(renamed);
  const auth = role === 'proxy' ? ['-a', 'test-password'] : [];
  expect(await runInProcess([`--${role}=${peer.address}`, ...auth, '--shutdown'])).toMatchObject({ code: 0 });
  expect(edits(peer.exchanges)).toEqual(edits(renamed));
});

test("the overview keeps Go's order and digits, and shows no secret and no control character", async () => {
  const reply = `{"config": {"coordinator_auth": "user:hunter2"}, "stats": {"masters": {"1": "a", "10": "b", "2": "\u009b"},
    "offset": 18446744073709551615, "Cause": "Get http://p/api/proxy/stats/${'ab'.repeat(16)}: refused"}}`;
  const peer = await playBack([...GREETING, get('/topom', reply)]);
  const { stdout } = await runInProcess(['--dashboard', peer.address]);
  expect(stdout).toMatch(/"1": "a",\s+"10": "b",\s+"2": "\\u009b"/);
  expect(stdout).toContain('18446744073709551615');
  expect(stdout).not.toMatch(/hunter2|abab/);
});

test('a signal ends the wait for a silent dashboard', async () => {
  const stop = new AbortController();
  const silent = await startRelay((await playBack(GREETING)).address, () => {
    stop.abort('SIGTERM');
    return 'hold';
  });
  const result = await runInProcess([`--dashboard=${silent.address}`, '--reload'], { signal: stop.signal });
  expect(result.code).toBe(143);
});

test.each([
  ['--group-add --gid=1 --addr=a:1/east', 'cannot be passed'],
  ['--create-group --gid=1 --dry-run', '--dry-run does not go'],
  ['--create-group --gid=1 --gid=2', 'given twice'],
  ['--remove-proxy', '--addr or --token or --pid is needed'],
  ['--slots-assign --beg=0 --end=99999999999 --gid=1', 'the range has over'],
])('%s changes nothing', async (line, cause) => {
  const peer = await playBack([...GREETING, get('/topom', {})]);
  const result = await runInProcess([`--dashboard=${peer.address}`, ...line.split(' ')]);
  expect(result).toMatchObject({ code: 1, stdout: '', stderr: expect.stringContaining(cause) });
  expect(edits(peer.exchanges)).toEqual([]);
});
