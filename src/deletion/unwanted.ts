/**
 * Deletes keys that the operator has named, so no other copy is needed. A big key is first renamed to one of this
 * tool's own, and freed in parts under that name: clients see it whole or gone, and may use its name again at once.
 */
import type { Command } from '../clients/bulk.js';
import { OWN_SCRIPT_CHANNEL } from '../clients/lua.js';
import { isReplyError } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import { asList, asNumber, asText } from '../clients/resp.js';
import type { Reply } from '../clients/resp.js';
import { isOwnKey, isTrashKey } from '../model/keys.js';
import { removeAtOnce, removeKeys, splitBySize, unlinkKeys } from './commands.js';
import type { AfterPart } from './commands.js';

export interface Deletion {
  /** The server on which the keys were found, on a connection of the caller's own. */
  readonly server: RedisConnection;
  /** Takes the writes in place of the server. */
  readonly proxy?: RedisConnection;
  readonly database: number;
  newTrashKey(): Buffer;
  readonly afterPart: AfterPart;
  /** Called as soon as keys are gone, so that the count is right after a failure too. */
  onDeleted(count: number): void;
}

/** A proxy refuses RENAME, but not a script that calls it. */
const RENAME_IF_EXISTS = `if redis.call('EXISTS', KEYS[1]) == 0 then return 0 end
redis.call('RENAME', KEYS[1], ARGV[1])
return 1`;

export async function deleteUnwanted(deletion: Deletion, keys: readonly Buffer[]): Promise<void> {
  const { server, proxy, database } = deletion;
  refuseOwnKeys(keys);
  const unlinked = proxy ? undefined : await unlinkKeys(server, database, keys);
  if (unlinked !== undefined) return deletion.onDeleted(unlinked);
  const big: Buffer[] = [];
  for await (const batch of inDeletableBatches(server, database, keys)) {
    deletion.onDeleted(await removeAtOnce(proxy ?? server, database, batch.small));
    big.push(...batch.big);
  }
  // All are renamed before the first is freed, which can wait for long while the slots move.
  const trash: Buffer[] = [];
  for (const key of big) trash.push(...(await moveToTrash(deletion, key)));
  await emptyTrash(deletion, trash);
}

/** The keys in batches, each of whose `small` ones can be freed at once. */
export async function* inDeletableBatches(
  server: RedisConnection,
  database: number,
  keys: readonly Buffer[],
): AsyncGenerator<{ small: Buffer[]; big: Buffer[] }> {
  for await (const { small, big } of splitBySize(server, database, keys))
    yield { small, big: big.map(({ key }) => key) };
}

/**
 * In the selected database. Returns the keys that it deleted, or undefined if any that the caller watches on this
 * connection was written.
 */
export async function deleteWatched(
  deletion: Deletion,
  keys: readonly Buffer[],
  areBig: boolean,
): Promise<Buffer[] | undefined> {
  refuseOwnKeys(keys);
  const trash = areBig ? keys.map(() => deletion.newTrashKey()) : [];
  const commands = keys.map((key, index) => (areBig ? ['RENAME', key, trash[index] as Buffer] : ['DEL', key]));
  const results = await inOwnTransaction(deletion.server, commands);
  if (results === undefined) return undefined;
  const deleted = keys.filter((_, index) => ['1', 'OK'].includes(asText(results[index])));
  deletion.onDeleted(deleted.length);
  await emptyTrash(deletion, trash);
  return deleted;
}

const lacksPublish = new WeakSet<RedisConnection>();

/** Without the message, a move's feed would take it for a client's script that writes keys of several slots. */
async function inOwnTransaction(server: RedisConnection, commands: readonly Command[]): Promise<Reply[] | undefined> {
  const mark = lacksPublish.has(server) ? [] : [['PUBLISH', OWN_SCRIPT_CHANNEL, '']];
  const calls = [['MULTI'], ...mark, ...commands, ['EXEC']].map((command) => server.call(command));
  const [, marked] = await Promise.allSettled(calls);
  if (mark.length > 0 && marked?.status === 'rejected' && isReplyError(marked.reason, /unknown command|NOPERM/i)) {
    // The server has dropped the transaction and the watch, so the caller begins again.
    return void lacksPublish.add(server);
  }
  const reply = (await Promise.all(calls)).at(-1);
  return reply === null ? undefined : asList(reply).slice(mark.length);
}

function refuseOwnKeys(keys: readonly Buffer[]): void {
  if (keys.some(isOwnKey)) throw new RangeError("one of this tool's keys cannot be deleted as a user's");
}

export async function emptyTrash(
  { server, database, afterPart }: Pick<Deletion, 'server' | 'database' | 'afterPart'>,
  keys: readonly Buffer[],
): Promise<void> {
  if (!keys.every(isTrashKey)) throw new RangeError("a user's key cannot be deleted as trash");
  await removeKeys(server, database, keys, afterPart);
}

/** Returns the key's new name, if it has one. */
async function moveToTrash(deletion: Deletion, key: Buffer): Promise<Buffer[]> {
  const { server, proxy, database } = deletion;
  const trash = deletion.newTrashKey();
  try {
    const command = proxy ? ['EVAL', RENAME_IF_EXISTS, 1, key, trash] : ['RENAME', key, trash];
    const reply = await (proxy ?? server).callIn(database, command);
    deletion.onDeleted(proxy ? asNumber(reply) : 1);
    return [trash];
  } catch (error) {
    if (isReplyError(error, /no such key/i)) return [];
    if (proxy || !isReplyError(error, /unknown command|NOPERM/i)) throw error;
    // Without RENAME, clients see the key shrink.
    deletion.onDeleted(await removeKeys(server, database, [key]));
    return [];
  }
}
