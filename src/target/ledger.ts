/**
 * Which keys of the target the cutover put there: only those may be overwritten or deleted. Each hash slot has a set of
 * its keys' fingerprints in that same slot, so the claims outlive this process, and go wherever a reshard or a failover
 * takes the keys. A claim is sent before its key and withdrawn after it, so no copy is ever without one. A name is
 * claimed only once it was seen to be absent, since a lost connection or a kill can keep a claim from being withdrawn.
 */
import type { Reply } from '../clients/resp.js';
import { readInfo } from '../clients/server-info.js';
import { deleteCopies, deleteOwnKeys, deleteOwnMembers } from '../deletion/target-copies.js';
import type { TargetDatabase } from '../deletion/target-copies.js';
import { OWN_KEY_PREFIX } from '../model/keys.js';
import { allEnded } from '../model/stop.js';
import type { Endpoints } from '../sync/sides.js';
import type { SourceGroup } from '../sync/sources.js';
import type { KeyCommand } from '../transfer/redis/destination.js';
import type { TargetClient } from './client.js';
import { HASH_SLOT_COUNT, hashSlotOf, tagOf } from './hash-slots.js';
import type { TargetNode } from './node.js';

/** The ledger of one database. */
export class Ledger implements TargetDatabase {
  private readonly names = new Array<Buffer | undefined>(HASH_SLOT_COUNT).fill(undefined);

  constructor(
    private readonly target: TargetClient,
    readonly database: number,
  ) {}

  nameOf(hashSlot: number): Buffer {
    return (this.names[hashSlot] ??= ledgerNameOf(this.target, hashSlot));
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

export function ledgerNameOf({ access }: TargetClient, hashSlot: number): Buffer {
  return Buffer.from(`${OWN_KEY_PREFIX}cutover:{${tagOf(hashSlot)}}:${access.product}`);
}

export async function eraseLedgers(target: TargetClient): Promise<void> {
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

/**
 * A cache may evict the ledger too, and its copies then look like someone else's keys. From then on a name that Codis
 * writes counts as Codis's, which is why `--allow-eviction` takes only a target that has no keys of its own.
 * One for a whole run, since a new master counts its evictions from zero.
 */
export class LedgerEviction {
  private hasBeenPossible = false;

  constructor(private readonly allowEviction: boolean) {}

  async isPossibleOn(target: TargetClient): Promise<boolean> {
    if (!this.allowEviction || this.hasBeenPossible) return this.hasBeenPossible;
    const evicted = await allEnded((await target.masters()).map(mayHaveEvictedLedger));
    return (this.hasBeenPossible ||= evicted.includes(true));
  }
}

/** The ledger has no TTL, so a volatile policy spares it. */
async function mayHaveEvictedLedger({ control, info }: TargetNode): Promise<boolean> {
  const { evictedKeys, fields } = await readInfo(control);
  return evictedKeys > info.evictedKeys && fields.get('maxmemory_policy')?.startsWith('volatile') !== true;
}

/** Records in the ledger the data generation in which each source is followed, for a later run. */
export async function markFollowed(endpoints: Endpoints): Promise<void> {
  await callOnMarks(endpoints, 'SADD');
}

/** The sources whose data generation and slots an earlier run has recorded. */
export async function findFollowed(endpoints: Endpoints): Promise<SourceGroup[]> {
  const found = await callOnMarks(endpoints, 'SISMEMBER');
  return endpoints.sources.filter((_, index) => found[index] === 1);
}

function callOnMarks({ sources, target, databases }: Endpoints, command: 'SADD' | 'SISMEMBER'): Promise<unknown[]> {
  const ledger = new Ledger(target, databases.onTarget(databases.only ?? 0));
  // Negative, so that it is no key's fingerprint.
  const markOf = ({ dataGeneration, slots }: SourceGroup): number =>
    -1 - fingerprintOf(Buffer.from(`${dataGeneration}/${slots.join()}`));
  return ledger.call(sources.map((source): KeyCommand => [command, ledger.nameOf(0), markOf(source)]));
}
