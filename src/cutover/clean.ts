/** `cutover abort --clean`: deletes from the target what the ledger says that the cutover put there. */
import { deleteOwnKeys } from '../deletion/target-copies.js';
import { refuseIfCutOver } from '../model/cutover.js';
import type { Cleaned, KnownTarget } from '../model/cutover.js';
import { CodisError, refused } from '../model/errors.js';
import { isOwnKey } from '../model/keys.js';
import { sum } from '../model/quantities.js';
import type { Pacing } from '../model/settings.js';
import { throwIfStopped } from '../model/stop.js';
import type { Cluster } from '../product/cluster.js';
import { withHistory } from '../product/history.js';
import { runJob } from '../product/job.js';
import { readSources } from '../product/sources.js';
import type { Run } from '../run/run.js';
import { checkExistingKeys, findFollowed } from '../sync/existing-keys.js';
import { describeFinding } from '../sync/findings.js';
import { readReshardState, Sides } from '../sync/sides.js';
import type { Endpoints, GroupKeys } from '../sync/sides.js';
import { asRunFailure } from '../sync/sync.js';
import { TargetClient } from '../target/client.js';
import { Databases } from '../target/databases.js';
import { findKnownTarget, forgetTarget, readKnownTargets } from '../target/known-targets.js';
import { eraseLedgers, Ledger } from '../target/ledger.js';
import type { TargetAccess } from '../target/node.js';
import { isKeyOfCopy, scanMasters } from '../target/scan.js';
import { inPages, PAGE_KEYS } from '../transfer/step-queue.js';
import { abortCutover } from './control.js';
import { findCopiedLibraries, removeCopiedLibraries } from './functions.js';
import { eraseUnusedReceipts } from './receipts.js';
import { loadProduct, readCutoverRuns, recordsOf, refuseOtherRuns } from './records.js';

export interface CleanRequest {
  readonly access: TargetAccess;
  readonly pacing: Pacing;
  readonly force: boolean;
  readonly dryRun: boolean;
  /** It throws to decline. */
  readonly confirm?: (plan: Cleaned) => Promise<void>;
}

const CHECK_INTERVAL_MS = 1000;
const AGAIN = 'codis-admin cutover abort --clean';

/** Of the run on record, or else of the last one that left copies. */
export async function findLastTarget(cluster: Cluster): Promise<Pick<KnownTarget, 'target' | 'options'> | undefined> {
  const run = (await readCutoverRuns(recordsOf(cluster))).find(({ kind }) => kind === 'cutover');
  if (run === undefined) return (await readKnownTargets(cluster)).targets[0];
  return { target: String(run.detail.target), options: run.detail.options ?? {} };
}

/** Whatever refuses it does so before the run is stopped. */
export async function abortAndClean(
  cluster: Cluster,
  request: CleanRequest,
): Promise<{ changed: boolean; cleaned: Cleaned }> {
  const { access, force, dryRun, confirm, pacing } = request;
  refuseIfCutOver(await loadProduct(cluster), 'abort the cutover');
  const known = await withTarget(access, async (target) => {
    const found = await findKnownTarget(cluster, target);
    if (!force) await refuseLastCopies(cluster, target, found);
    return found;
  });
  const count = (): Promise<Cleaned> => withTarget(access, (target) => countCopies(cluster, target));
  if (dryRun) return { changed: false, cleaned: await count() };
  await confirm?.(await count());

  const { changed } = await abortCutover(cluster, false);
  const cleaned = await withTarget({ ...access, takesOver: true }, async (target) => {
    const pings = async (): Promise<Map<string, () => Promise<number>>> =>
      new Map((await target.masters()).map((node) => [node.address, () => node.ping()]));
    const job = { kind: 'cleanup', pacing, pings, detail: () => ({ target: target.name }) } as const;
    return withHistory(cluster, [`delete the cutover's copies from ${target.name}`], () =>
      runJob(cluster, job, (run) => clean(cluster, run, target, known)),
    );
  }).catch((error: unknown) => Promise.reject(asRunFailure(error, AGAIN) as Error));
  return { changed: changed || known !== undefined || cleaned.keys + cleaned.functions > 0, cleaned };
}

async function withTarget<T>(access: TargetAccess, work: (target: TargetClient) => Promise<T>): Promise<T> {
  const target = await TargetClient.open(access);
  return work(target).finally(() => target.close());
}

async function readEndpoints(
  cluster: Cluster,
  target: TargetClient,
  known: KnownTarget | undefined,
): Promise<Endpoints> {
  const sources = await readSources(cluster.remotes, await loadProduct(cluster));
  return { sources, target, databases: Databases.choose(known?.options.database as number | undefined, target) };
}

/** The operator takes the copies for spare ones, which they are only while Codis has its keys. */
async function refuseLastCopies(cluster: Cluster, target: TargetClient, known: KnownTarget | undefined): Promise<void> {
  const hint = 'restore the keys on Codis first; to delete the copies all the same, add --force';
  const endpoints = await readEndpoints(cluster, target, known).catch((error: unknown) => {
    if (!(error instanceof CodisError) || error.kind === 'interrupted') throw error;
    throw refused(error.code, `the target may have the last copies, since ${error.message}`, { hint });
  });
  if ((await findFollowed(endpoints)).length === endpoints.sources.length) return;
  const { findings } = await Sides.use(cluster, endpoints, (sides) =>
    checkExistingKeys(cluster, sides, { allowEviction: false, allowEmptied: false }),
  );
  const emptied = findings.find(({ code }) => code === 'source-emptied');
  if (emptied !== undefined) throw refused(emptied.code, describeFinding(emptied), { hint });
}

async function countCopies({ signal }: Cluster, target: TargetClient): Promise<Cleaned> {
  let [keys, all] = [0, 0];
  for await (const page of scanMasters(target)) {
    throwIfStopped(signal);
    const names = page.keys.filter((key) => !isOwnKey(key));
    keys += (await new Ledger(target, page.database).claimed(names)).length;
    all += names.length;
  }
  return { keys, kept: all - keys, functions: (await findCopiedLibraries(target)).length };
}

/** The ledger goes last, so that another try still knows the copies. */
async function clean(cluster: Cluster, run: Run, target: TargetClient, known?: KnownTarget): Promise<Cleaned> {
  const { meter, signal } = run;
  let checkedAt = -Infinity;
  // A new cutover would take the copies up, and could switch to them.
  const confirmAlone = async (): Promise<void> => {
    if (performance.now() - checkedAt < CHECK_INTERVAL_MS) return;
    checkedAt = performance.now();
    const [topology, runs] = await Promise.all([loadProduct(cluster), readCutoverRuns(recordsOf(cluster))]);
    refuseIfCutOver(topology, 'delete the copies');
    refuseOtherRuns(runs, run.id);
  };
  await run.save();
  await confirmAlone();
  if (known?.mayEvict) await claimAfterEviction(cluster, target, known);
  meter.expectPhases(['clean']);
  meter.enter('clean');
  meter.expect(0, sum((await target.masters()).flatMap(({ info }) => [...info.keyspace.values()])));

  // Until a whole scan, with no reshard beside it, finds no copy.
  let [deleted, kept] = [0, 0];
  for (let isClean = false; !isClean;) {
    const [before, deletedBefore] = [await readReshardState(target), deleted];
    kept = 0;
    for await (const page of scanMasters(target)) {
      const ledger = new Ledger(target, page.database);
      const names = page.keys.filter((key) => !isOwnKey(key));
      for (const keys of inPages(names, () => meter.batchSize(PAGE_KEYS))) {
        const since = performance.now();
        await confirmAlone();
        const copies = await ledger.deleteCopies(keys);
        [deleted, kept] = [deleted + copies, kept + keys.length - copies];
        await meter.pace(copies, since, signal);
      }
    }
    isClean = deleted === deletedBefore && (await readReshardState(target)) === before;
  }
  await confirmAlone();
  const functions = await removeCopiedLibraries(target);
  await eraseLedgers(target);
  for await (const { database, keys } of scanMasters(target)) {
    await deleteOwnKeys(
      new Ledger(target, database),
      keys.filter((key) => isKeyOfCopy(target, key)),
    );
    await eraseUnusedReceipts(target, { database, keys });
  }
  await target.confirmUnchanged();
  await forgetTarget(cluster, target);
  meter.enter('done');
  return { keys: deleted, kept, functions };
}

/** A cache had no keys of its own and may have evicted the ledger, so a name that Codis has counts as Codis's. */
async function claimAfterEviction(cluster: Cluster, target: TargetClient, known: KnownTarget): Promise<void> {
  if ((await target.masters()).every(({ info }) => info.evictedKeys === 0)) return;
  const resolveConflicts = ({ keys }: GroupKeys, ledger: Ledger): Promise<Buffer[]> =>
    ledger.claim(keys).then(() => []);
  await Sides.use(cluster, await readEndpoints(cluster, target, known), (sides) =>
    checkExistingKeys(cluster, sides, { allowEviction: true, allowEmptied: true, resolveConflicts }),
  );
}
