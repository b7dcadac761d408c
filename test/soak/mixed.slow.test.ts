/**
 * Strikes moves, aborts and repairs with seeded faults under traffic, and judges by what the clients were told.
 * SOAK_FAULTS is the number for each of the eight set-ups, and SOAK_SEED varies them.
 */
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, it } from 'vitest';
import { succeeded } from '../support/index.js';
import { type Fault, LONE_FAULTS, REPLICATED_FAULTS } from './faults.js';
import { ABORT, FIX, RESUME, type Setup, Site, SLOTS } from './site.js';

const FAULTS = Number(process.env.SOAK_FAULTS ?? 3);
const SEED = Number(process.env.SOAK_SEED ?? 1);
const PACE = ['--batch', 2, '--rate', 2000];

const MOVERS = [
  { method: 'sync', servers: 'codis', scripts: true },
  { method: 'semi-async', servers: 'codis', scripts: false },
  { method: 'copy', servers: 'redis', scripts: true },
  { method: 'copy', servers: 'codis', scripts: true },
] as const;
const SETUPS = MOVERS.flatMap((each) => [false, true].map((replicated) => ({ ...each, replicated })));

async function nextCommand(site: Site) {
  const pace = [...PACE, '--method', site.setup.method];
  if (await site.isUnfinished()) return [[...RESUME, ...pace], [...ABORT, ...pace], FIX][site.random(3)];
  const target = 3 - (await site.cluster.topology()).slots[SLOTS.at(-1)!].group_id;
  return ['slot-migrate', '--slots', SLOTS.join(), '--target', target, ...pace];
}

/** Says whether the command was still running when the fault struck. */
async function strike(site: Site, name: string, fault: Fault, spanMs: number): Promise<boolean> {
  if (fault.quiet) await site.pauseClients();
  await fault.prepare?.(site);
  const command = await nextCommand(site);
  const progress = command === FIX ? [] : ['--progress', 'json'];
  const run = site.cluster.spawn(...command, ...progress, '--yes', '--json', '--timeout', '1s');
  const ended = run.done.then((result) => site.record(command, result));
  // Its first words come once it has begun to change something.
  await run.waitForStderr(command === FIX ? /./ : /"progress"/).catch(() => {});
  const isRunning = await Promise.race([ended.then(() => false), sleep(site.random(spanMs), true)]);
  if (isRunning) {
    site.story.push(`FAULT ${name}`);
    await fault.strike(site, { kill: run.kill, ended });
  }
  await ended;
  if (fault.quiet && isRunning) await site.clients.verify();
  site.clients.start();
  expect(site.clients.wrong).toEqual([]);
  return isRunning;
}

async function soak(setup: Setup, site: Site) {
  const faults = Object.entries(setup.replicated ? REPLICATED_FAULTS : LONE_FAULTS);
  site.clients.start();
  const spanMs = succeeded(await site.cli(...(await nextCommand(site)))).json.moved.elapsedMs;
  const tally: Record<string, number> = {};
  // Each kind comes once in each round, in an order of the round's own.
  for (let struck = 0, misses = 0, round: typeof faults = []; struck < FAULTS;) {
    if (round.length === 0)
      round = faults
        .map((each) => [site.random(1e6), each] as const)
        .sort(([a], [b]) => a - b)
        .map(([, each]) => each);
    const [name, fault] = round[0];
    if (await strike(site, name, fault, Math.ceil(spanMs / (1 + misses)))) {
      [struck, misses, tally[name]] = [struck + 1, 0, (tally[name] ?? 0) + 1];
      round.shift();
    } else expect(++misses, 'commands in a row that ended before their fault').toBeLessThan(30);
  }
  await site.insist(FIX);
  await site.pauseClients();
  await site.clients.verify();
  expect(site.clients.wrong).toEqual([]);
  succeeded(await site.cli('key', 'strays'));
  return { ...tally, replies: site.clients.replies, errors: site.clients.errors };
}

it.for(SETUPS)(
  `$method on $servers, replicated $replicated, keeps every acknowledged write through ${FAULTS} faults`,
  { timeout: 300_000 + FAULTS * 30_000 },
  async (setup) => {
    const site = await Site.start(setup, SEED + SETUPS.indexOf(setup));
    const tally = await soak(setup, site).catch((error) => {
      console.error(site.story.slice(-25).join('\n'));
      throw error;
    });
    if (process.env.SOAK_FAULTS) console.log(setup.method, setup.servers, JSON.stringify(tally));
    await site.cluster.stop();
  },
);
