/** The steps of one wave, from its lock to its new owner. */
import { describeSlots } from '../../model/change.js';
import { withOwner } from '../../model/moves.js';
import { allEnded } from '../../model/stop.js';
import { findGroup } from '../../model/topology.js';
import { confirmMasters } from '../link.js';
import { withReturnTrip, withState } from '../slot-states.js';
import type { Manner } from './drain.js';
import { keysIn, readHolding } from './holding.js';
import type { Holding } from './holding.js';
import { drainWhileLocked, slotsWithHugeTags } from './huge-tags.js';
import { withReceipt } from './receipt.js';
import { checkpoint, compare } from './transit.js';
import type { Transit } from './transit.js';

export interface Wave extends Manner {
  readonly slots: readonly number[];
  /** What the source holds of them. */
  readonly holding: Holding;
  readonly receipt: string;
  /** The slot that moves last. It carries the receipt too, which so outlives the wave. */
  readonly lastSlot: number;
  /** Whether every proxy forwards the slots by the wave's method already. */
  readonly isMethodInPlace: () => boolean;
}

/** A wave of at most this many keys is swept under its lock in a few milliseconds. */
const QUICK_SWEEP_KEYS = 5000;

/** Makes the proxies look for the wave's keys on both servers. */
export async function splitWave(transit: Transit, wave: Wave): Promise<void> {
  const { context, link, watch, comparison, expiries } = transit;
  const { router, report } = context;
  const { slots, method, holding } = wave;
  report.detail(`wave: ${describeSlots(slots)} to group ${link.groups.target}`);
  const isSync = method === 'sync';
  const isQuickToSweep = keysIn(holding) <= QUICK_SWEEP_KEYS;
  // If the source dies, the proxies go on in sync with its successor, which cannot be swept before they do.
  if (isSync ? !isQuickToSweep : watch.isNeeded) await expiries.source.sweep(holding, () => checkpoint(transit, false));
  const hugeSlots = isSync ? await slotsWithHugeTags(transit, holding) : [];

  await router.store((topology) =>
    withReceipt(withState(topology, slots, 'preparing'), [...slots, wave.lastSlot], wave.receipt),
  );
  comparison.expect(slots, keysIn(holding));
  router.useMethod(slots, method);
  // A request picks its forwarder before it waits for a lock, so the method must be there before the lock is.
  if (!wave.isMethodInPlace()) await router.push(slots);
  // Every proxy is locked before any learns of the target, or two could write one key to different servers.
  await router.whileLocked(slots, async () => {
    if (isSync && (isQuickToSweep || expiries.source.hasChangedAny)) {
      await expiries.source.sweep(await readHolding(link.source, slots));
    }
    await router.store((topology) => withState(topology, slots, 'prepared'));
    await drainWhileLocked(transit, hugeSlots);
  });
  await router.store((topology) => withState(topology, slots, 'migrating'));
}

/** `drained` is the count that found the source empty. */
export async function finishWave(
  transit: Transit,
  slots: readonly number[],
  drained: Holding,
  thenReturn: boolean,
): Promise<void> {
  const { context, link, watch } = transit;
  const { writer, router, meter } = context;
  const { source, target } = link.groups;
  await allEnded([
    watch.isNeeded ? watch.confirm(() => checkpoint(transit, false)) : confirmMasters(context, link),
    // Nothing more goes to a target that the slots are about to leave.
    thenReturn ? Promise.resolve() : link.memory.confirmNoEviction(),
    compare(transit, drained),
  ]);
  await router.store((topology) => withState(topology, slots, 'finished'));
  router.useMethod(slots, undefined);
  await router.push(slots);
  await router.store((topology) =>
    thenReturn ? withReturnTrip(topology, { source, target, slots }) : withOwner(topology, slots, target),
  );
  // The `finished` route has no replica reads.
  if (findGroup(writer.topology, target)?.servers.some((member) => member.replica_group)) await router.push(slots);
  meter.addSlots(slots.length);
}
