import { normalizeAddress } from '../model/address.js';
import { findServer, parseGroupId } from '../model/topology.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';

interface AddOptions {
  readonly group: number;
  readonly datacenter?: string;
}

export function define(server: CliCommand): void {
  server.description("A group's first server is its master, and later ones are its replicas.").example('server list');
  server
    .command('add')
    .description('Add a server to a group.')
    .argument('<addr>', "the server's HOST:PORT", normalizeAddress)
    .requiredOption('--group <gid>', 'the group', parseGroupId)
    .option('--datacenter <name>', 'where it runs; proxies prefer replicas in their own')
    .example('server add redis1.example:6379 --group 1')
    .handle(add);
}

function add(session: Session, { group, datacenter = '' }: AddOptions, server: string): Promise<Result> {
  return session.edit({
    unchanged: `${server} is in group ${group}`,
    plan: (topology) =>
      findServer(topology, server)?.group.id === group
        ? []
        : [{ kind: 'add-server', group, server, datacenter, wait: true, force: false }],
  });
}
