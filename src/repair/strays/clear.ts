/**
 * Returns stray keys to their owners, or drops them. It changes no metadata, so it also works beside a dashboard and
 * under an unfinished move.
 */
import { isDeepStrictEqual } from 'node:util';
import { readInfo } from '../../clients/server-info.js';
import { permitDeletion } from '../../deletion/guard.js';
import type { DeletionContext, DeletionPermit } from '../../deletion/guard.js';
import { afterChanges } from '../../edit/edit.js';
import { MemoryGuard } from '../../migrate/memory-guard.js';
import { describeSlots } from '../../model/change.js';
import { failed } from '../../model/errors.js';
import { queuedSlots, unfinishedSlots } from '../../model/moves.js';
import { counted } from '../../model/quantities.js';
import type { StrayAction, StrayReport, StrayCleanup } from '../../model/reports.js';
import type { Pacing } from '../../model/settings.js';
import { pause } from '../../model/stop.js';
import type { Topology } from '../../model/topology.js';
import type { Backend } from '../../product/backend.js';
import { existing } from '../../product/cluster.js';
import type { Cluster } from '../../product/cluster.js';
import { withHistory } from '../../product/history.js';
import { takeLock } from '../../product/lock.js';
import { refuseFailovers } from '../../routing/failovers.js';
import { Meter } from '../../run/meter.js';
import { Steering } from '../../run/steering.js';
import type { Writer } from '../../zk-store/store.js';
import { findStrayServers, StrayComparer, visitStrays } from './find.js';
import type { SlotSet, StrayServer } from './find.js';
import { describeStrays, listStrays, slotsBeingMoved } from './list.js';
import type { StrayRequest } from './list.js';
import { PageReturner } from './return.js';

interface ClearRequest extends StrayRequest {
  readonly action: StrayAction;
  readonly pacing: Pick<Pacing, 'rate' | 'allowEviction'>;
  /** Gets the strays after the checks, and throws to decline. Without it they are not compared beforehand. */
  readonly confirm?: (found: StrayReport) => Promise<void>;
}

interface ClearContext extends DeletionContext {
  readonly request: ClearRequest;
  readonly meter: Meter;
  readonly work: StrayCleanup;
  /** Absent beside a dashboard, and in a dry run. */
  readonly lock: YieldingLock | undefined;
}

interface Job {
  readonly permit: DeletionPermit;
  clear(database: number, keys: readonly Buffer[]): Promise<void>;
}

/** Redis 3.2's scan can miss keys while deletions shrink its table, so passes go on until one finds nothing to do. */
const MAX_PASSES = 5;
/** A server's time for WATCH grows with the square of the keys. */
const PAGE_KEYS = 500;
const PERMIT_TTL_MS = 1000;
const NOTE_INTERVAL_MS = 10_000;

/** Runs the checks of `clearStrays` and lists the strays, without changing anything. */
export async function previewClearing(cluster: Cluster, request: ClearRequest): Promise<StrayReport> {
  const topology = await cluster.read();
  const found = await findStrayServers(cluster, topology, request, await slotsBeingMoved(cluster, topology));
  await prepareJobs(clearContextOf(cluster, request, topology), found.answers);
  return describeStrays(cluster, topology, found, request.limit);
}

/** Returns what was done, and the strays that a new search still finds. */
export async function clearStrays(cluster: Cluster, request: ClearRequest): Promise<StrayCleanup & StrayReport> {
  const backend = await cluster.backend();
  const { via, product } = backend;
  const lock = via === 'coordinator' ? await YieldingLock.take(cluster, product) : undefined;
  const journalLock = lock === undefined ? await lockCopies(cluster, backend) : undefined;
  const release = async (): Promise<void> => (lock ?? journalLock)?.release();
  try {
    const topology = lock?.topology ?? (await cluster.read());
    const unlocked = journalLock ? queuedSlots(topology) : unfinishedSlots(topology).map(({ slot }) => slot);
    const context = clearContextOf(cluster, request, topology, lock);
    const { work, meter } = context;
    const found = await findStrayServers(cluster, topology, request, lock === undefined ? unlocked : []);
    const jobs = await prepareJobs(context, found.answers);
    if (jobs.size === 0) return { ...work, ...(await describeStrays(cluster, topology, found, request.limit)) };
    await request.confirm?.(await describeStrays(cluster, topology, found, request.limit));
    return await withHistory(cluster, describeJobs(request.action, found.answers), async () => {
      try {
        for (const server of found.answers) await clearServer(context, server, jobs);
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

function clearContextOf(
  cluster: Cluster,
  request: ClearRequest,
  topology: Topology,
  lock?: YieldingLock,
): ClearContext {
  const { settings, remotes, report, signal } = cluster;
  const writer = lock ?? { topology, confirmLock: () => Promise.resolve() };
  const meter = new Meter({ progress: () => undefined }, new Steering(request.pacing));
  return { settings, remotes, report, signal, writer, lock, request, meter, work: { returned: 0, deleted: 0 } };
}

/** Every permit is obtained before the first key is touched. Keys of slots with no group have nowhere to return to. */
async function prepareJobs(context: ClearContext, servers: readonly StrayServer[]): Promise<Map<SlotSet, Job>> {
  const { remotes, writer, request, meter, work } = context;
  const comparer = new StrayComparer(context, writer.topology);
  const jobs = new Map<SlotSet, Job>();
  for (const { group, slotSets } of servers) {
    await refuseFailovers(remotes, writer.topology, [group]);
    const stray = await comparer.of(group);
    for (const slotSet of slotSets) {
      const ownerGroup = slotSet.owners.at(-1);
      const asked = { server: stray.server, slots: slotSet.slots };
      if (request.action === 'drop') {
        const permit = await permitDeletion(context, { ...asked, grounds: 'unwanted' });
        const clear: Job['clear'] = async (database, keys) => {
          await permit.deleteKeys(database, keys);
          work.deleted += keys.length;
        };
        jobs.set(slotSet, { permit, clear });
      } else if (ownerGroup !== undefined) {
        const permit = await permitDeletion(context, { ...asked, grounds: 'handed-over' });
        const owner = await comparer.of(ownerGroup);
        const memory = new MemoryGuard(owner.server, await readInfo(owner.server), { pacing: request.pacing, meter });
        const returner = new PageReturner(context, { group, slotSet, comparer, stray, owner, memory, permit }, work);
        jobs.set(slotSet, { permit, clear: (database, keys) => returner.returnPage(database, keys) });
      }
    }
  }
  return jobs;
}

async function clearServer(context: ClearContext, server: StrayServer, jobs: ReadonlyMap<SlotSet, Job>): Promise<void> {
  const { meter, signal, work, lock, report } = context;
  const renewedAt = new Map<Job, number>();
  let notedAt = performance.now();
  const clearPage = async (job: Job, database: number, page: readonly Buffer[]): Promise<void> => {
    if (await lock?.yieldIfDue()) renewedAt.clear();
    const since = performance.now();
    // A dashboard can begin a move at any time, so beside one the proxies are asked before each page.
    if (lock === undefined || since - (renewedAt.get(job) ?? -Infinity) >= PERMIT_TTL_MS) {
      await job.permit.renew();
      renewedAt.set(job, since);
    }
    await job.clear(database, page);
    await meter.pace(page.length, since, signal);
    if (since - notedAt < NOTE_INTERVAL_MS) return;
    notedAt = since;
    report.note(describeWork(work));
  };
  for (let pass = 0, before = -1; pass < MAX_PASSES && work.returned + work.deleted > before; pass++) {
    before = work.returned + work.deleted;
    await visitStrays(context, server, async (slotSet, database, keys) => {
      const job = jobs.get(slotSet);
      while (job && keys.length > 0) await clearPage(job, database, keys.splice(0, meter.batchSize(PAGE_KEYS)));
    });
  }
}

function describeWork({ returned, deleted }: StrayCleanup): string {
  return `${counted(returned, 'key')} returned and ${counted(deleted, 'stray')} deleted so far`;
}

function describeJobs(action: StrayAction, servers: readonly StrayServer[]): string[] {
  return servers.map(
    ({ group, slotSets, filter }) =>
      `${action} the stray keys${filter ? ` that match ${filter.describe()}` : ''} of group ${group} in ` +
      describeSlots(slotSets.flatMap(({ slots }) => slots)),
  );
}

const LOCK_HOLD_MS = 5000;
/** Longer than the retry interval of a command that waits for the lock. */
const LOCK_GAP_MS = 300;

/**
 * The product's lock, released every few seconds: clearing strays can take an hour, and a promotion cannot wait that
 * long.
 */
class YieldingLock implements Pick<Writer, 'topology' | 'confirmLock'> {
  private takenAt = performance.now();

  private constructor(
    private readonly cluster: Cluster,
    private writer: Writer,
  ) {}

  static async take(cluster: Cluster, product: string): Promise<YieldingLock> {
    const writer = await takeLock(cluster, cluster.requireStore(), product);
    if (!writer.exists) await writer.release().then(() => existing(undefined, product));
    return new YieldingLock(cluster, writer);
  }

  get topology(): Topology {
    return this.writer.topology;
  }

  confirmLock(): Promise<void> {
    return this.writer.confirmLock();
  }

  /**
   * Call only between pages. Returns whether it released the lock, and throws if the slots or groups changed meanwhile.
   */
  async yieldIfDue(): Promise<boolean> {
    if (performance.now() - this.takenAt < LOCK_HOLD_MS) return false;
    const { cluster, topology: before } = this;
    await this.writer.release();
    await pause(LOCK_GAP_MS, cluster.signal);
    this.writer = await takeLock(cluster, cluster.requireStore(), before.product);
    this.takenAt = performance.now();
    const basisOf = ({ slots, groups, journal, corrupt }: Topology): unknown[] => [slots, groups, journal, corrupt];
    if (isDeepStrictEqual(basisOf(before), basisOf(this.topology))) return true;
    throw failed('metadata-changed', 'another command has changed the groups or the slots', {
      hint: 'run the command again',
    });
  }

  release(): Promise<void> {
    return this.writer.release();
  }
}
