/** What must hold just before a switch. */
import type { Context } from '../../clients/context.js';
import type { Cluster } from '../../edit/cluster.js';
import { refuseIfCutOver } from '../../model/cutover.js';
import { failed, refused } from '../../model/errors.js';
import { pause } from '../../model/stop.js';
import type { Topology } from '../../model/topology.js';
import { refuseProblems } from '../check/findings.js';
import { checkForward, checkProxies } from '../check/switch.js';
import type { Ends } from '../sides.js';
import { confirmSameSources, moveInTheWay, readSources } from '../sources.js';
import type { TargetSink } from '../target/sink.js';

/** Longer than a cluster takes to agree that a replica has failed. */
const REPLICA_WAIT_TIMEOUTS = 6;
const REPLICA_POLL_MS = 500;

export async function checkSwitch(
  cluster: Cluster,
  topology: Topology,
  ends: Ends,
  forward: string | undefined,
): Promise<void> {
  refuseIfCutOver(topology, 'switch');
  const move = moveInTheWay(topology);
  if (move !== undefined) throw failed('sources-changed', move.message);
  await confirmSources(cluster, topology, ends);
  refuseProblems(await checkProxies(cluster, topology, ends.sources));
  if (forward !== undefined) refuseProblems(await checkForward(cluster, topology, ends, forward));
}

/** Throws unless the masters that are followed are the ones that serve, and hold nothing that is left out unasked. */
export async function confirmSources({ remotes }: Context, topology: Topology, ends: Ends): Promise<void> {
  const sources = await readSources(remotes, topology);
  confirmSameSources(ends.sources, sources);
  const [database] = ends.databases.leftBehind(sources.map(({ info }) => info)).keys();
  if (database === undefined || ends.databases.chosen !== undefined) return;
  throw refused('other-databases', `database ${database} has keys now, and Redis Cluster has only database 0`, {
    hint: 'move them to database 0; or run the cutover again with --database 0, which leaves them on Codis',
  });
}

/** Before any client is held, so that under the lock only the last keys are waited for. */
export async function waitForReplicas(
  { settings, report }: Context,
  sink: TargetSink,
  signal: AbortSignal,
): Promise<void> {
  const deadline = performance.now() + settings.timeoutMs * REPLICA_WAIT_TIMEOUTS;
  for (;;) {
    await sink.confirmIntact();
    const master = await sink.laggingMaster(REPLICA_POLL_MS);
    if (master === undefined) return;
    if (performance.now() > deadline) {
      throw failed('target-replica-behind', `a replica of the target's master ${master} does not catch up`, {
        hint: 'mend or remove that replica, then switch again',
      });
    }
    report.note(`waiting for the replicas of ${master}`);
    await pause(REPLICA_POLL_MS / 5, signal);
  }
}
