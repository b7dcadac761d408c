/** Returns or drops strays. It changes no metadata, so it also works beside a dashboard and under an unfinished move. */
import { readInfo } from '../../clients/server-info.js';
import { permitDeletion } from '../../deletion/guard.js';
import type { DeletionContext, DeletionPermit } from '../../deletion/guard.js';
import type { Backend } from '../../edit/backend.js';
import type { Cluster } from '../../edit/cluster.js';
import { afterChanges } from '../../edit/edit.js';
import { withHistory } from '../../edit/history.js';
import { MemoryGuard } from '../../migrate/memory-guard.js';
import { describeSlots } from '../../model/change.js';
import { queuedSlots, unfinishedSlots } from '../../model/moves.js';
import { counted } from '../../model/quantities.js';
import type { Pacing } from '../../model/settings.js';
import type { StrayAction, StrayReport, StrayWork } from '../../model/strays.js';
import type { Topology } from '../../model/topology.js';
import { refuseFailovers } from '../../routing/failovers.js';
import { Meter } from '../../run/meter.js';
import { Steering } from '../../run/steering.js';
import type { Writer } from '../../zk-store/store.js';
import { StrayEnds } from './ends.js';
import { describeStrays, listStrays, slotsInMotion } from './list.js';
import type { StrayRequest } from './list.js';
import { findStrayServers, visitStrays } from './lots.js';
import type { Lot, StrayServer } from './lots.js';
import { PageReturner } from './return-page.js';
import { LockInTurns } from './turns.js';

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
  /** Absent beside a dashboard, and in a dry run. */
  readonly lock: LockInTurns | undefined;
}

interface Job {
  readonly permit: DeletionPermit;
  clear(database: number, keys: readonly Buffer[]): Promise<void>;
}

/** Redis 3.2's scan can miss keys while deletions shrink its table, so passes go on until one finds nothing to do. */
const MOST_PASSES = 5;
/** A server's time for WATCH grows with the square of the keys. */
const PAGE_KEYS = 500;
const PERMIT_LIFE_MS = 1000;
const NOTE_INTERVAL_MS = 10_000;

/** Makes the checks of `clearStrays`, and gives the strays. */
export async function previewClearing(cluster: Cluster, request: ClearRequest): Promise<StrayReport> {
  const topology = await cluster.read();
  const found = await findStrayServers(cluster, topology, request, await slotsInMotion(cluster, topology));
  await prepareJobs(clearingOf(cluster, request, topology), found.answers);
  return describeStrays(cluster, topology, found, request.limit);
}

/** Gives what was done, and the strays that a new search still finds. */
export async function clearStrays(cluster: Cluster, request: ClearRequest): Promise<StrayWork & StrayReport> {
  const backend = await cluster.backend();
  const { via, product } = backend;
  const lock = via === 'coordinator' ? await LockInTurns.take(cluster, product) : undefined;
  const journalLock = lock === undefined ? await lockCopies(cluster, backend) : undefined;
  const release = async (): Promise<void> => (lock ?? journalLock)?.release();
  try {
    const topology = lock?.topology ?? (await cluster.read());
    const unlocked = journalLock ? queuedSlots(topology) : unfinishedSlots(topology).map(({ slot }) => slot);
    const clearing = clearingOf(cluster, request, topology, lock);
    const { work, meter } = clearing;
    const found = await findStrayServers(cluster, topology, request, lock === undefined ? unlocked : []);
    const jobs = await prepareJobs(clearing, found.answers);
    if (jobs.size === 0) return { ...work, ...(await describeStrays(cluster, topology, found, request.limit)) };
    await request.confirm?.(await describeStrays(cluster, topology, found, request.limit));
    return await withHistory(cluster, describeJobs(request.action, found.answers), async () => {
      try {
        for (const server of found.answers) await clearServer(clearing, server, jobs);
        await release();
        return { ...work, evicted: meter.totals.evicted, ...(await listStrays(cluster, request)) };
      } catch (error) {
        throw afterChanges(error, describeWork(work));
      }
    });
  } finally {
    await release();
  }
}

/** Beside a dashboard, keeps an unfinished copy from being resumed meanwhile. Undefined if one is running. */
async function lockCopies({ caller }: Cluster, backend: Backend): Promise<Writer | undefined> {
  const store = await backend.findStore();
  const hasCopies = Boolean((await store?.load(backend.product, []))?.journal.copies.length);
  return hasCopies ? store?.tryLockJournal(backend.product, caller) : undefined;
}

function clearingOf(cluster: Cluster, request: ClearRequest, topology: Topology, lock?: LockInTurns): Clearing {
  const { settings, remotes, report, signal } = cluster;
  const writer = lock ?? { topology, confirmLock: () => Promise.resolve() };
  const meter = new Meter({ progress: () => undefined }, new Steering(request.pacing));
  return { settings, remotes, report, signal, writer, lock, request, meter, work: { returned: 0, deleted: 0 } };
}

/** Every permit is obtained before the first key is touched. Keys of slots with no group have nowhere to return to. */
async function prepareJobs(clearing: Clearing, servers: readonly StrayServer[]): Promise<Map<Lot, Job>> {
  const { remotes, writer, request, meter, work } = clearing;
  const ends = new StrayEnds(clearing, writer.topology);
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
  const { meter, signal, work, lock, report } = clearing;
  const renewedAt = new Map<Job, number>();
  let notedAt = performance.now();
  const clearPage = async (job: Job, database: number, page: readonly Buffer[]): Promise<void> => {
    if (await lock?.giveWay()) renewedAt.clear();
    const since = performance.now();
    // A dashboard can begin a move at any time, so beside one the proxies are asked before each page.
    if (lock === undefined || since - (renewedAt.get(job) ?? -Infinity) >= PERMIT_LIFE_MS) {
      await job.permit.renew();
      renewedAt.set(job, since);
    }
    await job.clear(database, page);
    await meter.pace(page.length, since, signal);
    if (since - notedAt < NOTE_INTERVAL_MS) return;
    notedAt = since;
    report.note(describeWork(work));
  };
  for (let pass = 0, before = -1; pass < MOST_PASSES && work.returned + work.deleted > before; pass++) {
    before = work.returned + work.deleted;
    await visitStrays(clearing, server, async (lot, database, keys) => {
      const job = jobs.get(lot);
      while (job && keys.length > 0) await clearPage(job, database, keys.splice(0, meter.batchSize(PAGE_KEYS)));
    });
  }
}

function describeWork({ returned, deleted }: StrayWork): string {
  return `${counted(returned, 'key')} returned and ${counted(deleted, 'stray')} deleted so far`;
}

function describeJobs(action: StrayAction, servers: readonly StrayServer[]): string[] {
  return servers.map(
    ({ group, lots }) =>
      `${action} the stray keys of group ${group} in ${describeSlots(lots.flatMap(({ slots }) => slots))}`,
  );
}
