/** `backup create`, as a use of the engine: every master is a source, the file is the sink, and one lock ends it. */
import { createWriteStream } from 'node:fs';
import { setTimeout } from 'node:timers/promises';
import type { StrayChoice } from '../model/cutover.js';
import { failed, hasCode, refused } from '../model/errors.js';
import type { KeyFilter } from '../model/glob.js';
import { counted, sum } from '../model/quantities.js';
import type { Pacing } from '../model/settings.js';
import { ALL_SLOTS } from '../model/slots.js';
import type { Cluster } from '../product/cluster.js';
import { runJob } from '../product/job.js';
import { refuseEmptiedSources } from '../product/sources.js';
import type { SourceGroup } from '../product/sources.js';
import type { Run } from '../run/run.js';
import { pingsOf } from '../run/steering.js';
import { Strays } from '../sync/strays.js';
import { systemClock } from '../transfer/clock.js';
import { runTransfer } from '../transfer/engine.js';
import { confirmSources, lockSources, readFirstSources, untilDone } from './attempts.js';
import { checkEarlierFile, isStream } from './earlier-file.js';
import { FileSink } from './file-sink.js';
import { replacingOutput, streamOutput } from './file/output.js';
import type { Output } from './file/output.js';
import { BackupWriter } from './file/writer.js';
import { collectLibraries } from './functions.js';
import { Masters } from './masters.js';
import { Moment, refuseClashes } from './moment.js';
import { inspectProxies } from './product-lock.js';
import { readHeader } from './saved-keys.js';

export interface BackupRequest {
  /** A path, or stdout. */
  readonly file: string | NodeJS.WritableStream;
  readonly filter: KeyFilter;
  readonly strays: StrayChoice;
  /** Any earlier backup of that name may be replaced. */
  readonly isForced: boolean;
  readonly maxHoldMs: number;
  readonly pacing: Pacing;
}

export interface BackupResult {
  /** The moment that the backup is of. */
  readonly at: string;
  /** As the last scan counted them. `backup verify` counts those of the moment. */
  readonly keys: number;
  readonly strays: number;
  /** Function libraries. */
  readonly libraries: number;
  /** Of the file. */
  readonly bytes: number;
  /** The longest that clients were held. */
  readonly heldMs: number;
}

const CHECK_INTERVAL_MS = 2000;
/** More would gain nothing, since this process is the limit, and each has pages in memory. */
const PARALLEL_SCANS = 4;

/** For a dry run. Gives the number of keys, whatever their names. */
export async function checkBackup(cluster: Cluster, request: BackupRequest): Promise<number> {
  const { filter, strays: choice } = request;
  const sources = await requireSources(cluster);
  const earlier = await checkFile(cluster, request, sources);
  if (earlier !== undefined) cluster.report.note(`it would replace ${earlier}`);
  await inspectProxies(cluster, await cluster.read(), sources);
  await Masters.use(cluster, sources, filter, async (masters) => {
    const strays = new Strays(masters, choice);
    await strays.scan(cluster.signal);
    refuseClashes(strays);
  });
  return countKeys(sources);
}

export async function createBackup(cluster: Cluster, request: BackupRequest): Promise<BackupResult> {
  const { file, pacing } = request;
  let stream: Output | undefined;
  if (typeof file !== 'string') stream = streamOutput('stdout', file);
  else if (await isStream(file)) stream = streamOutput(file, createWriteStream(file));
  let known: readonly SourceGroup[] | undefined = await readFirstSources(cluster);
  let writer: BackupWriter | undefined;
  const pings = (): ReturnType<typeof pingsOf> => pingsOf(cluster.remotes, known?.map(({ master }) => master) ?? []);
  return runJob(cluster, { kind: 'backup', pacing, pings }, async (run) => {
    run.meter.expectPhases(['copy', 'verify']);
    const attempt = async (sources: readonly SourceGroup[]): Promise<BackupResult> => {
      refuseEmptied(known ?? sources, sources);
      known = sources;
      const earlier = await checkFile(cluster, request, sources);
      if (earlier !== undefined) cluster.report.note(`once it is whole, it replaces ${earlier}`);
      await freeProxies(cluster, sources);
      const header = await readHeader(cluster, 'backup', request.filter.patterns);
      const opened = (writer = new BackupWriter(stream ?? (await replacingOutput(file as string)), {
        ...header,
        productKeys: countKeys(sources),
      }));
      const { settings, remotes, report } = cluster;
      const context = { settings, remotes, report, signal: run.signal };
      try {
        return await Masters.use(context, sources, request.filter, (masters) =>
          runEngine(cluster, run, request, masters, opened),
        );
      } catch (error) {
        await opened.abandon();
        throw error;
      }
    };
    // What has gone down a pipe cannot be taken back.
    const result = await untilDone(cluster, run, attempt, () => stream === undefined || !writer?.bytes);
    run.meter.enter('done');
    return result;
  });
}

async function runEngine(
  cluster: Cluster,
  run: Run,
  request: BackupRequest,
  masters: Masters,
  file: BackupWriter,
): Promise<BackupResult> {
  const { sources } = masters;
  const strays = new Strays(masters, request.strays);
  const sink = new FileSink(file, masters, strays);
  const moment = new Moment({ cluster, sources, sink, strays, maxHoldMs: request.maxHoldMs });
  const ended = new AbortController();
  const signal = AbortSignal.any([run.signal, ended.signal]);
  let change: unknown;
  const watching = watch(cluster, run, sources, moment, signal).catch((error: unknown) => {
    change = error;
    ended.abort('a change');
  });
  run.meter.enter('copy');
  run.meter.expect(0, countKeys(sources));
  try {
    await runTransfer({
      sources: sources.map((source) => masters.server(source)),
      sourceOf: (database, key) => masters.server(strays.sourceOf(database, key)),
      ...{ sink, switch: moment, clock: systemClock, throttle: run.meter, signal },
      parallel: PARALLEL_SCANS,
      // A key that the first scan has skipped is copied when the second finds it.
      onRepair: () => undefined,
    });
  } catch (error) {
    throw hasCode(error, 'interrupted') && !run.signal.aborted ? (change ?? error) : error;
  } finally {
    ended.abort('the end of the backup');
    await Promise.all([watching, moment.releaseLock()]);
  }
  const at = moment.at as Date;
  sink.finishKeys();
  const libraries = request.filter.patterns.length === 0 ? await collectLibraries(cluster, sources) : [];
  file.addLibraries(libraries);
  // Another command may have written a file of that name meanwhile.
  await checkFile(cluster, request, sources);
  await file.finish(at);
  const [finding] = strays.findings;
  if (finding !== undefined) {
    const fate =
      request.strays === 'copy'
        ? 'the backup has them, and a restore puts them on their owners'
        : 'the backup lacks them';
    const keys = counted(finding.count ?? 0, 'key is', 'keys are');
    cluster.report.warn(
      `${keys} on a group that does not own the slot (such as ${finding.examples?.join(', ')}); ${fate}`,
    );
  }
  const keys = Math.max(0, moment.keys - (request.strays === 'copy' ? 0 : strays.count));
  return {
    at: at.toISOString(),
    keys,
    strays: strays.count,
    libraries: libraries.length,
    bytes: file.bytes,
    heldMs: moment.heldMs,
  };
}

/** The feeds do not show a change of the metadata. It throws when it finds one. */
async function watch(
  cluster: Cluster,
  run: Run,
  sources: readonly SourceGroup[],
  moment: Moment,
  signal: AbortSignal,
): Promise<void> {
  for (;;) {
    await setTimeout(CHECK_INTERVAL_MS, undefined, { signal }).catch(() => undefined);
    if (signal.aborted) return;
    // A pause can come between taking the product's lock and locking the slots.
    if (run.steering.heldFor !== undefined && run.steering.isAtSafePoint) await moment.releaseLock();
    if (moment.holdsLock) continue;
    await confirmSources(cluster, sources).catch((error: unknown) => {
      // The copy needs neither until its end.
      if (!hasCode(error, 'coordinator-lost', 'dashboard-unreachable')) throw error;
    });
  }
}

/** Shows before the copy that the last step can be made. A backup that was killed in it has left the slots locked. */
async function freeProxies(cluster: Cluster, sources: readonly SourceGroup[]): Promise<void> {
  const lock = await lockSources(cluster, sources);
  try {
    const { proxies, isLocked } = await inspectProxies(cluster, lock.topology, sources);
    if (!isLocked) return;
    await (await lock.routerFor(proxies)).push(ALL_SLOTS);
    cluster.report.note('freed the proxies, which an earlier run had left locked');
  } finally {
    await lock.release();
  }
}

/** A backup of a master that has just lost its keys would replace the one that is needed now. */
function refuseEmptied(before: readonly SourceGroup[], now: readonly SourceGroup[]): void {
  try {
    refuseEmptiedSources(before, now);
  } catch (error) {
    if (!hasCode(error, 'source-emptied')) throw error;
    throw failed(error.code, `${error.message.split(';')[0]}, so no backup was made`, {
      hint: 'restore the keys from an earlier backup; if they are meant to be gone, run the command again',
    });
  }
}

/** Says which backup is to be replaced, if any. */
async function checkFile(
  cluster: Cluster,
  { file, filter, isForced }: BackupRequest,
  sources: readonly SourceGroup[],
): Promise<string | undefined> {
  if (typeof file !== 'string' || (await isStream(file))) return undefined;
  const { product } = await cluster.backend();
  const scope = { product, match: [...filter.patterns], productKeys: countKeys(sources) };
  const earlier = await checkEarlierFile(file, scope, isForced, cluster.signal);
  return earlier && `the backup of ${earlier.startedAt}`;
}

async function requireSources(cluster: Cluster): Promise<SourceGroup[]> {
  const sources = await readFirstSources(cluster);
  if (sources !== undefined) return sources;
  throw refused('move-unfinished', 'slots are moving, and the command would wait for that to end', {
    hint: 'codis-admin move status',
  });
}

function countKeys(sources: readonly SourceGroup[]): number {
  return sum(sources.flatMap(({ info }) => [...info.keyspace.values()]));
}
