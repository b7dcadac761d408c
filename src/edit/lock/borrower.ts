import type { Caller, RunRecord } from '../../model/run.js';
import { newRecordId } from '../../zk-store/records.js';
import type { Records } from '../../zk-store/records.js';

/** Keeps one request for the lock before the move that holds it. See `Lender`. */
export class Borrower {
  private asked: { readonly id: string; readonly run: string } | undefined;

  constructor(
    private readonly records: Records,
    private readonly caller: Caller,
  ) {}

  /** An answer means that the loan is over, and that someone else got the lock, so it asks again. */
  async keepAsking(run: RunRecord): Promise<void> {
    if (this.asked?.run === run.id && (await this.records.readAnswer(this.asked.id)) === undefined) return;
    await this.withdraw();
    this.asked = { id: newRecordId(), run: run.id };
    await this.records.post({ ...this.asked, by: this.caller, request: { action: 'lend' } });
  }

  /** Never throws: a request that stays costs the move a few seconds, and goes with its record. */
  async withdraw(): Promise<void> {
    if (this.asked !== undefined) await this.records.withdraw(this.asked.id).catch(() => {});
    this.asked = undefined;
  }
}
