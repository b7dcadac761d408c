/**
 * A move can hold the product's lock for hours, and a promotion or a proxy's start cannot wait for that. So the move
 * lends it: it stops at a safe point, gives the lock up, takes it back, and reads the metadata again. The lock itself
 * changes hands, so every other writer is excluded as usual, even one that knows nothing of loans.
 */
import { setTimeout } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import pLimit from 'p-limit';
import type { Context } from '../clients/context.js';
import { describeCaller } from '../model/audit.js';
import type { Caller } from '../model/audit.js';
import { unfinishedSlots } from '../model/moves.js';
import { isSplit } from '../model/routes.js';
import type { PostedRequest, RunRecord } from '../model/run.js';
import { findGroup } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import type { Run } from '../run/run.js';
import { newRecordId } from '../zk-store/records.js';
import type { Records } from '../zk-store/records.js';
import type { Store, Writer } from '../zk-store/store.js';

const POLL_MS = 50;
/** How long the lock is left free for a borrower, which may have died since it asked. */
const CLAIM_MS = 5000;

export class Lender {
  hasLent = false;
  private readonly inTurn = pLimit(1);
  private attempt = { groups: [] as readonly number[], invalidated: new AbortController() };
  /** Set while the lock is lent. */
  private loan: Promise<void> | undefined;
  private outdated: Topology | undefined;
  private closed = false;

  constructor(
    private readonly context: Pick<Context, 'report'>,
    private readonly store: Store,
    private readonly writer: Writer,
  ) {}

  get isLent(): boolean {
    return this.loan !== undefined;
  }

  /** Starts an attempt at work on these groups. The signal aborts if a loan makes the attempt's metadata stale. */
  beginAttempt(groups: readonly number[]): AbortSignal {
    this.attempt = { groups, invalidated: new AbortController() };
    this.outdated = undefined;
    return this.attempt.invalidated.signal;
  }

  /** Waits for any loan to end. Returns the metadata as the attempt knew it. */
  async returned(): Promise<Topology> {
    await this.loan;
    return this.outdated ?? this.writer.topology;
  }

  /** Resolves when the loan is over. */
  lend(posted: PostedRequest, run: Run): Promise<void> {
    return this.inTurn(async () => {
      const isWanted = (): boolean => run.isWanted(posted.id) && !this.closed;
      run.steering.hold('lending');
      try {
        while (isWanted() && !run.steering.isAtSafePoint) await setTimeout(POLL_MS);
        // Stored before the lock is free, so that ordinary commands know not to take it.
        if (isWanted()) await run.setLending(true);
        if (!isWanted() || !run.steering.isAtSafePoint) return;
        this.context.report.note(`lending the lock to ${describeCaller(posted.by)}: "${posted.by.command}"`, 'always');
        await (this.loan = this.giveUpAndRetake(run.signal, isWanted));
      } finally {
        this.loan = undefined;
        run.steering.release('lending');
        await run.setLending(false);
      }
    });
  }

  /** Call it before the lock is released for good. */
  close(): void {
    this.closed = true;
  }

  private async giveUpAndRetake(signal: AbortSignal, isWanted: () => boolean): Promise<void> {
    const before = this.writer.topology;
    this.hasLent = true;
    await this.writer.release();
    // A borrower withdraws its request once it has the lock.
    const deadline = performance.now() + CLAIM_MS;
    while (isWanted() && !signal.aborted && performance.now() < deadline) await setTimeout(POLL_MS);
    // Without the lock, the next attempt fails as it does for a lost coordinator, and recovers in the same way.
    const isBack = await this.retake(signal).catch(() => false);
    if (isBack && canContinue(this.attempt.groups, before, this.writer.topology)) return;
    this.outdated ??= before;
    this.attempt.invalidated.abort('a loan of the lock');
  }

  /** Takes the lock back, waiting as long as another run of this tool works: a promotion may wait for a long sync. */
  private async retake(signal: AbortSignal): Promise<boolean> {
    const { product } = this.writer.topology;
    while (!signal.aborted && !this.closed) {
      if (await this.writer.recover()) return true;
      const owner = await this.store.readLock(product);
      if (owner !== undefined && owner.kind !== 'codis-admin') break;
      await setTimeout(4 * POLL_MS);
    }
    return false;
  }
}

/**
 * Whether an attempt can continue after a loan, which saves a copy from starting over. Not with a split slot: the
 * borrower has cut the mover's connections, and may have pushed that slot's route with the sync method, which is
 * unsafe beside an async transfer.
 */
function canContinue(groups: readonly number[], before: Topology, after: Topology): boolean {
  const reliedOn = (topology: Topology): unknown => [
    topology.slots.map((slot) => slot.group_id),
    unfinishedSlots(topology),
    groups.map((id) => findGroup(topology, id)).map((group) => [group?.promoting.state, group?.servers.map(addressOf)]),
    topology.corrupt.length,
  ];
  return !after.slots.some(isSplit) && isDeepStrictEqual(reliedOn(before), reliedOn(after));
}

function addressOf({ server }: { readonly server: string }): string {
  return server;
}

/** Keeps one request for the lock posted to the move that holds it. See `Lender`. */
export class Borrower {
  private asked: { readonly id: string; readonly run: string } | undefined;

  constructor(
    private readonly records: Records,
    private readonly caller: Caller,
  ) {}

  /** Posts again if the request was answered: that loan is over, and someone else got the lock. */
  async keepAsking(run: RunRecord): Promise<void> {
    if (this.asked?.run === run.id && (await this.records.readAnswer(this.asked.id)) === undefined) return;
    await this.withdraw();
    this.asked = { id: newRecordId(), run: run.id };
    await this.records.post({ ...this.asked, by: this.caller, request: { action: 'lend' } });
  }

  /** Never throws: a leftover request delays the move by a few seconds, and is deleted with its run record. */
  async withdraw(): Promise<void> {
    if (this.asked !== undefined) await this.records.withdraw(this.asked.id).catch(() => {});
    this.asked = undefined;
  }
}
