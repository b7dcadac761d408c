import { normalizeAddress } from '../model/address.js';
import type { Cluster } from '../product/cluster.js';
import {
  awaitFailoverEnd,
  findSentinel,
  observeSentinels,
  planSentinelResync,
  sentinelsOf,
} from '../replication/sentinels.js';
import { table } from '../terminal/screen.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';

export function define(sentinel: CliCommand): void {
  sentinel.description('Sentinels replace a master that is down, and proxies follow them.').example('sentinel list');
  sentinel
    .command('add')
    .description('Register a sentinel, make it watch every group, and tell the proxies of it.')
    .argument('<addr>', "the sentinel's HOST:PORT", normalizeAddress)
    .example('sentinel add sentinel1.example:26379')
    .handle(add);
  sentinel
    .command('list')
    .description('List the sentinels, and whether each watches the right masters.')
    .example('sentinel list')
    .handle(list);
  sentinel
    .command('resync')
    .description(
      'Make every sentinel watch every group with the sentinel_* settings of --config, and tell the proxies.',
    )
    .example('sentinel resync --config dashboard.toml')
    .handle(resync);
  sentinel
    .command('remove')
    .description("Make a sentinel stop watching the product's groups, and forget it.")
    .argument('<addr>', "the sentinel's HOST:PORT", normalizeAddress)
    .option('--force', 'even if it cannot be reached; make sure first that it stays stopped')
    .example('sentinel remove sentinel1.example:26379')
    .handle(remove);
}

/**
 * Waits for a failover to end before the lock is taken. The checks wait too, but would hold the lock that a repair may
 * need.
 */
async function clusterAfterFailover(session: Session): Promise<Cluster> {
  const cluster = await session.cluster();
  await awaitFailoverEnd(cluster, await cluster.read());
  return cluster;
}

async function add(session: Session, _options: object, address: string): Promise<Result> {
  const cluster = await clusterAfterFailover(session);
  return session.edit({
    urgent: true,
    unchanged: `sentinel ${address} is registered`,
    plan: async (topology) =>
      (await findSentinel(cluster, topology, address)) === undefined
        ? [{ kind: 'add-sentinel', address }]
        : planSentinelResync(cluster, topology),
  });
}

async function list(session: Session): Promise<Result> {
  const cluster = await session.cluster();
  const sentinels = await observeSentinels(cluster, await cluster.read());
  const rows = sentinels.map(({ address, state, masters }) => {
    const down = masters.filter(({ flags }) => flags.includes('s_down')).map((master) => master.address);
    return [address, state, masters.length, down.join(',') || '-'];
  });
  return { json: { sentinels }, text: (screen) => table(screen, ['SENTINEL', 'STATE', 'GROUPS', 'DOWN'], rows) };
}

async function resync(session: Session): Promise<Result> {
  await clusterAfterFailover(session);
  return session.edit({
    urgent: true,
    unchanged: 'no sentinel is registered',
    plan: (topology) =>
      sentinelsOf(topology).length > 0 || topology.sentinels.out_of_sync ? [{ kind: 'resync-sentinels' }] : [],
  });
}

async function remove(session: Session, { force = false }: { force?: boolean }, name: string): Promise<Result> {
  const cluster = await clusterAfterFailover(session);
  return session.edit({
    urgent: true,
    unchanged: `no sentinel ${name} is registered`,
    async plan(topology) {
      const address = await findSentinel(cluster, topology, name);
      return address ? [{ kind: 'remove-sentinel', address, force }] : planSentinelResync(cluster, topology);
    },
  });
}
