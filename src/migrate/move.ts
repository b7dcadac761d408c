/** Journals a request and carries out the journal, so that resuming is the normal code path. */
import { describeSlots } from '../model/change.js';
import { CodisError, failed } from '../model/errors.js';
import { slotsOfMoves, unfinishedSlots, withOwner } from '../model/moves.js';
import type { MoveTotals } from '../model/progress.js';
import { counted, sum } from '../model/quantities.js';
import { isSplit } from '../model/routes.js';
import { allEnded } from '../model/stop.js';
import { requireMaster, slotOf, slotsOwnedBy, UNASSIGNED, withSlots } from '../model/topology.js';
import type { Move, Topology } from '../model/topology.js';
import { countRemaining } from './codis/drain.js';
import { isUnstarted, withPending } from './codis/journal.js';
import { moveBetweenCodisServers } from './codis/mover.js';
import { settle } from './codis/settle.js';
import type { WriteContext } from './context.js';
import { runDisjoint } from './pairs.js';
import { withCopy } from './stock/journal.js';
import { moveBetweenStockServers } from './stock/mover.js';
import { reviveProxies } from './waves.js';

const DEFAULT_PARALLEL = 4;

interface Job extends Move {
  /** `none` is for slots that a dashboard queued while they had no owner. */
  readonly mover: 'codis' | 'stock' | 'none';
  /** An earlier run got further than queueing. */
  readonly started: boolean;
  readonly keys: number;
}

export async function moveSlots(context: WriteContext, moves: readonly Move[]): Promise<MoveTotals> {
  const { writer, router, meter, pacing, signal } = context;
  await withRemainder(context, moves, async () => {
    const remaining = moves.map((move) => remainderOf(writer.topology, move)).filter(({ slots }) => slots.length > 0);
    await unlockLeftovers(context, remaining);
    const jobs = await allEnded(remaining.map((move) => toJob(context, move)));
    await journal(context, jobs);
    meter.expect(slotsOfMoves(jobs).length, sum(jobs.map(({ keys }) => keys)));
    const startedFirst = jobs.toSorted((a, b) => Number(b.started) - Number(a.started));
    await runDisjoint(startedFirst, { parallel: pacing.parallel ?? DEFAULT_PARALLEL, signal }, (job, pairSignal) =>
      runJob({ ...context, signal: pairSignal }, job),
    );
    await reviveProxies(context);
    await router.verify(slotsOfMoves(moves));
  });
  meter.enter('done');
  return meter.totals;
}

/** Ends any lock that an earlier run left on these slots, before anything slow or fallible is begun. */
export async function unlockLeftovers(context: WriteContext, moves: readonly Move[]): Promise<void> {
  const { topology } = context.writer;
  const requested = new Set(slotsOfMoves(moves));
  const touched = unfinishedSlots(topology).filter(({ slot, state }) => requested.has(slot) && state !== 'pending');
  const isInTransit = (slot: number): boolean =>
    isSplit(slotOf(topology, slot)) && slotOf(topology, slot).group_id !== UNASSIGNED;
  const whole = touched.map(({ slot }) => slot).filter((slot) => !isInTransit(slot));
  // An earlier `prepared` or `finished` could still be on its way, and must not land once the source takes writes.
  await context.writer.rewriteSlots(whole);
  await context.router.push(whole);
  for (const move of moves) {
    const slots = move.slots.filter(isInTransit);
    if (slots.length > 0) await settle(context, { ...move, slots });
  }
}

/** Makes any failure say what is done and what remains. */
export async function withRemainder(
  context: WriteContext,
  moves: readonly Move[],
  work: () => Promise<void>,
): Promise<void> {
  try {
    await work();
  } catch (error) {
    if (!(error instanceof CodisError) || error.code === 'coordinator-lost') throw error;
    const slots = new Set(slotsOfMoves(moves));
    const left = unfinishedSlots(context.writer.topology).filter(({ slot }) => slots.has(slot)).length;
    const message = `${error.message}; ${left} of ${counted(slots.size, 'slot')} ${left === 1 ? 'is' : 'are'} unfinished`;
    const goOn = 'to finish: codis-admin slot-migrate --resume; to go back: codis-admin slot-migrate --abort';
    const hint = [error.hint, left > 0 ? goOn : 'then run the command again'].filter((part) => part).join('; ');
    throw new CodisError(error.kind === 'interrupted' ? error.kind : 'failed', error.code, message, {
      hint,
      cause: error,
    });
  }
}

/** The slots of a move that have not arrived. After a lost coordinator, someone else may have moved any of them. */
function remainderOf(topology: Topology, move: Move): Move {
  const unfinished = new Map(unfinishedSlots(topology).map((each) => [each.slot, each]));
  const slots = move.slots.filter((slot) => unfinished.has(slot) || slotOf(topology, slot).group_id !== move.target);
  const diverted = slots.filter((slot) => {
    const { source, target } = unfinished.get(slot) ?? { source: slotOf(topology, slot).group_id, target: move.target };
    return source !== move.source || target !== move.target;
  });
  if (diverted.length > 0) throw failed('metadata-changed', `someone else has moved ${describeSlots(diverted)}`);
  return { ...move, slots };
}

async function toJob({ remotes, writer: { topology } }: WriteContext, move: Move): Promise<Job> {
  const started = unfinishedSlots(topology).some(({ slot, state }) => state !== 'pending' && move.slots.includes(slot));
  if (move.source === UNASSIGNED) return { ...move, started, mover: 'none', keys: 0 };
  const source = await remotes.inspect(requireMaster(topology, move.source));
  if (source.flavour === 'codis') {
    const remaining = await remotes.withConnection(source.address, (server) => countRemaining(server, move.slots));
    return { ...move, started, mover: 'codis', keys: sum(remaining.map(({ keys }) => keys)) };
  }
  // To count would take a scan of its own, so the keys are taken to be spread evenly.
  const share = move.slots.length / Math.max(move.slots.length, slotsOwnedBy(topology, move.source).length);
  return { ...move, started, mover: 'stock', keys: Math.round(sum(source.keyspace.values()) * share) };
}

async function journal({ writer }: WriteContext, jobs: readonly Job[]): Promise<void> {
  await writer.update((topology) =>
    jobs.reduce((result, { mover, source, target, slots }) => {
      if (mover !== 'stock') return withPending(result, { target, slots });
      // A dashboard queued these, and would break the slots if it began them.
      const queued = slots.filter((slot) => isUnstarted(slotOf(result, slot)));
      return withCopy(
        withSlots(result, queued, (slot) => ({ ...slot, action: {} })),
        { source, target, slots },
      );
    }, topology),
  );
}

async function runJob(context: WriteContext, job: Job): Promise<void> {
  if (job.mover === 'codis') return moveBetweenCodisServers(context, job, false);
  if (job.mover === 'stock') return moveBetweenStockServers(context, job, job.started);
  await context.writer.update((topology) => withOwner(topology, job.slots, job.target));
  await context.router.push(job.slots);
  context.meter.addSlots(job.slots.length);
}
