/**
 * After a failover of a master that is alive, Sentinel takes about ten seconds to make it a replica. Until then it
 * looks like a server with writes of its own, and no repair is provably safe.
 */
import type { Context } from '../../clients/context.js';
import { matchAddress } from '../../clients/resolve.js';
import { readKnownReplicas } from '../../clients/sentinel.js';
import { factsOf } from '../../model/observation.js';
import type { Observation } from '../../model/observation.js';
import { pause } from '../../model/stop.js';
import { masterOf } from '../../model/topology.js';
import { infoIfAlive } from '../../replication/links.js';
import { awaitFailovers } from '../../routing/failovers.js';

const DEMOTION_MS = 30_000;
const POLL_MS = 200;

/** Waits while Sentinel elects a master, or has yet to demote the old one. Says whether there was anything to wait for. */
export async function awaitSentinels(context: Context, seen: Observation): Promise<boolean> {
  const { recorded, topology } = seen;
  const failingOver = seen.sentinels.some((sentinel) => sentinel.state === 'up' && sentinel.failingOver);
  const ids = recorded.groups.map(({ id }) => id);
  // An election that does not end is a finding, which the caller goes on to print.
  const elected = failingOver ? await awaitFailovers(context.remotes, recorded, ids).catch(() => undefined) : undefined;
  const waits = ids.map(async (group) => {
    const old = masterOf(recorded, group);
    const facts = factsOf(seen, old);
    const isReplaced = elected?.has(group) || masterOf(topology, group) !== old;
    if (old === undefined || !isReplaced || facts === undefined || facts.upstream !== undefined) return false;
    if (!failingOver && !(await isKnownAsReplica(context, seen, group, old))) return false;
    context.report.note(`waiting for Sentinel to make ${old} a replica`);
    for (const deadline = performance.now() + DEMOTION_MS; performance.now() < deadline;) {
      if (!(await infoIfAlive(context, old))?.isMaster) break;
      await pause(POLL_MS, context.signal);
    }
    return true;
  });
  return (await Promise.all(waits)).includes(true) || failingOver;
}

async function isKnownAsReplica(
  { remotes }: Context,
  seen: Observation,
  group: number,
  server: string,
): Promise<boolean> {
  const watch = { product: seen.recorded.product, group };
  const lists = seen.sentinels
    .filter(({ state }) => state === 'up')
    .map(({ address }) => remotes.sentinel(address).then((sentinel) => readKnownReplicas(sentinel, watch)));
  const known = (await Promise.allSettled(lists)).flatMap((list) => (list.status === 'fulfilled' ? list.value : []));
  return (await matchAddress(server, known, remotes.timeoutMs)) !== undefined;
}
