/** How each of a product's servers is. */
import type { Context } from '../../live/context.js';
import { findFailovers, withFailovers } from '../../live/failovers.js';
import { CodisError, hasCode } from '../../model/errors.js';
import { requireMaster } from '../../model/topology.js';
import type { GroupServer, Topology } from '../../model/topology.js';
import { follows, isLinked, keyCount } from '../replication/links.js';
import { softwareOf } from './facts.js';

export interface ServerView {
  readonly address: string;
  readonly group: number;
  readonly role: 'master' | 'replica';
  readonly state: 'ok' | 'syncing' | 'detached' | 'not-a-master' | 'unreachable' | 'wrong-password';
  readonly software: string | null;
  readonly keys: number | null;
  readonly datacenter: string;
  readonly replicaReads: boolean;
}

/** With the roles that the sentinels have given. */
export async function observeServers(context: Context, recorded: Topology): Promise<ServerView[]> {
  const topology = withFailovers(recorded, await findFailovers(context.remotes, recorded));
  return Promise.all(
    topology.groups.flatMap(({ id, servers }) =>
      servers.map((member) => observeServer(context, id, member, requireMaster(topology, id))),
    ),
  );
}

async function observeServer(
  context: Context,
  group: number,
  member: GroupServer,
  master: string,
): Promise<ServerView> {
  const { server: address, datacenter, replica_group: replicaReads } = member;
  const recorded = {
    address,
    group,
    role: address === master ? 'master' : 'replica',
    datacenter,
    replicaReads,
  } as const;
  try {
    const info = await context.remotes.inspect(address);
    const asReplica = !(await follows(context, info, master)) ? 'detached' : isLinked(info) ? 'ok' : 'syncing';
    const state = address !== master ? asReplica : info.isMaster ? 'ok' : 'not-a-master';
    return { ...recorded, state, software: softwareOf(info), keys: keyCount(info) };
  } catch (error) {
    if (!(error instanceof CodisError)) throw error;
    return {
      ...recorded,
      state: hasCode(error, 'auth-failed') ? 'wrong-password' : 'unreachable',
      software: null,
      keys: null,
    };
  }
}
