/** Carries out changes in the coordinator itself, when no dashboard runs. */
import { setTimeout } from 'node:timers/promises';
import type { Context } from '../clients/context.js';
import { withResumeHint } from '../migrate/move.js';
import { freeLockedSlots, resumeAfterLockLoss } from '../migrate/recovery.js';
import { endLeftoverTransfers } from '../migrate/slotsmgrt/in-flight.js';
import { handleChange, movesSlots } from '../model/change.js';
import type { BackendKind, Change, ChangeOf } from '../model/change.js';
import type { ErrorCode } from '../model/error-codes.js';
import { failed, hasCode, messageOf } from '../model/errors.js';
import type { MoveTotals } from '../model/progress.js';
import { formatDuration } from '../model/quantities.js';
import { throwIfStopped } from '../model/stop.js';
import type { Topology } from '../model/topology.js';
import type { ChangeControl, Editor } from '../product/backend.js';
import { Lender } from '../product/lock-loan.js';
import { takeOrBorrowLock } from '../product/lock.js';
import type { LockRequest } from '../product/lock.js';
import { Router } from '../routing/router.js';
import type { WriteContext } from '../routing/write-context.js';
import { Meter } from '../run/meter.js';
import type { Store, Writer } from '../zk-store/store.js';
import type { StepContext, Steps } from './context.js';
import { groupSteps } from './group.js';
import { productSteps } from './product.js';
import { promotionSteps } from './promotion.js';
import { proxySteps } from './proxy.js';
import { sentinelSteps } from './sentinel.js';
import { serverSteps } from './server.js';
import { slotSteps } from './slot.js';

const STEPS: Steps<BackendKind> = {
  ...productSteps,
  ...groupSteps,
  ...serverSteps,
  ...promotionSteps,
  ...sentinelSteps,
  ...slotSteps,
  ...proxySteps,
};

/** How many times `--timeout` to wait for a lost coordinator: a minute by default, far longer than an election. */
const RECOVERY_TIMEOUTS = 12;
const RECOVERY_RETRY_MS = 200;
const MAX_RECOVERIES = 10;
/** The failures that a promotion can fix. */
const LOST_MASTER_ERRORS: readonly ErrorCode[] = [
  'server-unreachable',
  'transfer-stalled',
  'failover-unrecorded',
  'not-a-master',
];

export async function openEditor(
  context: Context,
  store: Store,
  product: string,
  request: LockRequest,
): Promise<Editor> {
  const { writer, isBorrowed } = await takeOrBorrowLock(context, store, product, request);
  const lender = new Lender(context, store, writer);
  return {
    isBorrowing: isBorrowed,
    get hasLent() {
      return lender.hasLent;
    },
    get writes() {
      return writer.writes;
    },
    read: () => Promise.resolve(writer.exists ? writer.topology : undefined),
    confirmLock: () => writer.confirmLock().catch((error: unknown) => reconnectAfter(context, writer, error, 0)),
    freeLockedSlots: () => freeLocks(context, writer),
    execute: (change, control) => execute({ context, writer, lender }, change, control),
    onRequest: async (posted, run) => (posted.request.action === 'lend' ? lender.lend(posted, run) : undefined),
    release() {
      lender.close();
      return writer.release();
    },
  };
}

/** Reconnects after a lost coordinator, since the slots stay locked until this has run. */
async function freeLocks(context: Context, writer: Writer): Promise<void> {
  const { settings, remotes, report, signal } = context;
  const known = writer.topology;
  for (let recoveries = 0; ;) {
    const [router, meter] = [new Router(context, writer), new Meter(report)];
    try {
      return await freeLockedSlots({ settings, remotes, report, signal, writer, router, meter, pacing: {} }, known);
    } catch (error) {
      await reconnectAfter(context, writer, error, recoveries++);
    }
  }
}

/**
 * Runs the step, and reruns it whenever someone else may have held the lock: after a loan, or a lost coordinator. A
 * slot's lock on a proxy never expires, so exiting on a lost coordinator would turn a leader election into an outage.
 */
async function execute(
  { context, writer, lender }: { context: Context; writer: Writer; lender: Lender },
  change: ChangeOf<BackendKind>,
  { meter, pacing, signal, checkAgain }: ChangeControl,
): Promise<MoveTotals | void> {
  const { settings, remotes, report } = context;
  // The metadata as this run knew it before it lent or lost the lock.
  let known: Topology | undefined;
  for (let recoveries = 0, isAfterLoan = false, pausePending = false; ;) {
    const attemptInvalidated = lender.beginAttempt(groupsOf(change));
    const attempt: StepContext = {
      ...{ settings, remotes, report, writer, pacing, meter },
      // A new router each time: while the lock was not ours, someone else may have pushed.
      router: new Router(context, writer),
      signal: AbortSignal.any([signal, attemptInvalidated]),
    };
    try {
      if (!movesSlots(change)) {
        if (isAfterLoan) await checkAgain();
        if (!('dump' in change)) await endLeftoverTransfers(attempt);
      } else if (known !== undefined) {
        if (pausePending) await withResumeHint(attempt, change.moves, () => meter.betweenWaves(attempt.signal));
        await resumeMove(attempt, change, known, isAfterLoan ? checkAgain : undefined);
      }
      known = undefined;
      return await handleChange(STEPS, attempt, change);
    } catch (error) {
      // A move that was paused anyway keeps waiting when it loses a master, since a promotion may come meanwhile.
      const mayBePromoted = hasCode(error, ...LOST_MASTER_ERRORS) && (meter.isHeld || meter.hasInterruptedWait);
      pausePending = mayBePromoted && meter.hasInterruptedWait && !attemptInvalidated.aborted;
      isAfterLoan = attemptInvalidated.aborted || lender.isLent || mayBePromoted;
      if (isAfterLoan) {
        const outdated = await lender.returned();
        known ??= outdated;
        if (signal.aborted && hasCode(error, 'interrupted')) throw error;
        throwIfStopped(signal);
        continue;
      }
      known ??= writer.topology;
      await reconnectAfter(context, writer, error, recoveries++);
    }
  }
}

/** Reconnects after a lost coordinator, and rethrows any other error. */
export async function reconnectAfter(
  context: Context,
  writer: Writer,
  error: unknown,
  recoveries: number,
): Promise<void> {
  if (!hasCode(error, 'coordinator-lost') || recoveries === MAX_RECOVERIES) throw error;
  context.report.warn(`${error.message}; reconnecting`);
  await recover(writer, context.settings.timeoutMs * RECOVERY_TIMEOUTS);
}

function groupsOf(change: Change): number[] {
  if (movesSlots(change)) return change.moves.flatMap(({ source, target }) => [source, target]);
  return 'group' in change ? [change.group] : [];
}

/** `checkAfterLoan` is absent after a lost coordinator: slots may be locked then, so the move must not pause. */
async function resumeMove(
  context: WriteContext,
  change: ChangeOf<'move-slots' | 'abort-moves'>,
  known: Topology,
  checkAfterLoan: ChangeControl['checkAgain'] | undefined,
): Promise<void> {
  if (checkAfterLoan === undefined) return resumeAfterLockLoss(context, change, known);
  await withResumeHint(context, change.moves, async () => {
    // A paused move stays paused, and whoever waits for the lock is served first.
    await context.meter.checkpoint(context.signal);
    await context.writer.confirmLock();
    await resumeAfterLockLoss(context, change, known);
    await checkAfterLoan();
  });
}

/** Reconnects and retakes the lock. Ignores signals, since slots may be locked. */
export async function recover(writer: Writer, maxWaitMs: number): Promise<void> {
  const deadline = Date.now() + maxWaitMs;
  for (;;) {
    let cause = 'someone else has taken the lock';
    try {
      if (await writer.recover()) return;
    } catch (error) {
      if (!hasCode(error, 'coordinator-lost')) throw error;
      cause = messageOf(error);
    }
    if (Date.now() >= deadline) {
      const message = `gave up after ${formatDuration(maxWaitMs)}: ${cause}; proxies may hold slots locked`;
      throw failed('coordinator-lost', message, { hint: 'run the command again as soon as the coordinator is back' });
    }
    await setTimeout(RECOVERY_RETRY_MS);
  }
}
