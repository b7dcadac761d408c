/** Released commands, flags, JSON fields and exit codes keep working. */
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { type CliArgs, type CliResult, loadMixedKeys, projectRoot, runInProcess } from '../support/index.js';
import { startCluster, startRedis, startSentinel, tempDir, withOwnCleanup } from '../support/index.js';
import { recordedJson, release, spawnRelease } from './release.js';

/** A line for each command, flag and choice. A value's name is no part of the promise, but whether it is needed is. */
async function listInterface(source: string): Promise<string[]> {
  const { buildProgram } = await import(join(source, 'commands/program.js'));
  const describe = (command: any, path: string): string[] => [
    `${path} needs ${command.registeredArguments.filter(({ required }) => required).length}`,
    ...command.registeredArguments.map(({ variadic }, index) => `${path} takes ${variadic ? 'many' : index + 1}`),
    ...command.aliases().map((alias) => `${path} is also ${alias}`),
    ...command.options.flatMap(({ short, long, required, optional, argChoices = [] }) => [
      ...[short, long]
        .filter(Boolean)
        .map((flag) => `${path} ${flag}${required ? ' VALUE' : optional ? ' [VALUE]' : ''}`),
      ...argChoices.map((choice) => `${path} ${long} ${choice}`),
    ]),
    ...command.commands.flatMap((child) => describe(child, `${path} ${child.name()}`)),
  ];
  return describe(await buildProgram(), 'codis-admin');
}

test('every released command and flag is still there', async () => {
  const released = await recordedJson('commands.json', () => listInterface(join(release!, 'dist/src')));
  expect(released).toContain('codis-admin slot-migrate --target VALUE');
  const now = await listInterface(join(projectRoot, 'src'));
  expect(released.filter((line) => !now.includes(line))).toEqual([]);
});

/** Such as `groups[].id: number`. A null may be any type later, so it promises only its field. */
function fieldsOf(value: unknown, path = ''): string[] {
  if (Array.isArray(value)) return [`${path}: array`, ...value.flatMap((item) => fieldsOf(item, `${path}[]`))];
  if (value === null) return [];
  if (typeof value !== 'object') return [`${path}: ${typeof value}`];
  return Object.entries(value).flatMap(([name, child]) => {
    const childPath = path === '' ? name : `${path}.${name}`;
    return [childPath, ...fieldsOf(child, childPath)];
  });
}

/** A product's life, with each line's exit code, error code and fields. */
async function runTour(run: (args: CliArgs, env: Record<string, string>) => Promise<CliResult>) {
  const cluster = await startCluster({ servers: 'redis', coordinator: 'filesystem', groups: 3 });
  const [replica, sentinel] = await Promise.all([startRedis(), startSentinel()]);
  await loadMixedKeys(cluster.proxies[0], 200);
  const file = join(tempDir(), 'cluster.toml');
  const groups = cluster.servers.map(
    ({ address }, index) => `[[group]]\nid = ${index + 1}\nservers = ["${address}"]\n`,
  );
  writeFileSync(file, groups.join(''));
  const words = { FILE: file, REPLICA: replica.address, SENTINEL: sentinel.address };
  const lines = [
    'slot-migrate --slots 0-99 --target 2 --dry-run',
    'slot-migrate --slots 0-99 --target 2 --progress json',
    'slot-migrate --slots 0-99 --target 9',
    'slot-migrate --slots 2000 --target 2',
    'rebalance --by keys --dry-run',
    'rebalance',
    'plan FILE',
    'group drain 2 --yes',
    'apply FILE --dry-run',
    'server add REPLICA --group 1',
    'sentinel add SENTINEL',
    'status',
    'check --deep',
    'check --fix --yes',
    'export',
    ...['product', 'group', 'server', 'proxy', 'sentinel'].map((noun) => `${noun} list`),
    'lock show',
    'slots',
    'key locate a',
    'key big',
    'key hot --duration 50ms',
    'proxy stats',
    'proxy resync',
    'server promote REPLICA --dry-run',
    'config dump',
    'completion bash',
  ];
  const tour: Record<string, string[]> = {};
  for (const line of lines) {
    const args = line.split(' ').map((word) => words[word] ?? word);
    const { code, json, stderr } = await run([...args, '--json'], cluster.env);
    const events = line.includes('--progress') ? JSON.parse(`[${stderr.trim().replaceAll('\n', ',')}]`) : [];
    const progress = events.filter(({ event }) => event === 'progress').at(-1) ?? {};
    const fields = [...fieldsOf(json), ...fieldsOf(progress, 'event')].filter((field) => !field.endsWith('Ms: number'));
    tour[line] = [`exit ${code} ${json.error?.code ?? ''}`.trim(), ...new Set(fields)];
  }
  return tour;
}

test('every released JSON field and exit code is still given', async () => {
  const released = await recordedJson('json-fields.json', () =>
    withOwnCleanup(() => runTour((args, env) => spawnRelease(args, env).done)),
  );
  expect(released['group list']).toContain('groups[].slotCount: number');
  const now = await runTour((args, env) => runInProcess(args, { env }));
  const lost = Object.entries(released).flatMap(([line, fields]) =>
    fields.filter((field) => !now[line].includes(field)).map((field) => `${line}: ${field}`),
  );
  expect(lost).toEqual([]);
});
