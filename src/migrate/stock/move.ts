/**
 * Moves slots onto stock Redis or Valkey servers: copy while the source serves, compare, then switch.
 * Before `finished` the source is a slot's truth, and any doubt drops the target's copies and starts over.
 * From `finished` on the target is, and nothing here touches that slot there again.
 */
import type { WriteContext } from '../../live/context.js';
import { refuseFailovers } from '../../live/failovers.js';
import { failed, hasCode } from '../../model/errors.js';
import { sum } from '../../model/quantities.js';
import type { Move } from '../../model/topology.js';
import type { Job } from '../mover.js';
import { cleanUp, cleanUpUnproven, dropCopies } from './clean-up.js';
import { withEnds } from './ends.js';
import type { Ends } from './ends.js';
import { journalledSlots, switchedSlots, unswitchedSlots } from './journal.js';
import { runPass } from './pass.js';
import type { PassMemory } from './pass.js';

const MOST_FAILED_PASSES = 3;

/** The jobs must be journalled, and have one source. Two may have the same target. */
export async function moveToStockServers(context: WriteContext, given: readonly Job[]): Promise<void> {
  const jobs = mergedByTarget(given);
  const { writer, meter, remotes, report } = context;
  meter.expectPhases(['copy', 'verify', 'move', 'clean']);
  meter.enter('copy');
  meter.addSlots(sum(jobs.map((job) => switchedSlots(writer.topology, job).length)));
  const narrowed = (slotsOf: (job: Job) => number[]): Job[] =>
    jobs.map((job) => ({ ...job, slots: slotsOf(job) })).filter(({ slots }) => slots.length > 0);
  const journalled = (move: Move): number[] => {
    const all = new Set(journalledSlots(writer.topology, move));
    return move.slots.filter((slot) => all.has(slot));
  };
  const unswitched = (move: Move): number[] => unswitchedSlots(writer.topology, move);
  const memory: PassMemory = { receipts: new Map(), expectedKeys: sum(given.map(({ keys }) => keys)) };
  let failures = 0;

  const tryPass = async (ends: readonly Ends[]): Promise<void> => {
    const narrowedEnds = ends.map((each) => ({ ...each, move: { ...each.move, slots: unswitched(each.move) } }));
    const copying = narrowedEnds.filter(({ move }) => move.slots.length > 0);
    if (copying.length > 0) await runPass(context, copying, memory);
  };
  const mayRetry = async (error: unknown): Promise<false> => {
    if (!hasCode(error, 'server-unreachable', 'server-flushed', 'feed-broken', 'redis-error')) throw error;
    // Sentinel closes a demoted master's connections, and that is no cause to try it again.
    const groups = jobs.flatMap(({ source, target }) => [source, target]);
    await refuseFailovers(remotes, writer.topology, groups);
    if (error.code === 'redis-error' || ++failures === MOST_FAILED_PASSES) throw error;
    report.warn(`${error.message}; starting the copy again`);
    return false;
  };

  for (let pass = 1; narrowed(journalled).length > 0; pass++) {
    for (const move of narrowed(unswitched).filter(({ started }) => started || pass > 1)) {
      await cleanUpUnproven(context, move).catch((error: unknown) => {
        // A target that is reset under this very run has a code of its own.
        if (pass === 1 || !hasCode(error, 'last-copy')) throw error;
        throw failed('target-reset', error.message, { hint: error.hint, cause: error });
      });
      await dropCopies(context, move, memory.receipts.get(move.target));
    }
    await withEnds(context, narrowed(journalled), async (ends) => {
      const isWhole = await tryPass(ends).then(() => narrowed(unswitched).length === 0, mayRetry);
      if (isWhole) await cleanUp(context, ends, false);
    });
  }
}

function mergedByTarget(jobs: readonly Job[]): Job[] {
  const merged = new Map<number, Job>();
  for (const job of jobs) {
    const { slots = [], started = false } = merged.get(job.target) ?? {};
    merged.set(job.target, { ...job, slots: [...slots, ...job.slots], started: started || job.started });
  }
  return [...merged.values()];
}
