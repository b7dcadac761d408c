/**
 * A cutover that the release before the transfer engine left half done. With RECORD_CUTOVER set to a built checkout of
 * that release, the tests record afresh what it stores.
 */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, expect, it } from 'vitest';
import { rawAccess } from '../zk-store/raw.js';
import {
  cleanEnv,
  isSwitchReceipt,
  projectRoot,
  startRedis,
  stopAll,
  succeeded,
  tempDir,
  waitFor,
} from '../support/index.js';
import { destinations, keysOn, moveStatus, PATIENT, startProduct } from './support.js';

afterEach(stopAll);

const release = process.env.RECORD_CUTOVER;
const PRODUCT = 'orders';
const KEYS = ['kept', 'changed', 'deleted', 'also:kept', 'and:this', 'that:too'];
const RUNS = `/codis-admin/${PRODUCT}/runs`;
const JOURNAL = `/codis3/${PRODUCT}/codis-admin`;

/** Kills the process as soon as the switch is on the disk. */
const KILL_AT_COMMIT = `const fs = require('fs'), { renameSync } = fs;
  fs.renameSync = (from, to) => {
    renameSync(from, to);
    if (fs.readFileSync(to).includes('switched_at')) process.kill(process.pid, 'SIGKILL');
  };`;

interface Recording {
  /** By path, with TARGET for the target's address. */
  readonly nodes: Record<string, string>;
  /** The members of each of the ledger's sets. */
  readonly ledger: Record<string, string[]>;
}

async function startSite() {
  const [cluster, target] = await Promise.all([startProduct({ servers: 'redis', product: PRODUCT }), startRedis()]);
  await cluster.proxies[0]!.client().mset(KEYS.flatMap((key) => [key, 'old']));
  return { cluster, target };
}

async function record(file: string, flags: string[]): Promise<void> {
  const { cluster, target } = await startSite();
  const preload = join(tempDir(), 'kill.cjs');
  writeFileSync(preload, KILL_AT_COMMIT);
  const args = ['--require', preload, join(release!, 'dist/bin/codis-admin.js'), 'cutover', 'run', target.address];
  const child = spawn(process.execPath, [...args, ...flags, ...PATIENT], {
    env: cleanEnv(cluster.env),
    stdio: 'ignore',
  });
  const ended = once(child, 'close');
  if (flags.length === 0)
    await waitFor(async () => (await moveStatus(cluster)).detail?.verified).then(() => child.kill('SIGKILL'));
  await ended;

  const raw = await rawAccess(cluster.coordinator);
  const runs = readdirSync(join(cluster.coordinator.address, 'data', RUNS)).map((name) => `${RUNS}/${name}`);
  const { nodes, ledger }: Recording = { nodes: {}, ledger: {} };
  for (const path of [JOURNAL, ...runs]) {
    const text = (await raw.get(path))?.replaceAll(target.address, 'TARGET');
    if (text !== undefined) nodes[path] = text.replace(/("(?:host|user)": ?)"[^"]*"/g, '$1"someone"');
  }
  for (const name of await target.client().keys('codis-admin:*')) ledger[name] = await target.client().smembers(name);
  writeFileSync(file, `${JSON.stringify({ nodes, ledger }, null, 2)}\n`);
}

async function startHalfWay(name: string, ...flags: string[]) {
  const file = join(projectRoot, 'test/recordings', `cutover-${name}.json`);
  if (release !== undefined) await record(file, flags);
  const { nodes, ledger }: Recording = JSON.parse(readFileSync(file, 'utf8'));
  const { cluster, target } = await startSite();
  const raw = await rawAccess(cluster.coordinator);
  for (const [path, text] of Object.entries(nodes)) await raw.put(path, text.replaceAll('TARGET', target.address));
  for (const [set, members] of Object.entries(ledger)) await target.client().sadd(set, members);
  await target.client().mset(KEYS.flatMap((key) => [key, 'old']));
  return { cluster, target };
}

it('is resumed from its record, and its ledger tells its copies from the keys of others', async () => {
  const { cluster, target } = await startHalfWay('following');
  await cluster.proxies[0]!.client().set('changed', 'new');
  await cluster.proxies[0]!.client().del('deleted');
  await target.client().set('theirs', 'kept');
  expect(await moveStatus(cluster)).toMatchObject({ state: 'interrupted', kind: 'cutover' });

  const resumed = cluster.spawn('move', 'resume', '--timeout', '30s');
  await resumed.waitForStderr(/following writes; next/);
  succeeded(await cluster.cli('cutover', 'switch'));
  succeeded(await resumed.done);

  expect(await target.client().mget('kept', 'changed', 'deleted', 'theirs')).toEqual(['old', 'new', null, 'kept']);
  expect((await target.client().keys('codis-admin:*')).map(isSwitchReceipt)).toEqual([true]);
});

it('has its half-stored switch finished', async () => {
  const { cluster, target } = await startHalfWay('switching', '--switch');
  const proxy = cluster.proxies[0]!;
  await proxy.put(
    'fillslots',
    (await proxy.routes()).map((route) => ({ ...route, locked: true })),
  );
  expect((await cluster.topology()).journal.cutover).toMatchObject({ unfinished: true });

  expect(succeeded(await cluster.cli('cutover', 'switch', '--json')).json.changed).toBe(true);

  expect(await destinations(cluster)).toEqual(['offline']);
  expect(await keysOn(target.client())).toEqual(KEYS.toSorted());
  expect((await moveStatus(cluster)).state).toBe('none');
});
