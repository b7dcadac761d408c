/** Kills the real process at random moments under traffic. SOAK_KILLS=50 is the long form; SOAK_SEED varies it. */
import { setTimeout as sleep } from 'node:timers/promises';
import { it } from 'vitest';
import { unfinishedSlots } from '../../src/model/moves.js';
import { slotRange } from '../../src/model/slots.js';
import { expectKeysInPlace, loadMixedKeys, seededRandom, snapshot, startCluster } from '../support/index.js';
import { startTraffic, succeeded } from '../support/index.js';

const KILLS = Number(process.env.SOAK_KILLS ?? 3);
const SEED = Number(process.env.SOAK_SEED ?? 1);
const SLOTS = slotRange(0, 31);
const FLAGS = ['--batch', 4, '--progress', 'json', '--json', '--timeout', '60s'];

// Semi-async can lose a script's writes.
it.for([
  { method: 'copy', servers: 'codis', scripts: true },
  { method: 'sync', servers: 'codis', scripts: true },
  { method: 'semi-async', servers: 'codis', scripts: false },
  { method: 'copy', servers: 'redis', scripts: true },
] as const)(
  `$method on $servers keeps every acknowledged write through ${KILLS} kills`,
  { timeout: 300_000 + KILLS * 30_000 },
  async ({ method, servers, scripts }, { expect }) => {
    const cluster = await startCluster({ servers, proxies: 2 });
    await loadMixedKeys(cluster.servers[0], 6000, { streams: servers !== 'codis' });
    const before = await snapshot(cluster);
    const traffic = startTraffic(cluster.proxies, { scripts, seed: SEED, slots: SLOTS, pauseMs: 5 });
    await traffic.progress(100);
    const random = seededRandom(SEED);
    const flags = [...FLAGS, '--method', method];
    const moveTo = (target: number) => ['slot-migrate', '--slots', SLOTS.join(), '--target', target, ...flags];
    const abort = ['slot-migrate', '--abort', ...flags];

    let spanMs: number = succeeded(await cluster.spawn(...moveTo(2)).done).json.moved.elapsedMs;
    let [target, aborting] = [1, false];
    const tally = { kills: 0, whileLocked: 0, whileAborting: 0, runsThatEnded: 0 };
    while (tally.kills < KILLS) {
      const run = cluster.spawn(...(aborting ? abort : moveTo(target)));
      // The first event comes once the request is journalled.
      await run.waitForStderr(/"progress"/).catch(() => {});
      await Promise.race([run.done, sleep((spanMs * random(1000)) / 1000)]);
      run.kill('SIGKILL');
      const result = await run.done;
      if (result.code !== null) succeeded(result);
      if (unfinishedSlots(await cluster.topology()).length === 0) {
        tally.runsThatEnded++;
        if (!aborting) [target, spanMs] = [3 - target, spanMs * 0.9];
        aborting = false;
        await traffic.progress(20);
        continue;
      }
      expect(result.code).toBeNull();
      const tables = await Promise.all(cluster.proxies.map((proxy) => proxy.routes()));
      tally.kills++;
      tally.whileLocked += +tables.flat().some(({ locked }) => locked);
      tally.whileAborting += +aborting;
      aborting ||= random(3) === 0;
    }
    succeeded(await cluster.cli(...(aborting ? abort : moveTo(target))));

    await traffic.progress(100);
    const report = await traffic.stop();
    expect(report).toMatchObject({ wrong: [], errors: [] });
    await expectKeysInPlace(cluster, before);
    expect(unfinishedSlots(await cluster.topology())).toEqual([]);
    for (const proxy of cluster.proxies) expect((await proxy.routes()).filter(({ locked }) => locked)).toEqual([]);
    if (process.env.SOAK_KILLS) console.log(method, servers, JSON.stringify({ ...tally, replies: report.operations }));
    await cluster.stop();
  },
);
