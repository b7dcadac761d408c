/** Holds docs/json.md to the source, and to what the commands print. */
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { loadMixedKeys, projectRoot, startCluster, startSentinel, succeeded } from '../support/index.js';
import { readPage } from './markdown.js';

function sourceMatches(pattern: RegExp): string[] {
  const files = readdirSync(join(projectRoot, 'src'), { recursive: true }).filter((name) => `${name}`.endsWith('.ts'));
  const source = files.map((name) => readFileSync(join(projectRoot, 'src', `${name}`), 'utf8')).join('\n');
  return [...source.matchAll(pattern)].map((match) => match[1]!);
}

/** Those of the names that no code span of these pages has. */
function undocumented(names: string[], ...pages: string[]): string[] {
  const spans = pages.flatMap((page) => readPage(`docs/${page}.md`).prose.match(/`[^`]+`/g) ?? []);
  const words = new Set(spans.join().match(/[\w-]+/g));
  return [...new Set(names)].filter((name) => !words.has(name));
}

function fieldsOf(value: unknown): string[] {
  if (Array.isArray(value)) return value.flatMap(fieldsOf);
  return value instanceof Object ? Object.entries(value).flatMap(([name, child]) => [name, ...fieldsOf(child)]) : [];
}

test('every error code and kind of change is listed', () => {
  const codes = sourceMatches(/\b(?:failed|usage|refused)\(\s*'([\w-]+)'/g);
  const kinds = sourceMatches(/\| \{ kind: '(\w+-[\w-]+)'/g);
  expect([...codes, ...kinds]).toEqual(expect.arrayContaining(['target-full', 'move-slots']));
  expect(undocumented([...codes, ...kinds], 'json', 'guarantees')).toEqual([]);
});

test('every field that the commands print is listed', async () => {
  const cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem' });
  await loadMixedKeys(cluster.proxies[0]!, 100);
  const lines = [
    `sentinel add ${(await startSentinel()).address}`,
    'rebalance --by keys --dry-run',
    'slot-migrate --slots 0-9 --target 2 --progress json',
    'check --fix --yes',
    'status',
    'export',
    ...['product', 'group', 'server', 'proxy', 'sentinel'].map((noun) => `${noun} list`),
    'lock show',
    'slots',
    'key locate a',
    'key big',
    'key hot --duration 50ms',
    'proxy stats',
    'completion bash',
  ];
  for (const line of lines) {
    const { json, stderr } = succeeded(await cluster.cli(...line.split(' '), '--json'));
    const events = line.includes('--progress') ? JSON.parse(`[${stderr.trim().replaceAll('\n', ',')}]`) : [];
    expect(undocumented(fieldsOf([json, events]), 'json', 'check', 'inspecting', 'cluster-file'), line).toEqual([]);
  }
});
