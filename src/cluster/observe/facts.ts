/** Asks one component about itself, and gives plain facts. */
import { CodisError, messageOf } from '../../model/errors.js';
import type { SentinelFacts, ServerFacts, Answer } from '../../model/observation.js';
import { findGroup } from '../../model/topology.js';
import type { Group, Topology } from '../../model/topology.js';
import type { Remotes, Server } from '../../remote/remotes.js';
import { matchAddress } from '../../remote/resolve.js';
import { readWatchedMasters } from '../../remote/sentinel.js';
import { canLoad } from '../../remote/compatibility.js';
import { hasSkippedWrites, isLoading, keyCount } from '../replication/links.js';

/** A component that fails is a fact about the cluster, not a failure of ours. */
export async function answerOf<Facts>(asking: Promise<Facts>): Promise<Answer<Facts>> {
  try {
    return { ...(await asking), state: 'up' };
  } catch (error) {
    const known = error instanceof CodisError ? error : undefined;
    if (known?.kind === 'interrupted') throw error;
    return { state: known?.code === 'auth-failed' ? 'wrong-password' : 'unreachable', error: messageOf(error) };
  }
}

/** The master of `group` is the one that the sentinels have chosen. */
export async function askServer(remotes: Remotes, group: Group, address: string): Promise<ServerFacts> {
  const server = await remotes.inspect(address);
  const master = await remotes.inspect(group.servers[0]?.server ?? address).catch(() => server);
  const { flavour, runId, usedMemory, maxMemory, masterAddress, fields } = server;
  const offset = fields.get(server.isMaster ? 'master_repl_offset' : 'slave_repl_offset');
  const syncing = fields.get('master_sync_in_progress') === '1';
  const link = fields.get('master_link_status') === 'up' ? 'up' : syncing ? 'syncing' : 'down';
  return {
    flavour,
    canLoadMaster: canLoad(server, master),
    skippedWrites: hasSkippedWrites(server),
    software: softwareOf(server),
    runId,
    loading: isLoading(server),
    keys: flavour === 'pika' ? null : keyCount(server),
    usedMemory,
    maxMemory,
    opsPerSecond: Number(fields.get('instantaneous_ops_per_sec') ?? 0),
    offset: offset === undefined ? null : Number(offset),
    upstream: masterAddress === undefined ? undefined : { master: await respell(remotes, group, masterAddress), link },
  };
}

export async function askSentinel(remotes: Remotes, topology: Topology, address: string): Promise<SentinelFacts> {
  const watched = await readWatchedMasters(await remotes.sentinel(address), topology.product);
  const masters = watched.map(
    async ({ group, address: master }) => [group, await respell(remotes, findGroup(topology, group), master)] as const,
  );
  return {
    masters: new Map(await Promise.all(masters)),
    failingOver: watched.some(({ flags }) => flags.includes('failover_in_progress')),
  };
}

async function respell(remotes: Remotes, group: Group | undefined, address: string): Promise<string> {
  const members = group?.servers.map(({ server }) => server) ?? [];
  // An address that cannot be parsed matches no other spelling.
  return (await matchAddress(address, members, remotes.timeoutMs).catch(() => undefined)) ?? address;
}

export function softwareOf({ flavour, version, fields }: Server): string {
  if (fields.has('valkey_version')) return `Valkey ${fields.get('valkey_version')}`;
  if (flavour === 'pika') return `Pika ${fields.get('pika_version')}`;
  return `${flavour === 'codis' ? 'codis-server' : 'Redis'} ${version}`;
}
