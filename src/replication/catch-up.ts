/** Proves that a replica has every write of its master, before it takes the master's place. */
import { setTimeout } from 'node:timers/promises';
import type { Context } from '../clients/context.js';
import type { ServerInfo } from '../clients/server-info.js';
import { failed, messageOf } from '../model/errors.js';
import { counted, formatBytes, formatDuration, sum } from '../model/quantities.js';
import { shellWord } from '../model/shell.js';
import { throwIfStopped } from '../model/stop.js';
import { follows, infoIfAlive, isLinked, numberField, syncHint, waitForSync } from './links.js';

/** A replica that trails by less than this is close enough to lock for. */
const CLOSE_MS = 200;
const MOST_APPROACHES = 5;
const POLL_MS = 2;

/** Waits, while clients are still served, until the replica is only a moment behind. */
export async function approachMaster(context: Context, replica: string, master: string): Promise<void> {
  for (let round = 0; round < MOST_APPROACHES; round++) {
    throwIfStopped(context.signal);
    const started = Date.now();
    await waitForSync(context, replica, master);
    if (Date.now() - started < CLOSE_MS) return;
  }
}

/** For when the group's slots are locked: it ignores signals, and takes at most about `--timeout`. Gives the replica's run id. */
export async function catchUp(context: Context, address: string, masterAddress: string): Promise<string> {
  const { remotes, settings } = context;
  // Read once: expiry and PINGs keep the offset moving, but every acknowledged write lies before this point.
  const master = await remotes.info(masterAddress);
  const goal = numberField(master, 'master_repl_offset');
  const deadline = Date.now() + settings.timeoutMs;
  for (; ; await setTimeout(POLL_MS)) {
    const replica = await remotes.info(address);
    if (!(await receivesWrites(context, replica, master))) {
      throw failed('replica-not-synced', `${address} is not replicating ${masterAddress}`, {
        hint: syncHint(replica),
      });
    }
    const behind = goal - numberField(replica, 'slave_repl_offset');
    if (behind <= 0) {
      requireSameKeys(replica, master);
      return replica.runId;
    }
    if (Date.now() < deadline) continue;
    const lag = `${formatBytes(behind)} behind ${masterAddress} after ${formatDuration(settings.timeoutMs)}`;
    throw failed('replica-behind', `${address} is still ${lag}`, { hint: 'run the command again under less load' });
  }
}

/**
 * For a master that was given up for dead. If it woke while the proxies waited for it, it acknowledged writes, and
 * they are fetched if they can be. The operator has accepted their loss, so only a dead replica fails this.
 */
export async function catchUpIfBack(context: Context, address: string, master: string): Promise<string | undefined> {
  await context.remotes.info(address, 'server');
  if (!(await infoIfAlive(context, master))?.isMaster) return undefined;
  return catchUp(context, address, master).catch((error: unknown) => {
    context.report.warn(`${master} answers again, but ${messageOf(error)}`);
    return undefined;
  });
}

/** Offsets compare only within one history, and a replica can take a while to notice that its master restarted. */
export async function receivesWrites(context: Context, replica: ServerInfo, master: ServerInfo): Promise<boolean> {
  // Redis 3.2 has no replication id.
  const [ours, theirs] = [replica, master].map(({ fields }) => fields.get('master_replid'));
  const sameHistory = ours === undefined || theirs === undefined || ours === theirs;
  return (
    master.isMaster &&
    master.onlineReplicas > 0 &&
    sameHistory &&
    isLinked(replica) &&
    (await follows(context, replica, master.address))
  );
}

/** As far as counts can tell. */
export function hasAllKeys(replica: ServerInfo, master: ServerInfo): boolean {
  return lastingKeys(replica) >= lastingKeys(master);
}

/** An offset also counts the commands that a replica skipped, and says nothing of keys that it dropped. */
function requireSameKeys(replica: ServerInfo, master: ServerInfo): void {
  const missing = lastingKeys(master) - lastingKeys(replica);
  if (missing <= 0) return;
  throw failed('replica-diverged', `${replica.address} lacks ${counted(missing, 'key')} of ${master.address}`, {
    hint: `stop any client that bypasses the proxies, or copy afresh: codis-admin server sync ${shellWord(replica.address)} --force`,
  });
}

/** Keys with a TTL are left out, since each server drops them at its own moment. */
function lastingKeys({ keyspace, fields }: ServerInfo): number {
  const expiring = (database: number): number => Number(/expires=(\d+)/.exec(fields.get(`db${database}`) ?? '')?.[1]);
  return sum([...keyspace].map(([database, keys]) => keys - (expiring(database) || 0)));
}
