/** One try at copying slots from one source and switching them. If any part of it is lost, so is the pass. */
import { Comparison } from '../../copy/comparison/comparison.js';
import { SlotSums } from '../../copy/comparison/slot-sums.js';
import { Suspects } from '../../copy/comparison/suspects.js';
import { Follower } from '../../copy/follower.js';
import type { WriteContext } from '../../live/context.js';
import { describeSlots } from '../../model/change.js';
import { slotsOfMoves } from '../../model/moves.js';
import { allEnded } from '../../model/stop.js';
import type { Move } from '../../model/topology.js';
import type { RedisConnection } from '../../remote/redis.js';
import { withEnds } from './ends.js';
import { switchedSlots, unswitchedSlots } from './journal.js';
import type { ReceiptData } from './receipt.js';
import { Target } from './target.js';
import { switchInWaves } from './waves.js';

/**
 * Slots that are written too fast to be followed beside the others are left for a later pass. `receipts` gets each
 * target's receipt as last written.
 */
export function runPass(
  context: WriteContext,
  moves: readonly Move[],
  receipts: Map<number, ReceiptData>,
): Promise<void> {
  return withEnds(context, moves, async (source, ends) => {
    const canSend = context.remotes.inspect(source.address).then(({ flavour }) => flavour === 'stock');
    const targets = await allEnded(ends.map((each) => Target.open(context, each, canSend)));
    try {
      await copyAndSwitch(context, source, targets);
    } finally {
      for (const { ends, receipt } of targets) receipts.set(ends.move.target, receipt.data);
    }
  });
}

async function copyAndSwitch(
  context: WriteContext,
  source: RedisConnection,
  targets: readonly Target[],
): Promise<void> {
  const { meter, writer, report } = context;
  const moves = targets.map(({ ends }) => ends.move);
  const sourceSums = new SlotSums();
  const follower = await Follower.start(context, {
    source: source.address,
    routes: targets.map((target) => ({ slots: target.slots, destination: target })),
    whenBehind: 'narrow',
    onScanned: (database, slot, key) => sourceSums.add(database, slot, key),
  });
  let watching: Promise<Suspects>[] = [];
  try {
    meter.enter('copy');
    await follower.copyAll();
    await follower.catchUp();
    watching = targets.map((target) => Suspects.watch(context, follower, target));
    // A flush is looked for last, so that none falls between this and the watch.
    const comparison = new Comparison(follower, await allEnded(watching));
    await allEnded<unknown>([follower.barrier(), ...targets.map((target) => target.explainLosses())]);
    await comparison.compareCounts(sourceSums);
    meter.enter('move');
    for (const [index, target] of targets.entries()) {
      await switchInWaves(context, { follower, comparison, target, suspects: comparison.targets[index] as Suspects });
    }
    const left = moves.flatMap((move) => unswitchedSlots(writer.topology, move));
    if (left.length === slotsOfMoves(moves).length) throw follower.cannotConverge(left);
    if (left.length > 0)
      report.note(`copying ${describeSlots(left)} again, by themselves: ${follower.describeRates()}`);
  } finally {
    const switched = moves.flatMap((move) => switchedSlots(writer.topology, move));
    meter.takeBackKeys(Math.max(0, follower.keysCounted - sourceSums.count(switched)));
    await Promise.allSettled([follower.close(), ...watching.map(async (suspects) => (await suspects).close())]);
  }
}
