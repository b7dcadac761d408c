/**
 * Strikes backups under traffic, and restores, with seeded faults. SOAK_FAULTS is the number for each set-up, and
 * SOAK_SEED varies them.
 */
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, it } from 'vitest';
import { newFile, PATIENT, pipeInto } from '../backup/support.js';
import { startRedis, succeeded } from '../support/index.js';
import type { CliArgs, CliProcess } from '../support/index.js';
import { readCounts } from './clients.js';
import { Site, SLOTS } from './site.js';

const FAULTS = Number(process.env.SOAK_FAULTS ?? 2);
const SEED = Number(process.env.SOAK_SEED ?? 1);

const STRIKES: Record<string, (site: Site, run: CliProcess) => Promise<unknown>> = {
  kill: async (_, run) => run.kill('SIGKILL'),
  async freeze(site, run) {
    run.kill('SIGSTOP');
    await sleep(site.random(1500));
    run.kill('SIGCONT');
  },
  async cutConnections(site) {
    return (await site.master(1)).client().client('KILL', 'TYPE', site.random(2) ? 'pubsub' : 'slave');
  },
  async move(site) {
    const target = 3 - (await site.cluster.topology()).slots[0].group_id;
    await site.insist(['slot-migrate', '--slots', SLOTS.join(), '--target', target]);
  },
  async promotion(site) {
    const { slots, groups } = await site.cluster.topology();
    await site.insist(['server', 'promote', groups[slots[0].group_id - 1].servers[1].server]);
  },
};

/** Runs the command under one fault, and again as an operator would if that has ended it. */
async function strike(site: Site, ...command: CliArgs): Promise<void> {
  const run = site.cluster.spawn(...command, '--rate', 10, '--json', '--progress', 'json');
  await run.waitForStderr(/"keysDone":[1-9]/);
  const [name, fault] = Object.entries(STRIKES)[site.random(Object.keys(STRIKES).length)];
  site.story.push(`FAULT ${name}`);
  await fault(site, run);
  // It crawls until they are still, so that what the clients were last told is what the backup must have.
  await site.pauseClients();
  if (name !== 'kill') await site.cli('move', 'pace', '--rate', 'none');
  const result = site.record(command, await run.done);
  succeeded(name === 'kill' ? await site.cli(...command, '--lock-timeout', '60s') : result);
}

async function soak(site: Site): Promise<void> {
  const { clients } = site;
  const [file, plain] = [newFile(), await startRedis()];
  for (let round = 0; round < FAULTS; round += 2) {
    clients.start();
    await strike(site, 'backup', 'create', file, '--force', ...PATIENT);
    await clients.verify();
    await plain.client().flushall();
    pipeInto(plain, file);
    expect(await readCounts(plain, clients.counters)).toEqual(clients.counters.map(({ possible }) => possible[0]));

    const lost = clients.counters.filter(() => site.random(2) === 0);
    await Promise.all(lost.map(({ key, db }) => site.cluster.proxies[0].client(db).del(key)));
    await strike(site, 'backup', 'restore', file);
    await clients.verify();
    expect(clients.wrong).toEqual([]);
  }
  succeeded(await site.cli('key', 'strays'));
}

it.for(['codis', 'redis'] as const)(
  `backups and restores on %s lose nothing through ${FAULTS} faults`,
  { timeout: 300_000 + FAULTS * 60_000 },
  async (servers) => {
    const site = await Site.start(
      { servers, method: 'copy', scripts: true, replicated: true },
      SEED + Number(servers === 'redis'),
    );
    await soak(site).catch((error) => {
      console.error(site.story.slice(-25).join('\n'));
      throw error;
    });
    await site.cluster.stop();
  },
);
