/** Returns or drops strays. It changes no metadata, so it also works beside a dashboard and under an unfinished move. */
import { permitDeletion } from '../../live/deletion/guard.js';
import type { DeletionContext, DeletionPermit } from '../../live/deletion/guard.js';
import { refuseFailovers } from '../../live/failovers.js';
import { Meter } from '../../live/meter.js';
import { Steering } from '../../live/steering.js';
import { MemoryGuard } from '../../migrate/memory-guard.js';
import { describeSlots } from '../../model/change.js';
import { counted } from '../../model/quantities.js';
import type { Pacing } from '../../model/settings.js';
import type { StrayAction, StrayReport, StrayWork } from '../../model/strays.js';
import { readInfo } from '../../remote/server-info.js';
import { existing } from '../cluster.js';
import type { Cluster } from '../cluster.js';
import { afterChanges } from '../edit.js';
import { withHistory } from '../history.js';
import { takeLock } from '../lock/take.js';
import { Ends } from './ends.js';
import { describeStrays } from './list.js';
import type { StrayRequest } from './list.js';
import { findStrayServers, visitStrays } from './lots.js';
import type { Lot, StrayServer } from './lots.js';
import { PageReturner } from './return-page.js';

export interface ClearRequest extends StrayRequest {
  readonly action: StrayAction;
  readonly pacing: Pick<Pacing, 'rate' | 'allowEviction'>;
  /** Gets the strays after the checks, and throws to decline. Without it they are not compared beforehand. */
  readonly confirm?: (found: StrayReport) => Promise<void>;
}

interface Clearing extends DeletionContext {
  readonly request: ClearRequest;
  readonly meter: Meter;
  readonly work: StrayWork;
  /** How long a permit is good for. */
  readonly permitLifeMs: number;
}

interface Job {
  readonly permit: DeletionPermit;
  clear(database: number, keys: readonly Buffer[]): Promise<void>;
}

/** Redis 3.2's scan can miss keys while deletions shrink its table, so passes go on until one finds nothing to do. */
const MOST_PASSES = 5;

/** Gives what was done, and the strays that are left. */
export async function clearStrays(cluster: Cluster, request: ClearRequest): Promise<StrayWork & StrayReport> {
  const { settings, remotes, report, signal } = cluster;
  const { via, product } = await cluster.backend();
  const lock = via === 'coordinator' ? await takeLock(cluster, cluster.requireStore(), product) : undefined;
  try {
    const topology = lock ? existing(lock.exists ? lock.topology : undefined, product) : await cluster.read();
    const meter = new Meter({ progress: () => undefined }, new Steering(request.pacing));
    const work: StrayWork = { returned: 0, deleted: 0 };
    // A dashboard can begin a move at any time, so beside one the proxies are asked before each page.
    const writer = lock ?? { topology, confirmLock: () => Promise.resolve() };
    const permitLifeMs = lock ? 1000 : 0;
    const clearing: Clearing = { settings, remotes, report, signal, writer, request, meter, work, permitLifeMs };
    const search = () => findStrayServers(cluster, topology, request, lock === undefined);

    const found = await search();
    const ends = new Ends(cluster, topology);
    const jobs = await prepareJobs(clearing, ends, found.answers);
    if (jobs.size === 0) return { ...work, ...(await describeStrays(cluster, topology, found, request.limit)) };
    await request.confirm?.(await describeStrays(cluster, topology, found, request.limit));
    return await withHistory(cluster, describeJobs(request.action, found.answers), async () => {
      try {
        for (const server of found.answers) await clearServer(clearing, server, jobs);
        const left = await describeStrays(cluster, topology, await search(), request.limit);
        return { ...work, ...(request.pacing.allowEviction && { evicted: meter.totals.evicted ?? 0 }), ...left };
      } catch (error) {
        const done = `${counted(work.returned, 'key')} returned and ${counted(work.deleted, 'stray')} deleted so far`;
        throw afterChanges(error, done);
      }
    });
  } finally {
    await lock?.release();
  }
}

/** Every permit is obtained before the first key is touched. Keys of slots with no group have nowhere to return to. */
async function prepareJobs(clearing: Clearing, ends: Ends, servers: readonly StrayServer[]): Promise<Map<Lot, Job>> {
  const { remotes, writer, request, meter, work } = clearing;
  const jobs = new Map<Lot, Job>();
  for (const { group, lots } of servers) {
    await refuseFailovers(remotes, writer.topology, [group]);
    const stray = await ends.of(group);
    for (const lot of lots) {
      const ownerGroup = lot.owners.at(-1);
      const asked = { server: stray.server, slots: lot.slots };
      if (request.action === 'drop') {
        const permit = await permitDeletion(clearing, { ...asked, grounds: 'unwanted' });
        const clear: Job['clear'] = async (database, keys) => {
          await permit.deleteKeys(database, keys);
          work.deleted += keys.length;
        };
        jobs.set(lot, { permit, clear });
      } else if (ownerGroup !== undefined) {
        const permit = await permitDeletion(clearing, { ...asked, grounds: 'handed-over' });
        const owner = await ends.of(ownerGroup);
        const memory = new MemoryGuard(owner.server, await readInfo(owner.server), { pacing: request.pacing, meter });
        const returner = new PageReturner(clearing, { group, lot, ends, stray, owner, memory, permit }, work);
        jobs.set(lot, { permit, clear: (database, keys) => returner.returnPage(database, keys) });
      }
    }
  }
  return jobs;
}

async function clearServer(clearing: Clearing, server: StrayServer, jobs: ReadonlyMap<Lot, Job>): Promise<void> {
  const { meter, signal, work, permitLifeMs, report } = clearing;
  const renewedAt = new Map<Job, number>();
  for (let pass = 0, before = -1; pass < MOST_PASSES && work.returned + work.deleted > before; pass++) {
    before = work.returned + work.deleted;
    await visitStrays(clearing, server, async (lot, database, keys) => {
      const job = jobs.get(lot);
      while (job !== undefined && keys.length > 0) {
        const [page, since] = [keys.splice(0, meter.batchSize(keys.length)), performance.now()];
        if (since - (renewedAt.get(job) ?? -Infinity) >= permitLifeMs) {
          await job.permit.renew();
          renewedAt.set(job, since);
        }
        await job.clear(database, page);
        await meter.pace(page.length, since, signal);
      }
    });
    report.detail(`${server.address}: ${counted(work.returned, 'key')} returned, ${work.deleted} deleted so far`);
  }
}

function describeJobs(action: StrayAction, servers: readonly StrayServer[]): string[] {
  return servers.map(
    ({ group, lots }) =>
      `${action} the stray keys of group ${group} in ${describeSlots(lots.flatMap(({ slots }) => slots))}`,
  );
}
