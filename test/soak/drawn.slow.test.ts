/**
 * Each round draws its servers, its applications and its faults from a seed, and runs one use of the engine to its end.
 * No fault here destroys data, so every acknowledged write must be kept. SOAK_ROUNDS and SOAK_SEED vary the rounds.
 */
import { createHash } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, it } from 'vitest';
import { ALL_SLOTS, slotRange } from '../../src/model/slots.js';
import { productUrl } from '../cutover/support.js';
import { load, missingThroughProxy, named } from '../migrate/codis-support.js';
import { addReplica, addSentinels, infoOf } from '../replication/support.js';
import { hasRealCodis, hasRedis8, hasValkey, keyInSlot, runInProcess, seededRandom } from '../support/index.js';
import {
  redisEndpoint,
  snapshot,
  startCluster,
  startDashboard,
  startServer,
  succeeded,
  withOwnCleanup,
} from '../support/index.js';
import type { CliArgs, CliProcess, Cluster, Dashboard, Server, ServerKind } from '../support/index.js';
import { BigValues } from './big-values.js';
import { Clients, type KindName } from './clients.js';

const MOVES = ['a part of a group', 'a whole group', 'beside a dashboard'] as const;
const USES = [...MOVES, 'a cutover', 'an undo', 'an export', 'an import'] as const;
const ROUNDS = Number(process.env.SOAK_ROUNDS ?? USES.length);
const SEED = Number(process.env.SOAK_SEED ?? 1);
const FAULTS_PER_ROUND = Number(process.env.SOAK_ROUND_FAULTS ?? 2);

const STOCK: ServerKind[] = [
  'redis',
  ...(hasRedis8 ? ['redis8' as const] : []),
  ...(hasValkey ? ['valkey' as const] : []),
];
const POLICIES = ['noeviction', 'allkeys-lru', 'allkeys-random', 'volatile-lru', 'volatile-ttl', 'volatile-random'];
const HARDENED = ['DEBUG', 'FLUSHALL', 'FLUSHDB', 'KEYS'].flatMap((name) => ['--rename-command', name, '']);
const MOVING = slotRange(0, 31);

function draw(seed: number) {
  // Hashed, or neighbouring seeds would begin with nearly the same draws.
  const random = seededRandom(createHash('sha256').update(`${seed}`).digest().readUInt32BE());
  const oneOf = <T>(choices: readonly T[]) => choices[random(choices.length)];
  const use = USES[seed % USES.length];
  // Any direction: where dumps do not fit, values go by commands.
  const kinds: ServerKind[] = use === 'beside a dashboard' ? ['codis'] : ['codis', 'codis', ...STOCK];
  const [source, target] = [oneOf(kinds), oneOf([...MOVES, 'an import'].includes(use) ? kinds : STOCK)];
  return {
    ...{ use, source, target },
    serverArgs: [...(random(2) ? HARDENED : []), ...(random(3) ? [] : ['--appendonly', 'yes'])],
    /** The source is nearly full, under this policy. */
    policy: random(2) ? oneOf(POLICIES) : undefined,
    hasSentinel: random(3) === 0 && use !== 'beside a dashboard',
    hasScripts: random(4) > 0,
    hasBigValues: random(4) > 0,
    random,
  };
}

interface Stage {
  readonly cluster: Cluster;
  readonly run: CliProcess;
  readonly servers: Server[];
  readonly dashboard?: Dashboard;
  readonly random: (below: number) => number;
}

const briefly = ({ run, random }: Stage) => Promise.race([run.done, sleep(50 + random(1800))]);

/** Each says whether it could be applied. */
const FAULTS: Record<string, (stage: Stage) => Promise<unknown> | boolean> = {
  kill: ({ run }) => (run.kill('SIGKILL'), true),
  stop: ({ run }) => (run.kill('SIGINT'), true),
  async frozenTool(stage) {
    stage.run.kill('SIGSTOP');
    await briefly(stage);
    stage.run.kill('SIGCONT');
    return true;
  },
  async frozenProcess(stage) {
    const daemons = [...stage.servers, ...stage.cluster.proxies];
    const daemon = daemons[stage.random(daemons.length)];
    daemon.freeze();
    await briefly(stage);
    daemon.thaw();
    return true;
  },
  async cutFeed({ servers: [source], random }) {
    return Number(await source.client().client('KILL', 'TYPE', random(2) ? 'pubsub' : 'slave')) > 0;
  },
  async promotion({ cluster }) {
    const replica = (await cluster.topology()).groups[0].servers[1]?.server;
    return replica !== undefined && (await cluster.cli('server', 'promote', replica, '--yes')).code === 0;
  },
  async foreignPush({ dashboard }) {
    // The push is made even if the run has changed the routes again before they are read back.
    return (
      dashboard &&
      [0, 1].includes((await runInProcess([`--dashboard=${dashboard.address}`, '--resync-group', '--gid=1'])).code!)
    );
  },
};

async function playRound(seed: number): Promise<void> {
  const { random, ...drawn } = draw(seed);
  const { use, source: kind, serverArgs, policy } = drawn;
  const coordinator = use === 'beside a dashboard' && !hasRealCodis ? 'filesystem' : 'zookeeper';
  const cluster = await startCluster({ servers: kind, groups: 1, proxies: 2, coordinator, serverArgs });
  const isMove = MOVES.includes(use);
  // An import's source is the product under test, and its target another.
  const importer = use === 'an import' && (await startCluster({ servers: drawn.target, groups: 1, serverArgs }));
  const source = cluster.servers[0];
  const target = importer ? importer.servers[0] : await startServer(drawn.target, { args: serverArgs });
  if (isMove) {
    succeeded(await cluster.cli('group', 'add', 2));
    succeeded(await cluster.cli('server', 'add', target.address, '--group', 2));
  }
  if (drawn.hasSentinel) {
    await addReplica(cluster, kind);
    await addSentinels(cluster, 1);
  }
  const dashboard = use === 'beside a dashboard' ? await startDashboard(cluster) : undefined;

  const isWhole = use === 'a whole group' || !isMove;
  const hasStreams = kind !== 'codis' && drawn.target !== 'codis';
  const kinds: KindName[] = ['string', 'hash', 'list', 'set', 'zset', ...(hasStreams ? ['stream' as const] : [])];
  if (drawn.hasScripts) kinds.push('script', 'union', ...(isWhole ? ['untagged' as const] : []));
  const clients = new Clients(cluster.proxies, { slots: isWhole ? ALL_SLOTS : MOVING, kinds, keys: 600, seed });
  await clients.refill();
  const idle = await load(source, named(`{${keyInSlot(random(32))}}idle:`, 1500), 'x'.repeat(policy ? 8000 : 10));
  const big = drawn.hasBigValues ? new BigValues(cluster.proxies[0], keyInSlot(random(32)), hasStreams) : undefined;
  await big?.start();
  if (policy !== undefined) {
    await source.client().config('SET', 'maxmemory-policy', policy);
    // The clients' own writes and connections need some of the room.
    // An undo also needs room for what they write to the target meanwhile.
    const room = (use === 'an undo' ? 32 : 6) * 2 ** 20;
    await source.client().config('SET', 'maxmemory', Number((await infoOf(source)).used_memory) + room);
  }
  clients.start();

  const cutover = ['cutover', 'run', target.address, '--switch', '--forward', target.address, '--max-hold', '5s'];
  if (use === 'an undo') succeeded(await cluster.cli(...cutover, '--timeout', '30s'));
  const follows = use === 'an export' || use === 'an import';
  const command: CliArgs = {
    'a cutover': cutover,
    'an undo': ['cutover', 'undo', '--max-hold', '5s'],
    'an export': ['key', 'export', target.address, '--follow', '--replace'],
    'an import': ['key', 'import', productUrl(cluster), '--follow', '--replace'],
  }[use as string] ?? [
    'slot-migrate',
    '--slots',
    isWhole ? '0-1023' : '0-31',
    '--target',
    2,
    ...(isWhole ? [] : ['--batch', 8]),
  ];
  const product = importer || cluster;
  const stopClients = () => Promise.all([clients.pause(), big?.pause()]);
  const story = [JSON.stringify(drawn)];
  const struck: string[] = [];
  for (let runs = 1; ; runs++) {
    const run = product.spawn(
      ...command,
      '--rate',
      2000,
      '--yes',
      '--json',
      '--progress',
      'json',
      '--lock-timeout',
      '60s',
    );
    await run.waitForStderr(/"progress"/).catch(() => {});
    while (
      struck.length < FAULTS_PER_ROUND &&
      (await Promise.race([run.done.then(() => false), sleep(random(1200), true)]))
    ) {
      const [name, fault] = Object.entries(FAULTS)[random(Object.keys(FAULTS).length)];
      if (
        await fault({
          cluster,
          run,
          servers: use === 'an undo' ? [target, source] : [source, target],
          dashboard,
          random,
        })
      )
        struck.push(name);
    }
    if (follows && (await run.waitForStderr(/following writes; next/).catch(() => false))) {
      await stopClients();
      await product.cli('move', 'stop');
    }
    const { code, json, stderr } = await run.done;
    story.push(`${struck}: exit ${code} ${JSON.stringify(json?.error)} ${stderr.match(/^.*warning.*$/gm) ?? ''}`);
    if (code === 0) break;
    expect(runs, story.join('\n')).toBeLessThan(FAULTS_PER_ROUND + 3);
    expect(json?.error?.code, story.join('\n')).not.toBe('internal');
  }

  await stopClients();
  const { evicted_keys, role } = await infoOf(source);
  // As a replica it evicts for reasons of its own, such as the buffer of an AOF rewrite.
  const evicted = role === 'master' ? evicted_keys : '0';
  // The test's own reads would not fit.
  await source.client().config('SET', 'maxmemory', 0);
  await clients.verify();
  const outcome = {
    wrong: [...clients.wrong, ...((await big?.stop()) ?? [])],
    missing: await missingThroughProxy(cluster, idle),
    evicted,
  };
  expect(outcome, story.join('\n')).toEqual({ wrong: [], missing: 0, evicted: '0' });
  if (follows) {
    const master = redisEndpoint((await cluster.topology()).groups[0].servers[0].server) as Server;
    expect(await snapshot([target]), story.join('\n')).toEqual(await snapshot([master]));
  }
  expect(struck.length, 'faults that struck').toBeGreaterThan(0);
  if (isMove) succeeded(await cluster.cli('key', 'strays'));
  if (process.env.SOAK_ROUNDS) console.log(JSON.stringify({ seed, ...drawn, struck, replies: clients.replies }));
}

it.for(Array.from({ length: ROUNDS }, (_, round) => SEED + round))('seed %i keeps every acknowledged write', (seed) =>
  withOwnCleanup(() => playRound(seed)),
);
