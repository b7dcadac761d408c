/** Work on many keys that moves no slots, such as a backup. The `move` commands see and steer it while it runs. */
import type { ErrorCode } from '../model/error-codes.js';
import { CodisError } from '../model/errors.js';
import { isJob, isLive, withoutUnsetLimits } from '../model/run.js';
import type { RunRecord } from '../model/run.js';
import { Run } from '../run/run.js';
import type { RunOptions } from '../run/run.js';
import type { Cluster } from './cluster.js';

export type JobOptions = Pick<RunOptions, 'kind' | 'pacing' | 'pings' | 'detail' | 'onRequest' | 'onStop'>;

/** It leaves no record: what is unfinished is done by running the command again, and not by `move resume`. */
export async function runJob<T>(cluster: Cluster, options: JobOptions, work: (run: Run) => Promise<T>): Promise<T> {
  const records = await cluster.records();
  const earlier = (await records?.readRuns()) ?? [];
  const killed = earlier.filter((run) => !isLive(run) && isJob(run));
  const run = Run.start(cluster, {
    ...options,
    pacing: withoutUnsetLimits(options.pacing),
    moves: [],
    caller: cluster.caller,
    records,
    replaces: killed.map(({ id }) => id),
  });
  try {
    return await work(run);
  } finally {
    await run.end(false);
  }
}

/** Refuses while another process runs work that `isRival` picks, and that `describe` names. */
export function refuseLiveRun(
  runs: readonly RunRecord[],
  isRival: (run: RunRecord) => boolean,
  code: ErrorCode,
  describe: (run: RunRecord) => string,
  toEnd = 'codis-admin move stop',
): void {
  const other = runs.find((run) => isLive(run) && isRival(run));
  if (other === undefined) return;
  throw new CodisError('locked', code, `${describe(other)} is under way on ${other.host} (pid ${other.pid})`, {
    hint: `codis-admin move status; to end it: ${toEnd}`,
  });
}
