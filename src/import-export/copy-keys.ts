/** `key import` and `key export`: a copy between this product and another deployment. Both go on serving. */
import { createHash } from 'node:crypto';
import type { Context } from '../clients/context.js';
import { describeSlots } from '../model/change.js';
import { refuseIfCutOver } from '../model/cutover.js';
import { CodisError, hasCode, refused } from '../model/errors.js';
import { KeyFilter } from '../model/glob.js';
import type { KeyCopyPlan, KeyCopyResult } from '../model/import-export.js';
import { counted, formatNumber } from '../model/quantities.js';
import type { Pacing } from '../model/settings.js';
import { shellWord } from '../model/shell.js';
import { ALL_SLOTS } from '../model/slots.js';
import { allEnded, throwIfStopped } from '../model/stop.js';
import type { Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { withHistory } from '../product/history.js';
import { refuseLiveRun, runJob } from '../product/job.js';
import type { JobOptions } from '../product/job.js';
import { unfinishedMoveError } from '../product/sources.js';
import type { SourceGroup } from '../product/sources.js';
import type { Run } from '../run/run.js';
import { checkDatabases } from '../sync/check-databases.js';
import { checkNodes } from '../sync/check-target.js';
import { refuseProblems } from '../sync/findings.js';
import { removeLedger } from '../sync/remove-ledger.js';
import { Sides } from '../sync/sides.js';
import type { Endpoints } from '../sync/sides.js';
import { TargetSink } from '../sync/sink.js';
import { SourceDeployment } from '../sync/source-deployment.js';
import { asRunFailure, Sync } from '../sync/sync.js';
import { TargetClient } from '../target/client.js';
import { Databases } from '../target/databases.js';
import { LedgerEviction } from '../target/ledger.js';
import { productAccess } from '../target/node.js';
import type { TargetAccess } from '../target/node.js';
import { formatTargetUrl } from '../target/url.js';
import { checkCopy } from './check.js';
import type { Checked, CheckOptions } from './check.js';
import { ClientWrites, GuardedSink } from './client-writes.js';
import { compareExistingKeys, conflictError } from './existing-keys.js';
import type { Claims } from './existing-keys.js';
import { NoSwitch } from './no-switch.js';

export interface KeyCopyRequest extends Omit<CheckOptions, 'allowEviction'> {
  readonly direction: 'import' | 'export';
  /** The other deployment. */
  readonly access: TargetAccess;
  readonly match: readonly string[];
  readonly database: number | undefined;
  readonly pacing: Pacing;
  readonly dryRun: boolean;
  /** Asked before a key is replaced. It throws to decline. */
  readonly confirm: (plan: KeyCopyPlan) => Promise<void>;
}

/** The two sides, as they were checked. */
interface CheckedCopy extends Checked {
  readonly name: string;
  readonly source: SourceDeployment;
  readonly access: TargetAccess;
  readonly endpoints: Omit<Endpoints, 'target'>;
}

export async function copyKeys(cluster: Cluster, request: KeyCopyRequest): Promise<KeyCopyResult> {
  const { direction, match, dryRun } = request;
  const topology = await cluster.read();
  refuseIfCutOver(topology, `${direction} keys`);
  const move = unfinishedMoveError(topology);
  if (move !== undefined) throw move;
  const other = formatTargetUrl(request.access.url);
  const name = nameOf(request);
  await refuseSameCopy(cluster, name);
  const codis = productAccess(cluster, name);
  const [from, access] =
    direction === 'import'
      ? [request.access, codis]
      : [codis, { ...request.access, product: name, earlierTargets: [] }];
  const source = await SourceDeployment.open(from).catch(refuseCopy);
  try {
    const { keys, ...checked } = await check(cluster, topology, request, { source, access }).catch(refuseCopy);
    const { equal, differing } = checked.existing;
    const target = formatTargetUrl(access.url);
    const plan = { source: source.name, target, equal, replaced: differing.count, examples: differing.examples };
    if (dryRun) return { ...plan, keys };
    if (plan.replaced > 0) await request.confirm(plan);
    const which = match.length === 0 ? 'all keys' : `the keys ${match.map(shellWord).join(', ')}`;
    const replacing = plan.replaced === 0 ? '' : `, replacing ${formatNumber(plan.replaced)}`;
    const line = `${direction} ${which} ${direction === 'import' ? 'from' : 'to'} ${other}${replacing}`;
    const copy = (): Promise<number> => runCopy(cluster, request, { ...checked, name, source, access });
    return { ...plan, keys: await withHistory(cluster, [line], copy) };
  } finally {
    source.close();
  }
}

/** The same for each run of one command, so that a rerun finds the ledger and cuts off a frozen run. */
function nameOf({ direction, access, match, database }: KeyCopyRequest): string {
  const choice = JSON.stringify([access.product, formatTargetUrl(access.url), match.toSorted(), database ?? null]);
  return `${direction}:${createHash('sha256').update(choice).digest('hex').slice(0, 12)}`;
}

async function refuseSameCopy(cluster: Cluster, name: string, own?: string): Promise<void> {
  const runs = (await (await cluster.records())?.readRuns()) ?? [];
  refuseLiveRun(
    runs,
    ({ detail, id }) => detail.name === name && id !== own,
    'copy-running',
    ({ kind }) => `that ${kind}`,
  );
}

/** Nothing has been written yet. */
function refuseCopy(error: unknown): never {
  if (!(error instanceof CodisError) || error.kind !== 'failed') throw error;
  throw refused(error.code, error.message, { hint: error.hint, cause: error });
}

/** `keys` is counted only in a dry run. */
async function check(
  cluster: Cluster,
  topology: Topology,
  request: KeyCopyRequest,
  { source, access }: Pick<CheckedCopy, 'source' | 'access'>,
): Promise<Checked & Pick<CheckedCopy, 'endpoints'> & { readonly keys: number }> {
  const { direction, database, pacing } = request;
  const sources = await source.readSettled();
  const target = await TargetClient.open(access);
  try {
    if (direction === 'export') refuseProblems(await checkNodes(cluster, topology, target));
    else requireOwners(target);
    const databases = Databases.choose(database ?? ((await source.hasOneDatabase()) ? 0 : undefined), target);
    const endpoints = { sources, databases, sharding: source.sharding, filter: new KeyFilter(request.match) };
    const context = source.contextIn(cluster);
    return await Sides.use(context, { ...endpoints, target }, async (sides) => ({
      ...(await checkCopy(context, sides, { ...request, allowEviction: pacing.allowEviction === true })),
      endpoints,
      keys: request.dryRun ? await countKeys(context, sides) : 0,
    }));
  } finally {
    target.close();
  }
}

function requireOwners({ owners }: TargetClient): void {
  const slots = ALL_SLOTS.filter((slot) => owners[slot] === undefined);
  if (slots.length === 0) return;
  throw refused('slots-unassigned', `no group owns ${describeSlots(slots)}`, { hint: 'codis-admin slot-init --help' });
}

async function countKeys({ signal }: Context, sides: Sides): Promise<number> {
  let count = 0;
  const scan = async (source: SourceGroup): Promise<void> => {
    for await (const { keys } of sides.server(source).scan(ALL_SLOTS)) {
      throwIfStopped(signal);
      count += keys.length;
    }
  };
  await allEnded(sides.sources.map(scan));
  return count;
}

/** Returns how many keys the last comparison went through. */
function runCopy(cluster: Cluster, request: KeyCopyRequest, copy: CheckedCopy): Promise<number> {
  const { direction, follows, pacing } = request;
  let endAskedAt = follows ? undefined : 0;
  let sync: Sync<TargetSink, NoSwitch> | undefined;
  const job: JobOptions = {
    kind: direction,
    pacing,
    pings: async () => (await sync?.pings()) ?? new Map(),
    detail: () => ({ name: copy.name, target: formatTargetUrl(request.access.url), follow: follows, ...sync?.detail }),
    // During the first copy there is nothing to end with, and the run is interrupted.
    onStop() {
      if (follows && sync?.hasVerified === true) endAskedAt ??= performance.now();
      return follows && endAskedAt !== undefined;
    },
  };
  return runJob(cluster, job, async (run) => {
    const clientWrites = new ClientWrites(copy.access, copy.endpoints.filter, run.signal);
    sync = syncOf(cluster, run, request, { ...copy, clientWrites }, () => endAskedAt);
    run.meter.expectPhases(follows ? ['copy', 'verify', 'follow'] : ['copy', 'verify']);
    try {
      // Stored before the look for other runs, so that of two that start together one sees the other.
      await run.save();
      await refuseSameCopy(cluster, copy.name, run.id);
      const { verified } = await sync.untilDone();
      await removeLedger(cluster, copy.access, sync.knownNodes);
      run.meter.enter('done');
      return verified?.compared ?? 0;
    } catch (error) {
      const again = 'the source is unchanged; to go on, run the command again';
      const failure = asRunFailure(hasCode(error, 'source-emptied') ? error.withHint(again) : error, again);
      run.failStops(failure);
      throw failure;
    } finally {
      await clientWrites.close();
    }
  });
}

function syncOf(
  cluster: Cluster,
  run: Run,
  { follows, replaces, strays, pacing }: KeyCopyRequest,
  {
    source,
    access,
    endpoints,
    existing,
    isUnfollowed,
    clientWrites,
  }: CheckedCopy & { readonly clientWrites: ClientWrites },
  endAskedAt: () => number | undefined,
): Sync<TargetSink, NoSwitch> {
  const context = { ...source.contextIn(cluster), signal: run.signal };
  const options = { mayEvict: pacing.allowEviction === true, ledgerEviction: new LedgerEviction(false) };
  const isFirstCopy = existing.equal + existing.differing.count === 0;
  let claims: Claims = isFirstCopy ? 'none' : replaces ? 'all' : follows ? 'equal' : 'none';
  const sync: Sync<TargetSink, NoSwitch> = new Sync(context, run, {
    ...{ target: access, sources: endpoints.sources, isFirstCopy, strays, parallel: pacing.parallel },
    readSources: () => source.read(),
    async prepare(sources, target) {
      const current = { ...endpoints, sources, target, isUnfollowed };
      const pace = (keys: number, since: number): Promise<void> => run.meter.paceMembers(keys, since, run.signal);
      if (follows && !replaces) await clientWrites.watch(target);
      if (claims === 'none') return current;
      const found = await Sides.use(context, current, (sides) => compareExistingKeys(sides, claims, pace));
      // They have changed since the checks, before the watch began.
      if (found.copies > 0 && !replaces) throw conflictError(target.name, found);
      claims = 'none';
      return current;
    },
    makeSink: (parts) =>
      replaces
        ? new TargetSink(parts.context, parts.sides, parts.strays, { ...parts, ...options })
        : new GuardedSink(parts, options, clientWrites, () => !parts.isFirstCopy && !sync.isVerified),
    makeSwitch: (parts) => new NoSwitch(parts, endAskedAt),
    onVerified({ compared }) {
      if (endAskedAt() !== undefined) return;
      cluster.report.note(
        `copied and compared ${counted(compared, 'key')}, and following writes; next: codis-admin move stop`,
      );
    },
    // The replicas come first: a restart or a failover before the other checks invalidates the copy.
    async confirm(attempt) {
      await attempt.sink.waitForReplicas(run.signal);
      await allEnded([attempt.sink.targetWatch.confirmStillMaster(), sync.confirmSources(attempt.sides)]);
      await sync.confirmNoStrays(attempt);
      // The target may have only database 0, and a client may have begun to use another.
      refuseProblems(await checkDatabases(attempt.sides, await source.read()));
    },
  });
  return sync;
}
