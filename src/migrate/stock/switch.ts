/** Hands copied slots to the target, a wave at a time, holding each wave locked as briefly as it can. */
import { describeSlots } from '../../model/change.js';
import { failed } from '../../model/errors.js';
import { formatDuration } from '../../model/quantities.js';
import { allEnded, throwIfStopped } from '../../model/stop.js';
import type { WriteContext } from '../../live/context.js';
import { confirmMasters } from '../link.js';
import type { Link } from '../link.js';
import { beforeWave, DEFAULT_WAVE_SLOTS } from '../waves.js';
import type { Copier } from './copier.js';
import { withSwitched } from './journal.js';
import type { Receipt } from './receipt.js';
import type { WriteLog } from './write-log.js';

/** Past this much copying under the lock, the wave is unlocked and a smaller one tried. */
const LOCK_BUDGET_MS = 100;
const MOST_CATCH_UP_ROUNDS = 5;
const QUICK_ROUND_MS = 10;
const RECOPY_BATCH_KEYS = 250;

/** One attempt at a copy. If any part of it is lost, so is the attempt. */
export interface Copy {
  readonly link: Link;
  readonly receipt: Receipt;
  readonly copier: Copier;
  readonly sourceLog: WriteLog;
  /** Only tells of a flush. */
  readonly targetLog: WriteLog;
}

export async function switchInWaves(context: WriteContext, copy: Copy, slots: readonly number[]): Promise<void> {
  const { meter, report, settings } = context;
  const fullSize = context.pacing.batch ?? DEFAULT_WAVE_SLOTS;
  let [done, size, budgetMs] = [0, fullSize, LOCK_BUDGET_MS];
  while (done < slots.length) {
    await beforeWave(context, copy.link);
    let wave = slots.slice(done, done + size);
    while (!(await switchWave(context, copy, wave, budgetMs))) {
      report.detail(`${describeSlots(wave)} would stay locked for over ${formatDuration(budgetMs)}`);
      // One slot cannot be split, so it is given more time instead.
      if (wave.length === 1) budgetMs *= 2;
      if (budgetMs > Math.max(settings.timeoutMs, LOCK_BUDGET_MS)) throw tooBusy(copy.link, wave);
      wave = wave.slice(0, Math.ceil(wave.length / 4));
    }
    await copy.receipt.markSwitched(wave);
    copy.sourceLog.forget(wave);
    meter.addSlots(wave.length);
    [done, size, budgetMs] = [done + wave.length, Math.min(fullSize, wave.length * 2), LOCK_BUDGET_MS];
  }
}

/** Copies again what was written, until `deadline`. Says whether all was; the rest stays in the log. */
export async function recopyWritten(copy: Copy, slots: readonly number[], deadline = Infinity): Promise<boolean> {
  // Taken before they are read, so that a later write logs its key again.
  const keys = copy.sourceLog.written.take(slots);
  for (let start = 0; start < keys.length; start += RECOPY_BATCH_KEYS) {
    if (start > 0 && performance.now() > deadline) {
      for (const key of keys.slice(start)) copy.sourceLog.written.add(key);
      return false;
    }
    await copy.copier.recopy(keys.slice(start, start + RECOPY_BATCH_KEYS));
  }
  return true;
}

/** False if the wave ran out of time under the lock; the source then still owns it. */
async function switchWave(
  context: WriteContext,
  copy: Copy,
  wave: readonly number[],
  budgetMs: number,
): Promise<boolean> {
  const { writer, router, report, settings, signal } = context;
  const { link, copier, sourceLog, targetLog } = copy;
  if (!(await link.targetReplicas.caughtUp(settings.timeoutMs))) throw tooBusy(link, wave);
  for (let round = 0; round < MOST_CATCH_UP_ROUNDS; round++) {
    throwIfStopped(signal);
    const since = performance.now();
    await sourceLog.catchUp();
    await recopyWritten(copy, wave);
    if (performance.now() - since < QUICK_ROUND_MS) break;
  }
  report.detail(`wave: ${describeSlots(wave)} to group ${link.groups.target}`);
  return router.whileLocked(wave, async () => {
    const deadline = performance.now() + budgetMs;
    await sourceLog.catchUp();
    for (const key of await copier.silentlyChangedStreams(wave)) sourceLog.written.add(key);
    if (!(await recopyWritten(copy, wave, deadline))) return false;
    const waitMs = Math.max(budgetMs / 2, deadline - performance.now());
    const [, replicated] = await Promise.all([copy.receipt.markReceived(wave), link.targetReplicas.caughtUp(waitMs)]);
    if (!replicated) return false;
    // Last of all, since anything that befell either server before this point has spoilt the copy.
    await allEnded([
      sourceLog.catchUp(),
      targetLog.catchUp(),
      link.memory.confirmNoEviction(),
      confirmMasters(context, link),
    ]);
    await writer.update((topology) => withSwitched(topology, wave, link.groups.target));
    return true;
  });
}

function tooBusy({ target }: Link, wave: readonly number[]): Error {
  const message = `${target.address} or its replicas cannot catch up with the writes to ${describeSlots(wave)}`;
  return failed('move-stalled', message, {
    hint: 'run the command again at a quieter time, or with a longer --timeout',
  });
}
