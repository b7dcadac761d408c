/** Who holds a product's lock, and waiting for it. */
import { callCodis, parseReply } from '../clients/codis-api.js';
import type { CodisPeer } from '../clients/codis-api.js';
import type { Context } from '../clients/context.js';
import type { Caller } from '../model/audit.js';
import { CodisError } from '../model/errors.js';
import type { LockOwner } from '../model/lock-owner.js';
import { formatDuration } from '../model/quantities.js';
import { isLive } from '../model/run.js';
import type { RunRecord } from '../model/run.js';
import { pause } from '../model/stop.js';
import type { Records } from '../zk-store/records.js';
import type { Store, Writer } from '../zk-store/store.js';
import { Borrower } from './lock-loan.js';

export interface LockRequest {
  readonly caller: Caller;
  /** Borrow the lock from a running move, and do not wait for its end. */
  readonly urgent?: boolean;
}

const RETRY_MS = 200;

/** A dashboard's lock node outlives its process, so it counts as alive only if its API answers with the same token. */
export async function inspectLock(store: Store, product: string, timeoutMs: number): Promise<LockOwner | undefined> {
  const owner = await store.readLock(product);
  if (owner?.kind !== 'dashboard') return owner;
  const peer: CodisPeer = { role: 'dashboard', address: owner.adminAddress, timeoutMs };
  const token = await callCodis(peer, 'GET', '/api/topom/model')
    .then((body) => parseReply<{ token?: string }>(peer, body).token)
    .catch(() => undefined);
  return { ...owner, alive: token === owner.token };
}

export function describeOwner(owner: LockOwner): string {
  const age = owner.startedAt && ` for ${formatDuration(Math.max(0, Date.now() - owner.startedAt.getTime()))}`;
  const pid = owner.pid === undefined ? '' : ` (pid ${owner.pid})`;
  const who = {
    dashboard: `the dashboard at ${owner.adminAddress}${pid}`,
    'codis-admin': `codis-admin on ${owner.hostname}${pid}`,
    unknown: 'an unknown owner',
  }[owner.kind];
  const work = owner.command === undefined ? '' : `, where ${owner.user} runs "${owner.command}"`;
  const reason = owner.reason === undefined || work.includes('--reason') ? '' : ` (${owner.reason})`;
  return `${who}${age ?? ''}${owner.alive === false ? ', which does not answer' : work + reason}`;
}

function lockedError(product: string, owner: LockOwner | undefined, move?: RunRecord): CodisError {
  const lapses = owner === undefined || owner.kind === 'codis-admin';
  const message = `product ${product} is locked by ${owner ? describeOwner(owner) : 'another run'}`;
  const steer = move === undefined ? '' : '; to see the move: codis-admin move status';
  return new CodisError('locked', 'locked', message, {
    hint: lapses
      ? `run the command again later, or wait with --lock-timeout${steer}`
      : 'if it is gone: codis-admin lock remove',
  });
}

export async function takeLock(context: Context & LockRequest, store: Store, product: string): Promise<Writer> {
  return (await takeOrBorrowLock(context, store, product, { caller: context.caller })).writer;
}

export async function takeOrBorrowLock(
  { settings, report, signal }: Context,
  store: Store,
  product: string,
  { caller, urgent = false }: LockRequest,
): Promise<{ writer: Writer; isBorrowed: boolean }> {
  const records = store.records(product);
  const borrower = urgent ? new Borrower(records, caller) : undefined;
  const startedAt = Date.now();
  let move: RunRecord | undefined;
  try {
    for (let announced = false; ;) {
      const writer = move?.lending && !urgent ? undefined : await store.tryLock(product, caller);
      // Read after taking the lock, since a move records that it is lending before it releases the lock.
      move = await runningMove(records);
      const isBorrowed = move?.lending === true;
      if (writer !== undefined && (urgent || !isBorrowed)) return { writer, isBorrowed };
      await writer?.release();
      const owner = await inspectLock(store, product, settings.timeoutMs);
      // A move whose server hangs reaches no safe point until its transfer has timed out.
      const maxWaitMs = settings.lockTimeoutMs + (urgent && move ? settings.migration.timeoutMs : 0);
      // Only a run of this tool gives the lock up by itself.
      if (Date.now() - startedAt >= maxWaitMs || (owner && owner.kind !== 'codis-admin')) {
        throw lockedError(product, owner, move);
      }
      if (move !== undefined) await borrower?.keepAsking(move);
      if (owner && !announced) {
        report.note(`${urgent && move ? 'borrowing' : 'waiting for'} the lock, held by ${describeOwner(owner)}`);
      }
      announced ||= owner !== undefined;
      await pause(RETRY_MS, signal);
    }
  } finally {
    await borrower?.withdraw();
  }
}

/** Records that cannot be read must not stand in the way of a repair. */
async function runningMove(records: Records): Promise<RunRecord | undefined> {
  const runs = await records.readRuns().catch(() => []);
  return runs.find((run) => run.kind === 'move' && isLive(run));
}
