/** Hands one wave of slots to the sink. Each round trip under the lock is one that clients wait for. */
import { describeKey } from '../model/keys.js';
import { formatDuration } from '../model/quantities.js';
import { allEnded, throwIfStopped } from '../model/stop.js';
import type { Follower } from './follower.js';
import type { BigKey, Source, Transfer, Wave } from './interfaces.js';

/** A source, with its slots of the wave. */
interface SourceSlots<S extends Source> {
  readonly follower: Follower<S>;
  readonly slots: readonly number[];
}

const TOO_SLOW = 'the last keys could not be copied in time';

/**
 * Returns undefined if the wave switched. Otherwise returns the reason; its slots are then unlocked and still on the
 * source.
 */
export async function switchWave<S extends Source>(
  transfer: Transfer<S>,
  followers: readonly Follower<S>[],
  wave: Wave,
): Promise<string | undefined> {
  const { clock, switch: switcher } = transfer;
  const sources = followers
    .map((follower) => ({ follower, slots: follower.own(wave.slots) }))
    .filter(({ slots }) => slots.length > 0);
  let obstacle: string | undefined = 'a proxy did not lock its slots in time';
  let work: Promise<string | undefined> | undefined;
  let isCommitSent = false;
  let isCommitted = false;

  throwIfStopped(transfer.signal);
  try {
    await switcher.whileLocked(wave, async (budgetMs) => {
      const timeUp = new AbortController();
      work = syncUnderLock(transfer, sources, { ...wave, budgetMs }, timeUp.signal);
      const timeout = clock.sleep(budgetMs + wave.graceMs, timeUp.signal).then(() => describeDelay(sources, budgetMs));
      obstacle = await Promise.race([work, timeout]).finally(() => timeUp.abort());
      if (obstacle !== undefined) return;
      // Before the commit is sent: from then on a copy could overwrite what a client has written to the sink.
      for (const { follower, slots } of sources) follower.state.beginSwitch(slots);
      isCommitSent = true;
      await switcher.commit(wave.slots);
      isCommitted = true;
    });
    // A switch goes on after a commit that failed only if it has found that commit stored.
    isCommitted ||= isCommitSent;
    await work;
    if (isCommitted) await checkAfterCommit(transfer, sources, wave);
    return obstacle;
  } finally {
    // Clients do not wait for work that ran out of time, but it must end before anything else is copied.
    await Promise.allSettled([work]);
    // After a failure too, so that the final check for late writes covers these slots.
    if (isCommitted) for (const { follower, slots } of sources) follower.state.set(slots, 'switched');
  }
}

/**
 * With the slots locked: copies the last keys, compares them, and checks that the source, the sink and the lock are
 * intact.
 */
async function syncUnderLock<S extends Source>(
  { sink, switch: switcher, clock }: Transfer<S>,
  sources: readonly SourceSlots<S>[],
  { budgetMs, graceMs }: Wave,
  timeUp: AbortSignal,
): Promise<string | undefined> {
  const slots = sources.flatMap((each) => each.slots);
  const deadline = clock.now() + budgetMs;
  const onEach = async (work: (each: SourceSlots<S>) => Promise<boolean>): Promise<boolean> =>
    !(await allEnded(sources.map(work))).includes(false);
  const areCopied = await onEach((each) => each.follower.copyLastKeys(each.slots, deadline));
  if (!areCopied || timeUp.aborted) return describeDelay(sources, budgetMs);

  // The sink answers in this order, so the checks come last: a restart or flush before them invalidates the copy.
  const checks = [
    switcher.prepare(slots),
    sink.awaitReplicas(slots, Math.min(budgetMs, deadline + graceMs - clock.now())),
    onEach((each) => each.follower.verify(each.slots, { deadline: deadline + graceMs })),
    onEach(wasNotWritten),
    allEnded([sink.confirmIntact(slots), ...sources.map(({ follower }) => follower.source.confirmIntact())]),
  ] as const;
  await Promise.allSettled(checks);
  const [objection, isReplicated, isEqual, isUnwritten] = await Promise.all(checks);
  if (objection !== undefined) return objection;
  if (!isUnwritten) return 'keys were written while their slots were locked, by a script or past the proxies';
  if (!isEqual) return `the last keys differed, so something may write to ${sink.name} past the proxies`;
  if (!isReplicated) return `the replicas of ${sink.name} did not catch up in time`;
  const isCurrent = ({ follower: { state }, slots: own }: SourceSlots<S>): boolean =>
    state.among(own, 'ready').length === own.length && state.bigKeysOf(own).every(({ big }) => big.dirtyCount === 0);
  return sources.every(isCurrent) ? undefined : TOO_SLOW;
}

/** Keys that expire under the lock are dirty too, and their copies expire by themselves. */
async function wasNotWritten<S extends Source>({ follower, slots }: SourceSlots<S>): Promise<boolean> {
  const { state, source } = follower;
  await follower.barrier();
  const written = await allEnded(follower.pagesOfWritten(state.dirty, slots).map((page) => source.notExpired(page)));
  return written.flat().length === 0;
}

/** A lock can be broken between its last check and the commit. Only the feed shows whether a write slipped through. */
async function checkAfterCommit<S extends Source>(
  { sink, switch: switcher }: Transfer<S>,
  sources: readonly SourceSlots<S>[],
  wave: Wave,
): Promise<void> {
  const detectors = sources.map(({ follower }) => follower.lateWrites);
  await allEnded(sources.map(({ follower, slots }) => follower.lateWrites.findLateWrites(slots)));
  const isCarried = detectors.some((lateWrites) => lateWrites.canCarryOver);
  if (isCarried) {
    await switcher.whileLocked(
      wave,
      async () => void (await allEnded(detectors.map((lateWrites) => lateWrites.carryOver()))),
    );
    const isReplicated = await sink.awaitReplicas(wave.slots, wave.budgetMs + wave.graceMs);
    await sink.confirmIntact(wave.slots);
    if (isReplicated) for (const lateWrites of detectors) lateWrites.forgetCarried();
  }
  await allEnded(detectors.map((lateWrites) => lateWrites.report()));
  // The sink can lose keys between the last check and the commit. A purge would find that out.
  if (switcher.release === undefined && !isCarried) await sink.confirmIntact(wave.slots);
  await switcher.confirm(wave.slots);
}

/** The slowest of the written big keys that must be copied in one step. */
export function slowestKey<S extends Source>(sources: readonly SourceSlots<S>[]): BigKey | undefined {
  const keys = sources.flatMap(({ follower, slots }) => follower.state.bigKeysOf(slots).map(({ big }) => big));
  return keys
    .filter(({ wholeMs, dirtyCount }) => wholeMs > 0 && dirtyCount > 0)
    .sort((a, b) => b.wholeMs - a.wholeMs)[0];
}

function describeDelay<S extends Source>(sources: readonly SourceSlots<S>[], budgetMs: number): string {
  const slowest = slowestKey(sources);
  if (slowest === undefined || slowest.wholeMs < budgetMs / 2) return TOO_SLOW;
  const time = formatDuration(Math.round(slowest.wholeMs));
  return `key ${describeKey(slowest.key)} is being written, and travels whole, which may take ${time}`;
}
