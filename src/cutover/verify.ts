/** `cutover verify`: compares Codis with a target, whoever made the copy. It changes nothing. */
import { createHash } from 'node:crypto';
import pLimit from 'p-limit';
import type { Context } from '../clients/context.js';
import { LENGTH_COMMANDS } from '../clients/key-size.js';
import { isReplyError } from '../clients/redis.js';
import { asNumber, asText } from '../clients/resp.js';
import type { Reply } from '../clients/resp.js';
import { countDifferences, withoutCutover } from '../model/cutover.js';
import type { Comparison, StrayChoice } from '../model/cutover.js';
import { hasCode } from '../model/errors.js';
import { counted, sum } from '../model/quantities.js';
import { ALL_SLOTS } from '../model/slots.js';
import { allEnded, pause, throwIfStopped } from '../model/stop.js';
import { cutoverOf } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { confirmSameSources, readSources, unfinishedMoveError } from '../product/sources.js';
import type { SourceGroup } from '../product/sources.js';
import { Meter } from '../run/meter.js';
import { Differences, filterMismatches, findMismatches, PageComparer } from '../sync/compare.js';
import type { Mismatches } from '../sync/compare.js';
import { describeFinding } from '../sync/findings.js';
import { readReshardState, Sides, targetResharded } from '../sync/sides.js';
import type { GroupKeys } from '../sync/sides.js';
import { Strays } from '../sync/strays.js';
import { TargetClient } from '../target/client.js';
import { Databases } from '../target/databases.js';
import { findKnownTarget } from '../target/known-targets.js';
import { Ledger } from '../target/ledger.js';
import type { TargetAccess } from '../target/node.js';
import { systemClock } from '../transfer/clock.js';
import type { Page } from '../transfer/interfaces.js';
import { isMemberType, MemberReader } from '../transfer/redis/page-reader.js';
import type { Call, Collection } from '../transfer/redis/page-reader.js';
import { batchedCall } from '../transfer/redis/value-comparer.js';
import type { ValueComparer } from '../transfer/redis/value-comparer.js';
import { inPages, StepQueue } from '../transfer/step-queue.js';
import { hasOtherCopies } from './receipts.js';

const MAX_PASSES = 3;

export interface Verification extends Comparison {
  /** Keys in the databases that a cluster has no place for. They count as missing unless `--database` was given. */
  readonly inOtherDatabases: number;
  /** Keys on a group that does not own their slot. They are compared like any other, unless they are to be left. */
  readonly strays: number;
  /** Keys that others have put on a target which they share with this product. They are no difference. */
  readonly others: number;
}

export interface VerifyOptions {
  readonly database?: number;
  readonly strays?: StrayChoice;
}

export async function verifyCopy(
  cluster: Cluster,
  access: TargetAccess,
  options: VerifyOptions,
): Promise<Verification> {
  for (let pass = 1; ; pass++) {
    try {
      return await compareOnce(cluster, access, options);
    } catch (error) {
      if (pass === MAX_PASSES || !hasCode(error, 'target-changed', 'target-resharded', 'sources-changed')) throw error;
      cluster.report.note(`${error.message}; comparing again`);
    }
  }
}

async function compareOnce(cluster: Cluster, access: TargetAccess, options: VerifyOptions): Promise<Verification> {
  const { settings, remotes, report, signal } = cluster;
  const { database } = options;
  const sources = await settledSources(cluster);
  const target = await TargetClient.open(access);
  try {
    const databases = Databases.choose(database, target);
    const infos = sources.map(({ info }) => info);
    const meter = new Meter(report);
    meter.expectPhases(['verify']);
    meter.enter('verify');
    meter.expect(0, databases.countKeys(infos));
    const found = await Sides.use(cluster, { sources, target, databases }, async (sides) => {
      const strays = new Strays(sides, options.strays ?? 'copy');
      const comparison = new FullComparison({ settings, remotes, report, signal, meter }, sides, strays, () =>
        isShared(cluster, target),
      );
      const differences = await comparison.run();
      for (const finding of strays.findings) report.warn(describeFinding(finding));
      // The target cannot equal two keys of one name.
      const different = differences.different + sum(strays.problems.map(({ count = 0 }) => count));
      return { ...differences, different, strays: strays.count, others: comparison.others };
    });
    meter.enter('done');
    confirmSameSources(sources, await settledSources(cluster));
    let inOtherDatabases = 0;
    for (const [other, keys] of databases.leftBehind(infos)) {
      report.warn(
        `database ${other} has ${counted(keys, 'key')}, and is not compared; --database chooses the one that is`,
      );
      inOtherDatabases += keys;
    }
    return { ...found, missing: found.missing + (database === undefined ? inOtherDatabases : 0), inOtherDatabases };
  } finally {
    target.close();
  }
}

/** Only a cutover's own ledger tells its copies from other keys, so a copy that another tool made is never shared. */
async function isShared(cluster: Cluster, target: TargetClient): Promise<boolean> {
  const known = await findKnownTarget(cluster, target);
  return known !== undefined && (known.isShared || hasOtherCopies(target));
}

async function settledSources(cluster: Cluster): Promise<SourceGroup[]> {
  const topology = await cluster.read();
  const cutover = cutoverOf(topology);
  if (cutover !== undefined) {
    cluster.report.note(`the product was cut over at ${cutover.switched_at}, so writes since then show as differences`);
  }
  const move = unfinishedMoveError(topology);
  if (move !== undefined) throw move;
  return readSources(cluster.remotes, withoutCutover(topology));
}

/** Keys that differ are queued in memory and rechecked together, since each recheck waits. */
const MAX_QUEUED_KEYS = 5000;
const MAX_QUEUED_BYTES = 4 * 1024 * 1024;
/** More would only take memory: this process is what limits the speed. */
const SERVERS_AT_ONCE = 4;
const PAGES_AT_ONCE = 3;

/** Compares every key, both ways, while writes go on. A key that differs is rechecked. */
class FullComparison {
  others = 0;
  private readonly found = new Differences();
  private readonly mismatches = new Map<string, GroupKeys & { keys: Buffer[] }>();
  private queued = { keys: 0, bytes: 0 };
  private readonly oneAtATime = pLimit(1);
  private readonly pages: PageComparer;
  private hasFailed = false;
  private sharing: Promise<boolean> | undefined;

  constructor(
    private readonly context: Context & { readonly meter: Meter },
    private readonly sides: Sides,
    private readonly strays: Strays,
    private readonly isShared: () => Promise<boolean>,
  ) {
    this.pages = new PageComparer(sides);
  }

  /** Fails with `target-resharded` if keys changed masters meanwhile, since the scans may have missed some. */
  async run(): Promise<Differences> {
    const { sides } = this;
    const { sources, target } = sides;
    const limit = pLimit(SERVERS_AT_ONCE);
    const compareGroup = (source: SourceGroup): Promise<void> =>
      this.visit(sides.server(source).scan(ALL_SLOTS), (page) => this.compare(source, page));
    await allEnded(sources.map((source) => limit(compareGroup, source)));
    const before = await readReshardState(target);
    await this.visit(sides.scanTarget(), (page) => this.findExtras(page));
    const after = await readReshardState(target);
    await this.recheck();
    if (after !== before) throw targetResharded(target);
    return this.found;
  }

  private async compare(source: SourceGroup, page: Page): Promise<number> {
    const selected = await this.strays.select(source, page);
    this.found.compared += selected.keys.length;
    const differences = await this.pages.compare(source, selected);
    this.queueRecheck({ source, database: page.database, keys: differences.map(({ key }) => key) });
    return page.keys.length;
  }

  private async findExtras({ database, keys }: Page): Promise<number> {
    const { sides, strays } = this;
    const batches = sides.byOwner(database, keys, (key) => strays.sourceOf(database, key));
    await allEnded(batches.map(async (batch) => this.queueRecheck({ ...batch, keys: await this.extrasAmong(batch) })));
    return 0;
  }

  private async extrasAmong(batch: GroupKeys): Promise<readonly Buffer[]> {
    const { target, databases } = this.sides;
    const absent = await this.sides.absent(batch);
    if (absent.length === 0 || !(await (this.sharing ??= this.isShared()))) return absent;
    const copies = await new Ledger(target, databases.onTarget(batch.database)).claimed(absent);
    this.others += absent.length - copies.length;
    return copies;
  }

  /** `look` gives how many keys count as progress. */
  private async visit(scan: AsyncIterable<Page>, look: (page: Page) => Promise<number>): Promise<void> {
    const { meter, signal } = this.context;
    const afterEach = async (keys: number): Promise<void> => {
      meter.addCompared(keys);
      if (this.queued.keys >= MAX_QUEUED_KEYS || this.queued.bytes >= MAX_QUEUED_BYTES) await this.recheck();
    };
    await StepQueue.run({ clock: systemClock, concurrency: () => PAGES_AT_ONCE, afterEach }, async (queue) => {
      for await (const { database, keys: found } of scan) {
        throwIfStopped(signal);
        if (this.hasFailed) return;
        for (const keys of inPages(found))
          await queue.add({ keys, run: async () => ({ done: await look({ database, keys }) }) });
      }
    }).catch((error: unknown) => {
      this.hasFailed = true;
      throw error;
    });
  }

  private queueRecheck({ source, database, keys }: GroupKeys): void {
    if (keys.length === 0) return;
    const name = `${source?.group}/${database}`;
    const batch = this.mismatches.get(name) ?? { source, database, keys: [] };
    this.mismatches.set(name, batch);
    for (const key of keys) {
      // A copy, since the key is a view that would keep its whole page alive.
      batch.keys.push(Buffer.from(key));
      this.queued = { keys: this.queued.keys + 1, bytes: this.queued.bytes + key.length };
    }
  }

  private async recheck(): Promise<void> {
    const mismatches = [...this.mismatches.values()];
    this.mismatches.clear();
    this.queued = { keys: 0, bytes: 0 };
    await this.oneAtATime(() => recheckWithBackoff(this.sides, mismatches, this.found, this.context.signal));
  }
}

const QUICK_WAITS_MS = [100, 300];
const WATCHED_WAITS_MS = [600, 1500];
/** With this many, the copy is plainly not equal, and waiting would only refine the count. */
const MAX_RECHECKED_DIFFERENCES = 1000;
/** A longer value is not dumped, since that would hold its server up. */
const MAX_DUMPED = { members: 1000, bytes: 256 * 1024 };
const MAX_WATCHED_MEMBERS = 5000;
const KEYS_AT_ONCE = 100;

/** The states in which each side has been seen. */
type Seen = readonly [Set<string>, Set<string>];

interface Watched {
  readonly key: Buffer;
  readonly seen: Seen;
  /** Of a big collection, which may never be still as a whole: the members that have differed each time. */
  members?: { readonly of: Collection; readonly seen: Map<Buffer, Seen> };
}

/**
 * Whatever follows the writes may lag, so keys that differ are compared again after longer and longer waits. A key that
 * never matches counts in `found` as different, or as changing if both sides keep changing it.
 */
async function recheckWithBackoff(
  sides: Sides,
  batches: readonly GroupKeys[],
  found: Differences,
  signal: AbortSignal,
): Promise<void> {
  const mayWait = countDifferences(found) < MAX_RECHECKED_DIFFERENCES;
  const recheck = async (batch: GroupKeys): Promise<void> => {
    let mismatches = await findMismatches(sides, batch);
    const { source } = batch;
    if (!mayWait || source === undefined) return found.add(mismatches);
    for (const waitMs of QUICK_WAITS_MS) {
      if (mismatches.keys.length === 0) return;
      await pause(waitMs, signal);
      mismatches = await findMismatches(sides, mismatches);
    }
    await watch(sides, source, mismatches, found, signal);
  };
  await allEnded(batches.map(recheck));
}

async function watch(
  sides: Sides,
  source: SourceGroup,
  first: Mismatches,
  found: Differences,
  signal: AbortSignal,
): Promise<void> {
  const comparer = sides.comparer(source, first.database);
  const calls = sides.valueSides(source, first.database).map(batchedCall) as [Call, Call];
  const watched = new Map(first.keys.map((key): [Buffer, Watched] => [key, { key, seen: nothingSeen() }]));
  const limit = pLimit(KEYS_AT_ONCE);
  let mismatches = first;
  for (const waitMs of [0, ...WATCHED_WAITS_MS]) {
    if (mismatches.keys.length === 0) return;
    await pause(waitMs, signal);
    if (waitMs > 0) mismatches = await findMismatches(sides, mismatches);
    await allEnded(
      mismatches.keys.map((key) =>
        limit(() => look(comparer, calls, watched.get(key) as Watched).catch(unlessReplaced)),
      ),
    );
  }
  // A big key is equal once each of its members has been seen equal.
  mismatches = filterMismatches(
    mismatches,
    (key, verdict) => verdict !== 'value' || watched.get(key)?.members?.seen.size !== 0,
  );
  const different = filterMismatches(mismatches, (key, verdict) => {
    const { seen, members } = watched.get(key) as Watched;
    const parts = members !== undefined && verdict === 'value' ? [...members.seen.values()] : [seen];
    return parts.flat().some(({ size }) => size < 2);
  });
  found.changing += mismatches.keys.length - different.keys.length;
  found.add(different);
}

async function look(comparer: ValueComparer, calls: readonly [Call, Call], watched: Watched): Promise<void> {
  const { key } = watched;
  await allEnded(calls.map(async (call, side) => watched.seen[side]?.add(digest(await readState(call, key)))));
  if (watched.members === undefined) {
    const big = await bigCollection(calls, key);
    const names = big && (await fewMembers(comparer.differingMembers(big)));
    if (big === undefined || names === undefined) return;
    watched.members = { of: big, seen: new Map(names.map((name) => [name, nothingSeen()])) };
  }
  const { of, seen } = watched.members;
  const names = [...seen.keys()];
  const differing = new Set(await comparer.compareMembers(of, names));
  const values = await Promise.all(
    calls.map(async (call) => {
      const digests: string[] = [];
      for await (const page of new MemberReader(call).pagesOf(of, names)) {
        digests.push(...page.map(({ value }) => digest(value ?? null)));
      }
      return digests;
    }),
  );
  names.forEach((name, index) => {
    if (!differing.has(name)) seen.delete(name);
    seen.get(name)?.forEach((states, side) => states.add(values[side]?.[index] ?? ''));
  });
}

function nothingSeen(): Seen {
  return [new Set(), new Set()];
}

async function bigCollection([source, target]: readonly [Call, Call], key: Buffer): Promise<Collection | undefined> {
  const [type = '', otherType] = (await Promise.all([source(['TYPE', key]), target(['TYPE', key])])).map(asText);
  if (!isMemberType(type) || type !== otherType) return undefined;
  return (await new MemberReader(source).length({ key, type })) > MAX_DUMPED.members ? { key, type } : undefined;
}

/** Undefined if there are more than a lag would explain. */
async function fewMembers(pages: AsyncIterable<Buffer[]>): Promise<Buffer[] | undefined> {
  const names: Buffer[] = [];
  for await (const page of pages) {
    if (names.push(...page.map((name) => Buffer.from(name))) > MAX_WATCHED_MEMBERS) return undefined;
  }
  return names;
}

/** Enough of a value to tell that it has changed. */
async function readState(call: Call, key: Buffer): Promise<Reply> {
  const type = asText(await call(['TYPE', key]));
  const lengthCommand = LENGTH_COMMANDS[type];
  const length = lengthCommand === undefined ? 0 : asNumber(await call([lengthCommand, key]));
  if (length <= (type === 'string' ? MAX_DUMPED.bytes : MAX_DUMPED.members)) return call(['DUMP', key]);
  if (type === 'string') return [length, await call(['GETRANGE', key, 0, MAX_DUMPED.bytes])];
  if (type === 'list') return [length, ...(await Promise.all([0, -1].map((end) => call(['LINDEX', key, end]))))];
  return type === 'stream' ? Promise.all(['STREAM', 'GROUPS'].map((part) => call(['XINFO', part, key]))) : length;
}

function digest(state: Reply): string {
  const hash = createHash('sha1');
  for (const part of ([state] as unknown[]).flat(Infinity)) hash.update(Buffer.isBuffer(part) ? part : String(part));
  return hash.digest('base64');
}

function unlessReplaced(error: unknown): void {
  if (!isReplyError(error, /WRONGTYPE|no such key/)) throw error;
}
