/** What a new master is known to hold, and so which of its group's other servers may be emptied to follow it. */
import { canLoad, describeCannotLoad } from '../clients/compatibility.js';
import type { Context } from '../clients/context.js';
import type { ServerInfo } from '../clients/server-info.js';
import type { ChangeOf } from '../model/change.js';
import { hasCode } from '../model/errors.js';
import { counted } from '../model/quantities.js';
import { shellWord } from '../model/shell.js';
import type { Group } from '../model/topology.js';
import { follows, infoIfAlive, isLoading, keepKeysHint, keyCount, wouldLoseData } from './links.js';
import { refuseFixedRole } from './role.js';
import { refuseFewerDatabases } from './sync-safety.js';

/**
 * - `caught-up`: this run has seen the new master receive every write.
 * - `unproven`: an earlier run saw that, or the operator has given up the rest with --force.
 * - `failover`: Sentinel chose it, and the old master may have acknowledged writes that are nowhere else.
 */
export type Succession = 'caught-up' | 'unproven' | 'failover';

const LEFT = 'it is not reattached, and takes no replica reads';

/** Not with a master that is given up for dead, nor with one that was already made a replica of the new one. */
export async function mustCatchUp(
  context: Context,
  { server, force }: ChangeOf<'promote-server'>,
  master: string,
): Promise<boolean> {
  const info = await infoIfAlive(context, master);
  if (info !== undefined) return !(await follows(context, info, server));
  if (force) context.report.warn(`promoting ${server} without waiting for the writes of ${master}`);
  return !force;
}

/** `caughtUpRun` is the run id that `catchUp` gave. A new master that has restarted since may have lost it all. */
export async function successionOf({ remotes }: Context, master: string, caughtUpRun?: string): Promise<Succession> {
  return caughtUpRun === (await remotes.info(master, 'server')).runId ? 'caught-up' : 'unproven';
}

interface Follower {
  readonly server: string;
  /** Only its writes were fetched, or given up. A promotion lists it last. */
  readonly isOldMaster: boolean;
}

/** The servers that are to follow a group's new master. */
export function followersOf({ servers }: Group): Follower[] {
  return servers.slice(1).map(({ server }) => ({ server, isOldMaster: server === servers.at(-1)?.server }));
}

/** Why a server must not be pointed at its group's new master, if there is a reason. */
export async function reasonNotToAttach(
  context: Context,
  follower: Follower,
  master: ServerInfo,
  succession: Succession,
): Promise<string | undefined> {
  try {
    return await reasonInItsData(context, follower, master, succession);
  } catch (error) {
    if (!hasCode(error, 'auth-failed', 'incompatible-replica', 'role-fixed')) throw error;
    return `${error.message}, so ${LEFT}; once that is mended: codis-admin check`;
  }
}

async function reasonInItsData(
  context: Context,
  { server, isOldMaster }: Follower,
  master: ServerInfo,
  succession: Succession,
): Promise<string | undefined> {
  const info = await infoIfAlive(context, server);
  const isSuperseded = isOldMaster && succession !== 'failover';
  if (info === undefined) return `${server} is unreachable, so ${LEFT}; once it is back: codis-admin check`;
  if (!canLoad(info, master)) {
    const remove = `codis-admin server remove ${shellWord(server)}`;
    return `${describeCannotLoad(info, master)}, so ${LEFT}; it keeps its data as the way back, until: ${remove}`;
  }
  if (await follows(context, info, master.address)) return undefined;
  await refuseFewerDatabases(context, info, master, 'in-use');
  await refuseFixedRole(context, server);
  if (succession === 'caught-up' && (isOldMaster || !info.isMaster)) return undefined;
  if (isLoading(info)) return `${server} is still loading its data, so ${LEFT}; once it has: codis-admin check`;
  if (!isSuperseded && info.isMaster && keyCount(info) > 0) return describeOwnData(info);
  if (!wouldLoseData(info, master)) return undefined;
  const counts = `${server} holds ${counted(keyCount(info), 'key')} and the new master only ${keyCount(master)}`;
  return `${counts}, so ${LEFT}; ${keepKeysHint(server)}`;
}

export function describeOwnData(server: ServerInfo): string {
  const holding = `${server.address} follows no master, and its ${counted(keyCount(server), 'key')} may be nowhere else`;
  return `${holding}, so it is not reattached; ${keepKeysHint(server.address)}`;
}
