/** Whether a server may join a group: its kind, its use under another name, and keys left by a cutover. */
import type { Server } from '../clients/remotes.js';
import type { ServerInfo } from '../clients/server-info.js';
import { OLDEST_STOCK_MAJOR } from '../migrate/copy/mover.js';
import { parseAddress, sameAddress } from '../model/address.js';
import type { Change } from '../model/change.js';
import { retiredServerError } from '../model/cutover.js';
import { hasCode, refused } from '../model/errors.js';
import { shellWord } from '../model/shell.js';
import { findGroup, slotsOwnedBy } from '../model/topology.js';
import type { Group } from '../model/topology.js';
import { numberField } from '../replication/links.js';
import type { CheckContext } from './context.js';

/** `standalone`, `cluster` or `sentinel`. */
export function modeOf({ fields }: ServerInfo): string {
  return fields.get('redis_mode') ?? fields.get('server_mode') ?? 'standalone';
}

export function refuseUnsupportedServer(server: Server): void {
  const { address, flavour, version } = server;
  if (modeOf(server) === 'sentinel') {
    throw refused('unsupported-server', `${address} is a sentinel, which holds no data`, {
      hint: `codis-admin sentinel add ${shellWord(address)}`,
    });
  }
  if (modeOf(server) === 'cluster') {
    throw refused('unsupported-server', `${address} runs in Redis Cluster mode, which has slots of its own`, {
      hint: 'restart it with cluster-enabled no',
    });
  }
  if (flavour === 'stock' && parseInt(version) < OLDEST_STOCK_MAJOR) {
    throw refused('unsupported-server', `${address} is stock Redis ${version}, whose slots could never be moved`, {
      hint: `use codis-server, Valkey, or Redis ${OLDEST_STOCK_MAJOR} or later`,
    });
  }
}

/** Two groups on one server would delete each other's keys in a move, and a server cannot replicate itself. */
export async function refuseServerInUse(context: CheckContext, server: ServerInfo): Promise<void> {
  const { cluster, topology } = context;
  const ports = [parseAddress(server.address).port, numberField(server, 'tcp_port')];
  const ours = listings(topology.product, topology.groups);
  // Other products can have thousands of servers, so only those on the same port are asked.
  const theirs = (await otherProducts(context)).filter(({ address }) =>
    ports.some((port) => address.endsWith(`:${port}`)),
  );
  const matches = await Promise.all(
    [...ours, ...theirs].map(async (listing) => {
      // A listed server that is down, or has another password, is not the server that has just answered.
      const info = await cluster.remotes.info(listing.address, 'server').catch(() => undefined);
      return server.runId !== '' && info?.runId === server.runId ? [listing] : [];
    }),
  );
  const [duplicate] = matches.flat();
  if (duplicate === undefined) return;
  const alias = duplicate.address === server.address ? '' : `, as ${duplicate.address}`;
  throw refused(
    'server-in-use',
    `${server.address} is already in group ${duplicate.group} of product ${duplicate.product}${alias}`,
    {
      hint: `codis-admin server remove ${shellWord(duplicate.address)} --product ${shellWord(duplicate.product)}`,
    },
  );
}

interface Listing {
  readonly product: string;
  readonly group: number;
  readonly address: string;
}

function listings(product: string, groups: readonly Group[]): Listing[] {
  return groups.flatMap(({ id, servers }) => servers.map(({ server }) => ({ product, group: id, address: server })));
}

async function otherProducts({ cluster: { store, report }, topology }: CheckContext): Promise<Listing[]> {
  if (store === undefined) return [];
  // Products often have ACLs of their own.
  const skip = (error: unknown): [] => {
    if (hasCode(error, 'coordinator-lost')) throw error;
    report.detail('some other products cannot be read, so their servers are not compared');
    return [];
  };
  const products = (await store.listProducts().catch(skip)).filter((product) => product !== topology.product);
  const found = products.map(async (product) => listings(product, await store.readGroups(product).catch(skip)));
  return (await Promise.all(found)).flat();
}

export async function refuseRetiredServers(context: CheckContext, change: Change): Promise<void> {
  const { cluster, topology } = context;
  const servers = serversActivatedBy(context, change);
  // While the journal records a cutover, no slot can be assigned.
  if (servers.length === 0 || topology.journal.cutover !== undefined) return;
  const retirement = await (await cluster.records())?.readRetirement();
  if (retirement === undefined) return;
  for (const server of servers.filter((each) => retirement.servers.some((old) => sameAddress(old, each)))) {
    const mayHoldKeys = await cluster.remotes.info(server).then(
      ({ keyspace, fields }) => keyspace.size > 0 || fields.get('loading') === '1',
      (error: unknown) => hasCode(error, 'server-unreachable') || Promise.reject(error as Error),
    );
    if (mayHoldKeys) throw retiredServerError(retirement, server);
  }
}

/**
 * The servers that the change puts into service. A group that already has slots was checked to be empty, so its keys
 * are new.
 */
function serversActivatedBy({ topology }: CheckContext, change: Change): string[] {
  if (change.kind === 'add-server') return [change.server];
  if (change.kind !== 'assign-slots' || slotsOwnedBy(topology, change.group).length > 0) return [];
  return findGroup(topology, change.group)?.servers.map(({ server }) => server) ?? [];
}
