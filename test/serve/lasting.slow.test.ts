/** What `serve` costs, on 40 groups. For a long run, set OBSERVATIONS=10000. */
import { readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { beforeAll, expect, test } from 'vitest';
import { type Cluster, type Serve, spawnCli, startServe, withOwnCleanup } from '../support/index.js';
import { startWideCluster } from './support.js';

const OBSERVATIONS = Number(process.env.OBSERVATIONS ?? 60);
const MB = 1024 ** 2;
const PATHS = ['/api/page/view', '/api/page/trends', '/api/page/locate?key=k', '/metrics', '/topom'];
/** Has the process tell the size of its live heap on SIGUSR2. */
const HEAP_PROBE = `let n = 0; process.on('SIGUSR2', () => { gc(); console.log('heap', ++n, process.memoryUsage().heapUsed); })`;

let cluster: Cluster;
beforeAll(async () => void (cluster = await startWideCluster()));

async function infoCalls(): Promise<number> {
  return Number(/cmdstat_info:calls=(\d+)/.exec(await cluster.servers[0]!.client().info('commandstats'))?.[1]);
}

test('viewers add no load on the cluster', () =>
  withOwnCleanup(async () => {
    const serve = await startServe(cluster, '--interval', '1h');
    const before = await infoCalls();
    for (let round = 0; round < 20; round++) {
      for (const path of PATHS) expect((await serve.ask(path)).status).toBe(200);
    }
    expect(await infoCalls()).toBe(before + 1);
  }));

test(
  'with 20 open pages it stays under 150 MB, and does not grow',
  { timeout: 120_000 + OBSERVATIONS * 2000 },
  async () => {
    const env = {
      ...cluster.env,
      NODE_OPTIONS: `--expose-gc --import=data:text/javascript,${encodeURIComponent(HEAP_PROBE)}`,
    };
    const serve = await startServe({ spawn: (...args) => spawnCli(args, { env }) }, '--interval', '100ms');
    let probes = 0;
    async function heapAfter(observations: number): Promise<number> {
      // Each observation sends one INFO, and so does each look at the count.
      for (let made = 0, last = await infoCalls(); made < observations;) {
        await Promise.all([viewAll(serve), sleep(1000)]);
        const now = await infoCalls();
        [made, last] = [made + now - last - 1, now];
      }
      serve.kill('SIGUSR2');
      return Number((await serve.waitForStdout(new RegExp(`heap ${++probes} (\\d+)\n`)))[1]);
    }

    const [warm, later] = [await heapAfter(30), await heapAfter(OBSERVATIONS)];
    const peak = Number(/VmHWM:\s+(\d+)/.exec(readFileSync(`/proc/${serve.pid}/status`, 'utf8'))?.[1]) * 1024;
    if (process.env.OBSERVATIONS) console.log({ peakMB: peak / MB, warmHeapMB: warm / MB, laterHeapMB: later / MB });
    expect(peak).toBeLessThan(150 * MB);
    // An observation under way holds a few MB. To keep each one would take more than 1 MB a time.
    expect(later - warm).toBeLessThan(8 * MB);
  },
);

/** What 20 pages, a scraper and a codis-fe ask for in a second, and more. */
function viewAll(serve: Serve): Promise<unknown> {
  return Promise.all(
    [...PATHS, ...new Array(20).fill(PATHS[0]), ...new Array(4).fill(PATHS[1])].map((path) => serve.ask(path)),
  );
}
