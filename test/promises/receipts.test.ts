/**
 * A move that the release of commit 8f4c5fd left half done, with its receipts, is ended by this one. With
 * RECORD_RECEIPTS set to a built checkout of that commit, the recordings are made first.
 */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, describe, expect, test } from 'vitest';
import { unfinishedSlots } from '../../src/model/moves.js';
import { slotsOwnedBy } from '../../src/model/topology.js';
import { infoOf } from '../replication/support.js';
import { rawAccess } from '../zk-store/raw.js';
import { cleanEnv, keyInSlot, projectRoot, startCluster, stopAll, succeeded, waitFor } from '../support/index.js';
import type { Cluster } from '../support/index.js';

const PRODUCT = 'orders';
const SLOTS = [0, 1, 2, 3];
const KEYS = SLOTS.flatMap((slot) => [...Array(10).keys()].map((n) => keyInSlot(slot, `k${n}:`)));
const NODES = ['codis-admin', ...SLOTS.map((slot) => `slots/slot-000${slot}`)].map(
  (name) => `/codis3/${PRODUCT}/${name}`,
);

afterEach(stopAll);

const runIdsOf = ({ servers }: Cluster) => Promise.all(servers.map(async (server) => (await infoOf(server)).run_id));

describe.for([
  ['codis', 'migrating', ['--rate', '10']],
  ['redis', 'finished', ['--pause', '1m']],
] as const)('between %s servers', ([servers, state, pace]) => {
  const path = join(projectRoot, `test/recordings/receipts/${servers}.json`);
  const start = () => startCluster({ servers, product: PRODUCT, coordinator: 'filesystem', assign: { 1: '0-4' } });

  async function record(release: string): Promise<void> {
    const cluster = await start();
    await cluster.servers[0].client().mset(KEYS.flatMap((key) => [key, key]));
    const args = ['slot-migrate', '--slots', '0-3', '--target', '2', '--batch', '2', ...pace];
    const child = spawn(process.execPath, [join(release, 'dist/bin/codis-admin.js'), ...args], {
      env: cleanEnv(cluster.env),
    });
    const target = cluster.servers[1].client();
    await waitFor(
      async () => (await cluster.topology()).slots[0].action.state === state && (await target.dbsize()) > 2,
    );
    if (servers === 'redis')
      await waitFor(async () => (await target.get(`codis-admin:receipt:${PRODUCT}:1`))?.includes('"ss'));
    child.kill('SIGKILL');
    await once(child, 'close');
    const raw = await rawAccess(cluster.coordinator);
    const nodes = Object.fromEntries(await Promise.all(NODES.map(async (node) => [node, await raw.get(node)])));
    const keys = cluster.servers.map(async (server) => {
      const names = (await server.client().keys('*')).sort();
      return Object.fromEntries(await Promise.all(names.map(async (name) => [name, await server.client().get(name)])));
    });
    const stored = { runIds: await runIdsOf(cluster), nodes, keys: await Promise.all(keys) };
    writeFileSync(path, `${JSON.stringify(stored, null, 1)}\n`);
  }

  async function startHalfWay() {
    if (process.env.RECORD_RECEIPTS) await record(process.env.RECORD_RECEIPTS);
    const cluster = await start();
    const [text, runIds] = [readFileSync(path, 'utf8'), await runIdsOf(cluster)];
    // A receipt names the two processes.
    const { nodes, keys } = JSON.parse(
      JSON.parse(text).runIds.reduce((all: string, id: string, at: number) => all.replaceAll(id, runIds[at]), text),
    );
    const raw = await rawAccess(cluster.coordinator);
    for (const [node, data] of Object.entries<string>(nodes)) await raw.put(node, data);
    for (const [at, server] of cluster.servers.entries()) await server.client().mset(keys[at]);
    expect(unfinishedSlots(await cluster.topology())[0].state).toBe(state);
    succeeded(await cluster.cli('proxy', 'resync', '--force', '--yes'));
    return cluster;
  }

  test.for([
    ['--resume', 2],
    ['--abort', 1],
  ] as const)('%s ends it, with what clients wrote since', async ([flag, owner]) => {
    const cluster = await startHalfWay();
    const client = cluster.proxies[0].client();
    await client.del(KEYS[0], KEYS[39]);
    await client.mset(KEYS[1], 'new', KEYS[38], 'new');
    succeeded(await cluster.cli('slot-migrate', flag));
    expect(slotsOwnedBy(await cluster.topology(), owner)).toEqual(expect.arrayContaining(SLOTS));
    expect(await client.mget(KEYS)).toEqual([null, 'new', ...KEYS.slice(2, 38), 'new', null]);
    expect(await Promise.all(cluster.servers.map((server) => server.client().dbsize()))).toEqual(
      owner === 2 ? [0, 38] : [38, 0],
    );
  });

  test('its receipt still shows that the target was flushed', async () => {
    const cluster = await startHalfWay();
    await cluster.servers[1].client().flushall();
    const { json } = await cluster.cli('slot-migrate', '--resume', '--json');
    expect(json.error.code).toBe(servers === 'codis' ? 'keys-lost' : 'last-copy');
  });
});
