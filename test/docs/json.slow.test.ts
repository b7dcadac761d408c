/** A value can have more fields than its type, so this holds the reference to what the commands print. */
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { follow, PATIENT } from '../cutover/support.js';
import {
  type CliResult,
  type Cluster,
  loadMixedKeys,
  startCluster,
  startSentinel,
  startServe,
  startServer,
  succeeded,
  tempDir,
} from '../support/index.js';
import { readPage } from './markdown.js';

const { prose } = readPage('docs/reference/fields.md');
const matches = (text: string, pattern: RegExp) => [...text.matchAll(pattern)].map((match) => match[1]!);
const sections = prose.split(/^#+ /m).map((text) => ({ title: text.split('\n')[0]!, text }));
/** Fields whose own keys are data, such as the names of commands. */
const maps = matches(prose, /`(\w+)\??`: map of/g);

/** The fields under a command's heading, and under those that it links to. */
function listedFor(line: string): Set<string> {
  const isFor = (path: string) => `${line} `.startsWith(`${path} `);
  const own = sections.find(({ title }) => title.split(', ').some(isFor));
  const reached = new Set([own ?? sections.find(({ title }) => title === 'Commands that edit')!]);
  for (const { text } of reached) {
    for (const anchor of matches(text, /\]\(#([^)]+)\)/g))
      reached.add(sections.find(({ title }) => title.toLowerCase().replaceAll(' ', '-') === anchor)!);
  }
  return new Set(['ok', ...[...reached].flatMap(({ text }) => matches(text, /^ *- (?:With )?`(\w+)\??`/gm))]);
}

function fieldsOf(value: unknown): string[] {
  if (Array.isArray(value)) return value.flatMap(fieldsOf);
  if (!(value instanceof Object)) return [];
  const isMap = (name: string, child: unknown) => maps.includes(name) && !Array.isArray(child);
  return Object.entries(value).flatMap(([name, child]) => [name, ...(isMap(name, child) ? [] : fieldsOf(child))]);
}

function expectListed(line: string, printed: unknown): void {
  const listed = listedFor(line);
  expect
    .soft(
      [...new Set(fieldsOf(printed))].filter((field) => !listed.has(field)),
      line,
    )
    .toEqual([]);
}

function eventsOf({ stderr }: CliResult): unknown[] {
  return JSON.parse(`[${stderr.trim().replaceAll('\n', ',')}]`);
}

/** Runs each line, and gives the last document. */
async function run(cluster: Cluster, ...lines: string[]): Promise<any> {
  let result: CliResult | undefined;
  for (const line of lines) {
    result = await cluster.cli(...line.split(' '), '--json');
    if (result.code !== 5) succeeded(result);
    expectListed(line, result.json);
    if (line.includes('--progress')) expectListed('Progress events', eventsOf(result));
  }
  return result!.json;
}

async function startLoaded(): Promise<Cluster> {
  const cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem' });
  await loadMixedKeys(cluster.proxies[0]!, 100, { databases: [0] });
  return cluster;
}

describe('every field is listed that is printed by', () => {
  test('the commands that edit and read', async () => {
    const cluster = await startLoaded();
    const folder = tempDir();
    const [dump, file] = [join(folder, 'dump.json'), join(folder, 'cluster.toml')];
    writeFileSync(dump, succeeded(await cluster.cli('config', 'dump')).stdout);
    writeFileSync(file, (await run(cluster, 'export')).toml);
    expect(await run(cluster, 'rebalance --by keys --dry-run')).toHaveProperty('estimate.biggestKeys.0');
    await run(
      cluster,
      'slot-migrate --slots 0-9 --target 2 --allow-eviction --progress json',
      `plan ${file} --out ${join(folder, 'plan.json')}`,
      `config restore ${dump} --force --dry-run`,
      `sentinel add ${(await startSentinel()).address}`,
      'check --fix --yes',
      'status',
      ...['product', 'group', 'server', 'proxy', 'sentinel'].map((noun) => `${noun} list`),
      ...['locate a', 'big', 'prefixes', 'hot --duration 50ms'].map((search) => `key ${search}`),
      ...['server config get hz', 'server config set hz 20', 'server slowlog'],
      ...['slots', 'proxy stats', 'history', 'completion bash'],
    );

    await cluster.servers[1]!.connect().set('a', 'a stray');
    expect(await run(cluster, 'check --deep')).toMatchObject({ error: { code: 'problems-found' } });
    expect(await run(cluster, 'key strays')).toHaveProperty('strays.0');
    expect(await run(cluster, 'config rebuild --dry-run')).toHaveProperty('decisions.0');
    expect(await run(cluster, 'key strays --return')).toMatchObject({ returned: 1 });

    const serve = await startServe(cluster, '--read-only', '--json');
    serve.kill();
    expect((await serve.done).json).toHaveProperty('url');
    expectListed('serve', (await serve.done).json);
  });

  test('the commands that copy and change keys', async () => {
    const [cluster, target] = await Promise.all([startLoaded(), startServer('redis')]);
    const file = join(tempDir(), 'keys.backup');
    await run(
      cluster,
      `backup create ${file} --dry-run`,
      `backup create ${file} ${PATIENT.join(' ')}`,
      `backup verify ${file}`,
    );
    await run(cluster, `key export ${target.address} --yes`, `key import ${target.address} --dry-run`);
    expect(await run(cluster, 'key list --limit 3')).toHaveProperty('keys.0');
    await run(
      cluster,
      'key expire --match * --ttl 1h --force --dry-run',
      'key expire --match * --ttl 1h --force --yes',
    );
    expect(await run(cluster, 'key delete --match * --force --yes')).toMatchObject({ changed: true });
    expect(await run(cluster, `backup restore ${file}`)).toHaveProperty('restored');
  });

  test('a move under way', async () => {
    const cluster = await startLoaded();
    const move = cluster.spawn(
      ...'slot-migrate --slots 0-9 --target 2 --batch 1 --pause 1h --progress json'.split(' '),
    );
    await move.waitForStderr(/between-waves/);
    const orders = ['pace --rate 500 --max-latency 10s', 'pause', 'status'].map((order) => `move ${order}`);
    expect(await run(cluster, 'lock show', 'status', ...orders)).toHaveProperty('heldBy.user');
    await run(cluster, 'move resume', 'move stop');
    expect((await move.done).code).toBe(130);
    await run(cluster, 'check');
  });

  test('a backup', async () => {
    const [cluster, file] = [await startLoaded(), join(tempDir(), 'backup.gz')];
    await run(cluster, `backup create ${file} ${PATIENT.join(' ')}`, `backup verify ${file}`, `backup restore ${file}`);
    writeFileSync(file, 'damaged');
    expect(await run(cluster, `backup verify ${file}`)).toHaveProperty('problem.code');
  });

  test('a cutover', async () => {
    const [cluster, target] = await Promise.all([startLoaded(), startServer('redis')]);
    await target.connect().multi().set('its own', 'key').exec();
    expect(await run(cluster, `cutover check ${target.address}`)).toHaveProperty('findings.0.examples');
    expect(await run(cluster, `cutover verify ${target.address}`)).toHaveProperty('examples.0');
    await run(cluster, `cutover run ${target.address} --dry-run`);
    const following = await follow(cluster, target.address, '--progress', 'json');
    expect(await run(cluster, 'cutover abort --dry-run', 'move status')).toHaveProperty('detail.options');
    expect(await run(cluster, `cutover switch ${PATIENT.join(' ')}`)).toHaveProperty('verified.compared');
    const ended = succeeded(await following.done);
    expectListed('cutover run', ended.json);
    expectListed('Progress events', eventsOf(ended));
    expect(await run(cluster, 'status', 'cutover undo --match * --dry-run')).toHaveProperty('groups.0');
    expect(await run(cluster, `cutover undo --match * --yes ${PATIENT.join(' ')}`)).toHaveProperty('verified.compared');
  });
});
