/** Hands one wave of slots to the sink. Each round trip under the lock is one that clients wait for. */
import { nameOf } from '../model/key-name.js';
import { formatDuration } from '../model/quantities.js';
import { allEnded, throwIfStopped } from '../model/stop.js';
import type { Follower } from './follower.js';
import type { BigKey, Source, Transfer, Wave } from './interfaces.js';

/** A source, with its slots of the wave. */
interface Share<S extends Source> {
  readonly follower: Follower<S>;
  readonly slots: readonly number[];
}

const TOO_SLOW = 'the last keys could not be copied in time';

/** Gives why the wave did not switch, with its slots unlocked and still the source's; or nothing if it did. */
export async function switchWave<S extends Source>(
  transfer: Transfer<S>,
  followers: readonly Follower<S>[],
  wave: Wave,
): Promise<string | undefined> {
  const { clock, switch: routes } = transfer;
  const shares = followers
    .map((follower) => ({ follower, slots: follower.own(wave.slots) }))
    .filter(({ slots }) => slots.length > 0);
  let obstacle: string | undefined = 'a proxy did not lock its slots in time';
  let work: Promise<string | undefined> | undefined;
  let isCommitted = false;

  throwIfStopped(transfer.signal);
  try {
    await routes.whileLocked(wave, async (budgetMs) => {
      const timeUp = new AbortController();
      work = makeEqual(transfer, shares, { ...wave, budgetMs }, timeUp.signal);
      const late = clock.sleep(budgetMs + wave.graceMs, timeUp.signal).then(() => describeDelay(shares, budgetMs));
      obstacle = await Promise.race([work, late]).finally(() => timeUp.abort());
      if (obstacle !== undefined) return;
      // Before the commit is sent: from then on a copy could overwrite what a client has written to the sink.
      for (const { follower, slots } of shares) follower.state.beginSwitch(slots);
      await routes.commit(wave.slots);
      isCommitted = true;
    });
    await work;
    if (isCommitted) await settle(transfer, shares, wave);
    return obstacle;
  } finally {
    // Clients do not wait for work that ran out of time, but nothing else may be copied beside it.
    await Promise.allSettled([work]);
    // After a failure too, so that the witness has its last look at them.
    if (isCommitted) for (const { follower, slots } of shares) follower.state.set(slots, 'switched');
  }
}

/** With the slots locked: copies the last keys, compares them, and checks that both ends and the lock are sound. */
async function makeEqual<S extends Source>(
  { sink, switch: routes, clock }: Transfer<S>,
  shares: readonly Share<S>[],
  { budgetMs, graceMs }: Wave,
  timeUp: AbortSignal,
): Promise<string | undefined> {
  const slots = shares.flatMap((share) => share.slots);
  const deadline = clock.now() + budgetMs;
  const onEach = async (work: (share: Share<S>) => Promise<boolean>): Promise<boolean> =>
    !(await allEnded(shares.map(work))).includes(false);
  const areCopied = await onEach((share) => share.follower.copyLastKeys(share.slots, deadline));
  if (!areCopied || timeUp.aborted) return describeDelay(shares, budgetMs);

  // The sink answers in this order, so the checks come last: a restart or flush before them invalidates the copy.
  const checks = [
    routes.prepare(slots),
    sink.awaitReplicas(slots, Math.min(budgetMs, deadline + graceMs - clock.now())),
    onEach((share) => share.follower.verify(share.slots, { deadline: deadline + graceMs })),
    onEach(wasNotWritten),
    allEnded([sink.confirmIntact(slots), ...shares.map(({ follower }) => follower.source.confirmIntact())]),
  ] as const;
  await Promise.allSettled(checks);
  const [objection, isReplicated, isEqual, isStill] = await Promise.all(checks);
  if (objection !== undefined) return objection;
  if (!isStill) return 'keys were written while their slots were locked, by a script or past the proxies';
  if (!isEqual) return 'the last keys differed, so something may write to the target past the proxies';
  if (!isReplicated) return `the replicas of ${sink.name} did not catch up in time`;
  const isCurrent = ({ follower: { state }, slots: own }: Share<S>): boolean =>
    state.among(own, 'ready').length === own.length && state.bigKeysOf(own).every(({ big }) => big.backlog === 0);
  return shares.every(isCurrent) ? undefined : TOO_SLOW;
}

/** Keys that expire under the lock are dirty too, and their copies expire by themselves. */
async function wasNotWritten<S extends Source>({ follower, slots }: Share<S>): Promise<boolean> {
  const { state, source } = follower;
  await follower.barrier();
  const written = await allEnded(follower.pagesOfWritten(state.dirty, slots).map((page) => source.notExpired(page)));
  return written.flat().length === 0;
}

/** A lock can be broken between the last look at it and the commit. Only the feed shows whether that cost a write. */
async function settle<S extends Source>(
  { sink, switch: routes }: Transfer<S>,
  shares: readonly Share<S>[],
  wave: Wave,
): Promise<void> {
  const witnesses = shares.map(({ follower }) => follower.witness);
  await allEnded(shares.map(({ follower, slots }) => follower.witness.findLateWrites(slots)));
  const isCarried = witnesses.some((witness) => witness.canCarryOver);
  if (isCarried) {
    await routes.whileLocked(wave, async () => void (await allEnded(witnesses.map((witness) => witness.carryOver()))));
    const isReplicated = await sink.awaitReplicas(wave.slots, wave.budgetMs + wave.graceMs);
    await sink.confirmIntact(wave.slots);
    if (isReplicated) for (const witness of witnesses) witness.forgetCarried();
  }
  await allEnded(witnesses.map((witness) => witness.report()));
  // The sink can lose keys between the last check and the commit. A purge would find that out.
  if (routes.release === undefined && !isCarried) await sink.confirmIntact(wave.slots);
  await routes.confirm(wave.slots);
}

/** Of the written values that can only go whole. */
export function slowestKey<S extends Source>(shares: readonly Share<S>[]): BigKey | undefined {
  const keys = shares.flatMap(({ follower, slots }) => follower.state.bigKeysOf(slots).map(({ big }) => big));
  return keys.filter(({ wholeMs, backlog }) => wholeMs > 0 && backlog > 0).sort((a, b) => b.wholeMs - a.wholeMs)[0];
}

function describeDelay<S extends Source>(shares: readonly Share<S>[], budgetMs: number): string {
  const slowest = slowestKey(shares);
  if (slowest === undefined || slowest.wholeMs < budgetMs / 2) return TOO_SLOW;
  const time = formatDuration(Math.round(slowest.wholeMs));
  return `key ${nameOf(slowest.key)} is being written, and travels whole, which may take ${time}`;
}
