// The stand-in dashboard knows no sentinels.
import { afterEach, describe, expect, test } from 'vitest';
import { failure, infoOf } from '../replication/support.js';
import { hasRealCodis, startTraffic, succeeded, waitFor } from '../support/index.js';
import { seededRandom } from '../support/traffic.js';
import { expectOneMaster, startWatched, type Watched } from './cuts.js';

const PROMOTIONS = Number(process.env.SOAK_PROMOTIONS ?? 3);
const SEED = Number(process.env.SOAK_SEED ?? 1);

describe.skipIf(!hasRealCodis)('a planned promotion beside a dashboard with three sentinels', () => {
  let site: Watched;
  afterEach(() => site.cluster.stop());

  test("loses nothing when two of them miss every one of the dashboard's calls", async () => {
    site = await startWatched();
    const { cluster, master, replica, sentinels } = site;
    let cuts = 0;
    site.onCall(({ sentinel, isOurs, text }) => {
      if (isOurs || sentinel === 0 || !text.includes('get-master-addr-by-name')) return 'pass';
      cuts++;
      return 'cut';
    });
    const traffic = startTraffic(cluster.proxies);
    await traffic.progress();
    const { stderr } = succeeded(await cluster.cli('server', 'promote', replica.address, '--yes'));
    await traffic.progress();
    expect(await traffic.stop()).toMatchObject({ wrong: [] });
    expect([cuts > 0, stderr]).toEqual([true, expect.stringContaining('set up directly')]);
    await expectOneMaster(site, replica, master);
    // Only with the password does a sentinel learn of the replica.
    for (const sentinel of sentinels) {
      await waitFor(
        async () => ((await sentinel.client().call('SENTINEL', 'slaves', `${cluster.product}-1`)) as []).length,
      );
    }
  });

  test('turns back when one of them cannot be made to stop watching', async () => {
    site = await startWatched();
    const { cluster, master, replica } = site;
    site.onCall(({ sentinel, text }) => (sentinel === 2 && text.includes('remove') ? 'cut' : 'pass'));
    const result = await cluster.cli('server', 'promote', replica.address, '--yes', '--json');
    expect(failure(result)).toEqual([1, 'sentinel-unreachable']);
    await expectOneMaster(site, master, replica);
  });

  test('outlasts a late answer that makes the dashboard record the old master again', async () => {
    site = await startWatched();
    const { cluster, master, replica, relays } = site;
    const recorded = async () => (await cluster.stats()).group.models[0].servers[0].server;
    let stage: 'resync' | 'monitored' | 'reverting' | 'reverted' = 'resync';
    site.onCall(async ({ sentinel, isOurs, text }) => {
      if (sentinel !== 2) return 'pass';
      if (text.includes('monitor') && stage === 'resync') stage = 'monitored';
      if (stage !== 'monitored' || !text.includes('masters')) return 'pass';
      // After a resync the dashboard asks all three for the masters, and waits five seconds for the last.
      if (!isOurs) return 'hold';
      if ((await recorded()) !== replica.address || stage !== 'monitored') return 'pass';
      stage = 'reverting';
      relays[2]!.release();
      await waitFor(async () => (await recorded()) === master.address);
      stage = 'reverted';
    });
    succeeded(await cluster.cli('sentinel', 'resync'));
    succeeded(await cluster.cli('server', 'promote', replica.address, '--yes'));
    expect(stage).toBe('reverted');
    await expectOneMaster(site, replica, master);
  });

  test(
    `loses no write in ${PROMOTIONS} rounds with calls to them cut at random`,
    { timeout: 60_000 + PROMOTIONS * 30_000 },
    async () => {
      site = await startWatched();
      const { cluster } = site;
      const random = seededRandom(SEED);
      const tally = { ourCuts: 0, theirCuts: 0, reruns: 0 };
      site.onCall(({ isOurs }) => {
        if (random(100) >= (isOurs ? 8 : 15)) return 'pass';
        tally[isOurs ? 'ourCuts' : 'theirCuts']++;
        return random(2) === 0 ? 'cut' : 'pass-then-cut';
      });
      const traffic = startTraffic(cluster.proxies, { seed: SEED, scripts: true });
      let { master, replica } = site;
      for (let round = 0; round < PROMOTIONS; round++) {
        await traffic.progress();
        // A sentinel that is cut five times running counts as down, and the command says so.
        for (let tries = 1; ; tries++, tally.reruns++) {
          const result = await cluster.cli('server', 'promote', replica.address, '--yes', '--json');
          const roles = await Promise.all([master, replica].map(async (server) => (await infoOf(server)).role));
          expect(roles.toSorted()).toEqual(['master', 'slave']);
          if (result.code === 0) break;
          expect([result.json.error, tries < 5]).toEqual([
            expect.objectContaining({ code: 'sentinel-unreachable' }),
            true,
          ]);
        }
        [master, replica] = [replica, master];
        await expectOneMaster(site, master, replica);
      }
      await traffic.progress();
      const { wrong, operations, errors, longestMs } = await traffic.stop();
      console.log(JSON.stringify({ promotions: PROMOTIONS, ...tally, operations, errors: errors.length, longestMs }));
      expect([wrong, tally.theirCuts > 0]).toEqual([[], true]);
    },
  );
});
