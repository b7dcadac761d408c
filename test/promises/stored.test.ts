/** What release 1.0 stored opens whole: its journals, a saved plan, a dump and a cluster file. */
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, describe, expect, test } from 'vitest';
import { unfinishedSlots } from '../../src/model/moves.js';
import { slotsOwnedBy } from '../../src/model/topology.js';
import { rawAccess } from '../zk-store/raw.js';
import { type CliArgs, coordinatorEnv, coordinatorOf, expectKeysInPlace, keyInSlot } from '../support/index.js';
import { loadTopology, runInProcess, type ServerKind, snapshot, startProxy, startServer } from '../support/index.js';
import { stopAll, succeeded, tempDir, waitFor, withOwnCleanup } from '../support/index.js';
import { recorded, recordedJson, spawnRelease } from './release.js';

const PRODUCT = 'orders';
/** The recordings name their servers. */
const PORTS = [19_701, 19_702];
const SLOTS = [0, 1, 2, 3];
const KEYS = SLOTS.flatMap((slot) => [...Array(10).keys()].map((n) => keyInSlot(slot, `k${n}:`)));
const NODES = [
  'codis-admin',
  'group/group-0001',
  'group/group-0002',
  ...SLOTS.map((slot) => `slots/slot-000${slot}`),
].map((name) => `/codis3/${PRODUCT}/${name}`);

afterEach(stopAll);

async function startSite(kind: ServerKind) {
  const coordinator = await coordinatorOf('filesystem');
  const env = { ...coordinatorEnv(coordinator), CODIS_PRODUCT: PRODUCT };
  const servers = await Promise.all(PORTS.map((port) => startServer(kind, { port })));
  return {
    ...{ env, servers, raw: await rawAccess(coordinator) },
    topology: () => loadTopology(coordinator, PRODUCT),
    cli: (...args: CliArgs) => runInProcess(args, { env }),
  };
}

type Site = Awaited<ReturnType<typeof startSite>>;

async function fill({ servers, cli }: Pick<Site, 'servers' | 'cli'>, slots: string): Promise<void> {
  succeeded(await cli('product', 'create', PRODUCT));
  succeeded(await cli('group', 'add', 1, 2));
  for (const [index, { address }] of servers.entries())
    succeeded(await cli('server', 'add', address, '--group', index + 1));
  succeeded(await cli('slot-init', '--slots', slots, '--group', 1));
  await servers[0].client().mset(KEYS.flatMap((key) => [key, key]));
}

function withRelease<T>(kind: ServerKind, slots: string, use: (site: Site) => Promise<T>): () => Promise<T> {
  return () =>
    withOwnCleanup(async () => {
      const site = await startSite(kind);
      const released = { ...site, cli: (...args: CliArgs) => spawnRelease(args, site.env).done };
      await fill(released, slots);
      return use(released);
    });
}

/** Kills the release once slot 0 has got to this state, and keys are on both servers. */
async function killHalfWay({ env, servers, topology }: Site, state: string, pace: CliArgs): Promise<void> {
  const { child, done } = spawnRelease(['slot-migrate', '--slots', '0-3', '--target', 2, '--batch', 2, ...pace], env);
  await waitFor(
    async () => (await topology()).slots[0].action.state === state && (await servers[1].client().dbsize()) > 2,
  );
  child.kill('SIGKILL');
  await done;
}

describe.for([
  ['codis', 'migrating', ['--rate', 10, '--method', 'semi-async']],
  ['redis', 'finished', ['--pause', '1m']],
] as const)('a half-finished journal of %s servers', ([kind, state, pace]) => {
  async function startHalfWay() {
    const stored = await recordedJson(
      `journal-${kind}.json`,
      withRelease(kind, '0-3', async (site) => {
        await killHalfWay(site, state, pace);
        const nodes = await Promise.all(NODES.map(async (path) => [path, await site.raw.get(path)]));
        const keys = await Promise.all(site.servers.map((server) => server.client().keys('k*')));
        return { nodes: Object.fromEntries(nodes), keys: keys.map((names) => names.sort().join(' ')) };
      }),
    );
    const site = await startSite(kind);
    for (const [path, text] of Object.entries<string>(stored.nodes)) await site.raw.put(path, text);
    for (const [index, names] of stored.keys.entries()) {
      await site.servers[index].client().mset(names.split(' ').flatMap((key) => [key, key]));
    }
    expect(unfinishedSlots(await site.topology())[0].state).toBe(state);
    const proxy = await startProxy({ product: PRODUCT });
    succeeded(await site.cli('proxy', 'add', proxy.adminAddress));
    return { site, proxy };
  }

  test.for([
    ['--resume', 2],
    ['--abort', 1],
  ] as const)('is ended by %s, with what clients wrote since', async ([flag, owner]) => {
    const { site, proxy } = await startHalfWay();
    await proxy.client().del(KEYS[0], KEYS[39]);
    await proxy.client().mset(KEYS[1], 'new', KEYS[38], 'new');
    succeeded(await site.cli('slot-migrate', flag));
    expect(slotsOwnedBy(await site.topology(), owner)).toEqual(SLOTS);
    expect(await proxy.client().mget(KEYS)).toEqual([null, 'new', ...KEYS.slice(2, 38), 'new', null]);
    expect(await site.servers[2 - owner].client().dbsize()).toBe(0);
  });

  test.runIf(kind === 'redis')('has no receipt, and still keeps the last copies from a flushed target', async () => {
    const { site } = await startHalfWay();
    await site.servers[1].client().flushall();
    expect((await site.cli('slot-migrate', '--resume', '--json')).json.error.code).toBe('last-copy');
    expect(await site.servers[0].client().exists(...KEYS)).toBe(KEYS.length);
  });
});

describe('files', () => {
  const groups = PORTS.map((port, index) => `[[group]]\nid = ${index + 1}\nservers = ["127.0.0.1:${port}"]\n`);

  async function expectApplied(path: string, slotsOfGroup2: number): Promise<void> {
    const site = await startSite('redis');
    await fill(site, '0-1023');
    const before = await snapshot(site);
    succeeded(await site.cli('apply', path, '--yes'));
    expect(slotsOwnedBy(await site.topology(), 2)).toHaveLength(slotsOfGroup2);
    await expectKeysInPlace(site, before);
  }

  test('a saved plan is applied', async () => {
    const save = withRelease('redis', '0-1023', async ({ cli }) => {
      const [file, plan] = ['cluster.toml', 'plan.json'].map((name) => join(tempDir(), name));
      writeFileSync(file, `${groups.join('')}slots = "0-1"\n`);
      await cli('plan', file, '--out', plan);
      return readFileSync(plan, 'utf8');
    });
    await expectApplied(await recorded('plan.json', save), 2);
  });

  test('a cluster file is applied', async () => {
    const save = withRelease('redis', '0-1023', async ({ cli }) => {
      succeeded(await cli('slot-migrate', '--slots', '0-2', '--target', 2));
      return succeeded(await cli('export')).stdout;
    });
    await expectApplied(await recorded('cluster.toml', save), 3);
  });

  test('a dump is restored, journal and all, and dumps the same again', async () => {
    const save = withRelease('redis', '0-3', async (site) => {
      await killHalfWay(site, 'finished', ['--pause', '1m']);
      return succeeded(await site.cli('config', 'dump')).stdout;
    });
    const path = await recorded('dump.json', save);
    const site = await startSite('redis');
    succeeded(await site.cli('config', 'restore', path, '--yes'));
    const states = unfinishedSlots(await site.topology()).map(({ state }) => state);
    expect(states).toEqual(['finished', 'finished', 'copying', 'copying']);
    expect(succeeded(await site.cli('config', 'dump')).json).toEqual(JSON.parse(readFileSync(path, 'utf8')));
  });
});
