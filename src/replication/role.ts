/** The only file that sends REPLICAOF. It erases the data of a server, so the live cluster is checked first. */
import type { Context } from '../clients/context.js';
import { isReplyError } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import { asList, asText } from '../clients/resp.js';
import type { Argument, Reply } from '../clients/resp.js';
import { checkMaster } from '../migrate/check-master.js';
import { parseAddress } from '../model/address.js';
import { refused } from '../model/errors.js';
import { withGroup } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { refuseFailovers } from '../routing/failovers.js';
import { mayHaveDroppedWrites } from '../routing/full-replica.js';
import { follows, hasSkippedWrites, infoIfAlive } from './links.js';
import { saveConfig, setMasterLogin } from './server-config.js';
import { refuseOnlyCopy, refuseServing, refuseUnfitReplica } from './sync-safety.js';

export interface SyncRequest {
  readonly group: number;
  readonly server: string;
  /** Copy everything again, even if the server already follows the master. */
  readonly afresh?: boolean;
  /** The operator has given the server's keys up, or the master is known to have every one. */
  readonly mayErase?: boolean;
}

/** Redis 3.2 has only the first, and an operator may have renamed or forbidden either. */
const COMMAND_NAMES = ['SLAVEOF', 'REPLICAOF'] as const;

/** Makes a server replicate its group's master. `topology` is the metadata now: the checks' answers may be old. */
export async function replicate(context: Context, topology: Topology, request: SyncRequest): Promise<void> {
  const { remotes } = context;
  const { group, server: address, afresh = false, mayErase = false } = request;
  await refuseFailovers(remotes, topology, [group]);
  const server = await remotes.inspect(address);
  // A promotion attaches the other servers before it ends.
  const notPromoting = withGroup(topology, group, (record) => ({ ...record, promoting: {} }));
  const master = await checkMaster(context, notPromoting, group);
  await refuseUnfitReplica(context, server, master, 'in-use');
  await refuseServing(context, topology, server);
  if (!mayErase) await refuseOnlyCopy(context, topology, server, master);

  // The master needs a login too, on the day that a sentinel makes it a replica.
  if (await setMasterLogin(context, master.address, address)) await saveConfig(context, master.address);
  await setMasterLogin(context, address, master.address);
  const connection = await remotes.server(address);
  const hasDiverged = hasSkippedWrites(server) || mayHaveDroppedWrites(server, master);
  const startOver = afresh || hasDiverged;
  if (startOver) await send(connection, ['NO', 'ONE']);
  if (startOver || !(await follows(context, server, master.address))) {
    const { host, port } = parseAddress(master.address);
    await send(connection, [host, port]);
  }
  if (hasDiverged && (hasSkippedWrites(server) || server.evictedKeys > 0))
    await connection.call(['CONFIG', 'RESETSTAT']);
  await saveConfig(context, address);
}

/**
 * Makes a master the replica of its own replica, which must have every write. From then on it acknowledges no write,
 * whoever routes one to it. It keeps its data until the successor is a master and has sent a whole copy.
 */
export async function demote(context: Context, master: string, successor: string): Promise<void> {
  const { host, port } = parseAddress(successor);
  await setMasterLogin(context, master, successor);
  await send(await context.remotes.server(master), [host, port]);
}

/** Keeps the data and, unlike a dashboard, the clients: a proxy would pass a closed connection on as an error. */
export async function detach({ remotes }: Context, address: string): Promise<void> {
  if (!(await remotes.info(address, 'replication')).isMaster) await send(await remotes.server(address), ['NO', 'ONE']);
}

/** Detaches a replica that leaves its group. Left attached, it could be promoted by a sentinel. */
export async function detachRemovedReplica(context: Context, address: string, master: string): Promise<void> {
  const info = await infoIfAlive(context, address);
  if (info === undefined) {
    context.report.warn(
      `${address} is unreachable, so it was not detached; if it restarts, it may replicate its master again`,
    );
  } else if (await follows(context, info, master)) {
    await detach(context, address);
    await saveConfig(context, address);
  }
}

/** Refuses a server on which REPLICAOF is renamed or forbidden. A server that will not tell is accepted. */
export async function refuseFixedRole({ remotes }: Context, address: string): Promise<void> {
  const connection = await remotes.server(address);
  const allowed = await Promise.all(COMMAND_NAMES.map((name) => isAllowed(connection, name, remotes.login.user)));
  if (allowed.includes(true)) return;
  throw refused('role-fixed', `${address} has REPLICAOF renamed or forbidden, so its role cannot be changed`, {
    hint: 'remove the rename-command from its config file and restart it; for an ACL user, add +replicaof',
  });
}

async function isAllowed(connection: RedisConnection, name: string, user = 'default'): Promise<boolean> {
  const ask = (args: Argument[]): Promise<Reply | undefined> =>
    connection.call(args).catch((error: unknown) => {
      if (!isReplyError(error)) throw error;
      return undefined;
    });
  const command = name.toLowerCase();
  const [info, dryRun] = await Promise.all([
    ask(['COMMAND', 'INFO', command]),
    ask(['ACL', 'DRYRUN', user, command, 'no', 'one']),
  ]);
  return asList(info)[0] !== null && !/no permissions/.test(asText(dryRun));
}

async function send(connection: RedisConnection, args: readonly Argument[]): Promise<void> {
  const [first, second] = COMMAND_NAMES;
  await connection.call([first, ...args]).catch((error: unknown) => {
    if (!isReplyError(error, /unknown command|NOPERM/)) throw error;
    return connection.call([second, ...args]);
  });
}
