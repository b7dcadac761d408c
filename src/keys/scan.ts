/**
 * Scans the keys that clients see, on all masters and in all databases. It takes no lock. A slot is done once a whole
 * scan of it has run while its masters stayed the same; any other is scanned again, so a key can come twice.
 */
import { setMaxListeners } from 'node:events';
import pLimit from 'p-limit';
import { headroomOf } from '../clients/headroom.js';
import { isReplyError } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import { populatedSlots, readSlotCounts, scanDatabase, scanSlotsAhead } from '../clients/scan.js';
import { readDatabases, readFlavour, readInfo } from '../clients/server-info.js';
import { refusePika } from '../migrate/check-master.js';
import { failed, hasCode, messageOf, refused } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import type { KeyFilter } from '../model/glob.js';
import { isOwnKey } from '../model/keys.js';
import { sum } from '../model/quantities.js';
import type { RunKind } from '../model/run.js';
import type { Pacing } from '../model/settings.js';
import { ALL_SLOTS, SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { allEnded, pause } from '../model/stop.js';
import { findServer } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { runJob } from '../product/job.js';
import { GroupReplicas } from '../routing/replicas.js';
import type { Meter } from '../run/meter.js';
import type { Run } from '../run/run.js';
import { pingsOf } from '../run/steering.js';
import { mastersOf, PlacementWatch } from './placement.js';
import type { Placement } from './placement.js';
import { withoutTtl } from './ttls.js';

export interface KeySelection {
  readonly filter: KeyFilter;
  /** All of them, if absent. */
  readonly database?: number;
  readonly withoutTtl?: boolean;
  readonly pacing: Pacing;
}

export interface KeyBatch {
  /** Where the keys were found. Only the scan shares this connection. */
  readonly server: RedisConnection;
  readonly database: number;
  readonly keys: readonly Buffer[];
  readonly placement: Placement;
  /** For a write that comes long after the batch was handed over. */
  placementNow(): Promise<Placement>;
  /** Its slots have been scanned before. */
  readonly isRepeat: boolean;
  readonly meter: Meter;
  readonly signal: AbortSignal;
}

export interface KeyVisitor {
  readonly phase: 'scan' | 'delete' | 'expire';
  /** Runs before each round, when all masters have answered. It throws to refuse. */
  check?(placement: Placement): Promise<void>;
  /** Returns false to end the scan. */
  visit(batch: KeyBatch): Promise<boolean | void>;
  /** Gets this tool's own keys, whatever their slots. */
  visitOwn?(batch: KeyBatch): Promise<void>;
}

export interface ScanResult {
  readonly visited: number;
  readonly strays: number;
  /** Some keys may have been visited twice. */
  readonly hasRepeated: boolean;
}

interface Master {
  readonly server: RedisConnection;
  readonly canScanBySlot: boolean;
  readonly roundTripMs: number;
}

const BATCH_KEYS = 1000;
const SERVERS_AT_ONCE = 8;
const RETRY_MS = 250;
const MIN_TRIES = 3;
/** How many times `--timeout` Sentinel gets to replace a master: a minute by default. */
const FAILOVER_TIMEOUTS = 12;

/** Runs `work` as a job that the `move` commands steer. */
export async function withKeyScanner<T>(
  cluster: Cluster,
  kind: RunKind,
  selection: KeySelection,
  work: (scanner: KeyScanner) => Promise<T>,
): Promise<T> {
  const watch = new PlacementWatch(cluster);
  // Before anything is recorded: it refuses a product that is missing or cut over.
  const placement = await watch.fresh();
  const pings = (): ReturnType<typeof pingsOf> => pingsOf(cluster.remotes, watch.masters);
  return runJob(cluster, { kind, pacing: selection.pacing, pings }, async (run) => {
    setMaxListeners(0, run.signal);
    run.meter.enter('scan');
    run.meter.expect(0, 0);
    const result = await work({
      placement,
      scan: (visitor) => new Scan(cluster, run, watch, selection, visitor).run(),
    });
    run.meter.enter('done');
    return result;
  });
}

export interface KeyScanner {
  /** As the job began. */
  readonly placement: Placement;
  readonly scan: (visitor: KeyVisitor) => Promise<ScanResult>;
}

class Scan {
  private readonly masters = new Map<string, Master>();
  private readonly pending = new Set(ALL_SLOTS);
  private readonly strays = new Uint32Array(SLOT_COUNT);
  /** Slots whose keys on another group may be a move's copies. */
  private readonly moved = new Set<number>();
  private readonly counts = { rounds: 0, visited: 0, scanned: 0, toScan: 0, expected: 0 };
  private outage = { tries: 0, ms: 0 };
  private patienceMs: number;
  private hasEnded = false;
  /** The first error that no retry can mend. */
  private failure: unknown;

  constructor(
    private readonly cluster: Cluster,
    private readonly job: Run,
    private readonly watch: PlacementWatch,
    private readonly selection: KeySelection,
    private readonly visitor: KeyVisitor,
  ) {
    this.patienceMs = cluster.settings.timeoutMs;
  }

  async run(): Promise<ScanResult> {
    const { pending, counts, job } = this;
    job.meter.enter(this.visitor.phase);
    try {
      // After a failure another round is due even with no slot pending: it confirms what the last one did.
      while ((pending.size > 0 || this.outage.tries > 0) && !this.hasEnded) {
        await job.meter.checkpoint(job.signal);
        const since = performance.now();
        await this.round().then(
          () => (this.outage = { tries: 0, ms: 0 }),
          (error: unknown) => this.rideOut(this.failure ?? error, performance.now() - since),
        );
      }
    } finally {
      for (const { server } of this.masters.values()) server.close();
    }
    const strays = sum(this.strays.filter((_, slot) => !this.moved.has(slot)));
    return { visited: counts.visited, strays, hasRepeated: counts.rounds > 1 };
  }

  /** Leaves in `pending` the slots that need another round, also when it throws. */
  private async round(): Promise<void> {
    const { watch, pending, cluster } = this;
    const before = await watch.current();
    this.takeChanges(before);
    this.patienceMs = cluster.settings.timeoutMs * (before.topology.sentinels.servers?.length ? FAILOVER_TIMEOUTS : 1);
    await allEnded(mastersOf(before).map((address) => this.onMaster(before, address, () => this.connect(address))));
    if (this.counts.rounds === 0) await watch.refuseStaleProxies(before);
    await this.visitor.check?.(before);

    this.counts.rounds++;
    const slots = [...pending];
    pending.clear();
    const isSplit = (slot: number): boolean => before.holders[slot]?.length === 2;
    // A split slot's keys only go from its source to its target, so in this order none slips between the two scans.
    await this.scanHolders(before, slots, 0).catch((error: unknown) => {
      for (const slot of slots.filter(isSplit)) pending.add(slot);
      throw error;
    });
    await this.scanHolders(before, slots.filter(isSplit), 1);
    if (this.hasEnded) return;

    await allEnded(
      mastersOf(before).map((address) => this.onMaster(before, address, () => this.confirm(before, address))),
    );
    const after = await watch.fresh();
    this.takeChanges(after);
    const [group] = after.failingOver;
    if (group === undefined || this.visitor.phase === 'scan') return;
    throw failed('failover-in-progress', `Sentinel is replacing the master of group ${group}`, {
      hint: 'once it has, run the command again',
    });
  }

  private takeChanges({ moving, unfinished }: Placement): void {
    const { changed } = this.watch;
    for (const slot of [...changed, ...moving, ...unfinished.keys()]) this.moved.add(slot);
    for (const slot of changed) this.pending.add(slot);
    changed.clear();
  }

  /** After a failure the server may have lost writes, so all its slots are scanned again, on a new connection. */
  private async onMaster({ holders }: Placement, address: string, work: () => Promise<void>): Promise<void> {
    try {
      await work();
    } catch (error) {
      this.masters.get(address)?.server.close();
      this.masters.delete(address);
      for (const slot of ALL_SLOTS) if (holders[slot]?.includes(address)) this.pending.add(slot);
      // The other servers need not finish their scans first.
      if (!isPassing(error)) [this.hasEnded, this.failure] = [true, this.failure ?? error];
      throw error;
    }
  }

  private async connect(address: string): Promise<void> {
    const known = this.masters.get(address);
    const server = known?.server ?? (await this.cluster.remotes.connect(address));
    const since = performance.now();
    await server.call(['PING']);
    const roundTripMs = performance.now() - since;
    const info = await readInfo(server);
    const flavour = await readFlavour(server, info);
    this.masters.set(address, { server, canScanBySlot: flavour === 'codis', roundTripMs });
    refusePika({ ...info, flavour });
    if (!info.isMaster) throw notAMaster(address);
  }

  /** The connection is unbroken, so the server has not restarted; and a failover would bring no old key back. */
  private async confirm({ topology }: Placement, address: string): Promise<void> {
    const { server } = this.masters.get(address) as Master;
    const info = await readInfo(server, 'replication');
    if (!info.isMaster) throw notAMaster(address);
    const group = findServer(topology, address)?.group;
    if (this.visitor.phase === 'scan' || group === undefined) return;
    const replicas = await GroupReplicas.open({ ...this.cluster, signal: this.job.signal }, server, group, info);
    if (await replicas.caughtUp(this.cluster.settings.timeoutMs)) return;
    throw failed('replica-behind', `the replicas of ${address} lag, so a failover would undo changes`, {
      hint: 'codis-admin check',
    });
  }

  private async scanHolders(placement: Placement, slots: readonly number[], turn: 0 | 1): Promise<void> {
    const limit = pLimit(SERVERS_AT_ONCE);
    const { watch } = this;
    const placementNow = async (): Promise<Placement> => {
      const known = await watch.current();
      return known.moving.size === 0 ? known : watch.fresh();
    };
    const shared = { placement, placementNow, isRepeat: this.counts.rounds > 1, signal: this.job.signal };
    const withStrays = this.counts.rounds === 1 && turn === 0;
    const scans = mastersOf(placement).map(async (address) => {
      const own = slots.filter((slot) => placement.holders[slot]?.[turn] === address);
      if (own.length === 0 && !withStrays) return;
      const foreign = withStrays ? ALL_SLOTS.filter((slot) => !placement.holders[slot]?.includes(address)) : [];
      const master = this.masters.get(address) as Master;
      await this.onMaster(placement, address, async () => {
        const pages = await this.pagesOf(master, [...own, ...foreign]);
        await limit(() =>
          this.job.meter.inLane(async (meter) => {
            const [isOwn, isForeign] = [new Set(own), new Set(foreign)];
            for await (const { database, keys } of pages) {
              if (this.hasEnded) return;
              await this.visitPage({ ...shared, server: master.server, database, keys, meter }, isOwn, isForeign);
            }
          }),
        );
      });
    });
    await allEnded(scans);
  }

  /** Counts the keys at once, for the progress. They are listed only as the pages are asked for. */
  private async pagesOf(
    { server, canScanBySlot, roundTripMs }: Master,
    slots: readonly number[],
  ): Promise<AsyncIterable<Pick<KeyBatch, 'database' | 'keys'>>> {
    const isChosen = (database: number): boolean => (this.selection.database ?? database) === database;
    for (const [database, keys] of (await readInfo(server, 'keyspace')).keyspace) {
      if (isChosen(database))
        this.counts.toScan += canScanBySlot && this.counts.rounds > 1 ? (keys * slots.length) / SLOT_COUNT : keys;
    }
    return (async function* () {
      for (const database of (await readDatabases(server)).filter(isChosen)) {
        await headroomOf(server).refresh();
        const counts = canScanBySlot ? await readSlotCounts(server, { database }) : undefined;
        const pages = counts
          ? scanSlotsAhead(server, populatedSlots(database, slots, counts), roundTripMs)
          : scanDatabase(server, database, roundTripMs);
        for await (const keys of pages) yield { database, keys };
      }
    })();
  }

  private async visitPage(page: KeyBatch, own: ReadonlySet<number>, foreign: ReadonlySet<number>): Promise<void> {
    const { selection, visitor, counts } = this;
    const { server, database, meter, signal } = page;
    let since = performance.now();
    const [matching, ours] = [[] as Buffer[], [] as Buffer[]];
    for (const key of page.keys) {
      if (isOwnKey(key)) ours.push(key);
      else if (selection.filter.matches(key)) matching.push(key);
    }
    if (ours.length > 0) await visitor.visitOwn?.({ ...page, keys: ours, placement: await this.watch.current() });
    const wanted: Buffer[] = [];
    for (let start = 0; start < matching.length; start += BATCH_KEYS) {
      const some = matching.slice(start, start + BATCH_KEYS);
      for (const key of selection.withoutTtl ? await withoutTtl(server, database, some) : some) {
        const slot = slotOfKey(key);
        if (own.has(slot)) wanted.push(key);
        else if (foreign.has(slot)) this.strays[slot] = (this.strays[slot] ?? 0) + 1;
      }
    }
    counts.scanned += page.keys.length;
    counts.visited += wanted.length;
    this.expectKeys(meter);
    for (let start = 0; start < wanted.length && !this.hasEnded;) {
      since = performance.now();
      const some = wanted.slice(start, (start += meter.batchSize(BATCH_KEYS)));
      const placement = await this.watch.current();
      const { changed } = this.watch;
      const keys = changed.size === 0 ? some : some.filter((key) => !changed.has(slotOfKey(key)));
      if (keys.length > 0 && (await visitor.visit({ ...page, keys, placement })) === false) this.hasEnded = true;
      else await meter.pace(keys.length, since, signal);
    }
    if (this.hasEnded) return;
    // A key that is only passed over costs the server far less, and so it counts for less against the rate.
    await meter.paceMembers(page.keys.length - wanted.length, since, signal);
    // A move that took keys away and brought them back must not pass unseen while nothing matches.
    if (wanted.length === 0) await this.watch.current();
  }

  /** Takes the share of the keys that have matched so far for that of the rest. */
  private expectKeys(meter: Meter): void {
    const { counts } = this;
    const { visited, scanned, toScan } = counts;
    const expected = Math.round(visited * Math.max(1, toScan / Math.max(1, scanned)));
    meter.expectMoreKeys(expected - counts.expected);
    counts.expected = expected;
  }

  private async rideOut(error: unknown, roundMs: number): Promise<void> {
    const { outage, cluster } = this;
    outage.ms += Math.min(roundMs, cluster.settings.timeoutMs) + RETRY_MS;
    if (!isPassing(error) || (++outage.tries >= MIN_TRIES && outage.ms > this.patienceMs)) throw error;
    cluster.report.note(`${messageOf(error)}; trying again`);
    await pause(RETRY_MS, this.job.signal);
    await this.watch.fresh().catch(() => undefined);
  }
}

/** What a failover, a restart or a cut connection looks like. */
function isPassing(error: unknown): boolean {
  if (isReplyError(error)) return !isReplyError(error, /NOPERM|unknown command|DB index/i);
  return hasCode(
    error,
    'server-unreachable',
    'proxy-stale',
    'not-a-master',
    'failover-in-progress',
    'replica-behind',
    'replica-lost',
    'dashboard-unreachable',
    'coordinator-lost',
  );
}

function notAMaster(address: string): CodisError {
  return refused('not-a-master', `${address} is recorded as a master, and is a replica`, { hint: 'codis-admin check' });
}
