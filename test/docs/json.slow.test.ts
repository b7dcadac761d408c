/** Holds docs/json.md to the source, and to what the commands print. */
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { CUTOVER_FINDING_CODES, ERROR_CODES } from '../../src/model/error-codes.js';
import { follow, PATIENT } from '../cutover/support.js';
import {
  type CliResult,
  type Cluster,
  loadMixedKeys,
  projectRoot,
  startCluster,
  startSentinel,
  startServe,
  startServer,
  succeeded,
  tempDir,
} from '../support/index.js';
import { readPage } from './markdown.js';

const { prose } = readPage('docs/json.md');
const wordsIn = (text: string) => new Set(text.match(/\w+(?:-\w+)*/g));
const matches = (text: string, pattern: RegExp) => [...text.matchAll(pattern)].map((match) => match[1]!);
const sorted = (names: string[]) => [...new Set(names)].sort();
const listedWords = wordsIn(matches(prose, /`([^`]+)`/g).join());

/** The files under src/ whose paths match. */
function source(paths = /./): string {
  const names = readdirSync(join(projectRoot, 'src'), { recursive: true }).map(String);
  return names
    .filter((name) => name.endsWith('.ts') && paths.test(name))
    .map((name) => readFileSync(join(projectRoot, 'src', name), 'utf8'))
    .join('\n');
}

/** The names in one column of the tables from a heading to the next of its level. */
function listedUnder(heading: string, column: number): string[] {
  const level = heading.indexOf(' ');
  const section = prose.split(`\n${heading}\n`)[1]!.split(new RegExp(`\\n#{1,${level}} `))[0]!;
  const rows = section.replace(/^\|.*\n\| -.*/gm, '').match(/^\|.*/gm)!;
  return sorted(rows.flatMap((row) => matches(row.split('|')[column]!, /`([^`]+)`/g)));
}

describe('the reference lists exactly what the source has:', () => {
  test('error codes', () => {
    expect(listedUnder('## Error codes', 2)).toEqual(sorted([...ERROR_CODES]));
    const used = wordsIn(source(/^(?!model\/error-codes)/));
    // These are built from the role of a peer.
    const byRole = /^(server|sentinel|proxy|dashboard)-(unreachable|error)$/;
    expect(ERROR_CODES.filter((code) => !used.has(code) && !byRole.test(code))).toEqual([]);
  });

  test('kinds of change', () => {
    const kinds = matches(source(/^(model\/change|commands\/lock)\.ts/), /\bkind: '(\w+-[\w-]+)'/g);
    const orders = matches(source(/^commands\/move\.ts/), /\baction: '(\w+)'/g).map((action) => `${action}-move`);
    expect(listedUnder('### Changes', 1)).toEqual(sorted([...kinds, ...orders]));
  });

  test('findings of a cutover', () => {
    const found = /(?:\b(?:problem|warning|finding)\(|ifCalled\(\s*\[[^\]]*\],)\s*'([\w-]+)'/g;
    const codes = matches(source(/^cutover\//), found);
    // The check looks for these errors, and reports them as findings.
    expect(sorted([...CUTOVER_FINDING_CODES])).toEqual(
      sorted([
        ...codes,
        'move-unfinished',
        'function-conflict',
        'target-replaced',
        'target-is-proxy',
        'target-is-sentinel',
      ]),
    );
    expect(listedUnder('### Findings of a cutover', 1)).toEqual(sorted([...CUTOVER_FINDING_CODES]));
  });
});

test('no field that is listed has left the source', () => {
  const words = wordsIn(source());
  expect([...listedWords].filter((word) => /^[a-z]\w+$/.test(word) && !words.has(word))).toEqual([]);
});

function fieldsOf(value: unknown): string[] {
  if (Array.isArray(value)) return value.flatMap(fieldsOf);
  return value instanceof Object ? Object.entries(value).flatMap(([name, child]) => [name, ...fieldsOf(child)]) : [];
}

function expectListed(name: string, printed: unknown): void {
  expect.soft(sorted(fieldsOf(printed).filter((field) => !listedWords.has(field))), name).toEqual([]);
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
    expectListed(line, [result.json, line.includes('--progress') ? eventsOf(result) : []]);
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

  test('a cutover', async () => {
    const [cluster, target] = await Promise.all([startLoaded(), startServer('redis')]);
    await target.connect().set('its own', 'key');
    expect(await run(cluster, `cutover check ${target.address}`)).toHaveProperty('findings.0.examples');
    expect(await run(cluster, `cutover verify ${target.address}`)).toHaveProperty('examples.0');
    await run(cluster, `cutover run ${target.address} --dry-run`);
    const following = await follow(cluster, target.address, '--progress', 'json');
    expect(await run(cluster, 'cutover abort --dry-run', 'move status')).toHaveProperty('detail.options');
    expect(await run(cluster, `cutover switch ${PATIENT.join(' ')}`)).toHaveProperty('verified.compared');
    const ended = succeeded(await following.done);
    expectListed('cutover run', [ended.json, eventsOf(ended)]);
    expect(await run(cluster, 'status', 'cutover undo --dry-run')).toHaveProperty('groups.0');
  });
});
