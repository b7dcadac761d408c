/** The other side of the run record: leaving a request for a running command, and waiting for its answer. */
import { CodisError, failed } from '../model/errors.js';
import { formatDuration } from '../model/quantities.js';
import { isLive } from '../model/run.js';
import type { Caller, RunAnswer, RunRecord, RunRequest } from '../model/run.js';
import { pause } from '../model/stop.js';
import { newRecordId } from '../zk-store/records.js';
import type { Records } from '../zk-store/records.js';

export interface Asker {
  readonly records: Records;
  readonly caller: Caller;
  readonly signal: AbortSignal;
}

const POLL_MS = 100;
/** A run that ends stores its last record before it answers, and one that reconnects seems gone for a moment. */
const GRACE_MS = 3000;

/** Gives the run's result, or throws its error. Fails with `run-gone` if it ends first, or `run-silent` at the deadline. */
export async function askRun(asker: Asker, run: RunRecord, request: RunRequest, patienceMs: number): Promise<unknown> {
  const { records, caller } = asker;
  const id = newRecordId();
  try {
    await records.post({ id, run: run.id, by: caller, request });
    const { result, error } = await answerTo(asker, id, run, patienceMs);
    if (error !== undefined) throw new CodisError(error.kind, error.code, error.message, { hint: error.hint });
    return result;
  } finally {
    // What cannot be removed now goes with the run's record.
    await records.withdraw(id).catch(() => {});
  }
}

async function answerTo(
  { records, signal }: Asker,
  id: string,
  run: RunRecord,
  patienceMs: number,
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
    if (now - askedAt > patienceMs) {
      throw failed('run-silent', `${who} has not obeyed in ${formatDuration(patienceMs)}, and may yet do so`, { hint });
    }
  }
}
