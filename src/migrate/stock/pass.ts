/** One try at copying slots from one source and switching them. If any part of it is lost, so is the pass. */
import { Comparison } from '../../copy/comparison/comparison.js';
import { SlotSums } from '../../copy/comparison/slot-sums.js';
import { Suspects } from '../../copy/comparison/suspects.js';
import { Follower } from '../../copy/follower.js';
import type { WriteContext } from '../../live/context.js';
import { describeSlots } from '../../model/change.js';
import { slotsOfMoves } from '../../model/moves.js';
import { allEnded } from '../../model/stop.js';
import type { Ends } from './ends.js';
import { switchedSlots, unswitchedSlots } from './journal.js';
import type { ReceiptData } from './receipt.js';
import { Target } from './target.js';
import { switchInWaves } from './waves.js';

/**
 * Slots that are written too fast to be followed beside the others are left for a later pass. `receipts` gets each
 * target's receipt as last written.
 */
export async function runPass(
  context: WriteContext,
  ends: readonly Ends[],
  receipts: Map<number, ReceiptData>,
): Promise<void> {
  const { address } = (ends[0] as Ends).source;
  const canSend = context.remotes.inspect(address).then(({ flavour }) => flavour === 'stock');
  const routes = ends.map((each) => ({ slots: each.move.slots, destination: Target.open(context, each, canSend) }));
  const sourceSums = new SlotSums();
  const follower = await Follower.start(context, {
    source: address,
    routes,
    whenBehind: 'narrow',
    onScanned: (database, slot, key) => sourceSums.add(database, slot, key),
  });
  const targets = await Promise.all(routes.map(({ destination }) => destination));
  try {
    await copyAndSwitch(context, follower, targets, sourceSums);
  } finally {
    for (const target of targets) receipts.set(target.ends.move.target, target.receipt.data);
    const switched = ends.flatMap(({ move }) => switchedSlots(context.writer.topology, move));
    context.meter.takeBackKeys(Math.max(0, follower.keysCounted - sourceSums.count(switched)));
    await follower.close();
  }
}

async function copyAndSwitch(
  context: WriteContext,
  follower: Follower,
  targets: readonly Target[],
  sourceSums: SlotSums,
): Promise<void> {
  const { meter, writer, report } = context;
  const moves = targets.map(({ ends }) => ends.move);
  let watching: Promise<Suspects>[] = [];
  try {
    meter.enter('copy');
    await follower.copyAll();
    await follower.catchUp();
    watching = targets.map((target) => Suspects.watch(context, follower, target));
    const comparison = new Comparison(follower, await allEnded(watching));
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
    await Promise.allSettled(watching.map(async (suspects) => (await suspects).close()));
  }
}
