/** What a server is, and whether it is in use under another name. */
import type { Server } from '../../clients/remotes.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { OLDEST_STOCK_MAJOR } from '../../migrate/copy/checks.js';
import { parseAddress } from '../../model/address.js';
import { hasCode, refused } from '../../model/errors.js';
import { shellWord } from '../../model/shell.js';
import type { Group } from '../../model/topology.js';
import { numberField } from '../../replication/links.js';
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
      // One that is down, or has another password, is not the server that has just answered.
      const info = await cluster.remotes.info(listing.address, 'server').catch(() => undefined);
      return server.runId !== '' && info?.runId === server.runId ? [listing] : [];
    }),
  );
  const [twin] = matches.flat();
  if (twin === undefined) return;
  const alias = twin.address === server.address ? '' : `, as ${twin.address}`;
  throw refused(
    'server-in-use',
    `${server.address} is already in group ${twin.group} of product ${twin.product}${alias}`,
    {
      hint: `codis-admin server remove ${shellWord(twin.address)} --product ${shellWord(twin.product)}`,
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
