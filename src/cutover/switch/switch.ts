/**
 * The switch: hold every client, copy the last keys, store the result, and let the clients go. Storing the result is
 * the point of no return. Before it, any push reopens Codis, which has lost nothing; after it, no push can.
 */
import { setTimeout } from 'node:timers/promises';
import type { Cluster } from '../../cluster/cluster.js';
import type { Router } from '../../live/router.js';
import { cutoverOf, refuseIfCutOver, withSlotsCutOver } from '../../model/cutover.js';
import { failed, hasCode } from '../../model/errors.js';
import { formatDuration } from '../../model/quantities.js';
import { ALL_SLOTS } from '../../model/slots.js';
import { pause, throwIfStopped } from '../../model/stop.js';
import { findGroup, MAX_GROUP_ID, withJournal } from '../../model/topology.js';
import type { Cutover, Topology } from '../../model/topology.js';
import type { Writer } from '../../zk-store/store.js';
import { refuseProblems } from '../check/findings.js';
import { checkForward, checkProxies } from '../check/switch.js';
import { Sides } from '../compare/sides.js';
import type { Mirror } from '../follow/mirror.js';
import type { CopyContext } from '../follow/source-copy.js';
import { copyFunctionsToTarget } from '../functions.js';
import { moveInTheWay } from '../sources.js';
import { confirmSources, copyLastKeys } from './last-keys.js';
import { finishSwitch, withProductLock, withRouter } from './routes.js';

export interface SwitchOptions {
  readonly forward: string | undefined;
  readonly maxHoldMs: number;
}

export interface SwitchContext extends CopyContext {
  readonly cluster: Cluster;
  /** Asked just before each lock. */
  isWanted(): boolean;
}

const MOST_TRIES = 10;
const BETWEEN_TRIES_MS = 300;
/** Of the longest hold, what the last keys may take at least and at most. The rest is for the store and the push. */
const LAST_KEYS_SHARE = { least: 0.3, most: 0.7 };
/** Of the longest hold, how long the proxies that are locked wait for one that is not yet. */
const LOCK_SHARE = 0.5;
/** Longer than a cluster takes to agree that a replica has failed. */
const REPLICA_WAIT_TIMEOUTS = 6;
const REPLICA_POLL_MS = 500;

/** Gives how long clients were held, or undefined if the switch is no longer wanted. The copy must be verified. */
export async function switchOver(
  context: SwitchContext,
  mirror: Mirror,
  options: SwitchOptions,
): Promise<{ cutover: Cutover; heldMs: number } | undefined> {
  const { cluster, report, signal } = context;
  await waitForReplicas(context, mirror);
  return withProductLock(cluster, async (writer) => {
    await checkSwitch(cluster, writer.topology, mirror, options);
    await copyFunctionsToTarget(context, mirror);
    return Sides.use(context, mirror, async (sides) => {
      for (let tries = 1; ; tries++) {
        const attempt = new Attempt(context, mirror, sides, writer, options);
        await withRouter(cluster, writer, (router) => attempt.goOn(router));
        const { cutover, heldMs, obstacle } = attempt;
        if (cutover !== undefined) return { cutover, heldMs };
        if (!context.isWanted()) return undefined;
        if (tries === MOST_TRIES) throw tooSlow(obstacle, options);
        report.note(`not switched yet: ${obstacle}; Codis serves as before`);
        await pause(BETWEEN_TRIES_MS * tries, signal);
      }
    });
  });
}

async function checkSwitch(
  cluster: Cluster,
  topology: Topology,
  mirror: Mirror,
  { forward }: SwitchOptions,
): Promise<void> {
  refuseIfCutOver(topology, 'switch');
  const move = moveInTheWay(topology);
  if (move !== undefined) throw failed('sources-changed', move.message);
  await confirmSources(cluster, topology, mirror);
  refuseProblems(await checkProxies(cluster, topology, mirror.sources));
  if (forward !== undefined) refuseProblems(await checkForward(cluster, topology, mirror, forward));
}

class Attempt {
  /** Set once the switch is stored and finished. */
  cutover: Cutover | undefined;
  obstacle = 'the coordinator was lost';
  heldMs = 0;
  private hasBegun = false;

  constructor(
    private readonly context: SwitchContext,
    private readonly mirror: Mirror,
    private readonly sides: Sides,
    private readonly writer: Writer,
    private readonly options: SwitchOptions,
  ) {}

  /** Called again after a lost coordinator. Someone may have freed the clients by then, so only what is stored counts. */
  async goOn(router: Router): Promise<void> {
    const { mirror, writer } = this;
    const isRepeat = this.hasBegun;
    let hasPushed = false;
    this.hasBegun = true;
    try {
      if (isRepeat) await router.push(ALL_SLOTS);
      else await mirror.whileHeld(() => this.underLock(router));
      hasPushed = true;
    } catch (error) {
      if (hasCode(error, 'coordinator-lost', 'metadata-changed')) throw error;
      if (cutoverOf(writer.topology) === undefined) {
        mirror.unseal();
        throw error;
      }
    }
    if (cutoverOf(writer.topology) === undefined) {
      mirror.unseal();
      if (isRepeat) await checkSwitch(this.context.cluster, writer.topology, mirror, this.options);
      return;
    }
    await finishSwitch(this.context.cluster, writer, router, hasPushed);
    this.cutover = cutoverOf(writer.topology);
  }

  private async underLock(router: Router): Promise<void> {
    const { context, mirror, sides, writer, options } = this;
    throwIfStopped(context.signal);
    if (!context.isWanted()) return;
    const since = performance.now();
    let copying: Promise<string | undefined> | undefined;
    try {
      const wasLocked = await router.ifLockedWithin(ALL_SLOTS, options.maxHoldMs * LOCK_SHARE, async () => {
        // The unlock is likely to take as long as the lock did.
        const pushesMs = 2 * (performance.now() - since);
        const { least, most } = LAST_KEYS_SHARE;
        const budgetMs = Math.max(options.maxHoldMs * least, options.maxHoldMs * most - pushesMs);
        copying = copyLastKeys(context, writer.topology, mirror, sides, performance.now() + budgetMs);
        const late = setTimeout(budgetMs, 'a server did not answer in time', { ref: false });
        const obstacle = await Promise.race([copying, late]);
        if (obstacle !== undefined) return void (this.obstacle = obstacle);
        // From here a recopy could overwrite what a client has written to the target.
        mirror.isSealed = true;
        await storeSwitch(writer, cutoverFor(writer.topology, mirror, options));
      });
      if (!wasLocked) this.obstacle = 'a proxy did not lock its slots in time';
    } finally {
      this.heldMs = Math.round(performance.now() - since);
      await Promise.allSettled([copying]);
    }
    await copying;
  }
}

/**
 * A dashboard reads only the slots' records, so they change with the journal where one transaction can hold both.
 * Elsewhere 1024 writes would keep the clients waiting for seconds, and `finishSwitch` makes them after the unlock.
 */
function storeSwitch(writer: Writer, cutover: Cutover): Promise<void> {
  return writer.update((topology) => {
    const stored = withJournal(topology, { cutover });
    return writer.hasTransactions ? withSlotsCutOver(stored, cutover) : stored;
  });
}

function cutoverFor(topology: Topology, { target, sources }: Mirror, { forward }: SwitchOptions): Cutover {
  // Far from the ids that people use: a sentinel may still watch a removed group, and a proxy would follow it there.
  let group = MAX_GROUP_ID;
  while (findGroup(topology, group) !== undefined) group--;
  return {
    target: target.name,
    switched_at: new Date().toISOString(),
    ...(forward !== undefined && { forward: { group, address: forward } }),
    owners: sources.map(({ group: id, slots }) => ({ group: id, slots })),
    unfinished: true,
  };
}

/** Before any client is held, so that under the lock only the last keys are waited for. */
async function waitForReplicas({ settings, report, signal }: SwitchContext, mirror: Mirror): Promise<void> {
  const { watch, destination, databases } = mirror;
  const deadline = performance.now() + settings.timeoutMs * REPLICA_WAIT_TIMEOUTS;
  for (;;) {
    await watch.confirmIntact();
    const master = await watch.laggingMaster(destination.ledgerOf(databases.only ?? 0), REPLICA_POLL_MS);
    if (master === undefined) return;
    if (performance.now() > deadline) {
      throw failed('target-replica-behind', `a replica of the target's master ${master} does not catch up`, {
        hint: 'mend or remove that replica, then switch again',
      });
    }
    report.note(`waiting for the replicas of ${master}`);
    await pause(REPLICA_POLL_MS / 5, signal);
  }
}

function tooSlow(obstacle: string, { maxHoldMs }: SwitchOptions): Error {
  const message = `no switch in ${MOST_TRIES} tries of ${formatDuration(maxHoldMs)}: ${obstacle}; Codis serves as before`;
  return failed('switch-too-slow', message, {
    hint: 'switch at a quieter time, or let clients wait longer, as with --max-hold 2s',
  });
}
