/**
 * Requests to a running command (pause, stop, pace...), passed through the coordinator: the sender and the receiver.
 */
import { setTimeout } from 'node:timers/promises';
import type { Caller } from '../model/audit.js';
import { CodisError, failed, messageOf } from '../model/errors.js';
import { formatDuration } from '../model/quantities.js';
import { isLive } from '../model/run.js';
import type { PostedRequest, RunAnswer, RunRecord, RunRequest } from '../model/run.js';
import { pause } from '../model/stop.js';
import { newRecordId } from '../zk-store/records.js';
import type { Records } from '../zk-store/records.js';

export interface Requester {
  readonly records: Records;
  readonly caller: Caller;
  readonly signal: AbortSignal;
}

const POLL_MS = 100;
/** A run that ends stores its last record before it answers, and one that reconnects seems gone for a moment. */
const GRACE_MS = 3000;

/**
 * Gives the run's result, or throws its error. Fails with `run-gone` if it ends first, or `run-silent` at the deadline.
 */
export async function askRun(
  requester: Requester,
  run: RunRecord,
  request: RunRequest,
  timeoutMs: number,
): Promise<unknown> {
  const { records, caller } = requester;
  const id = newRecordId();
  try {
    await records.post({ id, run: run.id, by: caller, request });
    const { result, error } = await answerTo(requester, id, run, timeoutMs);
    if (error !== undefined) throw new CodisError(error.kind, error.code, error.message, { hint: error.hint });
    return result;
  } finally {
    // What cannot be removed now goes with the run's record.
    await records.withdraw(id).catch(() => {});
  }
}

async function answerTo(
  { records, signal }: Requester,
  id: string,
  run: RunRecord,
  timeoutMs: number,
): Promise<RunAnswer> {
  const askedAt = performance.now();
  const who = `the command on ${run.host} (pid ${run.pid})`;
  const hint = 'codis-admin move status';
  for (let aliveAt = askedAt; ;) {
    await pause(POLL_MS, signal);
    const [runs, answer] = await Promise.all([records.readRuns(), records.readAnswer(id)]);
    if (answer !== undefined) return answer;
    const now = performance.now();
    if (runs.some((each) => each.id === run.id && isLive(each))) aliveAt = now;
    if (now - aliveAt > GRACE_MS) throw failed('run-gone', `${who} ended before it answered`, { hint });
    if (now - askedAt > timeoutMs) {
      throw failed('run-silent', `${who} has not obeyed in ${formatDuration(timeoutMs)}, and may yet do so`, { hint });
    }
  }
}

const RETRY_MS = 200;
const LAST_ANSWERS_MS = 1000;

/** The requests that other commands have posted for one run. Each is handled once, and then answered. */
export class RunInbox {
  /** By request, the work of handling and answering it. */
  private readonly taken = new Map<string, Promise<void>>();
  /** Requests to stop, which are answered only when the run has ended. */
  private readonly stops: string[] = [];
  private stopAnswer: RunAnswer = {};

  constructor(
    private readonly records: Records | undefined,
    private readonly run: { readonly id: string; readonly ending: AbortSignal },
    private readonly handle: (posted: PostedRequest) => Promise<unknown>,
  ) {}

  /** Whether the request is still there. Its author removes it on getting an answer, or on giving up. */
  has(request: string): boolean {
    return this.taken.has(request);
  }

  async takeNew(): Promise<void> {
    const requests = (await this.records?.readRequests())?.filter(({ run }) => run === this.run.id) ?? [];
    for (const id of this.taken.keys()) if (!requests.some((each) => each.id === id)) this.taken.delete(id);
    for (const posted of requests) {
      if (!this.taken.has(posted.id) && !this.run.ending.aborted) this.taken.set(posted.id, this.answer(posted));
    }
  }

  failStops(error: unknown): void {
    this.stopAnswer = toAnswer(error);
  }

  /** An answer that is ready goes out before the connection closes. One that never comes holds nothing up. */
  async close(): Promise<void> {
    await Promise.race([Promise.all(this.taken.values()), setTimeout(LAST_ANSWERS_MS, undefined, { ref: false })]);
    await Promise.allSettled(this.stops.map(async (id) => this.records?.answer(id, this.stopAnswer)));
  }

  private async answer(posted: PostedRequest): Promise<void> {
    const answer: RunAnswer = await this.handle(posted).then((result) => ({ result }), toAnswer);
    if (posted.request.action === 'stop' && answer.error === undefined) return void this.stops.push(posted.id);
    while (this.has(posted.id)) {
      const sent = await this.records?.answer(posted.id, answer).catch(() => false);
      if (sent !== false || this.run.ending.aborted) return;
      await setTimeout(RETRY_MS);
    }
  }
}

function toAnswer(error: unknown): RunAnswer {
  if (!(error instanceof CodisError)) return { error: { kind: 'failed', code: 'internal', message: messageOf(error) } };
  const { kind, code, message, hint } = error;
  return { error: { kind, code, message, hint } };
}
