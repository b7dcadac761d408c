/** Journals a request and carries out the journal, so that resuming is the normal code path. */
import type { Server } from '../clients/remotes.js';
import { describeSlots } from '../model/change.js';
import { CodisError, failed } from '../model/errors.js';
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
import { forgetOvertaken } from './copy/overtaken.js';
import type { Job, Mover } from './mover.js';
import { chooseMovers } from './movers.js';
import { runDisjoint } from './pairs.js';
import { endTransfersAndUnlock } from './slotsmgrt/in-flight.js';
import { refuseLossBetweenWaves } from './slotsmgrt/loss.js';
import { reviveProxies } from './waves.js';

interface AssignedJob extends Job {
  readonly mover: Mover;
}

export async function moveSlots(context: WriteContext, moves: readonly Move[]): Promise<MoveTotals> {
  const { writer, router, meter, pacing, signal } = context;
  await withRemainder(context, moves, async () => {
    await forgetOvertaken(context);
    const remaining = moves.map((move) => remainderOf(writer.topology, move)).filter(({ slots }) => slots.length > 0);
    await unlockLeftovers(context, remaining);
    await refuseLossBetweenWaves(context, remaining);
    const owned = remaining.filter(({ source }) => source !== UNASSIGNED);
    const jobs = (await allEnded(owned.map((move) => assignMovers(context, move)))).flat();
    await copyAllFunctions(context, owned);
    await writer.update((topology) => jobs.reduce((result, job) => job.mover.journal(result, job), topology));
    meter.expect(slotsOfMoves(remaining).length, sum(jobs.map(({ keys }) => keys)));
    for (const move of remaining.filter(({ source }) => source === UNASSIGNED)) await giveOwnerless(context, move);
    const limits = { parallel: pacing.parallel ?? DEFAULT_PARALLEL, signal };
    await runDisjoint(inBundles(jobs), limits, (bundle, bundleSignal) =>
      meter.inLane((lane) => bundle.mover.run({ ...context, meter: lane, signal: bundleSignal }, bundle.moves)),
    );
    // Again, for any that were loaded meanwhile.
    await allEnded<unknown>([copyAllFunctions(context, owned), reviveProxies(context)]);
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
    if (slots.length > 0) await endTransfersAndUnlock(context, { ...move, slots });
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
async function giveOwnerless({ writer, router, meter }: WriteContext, { slots, target }: Move): Promise<void> {
  await writer.update((topology) => withOwner(topology, slots, target));
  await router.push(slots);
  meter.addSlots(slots.length);
}
