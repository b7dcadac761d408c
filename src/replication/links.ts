/** Replication between two servers: what state it is in, and waiting for it. */
import type { Context } from '../clients/context.js';
import type { Remotes } from '../clients/remotes.js';
import { matchAddress } from '../clients/resolve.js';
import type { ServerInfo } from '../clients/server-info.js';
import { failed, hasCode } from '../model/errors.js';
import { hasFarFewerKeys } from '../model/observation.js';
import { formatDuration, sum } from '../model/quantities.js';
import { command, shellWord } from '../model/shell.js';
import { endsWithin, pause } from '../model/stop.js';

/** How many times `--timeout` a sync may show no progress: a minute by default. */
const STALL_TIMEOUTS = 12;
const POLL_MS = 50;

/** A server that has timed out gets only this share of `--timeout` next time, until it answers again. */
const HUNG_TIMEOUT_SHARE = 0.1;
const hungServers = new WeakMap<Remotes, Set<string>>();

/** Undefined when the server cannot be reached. A promotion asks a hung master several times, and waits only once. */
export async function infoIfAlive(
  { remotes }: Pick<Context, 'remotes'>,
  address: string,
): Promise<ServerInfo | undefined> {
  const hung = hungServers.get(remotes) ?? new Set();
  hungServers.set(remotes, hung);
  const askedAt = performance.now();
  const asking = remotes.info(address).then(
    (info) => (hung.delete(address), info),
    (error: unknown) => {
      if (!hasCode(error, 'server-unreachable')) throw error;
      if (performance.now() - askedAt > remotes.timeoutMs * (1 - HUNG_TIMEOUT_SHARE)) hung.add(address);
      return undefined;
    },
  );
  return !hung.has(address) || (await endsWithin(asking, remotes.timeoutMs * HUNG_TIMEOUT_SHARE)) ? asking : undefined;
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
    [named, master].map((address) => infoIfAlive({ remotes }, address).catch(() => undefined)),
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

/** A sync alone is no cure, since the replica would fill up again. */
export function fullReplicaHint(address: string): string {
  const raise = command`server config set maxmemory SIZE --server ${address} --rewrite`;
  return `give it well more than its peak, and copy afresh: ${raise}, then: ${command`server sync ${address}`}`;
}

export function hasRestartedSinceLinkFell(replica: ServerInfo, master: ServerInfo): boolean {
  const downFor = Number(replica.fields.get('master_link_down_since_seconds') ?? -1);
  // A link that was never up gives -1, or on Redis 3.2 the time since 1970. Each figure is rounded to a second.
  const wasUp = downFor >= 0 && downFor <= numberField(replica, 'uptime_in_seconds') + 1;
  return wasUp && numberField(master, 'uptime_in_seconds') <= downFor + 1;
}

/** For a replica that does not copy its master. If it has keys, it takes `check` to tell whether a sync is safe. */
export function syncHint(server: ServerInfo): string {
  const isSafe = keyCount(server) === 0 && !isLoading(server);
  return isSafe ? command`server sync ${server.address}` : 'codis-admin check';
}

/** Whether a sync would trade a server's data for far less, as when its master has restarted empty. */
export function wouldLoseData(server: ServerInfo, master: ServerInfo): boolean {
  return hasFarFewerKeys(keyCount(master), keyCount(server));
}

/**
 * Waits until a replica has loaded its master's data and the writes made meanwhile, for as long as that advances. It
 * stops on a signal, so no slot may be locked. `checkpoint` is called between polls.
 */
export async function waitForSync(
  context: Context,
  address: string,
  master: string,
  checkpoint?: () => Promise<void>,
): Promise<void> {
  const stallMs = context.settings.timeoutMs * STALL_TIMEOUTS;
  const hint = `see the logs of both, then: codis-admin server sync ${shellWord(address)}`;
  const highs: number[] = [];
  let goal: number | undefined;
  for (let advancedAt = Date.now(); Date.now() - advancedAt < stallMs; await pause(POLL_MS, context.signal)) {
    await checkpoint?.();
    // Either can fall silent for a while: the master as it forks, the replica as it drops its old data.
    const [replica, source] = await Promise.all([infoIfAlive(context, address), infoIfAlive(context, master)]);
    if (replica === undefined || source === undefined) continue;
    const linked = await isInSync(context, replica, master);
    goal = linked ? (goal ?? numberField(source, 'master_repl_offset')) : undefined;
    if (goal !== undefined && source.onlineReplicas > 0 && numberField(replica, 'slave_repl_offset') >= goal) return;
    context.report.note(`waiting for ${address} to sync with ${master}`);
    // Only a new high counts as progress, so that a sync that keeps restarting is a stall too.
    for (const [index, gauge] of syncGauges(replica, source).entries()) {
      if (gauge <= (highs[index] ?? -Infinity)) continue;
      highs[index] = gauge;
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

/**
 * For a server that has keys and does not copy its group's master. Nothing on it tells whether they are older than the
 * master's or the only copy of the newest writes, so no hint names a command that would erase them.
 */
export function keepKeysHint(address: string): string {
  const remove = command`server remove ${address}`;
  return `it may have the newest writes, which a sync would erase, so compare first; to take it out of the group with its keys: ${remove}`;
}
