/**
 * Which keys of the target the cutover put there: only those may be overwritten or deleted. Each hash slot has a set of
 * its keys' fingerprints in that same slot, so the claims outlive this process, and go wherever a reshard or a failover
 * takes the keys. A claim is sent before its key and withdrawn after it, so no copy is ever without one. A name is
 * claimed only once it was seen to be absent, since a lost connection or a kill can keep a claim from being withdrawn.
 */
import { bulkRequestOf } from '../clients/bulk.js';
import { ownScript } from '../clients/lua.js';
import type { Reply } from '../clients/resp.js';
import { readInfo } from '../clients/server-info.js';
import { deleteCopies, deleteOwnKeys, deleteOwnMembers } from '../deletion/target-copies.js';
import type { TargetDatabase } from '../deletion/target-copies.js';
import { allEnded } from '../model/stop.js';
import type { KeyCommand } from '../transfer/redis/destination.js';
import type { TargetClient } from './client.js';
import { LEDGER_PREFIX, ledgerSetName } from './ledger-names.js';
import type { TargetNode } from './node.js';

const MANY_KEYS = 50;
const KEYS_PER_SCRIPT = 1000;
const ENTRY_BYTES = 10;
const CLAIMED = '1'.charCodeAt(0);
/** Takes each key's tag and fingerprint, packed, and the ledger's owner. Gives a digit for each key. */
const FIND_CLAIMS = ownScript(`
local found = {}
for at = 1, #ARGV[1], ${ENTRY_BYTES} do
  local tag, high, low = struct.unpack('>I3I3I4', ARGV[1], at)
  local set = '${LEDGER_PREFIX}{' .. tag .. '}:' .. ARGV[2]
  found[#found + 1] = redis.call('SISMEMBER', set, string.format('%.0f', high * 2 ^ 32 + low))
end
return table.concat(found)`);

/** The ledger of one database. */
export class Ledger implements TargetDatabase {
  private readonly names = new Map<number, Buffer>();

  constructor(
    private readonly target: TargetClient,
    readonly database: number,
  ) {}

  get hasUnlink(): boolean {
    return this.target.hasUnlink;
  }

  nameOf(hashSlot: number): Buffer {
    let name = this.names.get(hashSlot);
    if (name === undefined) this.names.set(hashSlot, (name = ledgerNameOf(this.target, hashSlot)));
    return name;
  }

  /** `SADD` claims the key, and `SISMEMBER` asks for it. */
  entry(command: 'SADD' | 'SISMEMBER', key: Buffer, fingerprint = fingerprintOf(key)): KeyCommand {
    return [command, this.nameOf(this.target.sharding.slotOf(key)), fingerprint];
  }

  call(commands: readonly KeyCommand[]): Promise<Reply[]> {
    return this.target.call(this.database, commands);
  }

  async claimed(keys: readonly Buffer[]): Promise<Buffer[]> {
    if (this.target.access.ownsEveryKey) return [...keys];
    const known = keys.length < MANY_KEYS ? [] : await this.askByScript(keys);
    const rest = keys.flatMap((_, index) => (known[index] === undefined ? index : []));
    const replies = await this.call(rest.map((index) => this.entry('SISMEMBER', keys[index] as Buffer)));
    rest.forEach((index, position) => (known[index] = replies[position] === 1));
    return keys.filter((_, index) => known[index]);
  }

  /** A tenth of the bytes of commands. It leaves out the keys of a master that refuses, as during a reshard. */
  private async askByScript(keys: readonly Buffer[]): Promise<(boolean | undefined)[]> {
    const { sharding, owners, ledgerOwner } = this.target;
    const hashSlots = keys.map((key) => sharding.slotOf(key));
    const shares = new Map<string | undefined, number[]>();
    hashSlots.forEach((hashSlot, index) => {
      if (shares.get(owners[hashSlot])?.push(index) === undefined) shares.set(owners[hashSlot], [index]);
    });
    const known = new Array<boolean | undefined>(keys.length).fill(undefined);
    const ask = async (master: string, indexes: readonly number[]): Promise<void> => {
      const entries = Buffer.alloc(indexes.length * ENTRY_BYTES);
      indexes.forEach((index, position) => {
        const fingerprint = fingerprintOf(keys[index] as Buffer);
        let at = entries.writeUIntBE(Number(sharding.tagOf(hashSlots[index] ?? 0)), position * ENTRY_BYTES, 3);
        at = entries.writeUIntBE(Math.floor(fingerprint / 2 ** 32), at, 3);
        entries.writeUInt32BE(fingerprint % 2 ** 32, at);
      });
      const writer = await (await this.target.node(master)).writer(this.database);
      const [found] = await writer.callInBulk(bulkRequestOf([['EVAL', FIND_CLAIMS, 0, entries, ledgerOwner]]));
      if (Buffer.isBuffer(found)) indexes.forEach((index, position) => (known[index] = found[position] === CLAIMED));
    };
    const asking = [...shares].flatMap(([master, indexes]) =>
      master === undefined
        ? []
        : Array.from({ length: Math.ceil(indexes.length / KEYS_PER_SCRIPT) }, (_, page) =>
            ask(master, indexes.slice(page * KEYS_PER_SCRIPT, (page + 1) * KEYS_PER_SCRIPT)),
          ),
    );
    await allEnded(asking);
    return known;
  }

  /** For keys that exist already, and that may be overwritten and deleted from now on. */
  async claim(keys: readonly Buffer[]): Promise<void> {
    await this.call(keys.map((key) => this.entry('SADD', key)));
  }

  async withdraw(keys: readonly Buffer[]): Promise<void> {
    if (this.target.access.ownsEveryKey) return;
    await deleteOwnMembers(
      this,
      keys.map((key) => [this.nameOf(this.target.sharding.slotOf(key)), fingerprintOf(key)]),
    );
  }

  /** Leaves any key that is not a copy. Gives how many were. */
  async deleteCopies(keys: readonly Buffer[]): Promise<number> {
    const copies = await deleteCopies(this, keys);
    await this.withdraw(copies);
    return copies.length;
  }

  /** `SADD` records a fact, and `SISMEMBER` asks for it. The entry is negative, so that it is no key's fingerprint. */
  fact(command: 'SADD' | 'SISMEMBER', text: string): KeyCommand {
    return [command, this.nameOf(0), -1 - fingerprintOf(Buffer.from(text))];
  }

  /** From here on the keys are the target's own. */
  erase(): Promise<void> {
    return deleteOwnKeys(
      this,
      this.target.owners.map((_, hashSlot) => this.nameOf(hashSlot)),
    );
  }
}

export function ledgerNameOf({ ledgerOwner, sharding }: TargetClient, hashSlot: number): Buffer {
  return ledgerSetName(sharding, ledgerOwner, hashSlot);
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
