/** `check --fix`: diagnoses under the lock, and carries out the fixes that are safe. */
import { isDeepStrictEqual } from 'node:util';
import type { Cluster } from '../edit/cluster.js';
import { afterChanges, checkPlanned, editCluster } from '../edit/edit.js';
import { restoreLeftSettings } from '../edit/left-settings.js';
import { hasLiveMove } from '../health/diagnose/fixes.js';
import { diagnose } from '../health/diagnose/index.js';
import { observeOnce } from '../health/observe/observer.js';
import { describeChange } from '../model/change.js';
import type { Change } from '../model/change.js';
import { CodisError, hasCode, refused } from '../model/errors.js';
import type { Observation } from '../model/observation.js';
import { project } from '../model/project.js';
import type { Topology } from '../model/topology.js';
import { awaitSentinels } from '../plan/live/demotions.js';

export interface RepairRequest {
  readonly dryRun: boolean;
  /** Throws to decline. Says whether it waited for a person, who may have taken any time. */
  confirm(changes: readonly Change[]): Promise<boolean>;
}

/** A fix that a safety check refused, or that a dead component stood in the way of. */
interface Skipped {
  readonly change: Change;
  readonly reason: string;
}

export interface Repairs {
  readonly changes: readonly Change[];
  readonly skipped: readonly Skipped[];
  /** A proxy was writing to a wrong server, where a key may have landed between the count and the push. */
  readonly redirected: boolean;
}

/** A failover is recorded before anything relies on the recorded master, and what can take long comes last. */
const ORDER: readonly Change['kind'][] = [
  'adopt-master',
  'promote-server',
  'resync-proxy',
  'resync-group',
  'resync-sentinels',
  'move-slots',
  'sync-server',
];

/** How long a component gets to answer while clients wait on locked slots. */
const GLANCE_TIMEOUT_MS = 1000;

interface Round {
  readonly timeoutMs?: number;
  readonly awaitsSentinels?: boolean;
  fixesOf(seen: Observation): Change[];
}

/**
 * One fix can make another safe, so it goes on until a diagnosis brings none that it has not made. Each round looks
 * without the lock first, so that a cluster with nothing to mend never waits for it, nor disturbs a running move.
 */
export async function repair(cluster: Cluster, request: RepairRequest): Promise<Repairs> {
  const done: Change[] = [];
  let redirected = false;
  async function run(round: Round): Promise<Repairs> {
    const result = await repairOnce(cluster, request, round).catch((error: unknown) => {
      throw done.length > 0 ? afterChanges(error, `already done: ${done.flatMap(describeChange).join('; ')}`) : error;
    });
    done.push(...result.changes);
    redirected ||= result.redirected;
    return result;
  }

  if (!request.dryRun) {
    await run({ timeoutMs: Math.min(GLANCE_TIMEOUT_MS, cluster.settings.timeoutMs), fixesOf: urgentUnlocks });
    await restoreLeftSettings(cluster, await (await cluster.backend()).read());
  }
  const fixesLeft = (seen: Observation): Change[] => fixesOf(seen).filter((fix) => !includes(done, fix));
  for (let awaitsSentinels = !request.dryRun; ; awaitsSentinels = false) {
    const { changes, skipped } = await run({ awaitsSentinels, fixesOf: fixesLeft });
    if (changes.length === 0 || request.dryRun) return { changes: done, skipped, redirected };
  }
}

/** A full look waits out every dead component, and the clients of locked slots should not wait with it. */
function urgentUnlocks(seen: Observation): Change[] {
  const answers = [...seen.proxies, ...seen.servers.values(), ...seen.sentinels];
  if (answers.every(({ state }) => state === 'up')) return [];
  return diagnose(seen).flatMap(({ code, fix }) => (code === 'proxy-locked' ? (fix ?? []) : []));
}

async function repairOnce(cluster: Cluster, request: RepairRequest, round: Round): Promise<Repairs> {
  const { dryRun } = request;
  const look = (locked?: Topology): Promise<Observation> =>
    observeOnce(cluster, { keys: 'suspects', locked: dryRun ? undefined : locked }, round.timeoutMs);
  let repairs: Repairs = { changes: [], skipped: [], redirected: false };
  let first = await look();
  if (round.awaitsSentinels && (await awaitSentinels(cluster, first))) first = await look();
  const wanted = round.fixesOf(first);
  if (wanted.length === 0) return repairs;
  let lockTaken = false;
  try {
    await editCluster(cluster, {
      dryRun,
      urgent: !first.holderStalled,
      // The diagnosis then offers no fix.
      allowCorrupt: true,
      async plan(topology) {
        lockTaken = true;
        const seen = dryRun ? first : await look(topology);
        const { changes, skipped } = await keepAllowedFixes(cluster, topology, round.fixesOf(seen));
        repairs = { changes, skipped, redirected: changes.length > 0 && seen.keyCounts.size > 0 };
        return withMovesJoined(changes);
      },
      async confirm({ before }) {
        const { changes } = repairs;
        if (!(await request.confirm(changes))) return;
        const stillSafe = fixesOf(await look(before));
        if (changes.every((change) => includes(stillSafe, change))) return;
        throw refused('plan-stale', 'the cluster changed while the question was open', {
          hint: 'codis-admin check --fix',
        });
      },
    });
  } catch (error) {
    // The findings are worth more than the error, whoever holds the lock.
    if (lockTaken || !hasCode(error, 'locked', 'run-silent')) throw error;
    return { ...repairs, skipped: wanted.map((change) => ({ change, reason: error.message })) };
  }
  return repairs;
}

/** A move that lends its lock lets no other slots move. */
function fixesOf(seen: Observation): Change[] {
  const fixes = diagnose(seen)
    .flatMap(({ fix }) => fix ?? [])
    .filter(({ kind }) => kind !== 'move-slots' || !hasLiveMove(seen));
  return fixes
    .filter((fix, index) => !includes(fixes.slice(0, index), fix))
    .sort((a, b) => ORDER.indexOf(a.kind) - ORDER.indexOf(b.kind));
}

/** An edit is all or nothing, so each fix that would be refused is set aside first. */
export async function keepAllowedFixes(
  cluster: Cluster,
  actual: Topology,
  fixes: readonly Change[],
): Promise<Omit<Repairs, 'redirected'>> {
  const backend = await cluster.backend();
  const changes: Change[] = [];
  const skipped: Skipped[] = [];
  for (const change of fixes) {
    try {
      await checkPlanned(cluster, backend, { pacing: {}, actual, topology: changes.reduce(project, actual) }, change);
      changes.push(change);
    } catch (error) {
      if (!(error instanceof CodisError) || error.kind === 'interrupted') throw error;
      skipped.push({ change, reason: error.message });
    }
  }
  return { changes, skipped };
}

/** One resume unlocks the slots of every pair first, so that none stays locked while another pair moves. */
function withMovesJoined(changes: readonly Change[]): Change[] {
  const moves = changes.flatMap((change) => (change.kind === 'move-slots' ? change.moves : []));
  const first = changes.find(({ kind }) => kind === 'move-slots');
  return changes.flatMap((change): Change[] => {
    if (change.kind !== 'move-slots') return [change];
    return change === first ? [{ kind: 'move-slots', moves }] : [];
  });
}

function includes(changes: readonly Change[], change: Change): boolean {
  return changes.some((each) => isDeepStrictEqual(each, change));
}
