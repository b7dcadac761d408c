/** The target, as the sink of a transfer. It lasts as long as the target keeps all that it acknowledged. */
import type { Context } from '../clients/context.js';
import type { Comparison } from '../model/cutover.js';
import { failed } from '../model/errors.js';
import { sum } from '../model/quantities.js';
import { SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { pause } from '../model/stop.js';
import type { LedgerEviction } from '../target/ledger.js';
import { TargetWatch } from '../target/watch.js';
import type { FailoverDetector } from '../target/watch.js';
import { TargetDestination } from '../target/writer.js';
import type { CopyResult, Difference, Page, Pass, ScannedPage, Sink } from '../transfer/interfaces.js';
import { Copier } from '../transfer/redis/copier.js';
import type { ServerSource } from '../transfer/redis/server-source.js';
import { Differences, PageComparer } from './compare.js';
import { readReshardState, targetResharded } from './sides.js';
import type { Sides } from './sides.js';
import type { Strays } from './strays.js';
import type { SyncThreads } from './threads.js';

export interface SinkOptions {
  readonly mayEvict: boolean;
  readonly ledgerEviction: LedgerEviction;
  readonly failoverDetector: FailoverDetector;
  readonly isFirstCopy: boolean;
  /** They copy and compare most keys, which then never come to this sink's `copy` and `compare`. */
  readonly threads?: SyncThreads;
}

const RESHARD_PAUSE_MS = 500;
/** Longer than a cluster takes to agree that a replica has failed. */
const REPLICA_WAIT_TIMEOUTS = 6;
const REPLICA_POLL_MS = 500;

export class TargetSink implements Sink<ServerSource> {
  readonly name: string;

  readonly targetWatch: TargetWatch;
  protected readonly destination: TargetDestination;
  private readonly pages: PageComparer;
  private readonly threads: SyncThreads | undefined;
  private readonly copiers = new Map<ServerSource, Copier>();
  /** By slot, the target's own keys that the last scan found. */
  private readonly ownKeys = new Uint32Array(SLOT_COUNT);
  /** Examples of those, and the copies that a cache has evicted. */
  private found = new Differences();

  constructor(
    private readonly context: Context,
    private readonly sides: Sides,
    private readonly strays: Strays,
    options: SinkOptions,
  ) {
    const { mayEvict, ledgerEviction, failoverDetector, isFirstCopy } = options;
    this.destination = new TargetDestination(sides.target, sides.databases, mayEvict, ledgerEviction, isFirstCopy);
    this.name = this.destination.name;
    this.targetWatch = new TargetWatch(sides.target, mayEvict, failoverDetector);
    this.pages = new PageComparer(sides);
    this.threads = options.threads;
  }

  /** What the last comparison has left different, on purpose. */
  get comparison(): Omit<Comparison, 'compared'> {
    const { missing, examples } = this.found;
    return { missing, extra: sum(this.ownKeys), different: 0, changing: 0, examples };
  }

  forgetComparison(): void {
    this.found = new Differences();
  }

  /** A key that moves between two masters can be missed by both their scans, so a reshard makes it start again. */
  async *scan(slots: readonly number[], maxKeys = (): number => Infinity): AsyncGenerator<ScannedPage> {
    const { target } = this.sides;
    const wanted = slots.length === SLOT_COUNT ? undefined : new Set(slots);
    for (;;) {
      for (const slot of slots) this.ownKeys[slot] = 0;
      const before = await readReshardState(target);
      for await (const page of this.threads?.scanTarget(maxKeys) ?? this.sides.scanTarget()) {
        yield wanted === undefined ? page : { ...page, keys: page.keys.filter((key) => wanted.has(slotOfKey(key))) };
      }
      if ((await readReshardState(target)) === before) return;
      this.context.report.note(`${targetResharded(target).message}; scanning it again`);
      await pause(RESHARD_PAUSE_MS, this.context.signal);
    }
  }

  pass(source: ServerSource, pass: Pass): AsyncIterable<ScannedPage> | undefined {
    const { destination, targetWatch } = this;
    if (pass.kind === 'compare') destination.expectNew = false;
    return this.threads?.pass(source, pass, (database) => targetWatch.mark(destination.ledgerOf(database)));
  }

  async copiesAmong({ database, keys }: Page): Promise<readonly Buffer[]> {
    const copies = new Set(await this.destination.ledgerOf(database).claimed(keys));
    // A copy and its claim may both have been deleted since the scan.
    const others = keys.filter((key) => !copies.has(key));
    const exists = await this.destination.ledgerOf(database).call(others.map((key) => ['EXISTS', key]));
    for (const key of others.filter((_, index) => exists[index] === 1)) {
      this.ownKeys[slotOfKey(key)] = (this.ownKeys[slotOfKey(key)] ?? 0) + 1;
      this.found.add({ database, keys: [key], verdicts: ['only-second'] });
    }
    return [...copies];
  }

  async copy(source: ServerSource, page: Page, mayExist: boolean): Promise<CopyResult> {
    const selected = await this.select(source, page);
    if (selected.keys.length === 0) return { copied: 0 };
    const copier = this.copiers.get(source) ?? new Copier(source, this.destination);
    this.copiers.set(source, copier);
    return copier.copy(selected, mayExist);
  }

  async compare(source: ServerSource, page: Page): Promise<Difference[]> {
    const { destination, targetWatch } = this;
    const { database } = page;
    // Every key has had its first copy.
    destination.expectNew = false;
    const found = await this.pages.compare(this.sides.groupOf(source), await this.select(source, page));
    const keysOf = (wanted: Difference['kind']): Buffer[] =>
      found.flatMap(({ key, kind }) => (kind === wanted ? [key] : []));
    const [missing, copies] = [
      keysOf('missing'),
      new Set(await destination.ledgerOf(database).claimed(keysOf('extra'))),
    ];
    if (destination.mayEvict && missing.length > 0 && targetWatch.evictedKeys === 0) await targetWatch.confirmIntact();
    const hasEvicted = targetWatch.evictedKeys > 0;
    if (hasEvicted) this.found.add({ database, keys: missing, verdicts: missing.map(() => 'only-first') });
    return found
      .filter(({ key, kind }) => kind !== 'extra' || copies.has(key))
      .map((each) => (hasEvicted && each.kind === 'missing' ? { ...each, kind: 'evicted' } : each));
  }

  remove({ database, keys }: Page, source: ServerSource): Promise<void> {
    const group = this.sides.groupOf(source);
    // Another group may have got a key of that name since this one was read.
    const gone = keys.filter((key) => this.strays.sourceOf(database, key) === group);
    this.strays.copiesRemoved(group, { database, keys: gone });
    return this.destination.deleteKeys(database, gone);
  }

  async awaitReplicas(_: readonly number[], waitMs: number): Promise<boolean> {
    return (await this.laggingMaster(waitMs)) === undefined;
  }

  async waitForReplicas(signal: AbortSignal): Promise<void> {
    const { settings, report } = this.context;
    const deadline = performance.now() + settings.timeoutMs * REPLICA_WAIT_TIMEOUTS;
    for (;;) {
      await this.confirmIntact();
      const master = await this.laggingMaster(REPLICA_POLL_MS);
      if (master === undefined) return;
      if (performance.now() > deadline) {
        throw failed('target-replica-behind', `a replica of ${this.sides.target.describe(master)} does not catch up`, {
          hint: 'mend or remove that replica, then try again',
        });
      }
      report.note(`waiting for the replicas of ${master}`);
      await pause(REPLICA_POLL_MS / 5, signal);
    }
  }

  /** The first master whose replicas do not have, within `waitMs`, all that it has now. */
  private laggingMaster(waitMs: number): Promise<string | undefined> {
    return this.targetWatch.laggingMaster(this.destination.ledgerOf(this.sides.databases.only ?? 0), waitMs);
  }

  async confirmIntact(): Promise<void> {
    await this.targetWatch.confirmIntact();
  }

  private async select(source: ServerSource, page: Page): Promise<Page> {
    await this.targetWatch.mark(this.destination.ledgerOf(page.database));
    return this.strays.select(this.sides.groupOf(source), page);
  }
}
