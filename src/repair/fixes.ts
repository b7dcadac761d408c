/** `check --fix`: diagnoses under the lock, and carries out the fixes that are safe. */
import { isDeepStrictEqual } from 'node:util';
import type { Context } from '../clients/context.js';
import { matchAddress } from '../clients/resolve.js';
import { readKnownReplicas } from '../clients/sentinel.js';
import { afterChanges, checkPlanned, editCluster } from '../edit/edit.js';
import type { Outcome } from '../edit/edit.js';
import { restoreLeftSettings } from '../edit/leftover-settings.js';
import { diagnose, hasLiveMove } from '../health/diagnose.js';
import { observeOnce } from '../health/observer.js';
import { describeChange, afterChange } from '../model/change.js';
import type { Change } from '../model/change.js';
import { CodisError, hasCode, refused } from '../model/errors.js';
import type { Finding } from '../model/finding.js';
import { factsOf } from '../model/observation.js';
import type { Observation } from '../model/observation.js';
import { pause } from '../model/stop.js';
import { masterOf } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { infoIfAlive } from '../replication/links.js';
import { awaitFailovers } from '../routing/failovers.js';

interface RepairRequest {
  readonly dryRun: boolean;
  /** Mend only the findings with this code. */
  readonly only?: Finding['code'];
  /** Sees each round's plan before it is confirmed, and that of a dry run. It throws to stop. */
  readonly review?: (plan: Outcome) => void;
  /** Throws to decline. Says whether it waited for a person, who may have taken any time. */
  confirm(changes: readonly Change[]): Promise<boolean>;
}

/** A fix that a safety check refused, or that a dead component stood in the way of. */
interface SkippedFix {
  readonly change: Change;
  readonly reason: string;
}

interface RepairResult {
  readonly changes: readonly Change[];
  readonly skipped: readonly SkippedFix[];
  /** A proxy was writing to the wrong server, so a key may have landed there between the count and the push. */
  readonly redirected: boolean;
}

/** A failover is recorded before anything relies on the recorded master, and what can take long comes last. */
const FIX_ORDER: readonly Change['kind'][] = [
  'adopt-master',
  'promote-server',
  'resync-proxy',
  'resync-group',
  'resync-sentinels',
  'move-slots',
  'sync-server',
];

/** How long a component gets to answer while clients wait on locked slots. */
const QUICK_TIMEOUT_MS = 1000;

interface Round {
  readonly timeoutMs?: number;
  readonly awaitsSentinels?: boolean;
  fixesOf(seen: Observation): Change[];
}

/**
 * One fix can make another safe, so rounds go on until a diagnosis brings no new fix. Each round observes without the
 * lock first, so that a healthy cluster never waits for it, nor disturbs a running move.
 */
export async function repair(cluster: Cluster, request: RepairRequest): Promise<RepairResult> {
  const done: Change[] = [];
  let redirected = false;
  async function run(round: Round): Promise<RepairResult> {
    const result = await repairOnce(cluster, request, round).catch((error: unknown) => {
      throw done.length > 0 ? afterChanges(error, `already done: ${done.flatMap(describeChange).join('; ')}`) : error;
    });
    done.push(...result.changes);
    redirected ||= result.redirected;
    return result;
  }

  if (!request.dryRun) {
    await run({ timeoutMs: Math.min(QUICK_TIMEOUT_MS, cluster.settings.timeoutMs), fixesOf: urgentUnlocks });
    await restoreLeftSettings(cluster, await (await cluster.backend()).read());
  }
  const fixesLeft = (seen: Observation): Change[] => fixesOf(seen).filter((fix) => !includes(done, fix));
  for (let awaitsSentinels = !request.dryRun; ; awaitsSentinels = false) {
    const { changes, skipped } = await run({ awaitsSentinels, fixesOf: fixesLeft });
    if (changes.length === 0 || request.dryRun) return { changes: done, skipped, redirected };
  }
}

/** A full observation waits for every dead component to time out, which clients of locked slots should not wait for. */
function urgentUnlocks(seen: Observation): Change[] {
  const answers = [...seen.proxies, ...seen.servers.values(), ...seen.sentinels];
  if (answers.every(({ state }) => state === 'up')) return [];
  return diagnose(seen).flatMap(({ code, fix }) => (code === 'proxy-locked' ? (fix ?? []) : []));
}

async function repairOnce(cluster: Cluster, request: RepairRequest, round: Round): Promise<RepairResult> {
  const { dryRun } = request;
  const observe = (locked?: Topology): Promise<Observation> =>
    observeOnce(cluster, { keys: 'misrouted', locked: dryRun ? undefined : locked }, round.timeoutMs);
  let repairs: RepairResult = { changes: [], skipped: [], redirected: false };
  let first = await observe();
  if (round.awaitsSentinels && (await awaitSentinels(cluster, first))) first = await observe();
  const chosenFixes = (seen: Observation): Change[] => round.fixesOf(seen).filter(isChosenBy(request, seen));
  const wanted = chosenFixes(first);
  if (wanted.length === 0) return repairs;
  let lockTaken = false;
  try {
    const outcome = await editCluster(cluster, {
      dryRun,
      urgent: !first.holderStalled,
      // With a corrupt node, the diagnosis offers no fix.
      allowCorrupt: true,
      async plan(topology) {
        lockTaken = true;
        const seen = dryRun ? first : await observe(topology);
        const { changes, skipped } = await keepAllowedFixes(cluster, topology, chosenFixes(seen));
        repairs = { changes, skipped, redirected: changes.length > 0 && seen.keyCounts.size > 0 };
        return withMovesJoined(changes);
      },
      async confirm(plan) {
        request.review?.(plan);
        const { changes } = repairs;
        if (!(await request.confirm(changes))) return;
        const stillSafe = fixesOf(await observe(plan.before));
        if (changes.every((change) => includes(stillSafe, change))) return;
        throw refused('plan-stale', 'the cluster changed while the question was open', {
          hint: 'codis-admin check --fix',
        });
      },
    });
    if (dryRun) request.review?.(outcome);
  } catch (error) {
    // If someone else holds the lock, report the findings with their fixes skipped, and do not fail.
    if (lockTaken || !hasCode(error, 'locked', 'run-silent')) throw error;
    return { ...repairs, skipped: wanted.map((change) => ({ change, reason: error.message })) };
  }
  return repairs;
}

/** A failover is recorded whatever was chosen, since the other fixes rely on the recorded master. */
function isChosenBy({ only }: RepairRequest, seen: Observation): (fix: Change) => boolean {
  if (only === undefined) return () => true;
  const chosen = diagnose(seen).flatMap(({ code, fix }) => (code === only ? (fix ?? []) : []));
  return (fix) => fix.kind === 'adopt-master' || includes(chosen, fix);
}

/** A running move lends its lock to repairs, but not to another move. */
function fixesOf(seen: Observation): Change[] {
  const fixes = diagnose(seen)
    .flatMap(({ fix }) => fix ?? [])
    .filter(({ kind }) => kind !== 'move-slots' || !hasLiveMove(seen));
  return fixes
    .filter((fix, index) => !includes(fixes.slice(0, index), fix))
    .sort((a, b) => FIX_ORDER.indexOf(a.kind) - FIX_ORDER.indexOf(b.kind));
}

/** An edit is all or nothing, so each fix that would be refused is set aside first. */
export async function keepAllowedFixes(
  cluster: Cluster,
  actual: Topology,
  fixes: readonly Change[],
): Promise<Omit<RepairResult, 'redirected'>> {
  const backend = await cluster.backend();
  const changes: Change[] = [];
  const skipped: SkippedFix[] = [];
  for (const change of fixes) {
    try {
      await checkPlanned(
        cluster,
        backend,
        { pacing: {}, actual, topology: changes.reduce(afterChange, actual) },
        change,
      );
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

/**
 * After a failover of a master that is alive, Sentinel takes about ten seconds to make it a replica. Until then it
 * looks like a server with writes of its own, and no repair is provably safe.
 */
const DEMOTION_TIMEOUT_MS = 30_000;
const DEMOTION_POLL_MS = 200;

/** Waits while Sentinel elects a master, or has yet to demote the old one. Says whether there was anything to wait for. */
async function awaitSentinels(context: Context, seen: Observation): Promise<boolean> {
  const { recorded, topology } = seen;
  const failingOver = seen.sentinels.some((sentinel) => sentinel.state === 'up' && sentinel.failingOver);
  const ids = recorded.groups.map(({ id }) => id);
  // An election that does not end is a finding, which the caller goes on to print.
  const elected = failingOver ? await awaitFailovers(context.remotes, recorded, ids).catch(() => undefined) : undefined;
  const waits = ids.map(async (group) => {
    const old = masterOf(recorded, group);
    const facts = factsOf(seen, old);
    const isReplaced = elected?.has(group) || masterOf(topology, group) !== old;
    if (old === undefined || !isReplaced || facts === undefined || facts.upstream !== undefined) return false;
    if (!failingOver && !(await isKnownAsReplica(context, seen, group, old))) return false;
    context.report.note(`waiting for Sentinel to make ${old} a replica`);
    for (const deadline = performance.now() + DEMOTION_TIMEOUT_MS; performance.now() < deadline;) {
      if (!(await infoIfAlive(context, old))?.isMaster) break;
      await pause(DEMOTION_POLL_MS, context.signal);
    }
    return true;
  });
  return (await Promise.all(waits)).includes(true) || failingOver;
}

async function isKnownAsReplica(
  { remotes }: Context,
  seen: Observation,
  group: number,
  server: string,
): Promise<boolean> {
  const watch = { product: seen.recorded.product, group };
  const lists = seen.sentinels
    .filter(({ state }) => state === 'up')
    .map(({ address }) => remotes.sentinel(address).then((sentinel) => readKnownReplicas(sentinel, watch)));
  const known = (await Promise.allSettled(lists)).flatMap((list) => (list.status === 'fulfilled' ? list.value : []));
  return (await matchAddress(server, known, remotes.timeoutMs)) !== undefined;
}
