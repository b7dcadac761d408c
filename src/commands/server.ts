import { Argument } from 'commander';
import { planPromotion } from '../edit/promotion.js';
import { planReplicaReads, planServerAdd, planServerRemove, planServerSync } from '../edit/server.js';
import { observeServers } from '../health/server-facts.js';
import { normalizeAddress } from '../model/address.js';
import { parseGroupId } from '../model/topology.js';
import { requireSavedRole } from '../replication/server-config.js';
import { table } from '../terminal/screen.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import { defineFleetCommands } from './server-fleet.js';
import type { Session } from './session.js';

interface ForceOption {
  readonly force?: boolean;
}

interface SyncOptions extends ForceOption {
  readonly wait: boolean;
}

interface AddOptions extends SyncOptions {
  readonly group: number;
  readonly datacenter?: string;
}

export function define(server: CliCommand): void {
  server.description("A group's first server is its master, and later ones are its replicas.").example('server list');
  server
    .command('add')
    .description("Add a server to a group: as its master if it has none, else as a replica of the group's master.")
    .argument('<addr>', "the server's HOST:PORT", normalizeAddress)
    .requiredOption('--group <gid>', 'the group', parseGroupId)
    .option('--datacenter <name>', 'where it runs; proxies prefer replicas in their own')
    .option('--no-wait', 'do not wait for a replica to sync')
    .option(
      '--force',
      "even if that erases keys that it holds; or, if the group's servers are all dead, to be promoted",
    )
    .example('server add redis1.example:6379 --group 1', 'server add redis1b.example:6379 --group 1 --datacenter east')
    .handle(add);
  server
    .command('list')
    .description('List the servers, with their roles and the state of replication.')
    .example('server list')
    .handle(list);
  server
    .command('remove')
    .description(
      'Detach a replica and forget it, or forget the master of a group that has no slots. It keeps its data.',
    )
    .argument('<addr>', "the server's HOST:PORT", normalizeAddress)
    .option('--force', 'even if a proxy or a sentinel cannot be reached')
    .example('server remove redis1b.example:6379')
    .handle(remove);
  server
    .command('promote')
    .description("Make a replica its group's master without losing a write, and reattach the other servers to it.")
    .argument('<addr>', "the replica's HOST:PORT", normalizeAddress)
    .option(
      '--force',
      'even if the master is down or hung, a sentinel is down, or the replica has been full; writes that the replica lacks are lost',
    )
    .example('server promote redis1b.example:6379')
    .handle(promote);
  server
    .command('sync')
    .description("Make a server replicate its group's master, which replaces its data.")
    .argument('<addr>', "the replica's HOST:PORT", normalizeAddress)
    .option('--no-wait', 'do not wait for it to sync')
    .option('--force', 'copy afresh, even if it holds far more keys than the master')
    .example('server sync redis1b.example:6379')
    .handle(sync);
  server
    .command('replica-reads')
    .description('Let proxies send reads to a server, nearest first. A replica can be a moment behind.')
    .argument('<addr>', "the server's HOST:PORT", normalizeAddress)
    .addArgument(new Argument('<state>', 'whether it takes reads').choices(['on', 'off']))
    .example('server replica-reads redis1b.example:6379 on')
    .handle(replicaReads);
  defineFleetCommands(server);
}

async function add(session: Session, { force = false, ...options }: AddOptions, server: string): Promise<Result> {
  const cluster = await session.cluster();
  return session.edit({
    // A forced add may be the first step in replacing a dead master, which cannot wait for a move.
    urgent: force,
    ask: force && 'on-terminal',
    unchanged: `${server} is in group ${options.group}`,
    plan: (topology) => planServerAdd(cluster, topology, { ...options, server, force }),
  });
}

async function list(session: Session): Promise<Result> {
  const cluster = await session.cluster();
  const servers = await observeServers(cluster, await cluster.read());
  const head = ['GROUP', 'SERVER', 'ROLE', 'STATE', 'KEYS', 'READS', 'DATACENTER', 'SOFTWARE'];
  const rows = servers.map((each) => [
    each.group,
    each.address,
    each.role,
    each.condition,
    each.keys ?? { text: '-', right: true },
    each.replicaReads ? 'on' : 'off',
    each.datacenter || '-',
    each.software ?? '-',
  ]);
  return { json: { servers }, text: (screen) => table(screen, head, rows) };
}

async function remove(session: Session, { force = false }: ForceOption, server: string): Promise<Result> {
  const cluster = await session.cluster();
  return session.edit({
    unchanged: `${server} is in no group`,
    plan: (topology) => planServerRemove(cluster, topology, server, force),
  });
}

async function promote(session: Session, { force = false }: ForceOption, server: string): Promise<Result> {
  const cluster = await session.cluster();
  let isPromoting = false;
  const result = await session.edit({
    urgent: true,
    ask: force && 'on-terminal',
    unchanged: `${server} is the master of its group`,
    async plan(topology) {
      const changes = await planPromotion(cluster, topology, server, force);
      isPromoting = changes.some(({ kind }) => kind === 'promote-server' || kind === 'adopt-master');
      return changes;
    },
  });
  // Nothing shows whether an earlier run could save the role, so a rerun saves it again.
  if (!isPromoting && !session.options.dryRun) await requireSavedRole(cluster, server);
  return result;
}

async function sync(session: Session, { wait, force = false }: SyncOptions, server: string): Promise<Result> {
  const cluster = await session.cluster();
  return session.edit({
    ask: force && 'on-terminal',
    unchanged: `${server} is in sync with its master`,
    plan: (topology) => planServerSync(cluster, topology, server, { wait, force }),
  });
}

async function replicaReads(session: Session, _options: object, server: string, state: string): Promise<Result> {
  const cluster = await session.cluster();
  return session.edit({
    unchanged: `replica reads are ${state} for ${server}`,
    plan: (topology) => planReplicaReads(cluster, topology, server, state === 'on'),
  });
}
