/**
 * A move through a dashboard holds no lock to lend, but it is in the way all the same: a dashboard promotes no server
 * while it sends keys. So for urgent work the move stands by, as in a pause.
 */
import { setTimeout } from 'node:timers/promises';
import type { Context } from '../clients/context.js';
import { describeCaller } from '../model/audit.js';
import type { Caller } from '../model/audit.js';
import { isLive } from '../model/run.js';
import type { PostedRequest, RunRecord } from '../model/run.js';
import { pause } from '../model/stop.js';
import { Borrower } from '../product/lock-loan.js';
import type { Run } from '../run/run.js';
import type { Records } from '../zk-store/records.js';

const POLL_MS = 100;
/** A limit, since the requester may have died. A promotion has switched by then, even from a hung master. */
const MAX_STAND_BY_MS = 120_000;

/** The runner's side. It resolves once the request is withdrawn. */
export async function standBy({ report }: Context, { id, by }: PostedRequest, run: Run): Promise<void> {
  const deadline = performance.now() + MAX_STAND_BY_MS;
  const isWanted = (): boolean => run.isWanted(id) && !run.signal.aborted && performance.now() < deadline;
  run.steering.hold('lending');
  try {
    while (isWanted() && !run.steering.isAtSafePoint) await setTimeout(POLL_MS);
    if (!isWanted()) return;
    report.note(`standing by for ${describeCaller(by)}: "${by.command}"`, 'always');
    await run.setLending(true);
    while (isWanted()) await setTimeout(POLL_MS);
  } finally {
    run.steering.release('lending');
    await run.setLending(false);
  }
}

/**
 * The urgent command's side. It proceeds after `--timeout` regardless. Returns a function that withdraws the request.
 */
export async function askToStandBy(
  { settings, signal }: Context,
  records: Records,
  caller: Caller,
): Promise<() => Promise<void>> {
  const borrower = new Borrower(records, caller);
  const movingRun = async (): Promise<RunRecord | undefined> =>
    (await records.readRuns()).find((run) => run.kind === 'dashboard-move' && isLive(run));
  const deadline = performance.now() + settings.timeoutMs;
  try {
    for (let run = await movingRun(); run !== undefined && performance.now() < deadline; run = await movingRun()) {
      await borrower.keepAsking(run);
      if (run.lending) break;
      await pause(POLL_MS, signal);
    }
  } catch {
    // The command's own checks say what is in its way, and stop at a signal.
  }
  return () => borrower.withdraw();
}
