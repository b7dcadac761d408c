/** Deletion on the target of a cutover. Codis still serves the keys, and only a copy that the cutover made can go. */
import type { RedisConnection } from '../clients/redis.js';
import type { Argument, Reply } from '../clients/resp.js';
import { isOwnKey } from '../model/keys.js';
import type { MemberType } from './commands.js';

const REMOVALS = { hash: 'HDEL', set: 'SREM', zset: 'ZREM' } as const;

/** One database of the target. */
export interface TargetDatabase {
  call(commands: readonly (readonly [string, Buffer, ...Argument[]])[]): Promise<Reply[]>;
  /** A codis-server has only DEL. */
  readonly hasUnlink: boolean;
  /** Asks the target which of the keys the cutover put there. */
  claimed(keys: readonly Buffer[]): Promise<Buffer[]>;
}

/** Returns the keys that were copies. One command for each, since a cluster refuses keys of several slots together. */
export async function deleteCopies(target: TargetDatabase, keys: readonly Buffer[]): Promise<Buffer[]> {
  const copies = await target.claimed(keys);
  await target.call(copies.map((key) => [target.hasUnlink ? 'UNLINK' : 'DEL', key]));
  return copies;
}

export async function deleteMembersOfCopy(
  target: TargetDatabase,
  key: Buffer,
  type: MemberType,
  members: readonly Buffer[],
): Promise<void> {
  if (members.length === 0) return;
  await target.call((await target.claimed([key])).map((copy) => [REMOVALS[type], copy, ...members]));
}

/** For libraries of functions that the ledger shows the cutover to have loaded. */
export async function deleteLibraryCopies(master: RedisConnection, names: readonly string[]): Promise<void> {
  for (const name of names) await master.call(['FUNCTION', 'DELETE', name]);
}

export async function deleteOwnKeys(target: Omit<TargetDatabase, 'claimed'>, keys: readonly Buffer[]): Promise<void> {
  if (!keys.every(isOwnKey)) throw new RangeError("a user's key cannot be deleted as one of this tool's");
  await target.call(keys.map((key) => [target.hasUnlink ? 'UNLINK' : 'DEL', key]));
}

export async function deleteOwnFields(
  target: Pick<TargetDatabase, 'call'>,
  hashes: readonly Buffer[],
  field: string,
): Promise<void> {
  if (!hashes.every(isOwnKey)) throw new RangeError("a user's hash cannot be edited as one of this tool's");
  await target.call(hashes.map((hash) => ['HDEL', hash, field]));
}

export async function deleteOwnMembers(
  target: Pick<TargetDatabase, 'call'>,
  members: readonly (readonly [set: Buffer, member: number])[],
): Promise<void> {
  if (!members.every(([set]) => isOwnKey(set)))
    throw new RangeError("a user's set cannot be edited as one of this tool's");
  await target.call(members.map(([set, member]) => ['SREM', set, member]));
}

/**
 * Defines `clearCopy(key)`, for a script that builds the copy anew in the same step, as RESTORE REPLACE does. The SET
 * makes a full server refuse the script, which it does only before the first write, and never for a deletion.
 */
export const CLEAR_COPY_FUNCTION = `
local function clearCopy(key)
  if redis.call('EXISTS', key) == 1 then
    redis.call('SET', key, '')
    redis.call('DEL', key)
  end
end`;

/** The same where there are no scripts. The commands that build the copy must follow in the same pipeline. */
export function clearCopy(key: Buffer): readonly [string, Buffer] {
  return ['DEL', key];
}

/** For a script that could not finish a copy, so that no part of it stays. */
export const DROP_COPY = `redis.call('DEL', KEYS[1])`;
