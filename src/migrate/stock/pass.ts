/** One try at copying slots from one source and switching them. If any part of it is lost, so is the pass. */
import { NameComparison } from '../../transfer/comparison/comparison.js';
import { SlotSums } from '../../transfer/comparison/slot-sums.js';
import { Suspects } from '../../transfer/comparison/suspects.js';
import { Follower } from '../../transfer/follower.js';
import type { WriteContext } from '../../live/context.js';
import { slotsOfMoves } from '../../model/moves.js';
import { counted } from '../../model/quantities.js';
import { allEnded } from '../../model/stop.js';
import { scanMaySkipKeys } from '../../remote/scan.js';
import type { Ends } from './ends.js';
import { switchedSlots, unswitchedSlots } from './journal.js';
import type { ReceiptData } from './receipt.js';
import { Target } from './target.js';
import { switchInWaves } from './waves.js';

/** What one pass leaves for the next. */
export interface PassMemory {
  /** By group, each target's receipt as last written. */
  readonly receipts: Map<number, ReceiptData>;
  /** The keys that the progress still expects of this source. */
  expectedKeys: number;
}

/** Slots that are written too fast to be followed beside the others are left for a later pass. */
export async function runPass(context: WriteContext, ends: readonly Ends[], memory: PassMemory): Promise<void> {
  const { meter, writer } = context;
  const { address } = (ends[0] as Ends).source;
  const source = context.remotes.inspect(address);
  const canSend = source.then(({ flavour }) => flavour === 'stock');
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
    meter.enter('copy');
    await follower.copyAll();
    if (follower.follows(routes.flatMap(({ slots }) => slots))) {
      meter.expectMoreKeys(follower.keysCounted - memory.expectedKeys);
      memory.expectedKeys = follower.keysCounted;
    }
    await compareAndSwitch(context, follower, targets, {
      sums: sourceSums,
      maySkipKeys: scanMaySkipKeys(await source),
    });
  } finally {
    for (const target of targets) memory.receipts.set(target.ends.move.target, target.receipt.data);
    const switched = ends.flatMap(({ move }) => switchedSlots(writer.topology, move));
    const moved = Math.min(follower.keysCounted, sourceSums.count(switched));
    meter.takeBackKeys(follower.keysCounted - moved);
    memory.expectedKeys -= moved;
    await follower.close();
  }
}

async function compareAndSwitch(
  context: WriteContext,
  follower: Follower,
  targets: readonly Target[],
  scan: { readonly sums: SlotSums; readonly maySkipKeys: boolean },
): Promise<void> {
  const { meter, writer, report } = context;
  const moves = targets.map(({ ends }) => ends.move);
  let watching: Promise<Suspects>[] = [];
  meter.enter('verify');
  try {
    await follower.catchUp();
    watching = targets.map((target) => Suspects.watch(context, follower, target));
    const comparison = new NameComparison(follower, await allEnded(watching));
    await comparison.compareCounts(scan.sums, scan.maySkipKeys);
    meter.addCompared(follower.keysCounted);
    meter.enter('move');
    for (const [index, target] of targets.entries()) {
      await switchInWaves(context, { follower, comparison, target, suspects: comparison.targets[index] as Suspects });
    }
    const left = moves.flatMap((move) => unswitchedSlots(writer.topology, move));
    if (left.length === slotsOfMoves(moves).length) throw follower.cannotConverge(left);
    if (left.length === 0) return;
    const late = `${counted(left.length, 'slot')} could not be followed beside the rest`;
    report.note(`${late}, and will be copied again: ${follower.describeRates()}`);
  } finally {
    await Promise.allSettled(watching.map(async (suspects) => (await suspects).close()));
  }
}
