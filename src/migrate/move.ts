/**
 * `slot-migrate`: writes the request to the journal, then carries out the journal, so a resume is the normal code path.
 * The checks of check-move.ts come first. The keys are moved by copy/move.ts, or by slotsmgrt/move.ts.
 */
import type { Server } from '../clients/remotes.js';
import { describeSlots } from '../model/change.js';
import { CodisError, failed, hasCode } from '../model/errors.js';
import { slotsOfMoves, unfinishedSlots, withOwner } from '../model/moves.js';
import type { MoveTotals } from '../model/progress.js';
import { counted, sum } from '../model/quantities.js';
import { isSplit } from '../model/routes.js';
import { DEFAULT_PARALLEL } from '../model/settings.js';
import { allEnded } from '../model/stop.js';
import { requireMaster, slotOf, UNASSIGNED } from '../model/topology.js';
import type { Move, Topology } from '../model/topology.js';
import type { WriteContext } from '../routing/write-context.js';
import { copyFunctions } from '../transfer/redis/functions.js';
import { chooseMovers } from './choose-mover.js';
import { forgetMovedByOthers } from './copy/moved-by-others.js';
import type { Job, Mover } from './mover.js';
import { endTransfersAndUnlock } from './slotsmgrt/in-flight.js';
import { refuseLossBetweenWaves } from './slotsmgrt/loss.js';
import { bringProxiesOnline } from './waves.js';

interface AssignedJob extends Job {
  readonly mover: Mover;
}

export async function moveSlots(context: WriteContext, moves: readonly Move[]): Promise<MoveTotals> {
  const { writer, router, meter, pacing, signal } = context;
  await withResumeHint(context, moves, async () => {
    await forgetMovedByOthers(context);
    const remaining = moves.map((move) => remainderOf(writer.topology, move)).filter(({ slots }) => slots.length > 0);
    await clearStaleLocks(context, remaining);
    await refuseLossBetweenWaves(context, remaining);
    const owned = remaining.filter(({ source }) => source !== UNASSIGNED);
    const jobs = (await allEnded(owned.map((move) => assignMovers(context, move)))).flat();
    await copyAllFunctions(context, owned);
    await writer.update((topology) => jobs.reduce((result, job) => job.mover.journal(result, job), topology));
    meter.expect(slotsOfMoves(remaining).length, sum(jobs.map(({ keys }) => keys)));
    for (const move of remaining.filter(({ source }) => source === UNASSIGNED))
      await assignOwnerlessSlots(context, move);
    const limits = { parallel: pacing.parallel ?? DEFAULT_PARALLEL, signal };
    await runDisjoint(inBundles(jobs), limits, (bundle, bundleSignal) =>
      meter.inLane((lane) => bundle.mover.run({ ...context, meter: lane, signal: bundleSignal }, bundle.moves)),
    );
    // Functions are copied again, for any that were loaded during the move.
    await allEnded<unknown>([copyAllFunctions(context, owned), bringProxiesOnline(context)]);
    await router.verify(slotsOfMoves(moves));
  });
  meter.enter('done');
  return meter.totals;
}

/** Unlocks any of these slots that an earlier run left locked, before anything slow or fallible is begun. */
export async function clearStaleLocks(context: WriteContext, moves: readonly Move[]): Promise<void> {
  const { topology } = context.writer;
  const requested = new Set(slotsOfMoves(moves));
  const touched = unfinishedSlots(topology).filter(({ slot, state }) => requested.has(slot) && state !== 'pending');
  const isInTransit = (slot: number): boolean =>
    isSplit(slotOf(topology, slot)) && slotOf(topology, slot).group_id !== UNASSIGNED;
  const whole = touched.map(({ slot }) => slot).filter((slot) => !isInTransit(slot));
  // An earlier run's write of `prepared` or `finished` could still be in flight, and must not land once the source
  // takes writes.
  await context.writer.rewriteSlots(whole);
  await context.router.push(whole);
  for (const move of moves) {
    const slots = move.slots.filter(isInTransit);
    if (slots.length > 0) await endTransfersAndUnlock(context, { ...move, slots });
  }
}

/** Adds to any failure how many slots are unfinished, and how to resume or abort. */
export async function withResumeHint(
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
    throw new CodisError(error.kind, error.code, message, { hint, cause: error });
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

async function assignMovers(context: WriteContext, whole: Move): Promise<AssignedJob[]> {
  const { topology } = context.writer;
  const inspect = (group: number): Promise<Server> => context.remotes.inspect(requireMaster(topology, group));
  const [source, target] = await Promise.all([inspect(whole.source), inspect(whole.target)]);
  const parts = await chooseMovers({ ...context, topology, viaDashboard: false }, { move: whole, source, target });
  const begun = new Set(unfinishedSlots(topology).flatMap(({ slot, state }) => (state === 'pending' ? [] : slot)));
  return allEnded(
    parts.map(async ({ mover, move }) => {
      const started = move.slots.some((slot) => begun.has(slot));
      return { ...move, started, mover, keys: await mover.countKeys(context, move) };
    }),
  );
}

function copyAllFunctions(context: WriteContext, moves: readonly Move[]): Promise<unknown> {
  const master = (group: number): string => requireMaster(context.writer.topology, group);
  return allEnded(
    moves.map((move) => copyFunctions(context, { source: master(move.source), target: master(move.target) })),
  );
}

/** What an earlier run started comes first, since its slots may be on two servers. */
function inBundles(jobs: readonly AssignedJob[]): { mover: Mover; moves: Job[] }[] {
  const bundles = [...new Set(jobs.map(({ mover }) => mover))].flatMap((mover) =>
    mover.bundle(jobs.filter((job) => job.mover === mover)).map((moves) => ({ mover, moves })),
  );
  const rank = ({ moves }: { moves: Job[] }): number => (moves.some(({ started }) => started) ? 0 : 1);
  return bundles.sort((a, b) => rank(a) - rank(b));
}

/** Slots that a dashboard queued while they had no owner have no keys to move. */
async function assignOwnerlessSlots({ writer, router, meter }: WriteContext, { slots, target }: Move): Promise<void> {
  await writer.update((topology) => withOwner(topology, slots, target));
  await router.push(slots);
  meter.addSlots(slots.length);
}

/** Moves that are run as one. */
interface Bundle {
  readonly moves: readonly Move[];
}

/**
 * Runs bundles in order, and side by side where they share no group. After a failure the others stop at their next
 * safe point, and this throws only when all have.
 */
export async function runDisjoint<B extends Bundle>(
  bundles: readonly B[],
  limits: { readonly parallel: number; readonly signal: AbortSignal },
  run: (bundle: B, signal: AbortSignal) => Promise<void>,
): Promise<void> {
  const failure = new AbortController();
  const signal = AbortSignal.any([limits.signal, failure.signal]);
  const waiting = new Set(bundles);
  const running = new Map<B, Promise<void>>();
  const errors: unknown[] = [];
  const groupsOf = ({ moves }: B): number[] => moves.flatMap(({ source, target }) => [source, target]);
  const isBusy = (group: number): boolean => [...running.keys()].flatMap(groupsOf).includes(group);
  do {
    for (const bundle of waiting) {
      if (errors.length > 0 || running.size >= limits.parallel) break;
      if (groupsOf(bundle).some(isBusy)) continue;
      waiting.delete(bundle);
      const ended = run(bundle, signal).catch((error: unknown) => {
        errors.push(error);
        failure.abort();
      });
      running.set(
        bundle,
        ended.then(() => void running.delete(bundle)),
      );
    }
    if (running.size > 0) await Promise.race(running.values());
  } while (running.size > 0 || (waiting.size > 0 && errors.length === 0));
  // A lost coordinator comes first: that pair may have left slots locked, which only a recovery unlocks.
  if (errors.length > 0) throw errors.find((error) => hasCode(error, 'coordinator-lost')) ?? errors[0];
}
