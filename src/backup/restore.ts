/** `backup restore`, as a use of the engine: the file is the source, the masters are the sink, and nothing switches. */
import { describeSlots } from '../model/change.js';
import { failed, refused } from '../model/errors.js';
import type { KeyFilter } from '../model/glob.js';
import { counted, formatBytes, sum } from '../model/quantities.js';
import type { Pacing } from '../model/settings.js';
import { ALL_SLOTS } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import { requireGroup } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { withHistory } from '../product/history.js';
import { runJob } from '../product/job.js';
import { readSources } from '../product/sources.js';
import type { SourceGroup } from '../product/sources.js';
import { GroupReplicas } from '../routing/replicas.js';
import type { Run } from '../run/run.js';
import { pingsOf } from '../run/steering.js';
import { systemClock } from '../transfer/clock.js';
import { runTransfer } from '../transfer/engine.js';
import type { Switch } from '../transfer/interfaces.js';
import { readTraits } from '../transfer/redis/server-traits.js';
import type { ServerTraits } from '../transfer/redis/server-traits.js';
import { lacksDatabase, unsupportedKeysRefusal } from '../transfer/redis/unsupported-keys.js';
import type { UnsupportedKey } from '../transfer/redis/unsupported-keys.js';
import { describeVersion } from '../clients/server-info.js';
import { asFailure, confirmSources, lockSources, readFirstSources, untilDone } from './attempts.js';
import type { Contents, Feature, SlotContents } from './contents.js';
import { FileSource } from './file-source.js';
import type { BackupFile } from './file/reader.js';
import { requireFunctions, restoreLibraries } from './functions.js';
import { Lease } from './lease.js';
import { Owner } from './owner.js';
import { inspectProxies } from './product-lock.js';
import { RestoreLog, RestoreSink } from './restore-sink.js';
import { asTargetFull } from './room.js';

export interface RestoreRequest {
  readonly file: BackupFile;
  readonly contents: Contents;
  readonly filter: KeyFilter;
  /** The code of the function libraries to load. */
  readonly libraries: readonly Buffer[];
  readonly replaces: boolean;
  readonly pacing: Pacing;
}

export interface RestoreResult {
  /** With those that replaced a key. */
  readonly restored: number;
  readonly replaced: number;
  /** Keys that existed, and were left as they are. */
  readonly kept: number;
  /** Keys that had expired, and were left out. */
  readonly expired: number;
  readonly compared: number;
  /** Function libraries of the backup that every master has now. */
  readonly libraries: number;
  /** Restored keys that clients have written or deleted since. */
  readonly changed: { readonly count: number; readonly examples: readonly string[] };
}

/** Longer than a replica takes to work off a burst of writes. */
const REPLICA_WAIT_TIMEOUTS = 6;

const FEATURES: Record<Feature, { readonly words: string; isHeld(traits: ServerTraits): boolean }> = {
  stream: { words: 'is a stream', isHeld: (traits) => traits.hasStreams },
  'expiring-fields': { words: 'has fields that expire', isHeld: (traits) => traits.hasFieldExpiry },
  dump: { words: "has a module's type", isHeld: (traits) => traits.mayHaveOtherTypes && traits.hasRestore },
};

/** Refuses what would stop the restore part-way. It changes nothing. */
export async function checkRestore(cluster: Cluster, { contents, libraries }: RestoreRequest): Promise<void> {
  const sources = (await readFirstSources(cluster)) ?? (await readSources(cluster.remotes, await cluster.read()));
  const owned = new Set(sources.flatMap(({ slots }) => slots));
  const unowned = ALL_SLOTS.filter((slot) => !owned.has(slot) && contents.slots[slot]?.keys !== 0);
  if (unowned.length > 0) {
    throw refused('slots-unassigned', `the backup has keys of ${describeSlots(unowned)}, which no group owns`, {
      hint: 'assign them first: codis-admin slot-init',
    });
  }
  const unsupported = { count: 0, keys: [] as UnsupportedKey[] };
  for (const { master, slots, info } of sources) {
    const traits = await cluster.remotes.withConnection(master, readTraits);
    if (libraries.length > 0) await requireFunctions(cluster, master);
    const own = slots.map((slot) => contents.slots[slot] as SlotContents);
    for (const { highest, features } of own) {
      if (highest !== undefined && highest.database >= (traits.databases ?? Infinity)) {
        unsupported.count++;
        unsupported.keys.push({ ...highest, reason: lacksDatabase(traits, highest.database) });
      }
      for (const [feature, { count, ...key }] of [...features].filter(([each]) => !FEATURES[each].isHeld(traits))) {
        unsupported.count += count;
        unsupported.keys.push({
          ...key,
          reason: `${FEATURES[feature].words}, which ${master} (${describeVersion(info)}) cannot hold`,
        });
      }
    }
    const bytes = sum(own.map((slot) => slot.bytes));
    if (info.maxMemory > 0 && bytes > info.maxMemory) {
      throw refused(
        'target-full',
        `the backup has ${formatBytes(bytes)} for ${master}, whose maxmemory is ${formatBytes(info.maxMemory)}`,
        {
          hint: 'raise it, spread the slots over more groups, or restore a part with --match',
        },
      );
    }
  }
  const refusal = unsupportedKeysRefusal(unsupported);
  if (refusal !== undefined)
    throw refusal.withHint('restore into servers that can hold them, or choose other keys with --match');
}

export function restoreBackup(cluster: Cluster, request: RestoreRequest): Promise<RestoreResult> {
  const { file, filter, replaces, pacing } = request;
  const matching = filter.patterns.length === 0 ? '' : ` that match ${filter.patterns.join(' or ')}`;
  const change = `restore the keys${matching} from ${file.name}${replaces ? ', replacing any that exist' : ''}`;
  const log = new RestoreLog(file.end.records);
  let masters: string[] = [];
  let hasWritten = false;
  const changes = [change];
  const restore = async (run: Run): Promise<RestoreResult> => {
    run.meter.expectPhases(['copy', 'verify']);
    const result = await untilDone(cluster, run, async (sources) => {
      masters = sources.map(({ master }) => master);
      log.beginAttempt(sources);
      await inspectProxies(cluster, await cluster.read(), sources).catch(async (error: unknown) => {
        // A move that has just begun explains a route too.
        await confirmSources(cluster, sources);
        throw error;
      });
      hasWritten = true;
      return attempt(cluster, run, request, sources, log);
    }).catch((error: unknown) => Promise.reject((hasWritten ? asFailure(asTargetFull(error)) : error) as Error));
    run.meter.enter('done');
    changes.push(`${counted(result.restored, 'key')} restored`);
    return result;
  };
  const pings = (): ReturnType<typeof pingsOf> => pingsOf(cluster.remotes, masters);
  return withHistory(
    cluster,
    () => changes,
    () => runJob(cluster, { kind: 'restore', pacing, pings }, restore),
  );
}

async function attempt(
  cluster: Cluster,
  run: Run,
  request: RestoreRequest,
  sources: readonly SourceGroup[],
  log: RestoreLog,
): Promise<RestoreResult> {
  const { file, contents, filter, replaces } = request;
  const { meter, signal } = run;
  const owners: Owner[] = [];
  const lease = new Lease(() => lockSources(cluster, sources), signal);
  try {
    // Opened before the lease reads the slots, since an owner counts transfers from the time when it was opened.
    await allEnded(sources.map(async (source) => owners.push(await Owner.open(cluster, source, replaces))));
    const name = `product ${(await cluster.backend()).product}`;
    const sink = new RestoreSink({
      name,
      owners,
      lease,
      log,
      replaces,
      confirmIntact: () => confirmIntact(cluster, sources),
    });
    const source = new FileSource(file, filter, Math.max(0, ...owners.map(({ traits }) => traits.roundTripMs)));
    // Before the keys, which clients may use at once.
    const libraries = await restoreLibraries(cluster, sources, request.libraries);
    meter.enter('copy');
    meter.expect(0, contents.keys);
    await runTransfer({
      sources: [source],
      sink,
      switch: NO_SWITCH,
      clock: systemClock,
      throttle: meter,
      signal,
    }).catch(async (error: unknown) => {
      // A failover or a move explains an error better than the error does.
      if (!signal.aborted) await sink.confirmIntact();
      throw error;
    });
    await lease.end();
    await awaitReplicas(cluster, owners);
    await sink.confirmIntact();
    const { created, replaced, ...counts } = sink.counts;
    const { count, examples } = sink.changed;
    return { restored: created + replaced, replaced, ...counts, libraries, changed: { count, examples } };
  } finally {
    await lease.end();
    await allEnded(owners.map((owner) => owner.close()));
  }
}

/** Fails if a master may have lost a key since `before` was read. */
async function confirmIntact(cluster: Cluster, before: readonly SourceGroup[]): Promise<void> {
  for (const { master, dataGeneration, info } of await confirmSources(cluster, before)) {
    const earlier = before.find((each) => each.master === master) as SourceGroup;
    if (earlier.dataGeneration !== dataGeneration) {
      throw failed('server-flushed', `${master} was flushed during the restore`, { hint: 'run the command again' });
    }
    if (info.evictedKeys > earlier.info.evictedKeys) {
      throw failed(
        'target-evicts',
        `${master} has evicted ${counted(info.evictedKeys - earlier.info.evictedKeys, 'key')} during the restore`,
        {
          hint: 'raise its maxmemory, and run the command again',
        },
      );
    }
  }
}

/** So that a failover right after the restore loses none of it. */
async function awaitReplicas(cluster: Cluster, owners: readonly Owner[]): Promise<void> {
  const topology = await cluster.read();
  const awaitOne = async ({ server, group }: Owner): Promise<void> => {
    const replicas = await GroupReplicas.open(cluster, server, requireGroup(topology, group.group));
    if (await replicas.caughtUp(cluster.settings.timeoutMs * REPLICA_WAIT_TIMEOUTS)) return replicas.requireRoom();
    throw failed('replica-behind', `the keys are restored, but the replicas of ${group.master} do not catch up`, {
      hint: 'codis-admin check',
    });
  };
  await allEnded(owners.map(awaitOne));
}

const unreachable = (): never => {
  throw new TypeError('a restore switches no slot');
};

const NO_SWITCH: Switch = {
  nextSlots: (remaining) => Promise.resolve(remaining),
  nextWave: () => Promise.resolve('end'),
  ...{ whileLocked: unreachable, prepare: unreachable, commit: unreachable, confirm: unreachable },
  reportLateWrites: unreachable,
};
