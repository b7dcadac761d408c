import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, expect, test } from 'vitest';
import { SETTINGS_KEY } from '../../src/model/keys.js';
import { addReplica, failure } from '../replication/support.js';
import {
  type CliArgs,
  type Cluster,
  hasRealCodis,
  runInProcess,
  type Server,
  startCluster,
  startRelay,
  startServer,
  stopAll,
  succeeded,
} from '../support/index.js';

const KIND = hasRealCodis ? 'codis' : 'redis';
const AUTH = 'open-sesame';

afterEach(stopAll);

/** Two masters, and a stock replica of the first. */
async function arrange() {
  const assign = { 1: '0-511', 2: '512-1023' };
  const cluster = await startCluster({ servers: KIND, coordinator: 'filesystem', auth: AUTH, proxies: 0, assign });
  const replica = await addReplica(cluster, 'redis');
  const config = (...args: CliArgs) => cluster.cli('server', 'config', ...args, '--json');
  return { cluster, master: cluster.servers[0]!, other: cluster.servers[1]!, replica, config };
}

async function valueOf(server: Server, name: string): Promise<string | undefined> {
  return ((await server.client().config('GET', name)) as string[])[1];
}

const valuesOf = ({ servers }: Cluster, name: string) => Promise.all(servers.map((server) => valueOf(server, name)));

test('get marks the values that differ, hides passwords, and names a server that is down', async () => {
  const { cluster, master, other, replica, config } = await arrange();
  await replica.client().config('SET', 'maxmemory', '20mb');
  await other.client().config('SET', 'masterauth', 'another-secret');
  expect(succeeded(await config('get', 'MAXMEMORY', 'replica-read-only')).json.settings).toMatchObject([
    {
      name: 'maxmemory',
      differs: true,
      values: [
        { server: master.address, group: 1, role: 'master', value: '0', differs: false },
        { server: replica.address, group: 1, role: 'replica', value: '20971520', differs: true },
        { server: other.address, group: 2, role: 'master', value: '0', differs: false },
      ],
    },
    { name: 'replica-read-only', differs: false, values: [{ value: 'yes' }, { value: 'yes' }, { value: 'yes' }] },
  ]);
  const { stdout } = succeeded(await cluster.cli('server', 'config', 'get', '*'));
  expect(stdout).toMatch(new RegExp(`^masterauth +2 +${other.address} +master +\\*\\*\\* \\(differs\\)`, 'm'));
  expect(stdout + (await config('get', '*')).stdout).not.toMatch(/open-sesame|another-secret/);

  expect(succeeded(await config('get', 'hz', '--group', 2)).json.settings[0].values).toHaveLength(1);
  expect(failure(await config('get', 'no-such-setting'))).toEqual([3, 'setting-missing']);
  expect(failure(await config('get', 'hz', '--group', 2, '--server', master.address))).toEqual([3, 'server-missing']);
  await other.kill();
  const [settings, slowlog] = [await config('get', 'hz'), await cluster.cli('server', 'slowlog', '--json')];
  for (const result of [settings, slowlog]) {
    expect(failure(result)).toEqual([1, 'result-incomplete']);
    expect(result.json).toMatchObject({ ok: false, unanswered: [{ address: other.address }] });
  }
  expect(settings.json.settings).toMatchObject([{ name: 'hz' }]);
  expect(failure(await config('set', 'hz', 20))).toEqual([1, 'server-unreachable']);
  expect(await valueOf(replica, 'hz')).toBe('10');
});

test('set changes replicas first, reads back in the spelling of each server, and rewrites on request', async () => {
  const { cluster, master, other, replica, config } = await arrange();
  succeeded(await config('set', 'maxmemory', '1gb', '--dry-run'));
  expect(await valuesOf(cluster, 'maxmemory')).toEqual(['0', '0', '0']);
  const { changes } = succeeded(await config('set', 'maxmemory', '1GB')).json;
  expect(changes[0].servers).toEqual([replica, master, other].map(({ address }) => ({ address, before: '0' })));
  expect(await valuesOf(cluster, 'maxmemory')).toEqual(Array(3).fill(`${2 ** 30}`));
  expect(succeeded(await config('set', 'maxmemory', '1024mb')).json.changed).toBe(false);

  const file = () => readFileSync(join(other.dir, 'server.conf'), 'utf8');
  expect(file()).not.toContain('maxmemory');
  succeeded(await config('set', 'maxmemory', '1gb', '--rewrite'));
  expect(file()).toContain('maxmemory 1gb');

  for (const [name, value] of [
    ['client-output-buffer-limit', 'slave 512mb 128mb 60'],
    ['notify-keyspace-events', 'Ex'],
    ['replica-priority', '50'],
    ['list-max-ziplist-size', '-1'],
    ['save', '900 1'],
    ['save', ''],
  ] as const) {
    expect(succeeded(await config('set', name, value)).json.changed, name).toBe(true);
    expect(succeeded(await config('set', name, value)).json.changed, name).toBe(false);
  }
});

test('set gives the others their old value again if one server fails', async () => {
  const { cluster, replica, config } = await arrange();
  const last = await startServer(KIND, { password: AUTH });
  const relay = await startRelay(last.address);
  succeeded(await cluster.cli('group', 'add', 3));
  succeeded(await cluster.cli('server', 'add', relay.address, '--group', 3));
  await replica.client().config('SET', 'hz', 15);
  let atCut: unknown;
  relay.intercept(async ({ text }) => {
    if (atCut !== undefined || !/SET\r\n\$2\r\nhz/.test(text)) return 'pass';
    atCut = await valuesOf(cluster, 'hz');
    return 'cut';
  });
  expect(failure(await config('set', 'hz', 20))).toEqual([1, 'server-unreachable']);
  expect(atCut).toEqual(['20', '20', '20']);
  expect([...(await valuesOf(cluster, 'hz')), await valueOf(last, 'hz')]).toEqual(['10', '10', '15', '10']);

  // A server answers OK to the first, and makes 500 of it.
  for (const value of [9999, 'often'])
    expect(failure(await config('set', 'hz', value))).toEqual([1, 'setting-refused']);
  expect(await valuesOf(cluster, 'hz')).toEqual(['10', '10', '15']);
});

test('set refuses a value that would evict keys, cut clients off, or blind a copy', async () => {
  const { cluster, master, other, config } = await arrange();
  await other.client().set('big', 'x'.repeat(20_000_000));
  for (const [name, value] of [
    ['maxmemory', '15mb'],
    ['requirepass', 'new-secret'],
    ['masterauth', ''],
    ['maxclients', '1'],
    ['timeout', '1'],
    ['repl-timeout', '5'],
    ['min-replicas-to-write', '1'],
    ['client-output-buffer-limit', 'normal 1kb 0 0'],
  ] as const) {
    const before = await valuesOf(cluster, name);
    const result = await config('set', name, value);
    expect(failure(result), name).toEqual([3, 'setting-unsafe']);
    expect(result.stdout + result.stderr).not.toContain('new-secret');
    expect(await valuesOf(cluster, name)).toEqual(before);
  }
  expect(failure(await config('set', 'no-such-setting', 1))).toEqual([3, 'setting-missing']);
  if (hasRealCodis)
    expect(failure(await config('set', 'masterauth', 'a b', '--force'))).toEqual([3, 'setting-refused']);
  expect(succeeded(await config('set', 'maxmemory', '15mb', '--force')).stderr).toContain('would evict keys');
  expect(failure(await config('set', 'maxmemory-policy', 'allkeys-lru'))).toEqual([3, 'setting-unsafe']);

  await master.connect().subscribe(`${SETTINGS_KEY}:notify-keyspace-events`);
  expect(failure(await config('set', 'notify-keyspace-events', 'Ex', '--force'))).toEqual([3, 'setting-refused']);
});

test('a change of password can be run again, and no output or history has it', async () => {
  const { cluster, other, config } = await arrange();
  await valuesOf(cluster, 'requirepass');
  const first = succeeded(await config('set', 'requirepass', 'new-secret', '--force', '--server', other.address));
  const line = ['server', 'config', 'set', 'requirepass', '-', '--force', '--rewrite'];
  const second = succeeded(await runInProcess(line, { env: cluster.env, stdin: '\ufeffnew-secret\r\n' }));
  expect(await valuesOf(cluster, 'requirepass')).toEqual(Array(3).fill('new-secret'));
  const history = succeeded(await cluster.cli('history', '--json'));
  expect(history.stdout).toContain('set requirepass to ***');
  expect(JSON.stringify([first, second, history])).not.toMatch(/open-sesame|new-secret/);
});

test('check finds the settings that differ where it matters, and its hint mends them', async () => {
  const { cluster, master, other, replica, config } = await arrange();
  const findings = async () =>
    (await cluster.cli('check', '--json')).json.findings.filter(({ code }: any) => code === 'settings-differ');
  await replica.client().config('SET', 'hz', 20);
  expect(await findings()).toEqual([]);

  await master.client().config('SET', 'maxmemory', '512mb');
  await replica.client().config('SET', 'maxmemory', '20mb');
  await replica.client().config('SET', 'masterauth', 'another-secret');
  await other.client().config('SET', 'maxmemory-policy', 'allkeys-lru');
  const found = await findings();
  expect(found).toMatchObject([
    { address: replica.address, setting: 'maxmemory', severity: 'warning' },
    { address: replica.address, setting: 'masterauth' },
    { address: other.address, setting: 'maxmemory-policy' },
  ]);
  expect(JSON.stringify(found)).not.toContain('another-secret');

  succeeded(await cluster.cli(...found[0].hint.split(' ').slice(1)));
  succeeded(await config('set', 'masterauth', AUTH));
  succeeded(await config('set', 'maxmemory-policy', 'allkeys-lru'));
  expect(await findings()).toEqual([]);
});

test('slowlog merges the logs, cuts arguments short, and shows no password and no control character', async () => {
  const { cluster, master, other } = await arrange();
  for (const server of [master, other]) await server.client().config('SET', 'slowlog-log-slower-than', 0);
  await master.client().set('\x1b[2Jkey\n', 'é'.repeat(500));
  await master.client().config('SET', 'masterauth', 'another-secret');
  await other.client().rpush('list', ...Array.from({ length: 100 }, (_, n) => n));
  await other.client().set('note', `the password is ${AUTH}`);
  await other.client().auth(AUTH);

  const { entries } = succeeded(await cluster.cli('server', 'slowlog', '--since', '1h', '--json')).json;
  const entry = (server: Server, group: number, command: string) =>
    ({ at: expect.any(String), server: server.address, group, ms: expect.any(Number), command }) as const;
  expect(entries).toContainEqual(entry(master, 1, `set "\\x1b[2Jkey\\x0a" ${'é'.repeat(32)}...`));
  expect(entries).toContainEqual(entry(other, 2, 'rpush list 0 1 2 3 4 5 6 ...'));
  const times = entries.map(({ at }: any) => at);
  expect(times).toEqual(times.toSorted().reverse());
  const { stdout } = succeeded(await cluster.cli('server', 'slowlog'));
  expect(stdout).toContain('the password is ***');
  expect(stdout + JSON.stringify(entries)).not.toMatch(/open-sesame|another-secret/);
  expect(stdout).not.toContain('\x1b');

  const narrowed = await cluster.cli('server', 'slowlog', '--group', 2, '--limit', 2, '--json');
  expect(narrowed.json.entries).toMatchObject([{ group: 2 }, { group: 2 }]);
  expect((await cluster.cli('server', 'slowlog', '--since', '2999-01-01', '--json')).json.entries).toEqual([]);
});
