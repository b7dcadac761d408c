/**
 * Which keys of the target the cutover put there: only those may be overwritten or deleted. Each hash slot has a set of
 * its keys' fingerprints in that same slot, so the claims outlive this process, and go wherever a reshard or a failover
 * takes the keys. A claim is sent before its key and withdrawn after it, so no copy is ever without one.
 */
import type { Reply } from '../../clients/redis.js';
import { deleteCopies, deleteOwnKeys, deleteOwnMembers } from '../../deletion/target-copies.js';
import type { TargetDatabase } from '../../deletion/target-copies.js';
import { OWN_KEY_PREFIX } from '../../model/own-keys.js';
import type { KeyCommand } from '../../transfer/redis/destination.js';
import { HASH_SLOT_COUNT, hashSlotOf, tagOf } from './hash-slots.js';
import type { Target } from './target.js';

/** The ledger of one database. */
export class Ledger implements TargetDatabase {
  private readonly names = new Array<Buffer | undefined>(HASH_SLOT_COUNT).fill(undefined);

  constructor(
    private readonly target: Target,
    readonly database: number,
  ) {}

  nameOf(hashSlot: number): Buffer {
    const { product } = this.target.access;
    return (this.names[hashSlot] ??= Buffer.from(`${OWN_KEY_PREFIX}cutover:{${tagOf(hashSlot)}}:${product}`));
  }

  /** `SADD` claims the key, and `SISMEMBER` asks for it. */
  entry(command: 'SADD' | 'SISMEMBER', key: Buffer, fingerprint = fingerprintOf(key)): KeyCommand {
    return [command, this.nameOf(hashSlotOf(key)), fingerprint];
  }

  call(commands: readonly KeyCommand[]): Promise<Reply[]> {
    return this.target.call(this.database, commands);
  }

  async claimed(keys: readonly Buffer[]): Promise<Buffer[]> {
    const replies = await this.call(keys.map((key) => this.entry('SISMEMBER', key)));
    return keys.filter((_, index) => replies[index] === 1);
  }

  async withdraw(keys: readonly Buffer[]): Promise<void> {
    await deleteOwnMembers(
      this,
      keys.map((key) => [this.nameOf(hashSlotOf(key)), fingerprintOf(key)]),
    );
  }

  /** Leaves any key that is not a copy. */
  async deleteCopies(keys: readonly Buffer[]): Promise<void> {
    await this.withdraw(await deleteCopies(this, keys));
  }

  /** From here on the keys are the target's own. */
  erase(): Promise<void> {
    return deleteOwnKeys(
      this,
      this.names.map((_, hashSlot) => this.nameOf(hashSlot)),
    );
  }
}

export async function eraseLedgers(target: Target): Promise<void> {
  const databases = new Set((await Promise.all((await target.masters()).map((node) => node.databases()))).flat());
  for (const database of databases) await new Ledger(target, database).erase();
}

/** A whole number of 52 bits, which a small set stores in 8 bytes. Two multiplicative hashes, mixed into each other. */
export function fingerprintOf(bytes: Buffer, start = 0, end = bytes.length): number {
  let low = 0x811c9dc5 ^ (end - start);
  let high = 0x27d4eb2f;
  for (let at = start; at < end; at++) {
    const byte = bytes[at] ?? 0;
    low = Math.imul(low ^ byte, 0x9e3779b1);
    high = Math.imul(high ^ byte ^ (low >>> 15), 0x85ebca6b);
    low ^= high >>> 13;
  }
  return (high >>> 12) * 2 ** 32 + (low >>> 0);
}
