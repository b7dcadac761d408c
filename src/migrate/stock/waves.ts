/** Chooses the slots of each wave, so that none is locked for longer than it must be. */
import { setTimeout } from 'node:timers/promises';
import { BATCH_KEYS } from '../../transfer/batches.js';
import type { WriteContext } from '../../live/context.js';
import { describeSlots } from '../../model/change.js';
import { failed } from '../../model/errors.js';
import { formatDuration, sum } from '../../model/quantities.js';
import type { Pacing } from '../../model/settings.js';
import { allEnded } from '../../model/stop.js';
import { DEFAULT_WAVE_SLOTS, reviveProxies } from '../waves.js';
import { confirmMasters, switchWave } from './switch.js';
import type { Copy } from './switch.js';

/** For copying under the lock, beyond the round trips. Past it the wave is unlocked, and a smaller one tried. */
const LOCK_BUDGET_MS = 100;
/** The barrier, a read and a write, and one to spare. */
const ROUND_TRIPS_TO_DRAIN = 4;
/** From this round trip on, a wave's lock lasts about as long whatever its size, so fewer waves stall clients less. */
const FAR_MS = 5;
const FAR_WAVE_SLOTS = 256;
/** How much copying may go into one wave before the move says that it cannot catch up. */
const MOST_WAVE_MS = 30_000;
const RELIEF_INTERVAL_MS = 1000;

export function waveSlots({ batch, pauseMs }: Pacing, roundTripMs: number): number {
  return batch ?? (roundTripMs >= FAR_MS && !pauseMs ? FAR_WAVE_SLOTS : DEFAULT_WAVE_SLOTS);
}

export async function switchInWaves(context: WriteContext, copy: Copy): Promise<void> {
  const { meter, pacing } = context;
  const { follower, target } = copy;
  const nearestMs = Math.min(follower.reader.traits.roundTripMs, target.traitsFor().roundTripMs);
  // A slot whose large value is being written comes last, so that the value is not copied again for each wave.
  const waiting = (): number[] =>
    target.slots
      .filter((slot) => follower.follows([slot]))
      .sort((a, b) => follower.largeValueMs(a) - follower.largeValueMs(b));
  for (let most = Infinity; waiting().length > 0;) {
    await restBetweenWaves(context, copy);
    const size = Math.min(most, waveSlots(pacing, nearestMs));
    const wave = await switchSome(context, copy, waiting().slice(0, size));
    follower.forget(wave);
    meter.addSlots(wave.length);
    most = 2 * Math.max(1, wave.length);
  }
}

/** Switches as many of the slots as fit into one lock, and gives them. */
async function switchSome(context: WriteContext, copy: Copy, slots: readonly number[]): Promise<number[]> {
  const { follower } = copy;
  const giveUpAt = follower.recopyingMs + MOST_WAVE_MS;
  for (let wave = [...slots], budgetMs = LOCK_BUDGET_MS; ;) {
    const { msPerKey, replicaLagMs } = await prepareWave(context, copy, wave);
    const followed = wave.filter((slot) => follower.follows([slot]));
    const light = followed.filter((slot) => follower.largeValueMs(slot) === 0);
    wave = light.length > 0 ? light : followed.slice(0, 1);
    if (wave.length === 0) return wave;

    const largeMs = sum(wave.map((slot) => follower.largeValueMs(slot)));
    const copyMs = budgetMs + ROUND_TRIPS_TO_DRAIN * follower.farthestMs + 2 * largeMs;
    const pending = follower.pendingKeys(wave);
    const mayFit = pending <= BATCH_KEYS || (pending < Infinity && pending * msPerKey <= copyMs);
    const replicateMs = budgetMs + 2 * (replicaLagMs + largeMs);
    if (mayFit && (await switchWave(context, copy, wave, { copyMs, replicateMs }))) return wave;

    context.report.detail(`${describeSlots(wave)} would stay locked for over ${formatDuration(Math.round(copyMs))}`);
    // One slot cannot be split, so it is given more time instead.
    if (wave.length === 1) budgetMs *= 2;
    const isHopeless = budgetMs > Math.max(context.settings.timeoutMs, LOCK_BUDGET_MS);
    if (isHopeless || follower.recopyingMs > giveUpAt) throw follower.cannotConverge(wave);
    wave = wave.slice(0, Math.ceil(wave.length / 4));
  }
}

/** Does all that can be done before the lock, and measures what is left. */
async function prepareWave(
  context: WriteContext,
  copy: Copy,
  wave: readonly number[],
): Promise<{ msPerKey: number; replicaLagMs: number }> {
  const { follower, comparison, suspects, target } = copy;
  await comparison.relieve();
  const [replicaLagMs] = await allEnded<unknown>([
    measureReplicaLag(context, copy),
    confirmMasters(context, copy),
    target.memory.admit(0),
    reviveProxies(context),
    follower.barrier(),
  ]);
  let round = await follower.catchUp(wave);
  if (suspects.count(wave) > BATCH_KEYS) {
    await suspects.check(wave, () => context.meter.checkpoint(context.signal));
    round = await follower.catchUp(wave);
  }
  return { msPerKey: round.elapsedMs / Math.max(1, round.keys), replicaLagMs: replicaLagMs as number };
}

async function measureReplicaLag({ settings }: WriteContext, { target }: Copy): Promise<number> {
  const measure = async (): Promise<number> => {
    const since = performance.now();
    if (await target.replicas.caughtUp(settings.timeoutMs)) return performance.now() - since;
    throw failed('move-stalled', `the replicas of ${target.connection.address} cannot catch up with it`, {
      hint: 'codis-admin check; if they are only slow, run the command again with a longer --timeout',
    });
  };
  const first = await measure();
  // The first wait may have been for keys that were still on their way.
  return first > LOCK_BUDGET_MS ? measure() : first;
}

/** Writes go on during `--pause`, and so does their copying: a log that filled up would cost another pass. */
async function restBetweenWaves(
  { meter, pacing, signal }: WriteContext,
  { follower, comparison }: Copy,
): Promise<void> {
  if (meter.totals.slots === 0 || !pacing.pauseMs) return meter.checkpoint(signal);
  const over = new AbortController();
  const rest = meter.betweenWaves(AbortSignal.any([signal, over.signal])).then(() => true);
  try {
    const whileResting = (): Promise<boolean> =>
      Promise.race([rest, setTimeout(RELIEF_INTERVAL_MS, false, { signal: over.signal })]);
    while (!(await follower.followUntil(whileResting()))) await comparison.relieve();
  } finally {
    over.abort();
  }
}
