/** Replication between two servers: what state it is in, starting and ending it, and waiting for it. */
import type { Context } from '../../live/context.js';
import { parseAddress } from '../../model/address.js';
import { failed, hasCode, messageOf } from '../../model/errors.js';
import { formatDuration, sum } from '../../model/quantities.js';
import { shellWord } from '../../model/shell.js';
import { pause } from '../../model/stop.js';
import { asList, asText, isReplyError } from '../../remote/redis.js';
import { matchAddress } from '../../remote/resolve.js';
import type { ServerInfo } from '../../remote/server-info.js';

/** How many times `--timeout` a sync may show no progress: a minute by default. */
const STALL_TIMEOUTS = 12;
const POLL_MS = 50;

/** Undefined when the server cannot be reached. */
export function infoIfAlive({ remotes }: Context, address: string): Promise<ServerInfo | undefined> {
  return remotes.info(address).catch((error: unknown) => {
    if (hasCode(error, 'server-unreachable')) return undefined;
    throw error;
  });
}

export function keyCount({ keyspace }: ServerInfo): number {
  return sum(keyspace.values());
}

/** Until it has loaded its data, a server reports too few keys. */
export function isLoading({ fields }: ServerInfo): boolean {
  return fields.get('loading') === '1';
}

export function numberField({ fields }: ServerInfo, name: string): number {
  return Number(fields.get(name) ?? 0);
}

/** Whether a server is set to replicate `master`, under any name. Its link may be down. */
export async function follows(
  { remotes }: Pick<Context, 'remotes'>,
  replica: ServerInfo,
  master: string,
): Promise<boolean> {
  const named = replica.masterAddress;
  if (named === undefined) return false;
  if ((await matchAddress(named, [master], remotes.timeoutMs)) !== undefined) return true;
  const [one, other] = await Promise.all(
    [named, master].map((address) => remotes.info(address, 'server').catch(() => undefined)),
  );
  return one !== undefined && one.runId !== '' && one.runId === other?.runId;
}

/** Whether a replica has its master's data and receives its writes. */
export function isLinked(replica: ServerInfo): boolean {
  return replica.fields.get('master_link_status') === 'up' && !isLoading(replica);
}

export async function isInSync(context: Context, replica: ServerInfo, master: string): Promise<boolean> {
  return isLinked(replica) && (await follows(context, replica, master));
}

/**
 * A stock replica skips the slot commands that a codis-server passes on as it receives slots. Its offset advances all
 * the same, so only this counter shows that it lacks keys.
 */
export function hasSkippedWrites(replica: ServerInfo): boolean {
  return numberField(replica, 'unexpected_error_replies') > 0;
}

/** Whether a sync would trade a server's data for far less, as when its master has restarted empty. */
export function wouldLoseData(server: ServerInfo, master: ServerInfo): boolean {
  return keyCount(master) * 2 < keyCount(server);
}

/**
 * Starts replication, which replaces the server's data: the caller must have asked `canLoad`. One that already
 * follows the master keeps its copy, unless `afresh`.
 */
export async function attach(context: Context, address: string, master: string, afresh = false): Promise<void> {
  const connection = await context.remotes.server(address);
  const info = await context.remotes.info(address);
  // The master needs it too, on the day that a sentinel makes it a replica.
  if (await setMasterAuth(context, master)) await saveConfig(context, master);
  await setMasterAuth(context, address);
  if (afresh || hasSkippedWrites(info)) await connection.call(['SLAVEOF', 'NO', 'ONE']);
  if (afresh || hasSkippedWrites(info) || !(await follows(context, info, master))) {
    const { host, port } = parseAddress(master);
    await connection.call(['SLAVEOF', host, port]);
  }
  if (hasSkippedWrites(info)) await connection.call(['CONFIG', 'RESETSTAT']);
  await saveConfig(context, address);
}

/** Keeps the data and, unlike a dashboard, the clients: a proxy would pass a closed connection on as an error. */
export async function detach({ remotes }: Context, address: string): Promise<void> {
  await (await remotes.server(address)).call(['SLAVEOF', 'NO', 'ONE']);
}

/** Detaches a replica that leaves its group. Left attached, it could be promoted by a sentinel. */
export async function detachLeaver(context: Context, address: string, master: string): Promise<void> {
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

/** Makes a server's role outlast a restart. */
export async function saveConfig({ remotes, report }: Context, address: string): Promise<void> {
  if (!(await remotes.info(address, 'server')).fields.get('config_file')) {
    return report.note(`${address} has no config file, so a restart would undo its role`);
  }
  try {
    await (await remotes.server(address)).call(['CONFIG', 'REWRITE']);
  } catch (error) {
    if (!isReplyError(error)) throw error;
    report.warn(`${messageOf(error)}; edit its config file, or a restart will undo its role`);
  }
}

/** Undefined where CONFIG is disabled. */
export async function readConfig({ remotes }: Context, address: string, name: string): Promise<string | undefined> {
  try {
    return asText(asList(await (await remotes.server(address)).call(['CONFIG', 'GET', name]))[1]);
  } catch (error) {
    if (isReplyError(error)) return undefined;
    throw error;
  }
}

/** Says whether it changed anything. */
async function setMasterAuth(context: Context, address: string): Promise<boolean> {
  const { remotes } = context;
  const current = await readConfig(context, address, 'masterauth');
  if (current === undefined || current === remotes.login.auth) return false;
  await (await remotes.server(address)).call(['CONFIG', 'SET', 'masterauth', remotes.login.auth]);
  return true;
}

/**
 * Waits until a replica has loaded its master's data and the writes made meanwhile, for as long as that advances.
 * It stops on a signal, so no slot may be locked.
 */
export async function waitForSync(context: Context, address: string, master: string): Promise<void> {
  const stallMs = context.settings.timeoutMs * STALL_TIMEOUTS;
  const hint = `see the logs of both, then: codis-admin server sync ${shellWord(address)}`;
  const records: number[] = [];
  let goal: number | undefined;
  for (let advancedAt = Date.now(); Date.now() - advancedAt < stallMs; await pause(POLL_MS, context.signal)) {
    // Either can fall silent for a while: the master as it forks, the replica as it drops its old data.
    const [replica, source] = await Promise.all([infoIfAlive(context, address), infoIfAlive(context, master)]);
    if (replica === undefined || source === undefined) continue;
    const linked = await isInSync(context, replica, master);
    goal = linked ? (goal ?? numberField(source, 'master_repl_offset')) : undefined;
    if (goal !== undefined && source.onlineReplicas > 0 && numberField(replica, 'slave_repl_offset') >= goal) return;
    context.report.note(`waiting for ${address} to sync with ${master}`);
    // Only a new record counts, so that a sync that keeps starting over is a stall too.
    for (const [index, gauge] of syncGauges(replica, source).entries()) {
      if (gauge <= (records[index] ?? -Infinity)) continue;
      records[index] = gauge;
      advancedAt = Date.now();
    }
  }
  const message = `the sync of ${address} with ${master} has made no progress for ${formatDuration(stallMs)}`;
  throw failed('sync-stalled', message, { hint });
}

/** Figures that grow during the stages of a sync: dump, transfer, load, and the writes made meanwhile. */
function syncGauges(replica: ServerInfo, master: ServerInfo): number[] {
  const syncing = replica.fields.get('master_sync_in_progress') === '1' || !isLinked(replica);
  // Redis 3.2 gives only this. It counts down to zero, or from zero when the size is unknown.
  const left = numberField(replica, 'master_sync_left_bytes');
  return [
    syncing ? numberField(master, 'rdb_current_bgsave_time_sec') : 0,
    syncing ? numberField(master, 'aof_current_rewrite_time_sec') : 0,
    left > 0 ? -left : -Infinity,
    Math.max(-left, numberField(replica, 'master_sync_read_bytes')),
    numberField(replica, 'loading_loaded_bytes'),
    syncing ? 0 : numberField(replica, 'slave_repl_offset'),
  ];
}
