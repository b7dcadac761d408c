/** How each of a product's servers is, for `server list`. It asks no proxy. */
import type { Context } from '../../clients/context.js';
import type { ServerCondition } from '../../model/status.js';
import { requireMaster } from '../../model/topology.js';
import type { Topology } from '../../model/topology.js';
import { findFailovers, withFailovers } from '../../routing/failovers.js';
import { conditionOf } from '../diagnose/server-condition.js';
import { askServers } from './facts.js';
import { RemotesAskedOnce } from './remotes-asked-once.js';

export interface ServerView {
  readonly address: string;
  readonly group: number;
  readonly role: 'master' | 'replica';
  /** `condition` in fewer words, which scripts match on. */
  readonly state: Exclude<ServerCondition, 'loading' | 'misdirected' | 'link-down'>;
  readonly condition: ServerCondition;
  readonly software: string | null;
  readonly keys: number | null;
  readonly datacenter: string;
  readonly replicaReads: boolean;
}

/** With the roles that the sentinels have given. */
export async function observeServers({ settings }: Context, recorded: Topology): Promise<ServerView[]> {
  const remotes = new RemotesAskedOnce(settings, settings.timeoutMs);
  try {
    const topology = withFailovers(recorded, await findFailovers(remotes, recorded));
    const answers = await askServers(remotes, topology);
    return topology.groups.flatMap(({ id: group, servers }) =>
      servers.map(({ server: address, datacenter, replica_group: replicaReads }, index): ServerView => {
        const answer = answers.get(address);
        const condition = conditionOf(answer, address, requireMaster(topology, group));
        const { software = null, keys = null } = answer?.state === 'up' ? answer : {};
        const role = index === 0 ? 'master' : 'replica';
        return { address, group, role, datacenter, replicaReads, state: stateOf(condition), condition, software, keys };
      }),
    );
  } finally {
    remotes.close();
  }
}

function stateOf(condition: ServerCondition): ServerView['state'] {
  if (condition === 'loading') return 'ok';
  if (condition === 'misdirected') return 'detached';
  return condition === 'link-down' ? 'syncing' : condition;
}
