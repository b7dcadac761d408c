/** A server's own settings. CONFIG is often disabled, so each reader can come back with nothing. */
import type { Context } from '../clients/context.js';
import { isReplyError } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import type { Remotes } from '../clients/remotes.js';
import { asList, asText } from '../clients/resp.js';
import { failed, messageOf } from '../model/errors.js';
import { command } from '../model/shell.js';

/** More than any proxy is given: it opens a connection for each. */
const MAX_DATABASES = 2 ** 16;
const EDIT_FILE = 'edit its config file, or a restart will undo its role';

/** Undefined where CONFIG is disabled, or the server has no such setting. */
export async function readConfig(remotes: Remotes, address: string, name: string): Promise<string | undefined> {
  try {
    const [, value] = asList(await (await remotes.server(address)).call(['CONFIG', 'GET', name]));
    return value === undefined ? undefined : asText(value);
  } catch (error) {
    if (isReplyError(error)) return undefined;
    throw error;
  }
}

const heldFiles = new WeakMap<Remotes, Set<string>>();

/** Keeps `saveConfig` off a file that may have edits which its server has not loaded yet. */
export function holdConfigFile(remotes: Remotes, address: string): void {
  heldFiles.set(remotes, (heldFiles.get(remotes) ?? new Set<string>()).add(address));
}

export function releaseConfigFile(remotes: Remotes, address: string): void {
  heldFiles.get(remotes)?.delete(address);
}

/** Makes a server's role outlast a restart. A replica that forgets its role loses no write, and `check` reports it. */
export async function saveConfig(context: Context, address: string): Promise<void> {
  const refusal = await rewriteConfig(context, address);
  if (refusal !== undefined) context.report.warn(`${refusal}; ${EDIT_FILE}`);
}

/** The last step of a promotion. A master whose file still names the old one would restart, and copy that. */
export async function requireSavedRole(context: Context, master: string): Promise<void> {
  const refusal = await rewriteConfig(context, master);
  if (refusal === undefined) return;
  const risk = 'if its config file still makes it a replica, a restart loses every write from now on';
  throw failed('role-unsaved', `${master} is serving as the master, but ${risk}: ${refusal}`, {
    hint: `delete any slaveof or replicaof line from that file; or let the server write it, then: ${command`server promote ${master}`}`,
  });
}

/** Returns the server's refusal, if any. */
async function rewriteConfig({ remotes, report }: Context, address: string): Promise<string | undefined> {
  if (heldFiles.get(remotes)?.has(address)) return undefined;
  if (!(await remotes.info(address, 'server')).fields.get('config_file')) {
    return void report.note(`${address} has no config file, so a restart would undo its role`);
  }
  try {
    return void (await (await remotes.server(address)).call(['CONFIG', 'REWRITE']));
  } catch (error) {
    if (!isReplyError(error)) throw error;
    if (!isReplyError(error, /unknown command|NOPERM/i)) return messageOf(error);
    // No run could ever succeed. Whoever forbids CONFIG keeps the file by other means, as for Sentinel's failovers.
    return void report.warn(`${messageOf(error)}; ${EDIT_FILE}`);
  }
}

/** Without CONFIG, it finds the highest database that the server lets us select. Undefined if it will not say. */
export async function countDatabases(remotes: Remotes, address: string): Promise<number | undefined> {
  const setting = await readConfig(remotes, address, 'databases');
  if (setting !== undefined) return Number(setting);
  return remotes.withConnection(address, countBySelecting).catch((error: unknown) => {
    if (!isReplyError(error)) throw error;
    return undefined;
  });
}

async function countBySelecting(connection: RedisConnection): Promise<number> {
  let [has, lacks] = [0, MAX_DATABASES];
  while (lacks - has > 1) {
    const middle = (has + lacks) >> 1;
    try {
      await connection.select(middle);
      has = middle;
    } catch (error) {
      if (!isReplyError(error, /DB index/)) throw error;
      lacks = middle;
    }
  }
  return lacks;
}

/**
 * Gives a server what it needs to log in to `master` as a replica, and says whether that changed anything. A
 * replication user that the operator has set up is left as it is.
 */
export async function setMasterLogin({ remotes }: Context, address: string, master: string): Promise<boolean> {
  const [password, user, { flavour }] = await Promise.all([
    readConfig(remotes, address, 'masterauth'),
    readConfig(remotes, address, 'masteruser'),
    remotes.inspect(master),
  ]);
  if (password === undefined) return false;
  // A codis-server has no users, and refuses an AUTH that names one.
  const hasUsers = flavour === 'stock';
  const wantedUser = hasUsers ? (remotes.login.user ?? '') : '';
  if (hasUsers && user && password && user !== wantedUser) return false;
  const stale = [
    ...(user === undefined || user === wantedUser ? [] : [['masteruser', wantedUser]]),
    ...(password === remotes.login.auth ? [] : [['masterauth', remotes.login.auth]]),
  ];
  const connection = await remotes.server(address);
  for (const setting of stale) await connection.call(['CONFIG', 'SET', ...setting]);
  return stale.length > 0;
}
