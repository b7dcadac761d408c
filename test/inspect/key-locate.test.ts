import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { describe, expect, test } from 'vitest';
import vectors from '../recordings/slot-vectors.json' with { type: 'json' };
import { CLI_PATH, cleanEnv, keyInSlot, runInProcess, startCluster, succeeded } from '../support/index.js';
import { HALVES, splitSlot } from './arrange.js';

const locate = (args, stdin?) => runInProcess(['key', 'locate', ...args], { stdin });

describe('with no coordinator', () => {
  test('gives the recorded slot of every vector', async () => {
    const { json } = succeeded(await locate(['--json', '--hex', ...vectors.map((vector) => vector.key_hex)]));
    expect(json.keys).toMatchObject(vectors.map(({ key_hex, slot }) => ({ keyHex: key_hex, slot, group: null })));
  });

  test('says whether keys share a slot', async () => {
    expect((await locate(['{a}1', '{a}2'])).stdout).toContain('The 2 keys share slot 579.');
    expect((await locate(['a', 'b'])).stdout).toContain('The 2 keys are in 2 different slots.');
    expect((await locate(['--json', 'a', '{a}'])).json.sameSlot).toBe(true);
  });

  test('reads stdin as people save it', async () => {
    const { json } = await locate(['--json', 'first', '-', 'last'], '\ufeffa\r\n\r\n b \n订单');
    expect(json.keys.map(({ key }) => key)).toEqual(['first', 'a', ' b ', '订单', 'last']);
  });

  test('keeps bytes that are not text', () => {
    const input = Buffer.from('\xff\x1b[2J\n', 'latin1');
    const run = (...args) =>
      execFileSync(process.execPath, [CLI_PATH, 'key', 'locate', '-', ...args], {
        input,
        env: cleanEnv({}),
      }).toString();
    expect(run()).toContain('"\\xff\\x1b[2J"');
    expect(JSON.parse(run('--json')).keys[0].keyHex).toBe('ff1b5b324a');
  });

  test('takes as many keys as its limit', async () => {
    expect((await locate(['-'], 'a\n'.repeat(100_000))).stdout).toContain('The 100,000 keys share slot 579.');
  });

  test.each([
    ['no-keys', ['-'], ''],
    ['too-large', ['-'], 'a\n'.repeat(100_001)],
    ['too-large', ['-'], 'a'.repeat(17 * 1024 ** 2)],
    ['bad-key', ['--hex', 'abc'], ''],
    ['bad-key', ['--hex', 'zz'], ''],
    ['bad-key', ['a\ufffd'], ''],
  ])('refuses with %s: %j', async (code, args, stdin) => {
    expect(await locate(['--json', ...args], stdin)).toMatchObject({ code: 2, json: { error: { code } } });
  });

  test('stops on a signal while it waits on stdin', async () => {
    const child = spawn(process.execPath, [CLI_PATH, 'key', 'locate', '-'], { env: cleanEnv({}) });
    // More than a pipe holds, so the write ends only once the command is reading.
    await new Promise((written) => child.stdin.write('a'.repeat(4 * 1024 ** 2), written));
    child.kill('SIGINT');
    expect((await once(child, 'exit'))[0]).toBe(130);
  });
});

test('names the server that has the key, in a moving slot too', async () => {
  const cluster = await startCluster({ coordinator: 'filesystem', assign: { ...HALVES, 2: '512-1000' } });
  const [source, target] = cluster.servers;
  const places = async (...args) => succeeded(await cluster.cli('key', 'locate', '--json', ...args)).json.keys;
  expect(await places(keyInSlot(7), keyInSlot(600), keyInSlot(1023))).toMatchObject([
    { key: keyInSlot(7), slot: 7, group: 1, server: source.address },
    { slot: 600, group: 2, server: target.address },
    { slot: 1023, group: null, server: null },
  ]);

  const [unmoved, moved] = [keyInSlot(7, 'old'), keyInSlot(7, 'new')];
  await cluster.proxies[0].client(3).set(unmoved, 'v');
  await splitSlot(cluster, 7);
  await cluster.proxies[0].client(3).set(moved, 'v');
  expect(await target.client(3).keys('*')).toEqual([moved]);
  expect(await places('--db', 3, unmoved, moved)).toMatchObject([
    { group: 1, server: source.address, move: { source: 1, target: 2, state: 'migrating' } },
    { group: 2, server: target.address },
  ]);
  expect((await cluster.cli('key', 'locate', moved)).stdout).toContain('Slot 7 is moving from group 1 to 2');
});
