/** When a server must not be made a replica. The checks ask these before any change, and `replicate` asks again. */
import type { Context } from '../clients/context.js';
import type { Server } from '../clients/remotes.js';
import { canLoad, describeCannotLoad } from '../clients/server-info.js';
import type { ServerInfo } from '../clients/server-info.js';
import { describeSlots } from '../model/change.js';
import { CodisError, failed, refused } from '../model/errors.js';
import { counted } from '../model/quantities.js';
import { shellWord } from '../model/shell.js';
import { findServer } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { readProxyTable } from '../routing/proxy-tables.js';
import { follows, isLinked, isLoading, keyCount, wouldLoseData } from './links.js';
import { countDatabases } from './server-config.js';

/** Which of the master's databases a replica must have: all of them, or those that hold keys now. */
export type DatabasesNeeded = 'all' | 'in-use';

export async function refuseUnfitReplica(
  context: Context,
  server: Server,
  master: Server,
  databases: DatabasesNeeded,
): Promise<void> {
  const pika = [server, master].find(({ flavour }) => flavour === 'pika');
  if (pika !== undefined) {
    throw refused('unsupported-server', `${pika.address} is a Pika server, which replicates in a way of its own`, {
      hint: "use Pika's own dashboard",
    });
  }
  if (server.runId === master.runId) {
    throw refused('server-in-use', `${server.address} is the same server as ${master.address}`, {
      hint: `codis-admin server remove ${shellWord(server.address)}`,
    });
  }
  if (!canLoad(server, master)) {
    const message = `${describeCannotLoad(server, master)}: it would be emptied, and never sync`;
    throw refused('incompatible-replica', message, { hint: 'use a server at least as new as the master' });
  }
  await refuseFewerDatabases(context, server, master, databases);
}

/** A replica exits on a snapshot with a database that it lacks, and applies later writes to the wrong one. */
export async function refuseFewerDatabases(
  { remotes }: Context,
  { address }: ServerInfo,
  master: ServerInfo,
  databases: DatabasesNeeded,
): Promise<void> {
  const inUse = Math.max(0, ...master.keyspace.keys()) + 1;
  const [has = Infinity, needs = inUse] = await Promise.all([
    countDatabases(remotes, address),
    databases === 'all' ? countDatabases(remotes, master.address) : inUse,
  ]);
  if (has >= needs) return;
  const message = `${address} has ${counted(has, 'database')} and ${master.address} needs ${needs}`;
  throw refused('incompatible-replica', `${message}: as its replica it would exit, or mix up the databases`, {
    hint: `restart it with databases ${needs}`,
  });
}

/** Refuses a server that a proxy writes to, since that data is nowhere else. Proxies that do not answer are skipped. */
export async function refuseServing({ remotes }: Context, topology: Topology, server: ServerInfo): Promise<void> {
  if (!server.isMaster) return;
  const { address } = server;
  const tables = topology.proxies.map((proxy) =>
    readProxyTable(remotes, topology, proxy).catch((error: unknown) => {
      if (!(error instanceof CodisError)) throw error;
    }),
  );
  for (const table of await Promise.all(tables)) {
    const routes = table?.routes.filter((route) => [route.backend_addr, route.migrate_from].includes(address)) ?? [];
    if (!table?.stats.online || routes.length === 0) continue;
    const writing = `proxy ${table.proxy.admin_addr} writes ${describeSlots(routes.map(({ id }) => id))} to ${address}`;
    throw refused('server-in-use', `${writing}, so a sync would erase live data`, { hint: 'codis-admin check' });
  }
}

/** A replica whose link is down counts too: its master may have restarted empty, and a sync would mend the link. */
export async function refuseOnlyCopy(
  context: Context,
  topology: Topology,
  server: ServerInfo,
  master: ServerInfo,
): Promise<void> {
  const { address } = server;
  if (await follows(context, server, master.address)) {
    const begun = findServer(topology, address)?.member.action.state === 'syncing';
    if (begun || isLinked(server) || server.fields.get('master_sync_in_progress') === '1') return;
  }
  refuseLoading(server);
  if (!wouldLoseData(server, master)) return;
  const counts = `${address} holds ${counted(keyCount(server), 'key')} and its master only ${keyCount(master)}`;
  const keep = `to keep them, stop ${master.address}, then: codis-admin server promote ${shellWord(address)} --force`;
  throw refused('server-has-data', `${counts}; a sync would erase what may be the only copy`, {
    hint: `${keep}; to erase them: codis-admin server sync ${shellWord(address)} --force`,
  });
}

export function refuseLoading(server: ServerInfo): void {
  if (!isLoading(server)) return;
  throw failed('server-loading', `server ${server.address} is still loading its data`, {
    hint: 'run the command again',
  });
}
