/** Asks the server that keeps a slot whether it has the keys that another server is about to lose. */
import { describeSlots } from '../../model/change.js';
import { refused } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { counted, sum } from '../../model/quantities.js';
import { formatSlots, SLOT_COUNT, slotOfKey } from '../../model/slots.js';
import { asNumber } from '../../remote/redis.js';
import type { RedisConnection } from '../../remote/redis.js';
import { scanSlots } from '../slot-scan.js';

/**
 * Whether a key that the keeper lacks can be taken to have been deleted by a client.
 * - `proven`: its data has an unbroken history since it held them all.
 * - `evicting`: it is a cache that has dropped keys, as the operator has allowed.
 * - `likely`: nothing speaks against that, and nothing proves it.
 * - `doubted`: it may have lost keys, or have older values. Only a key that it has with the same value may go.
 */
export type Trust =
  { readonly level: 'proven' | 'evicting' | 'likely' } | { readonly level: 'doubted'; readonly reason: string };

/** The master that serves some of the slots of a purge. */
export interface Keeper {
  /** A connection of the caller's own. */
  readonly server: RedisConnection;
  readonly slots: readonly number[];
  /** Asks the live servers each time. */
  trust(): Promise<Trust>;
  /** Those of the keys whose value here is not the one on the server that loses them. */
  differing(database: number, keys: readonly Buffer[]): Promise<Buffer[]>;
}

/** Clients do not delete this many keys, in slots that lie side by side, and leave not one. */
const VANISHED_KEYS = 32;
/** The same, where that is all that the slots held in a database. */
const VANISHED_DATABASE_KEYS = 8;
const KEYS_IN_PART = 32;

/** Parts the keys by whether the keeper has them. Usually it has all, which one call shows. */
export async function lookUp(
  keeper: RedisConnection,
  database: number,
  keys: readonly Buffer[],
): Promise<{ present: readonly Buffer[]; absent: readonly Buffer[] }> {
  const found = asNumber(await keeper.callIn(database, ['EXISTS', ...keys]));
  if (found === keys.length) return { present: keys, absent: [] };
  if (found === 0) return { present: [], absent: keys };
  if (keys.length > 2 * KEYS_IN_PART) {
    // Few are absent as a rule, so most parts need no call for each key.
    const parts = Array.from({ length: Math.ceil(keys.length / KEYS_IN_PART) }, (_, index) =>
      lookUp(keeper, database, keys.slice(index * KEYS_IN_PART, (index + 1) * KEYS_IN_PART)),
    );
    const each = await Promise.all(parts);
    return { present: each.flatMap(({ present }) => present), absent: each.flatMap(({ absent }) => absent) };
  }
  const replies = await Promise.all(keys.map((key) => keeper.callIn(database, ['EXISTS', key])));
  const has = (_: Buffer, index: number): boolean => asNumber(replies[index]) === 1;
  return { present: keys.filter(has), absent: keys.filter((key, index) => !has(key, index)) };
}

/** How many of the losing server's keys the keeper has and lacks, by database and slot. */
export class Findings {
  private readonly byDatabase = new Map<number, { present: Uint32Array; absent: Uint32Array }>();
  present = 0;
  absent = 0;

  add(kind: 'present' | 'absent', database: number, keys: readonly Buffer[]): void {
    const counts = this.byDatabase.get(database) ?? {
      present: new Uint32Array(SLOT_COUNT),
      absent: new Uint32Array(SLOT_COUNT),
    };
    this.byDatabase.set(database, counts);
    for (const key of keys) {
      const slot = slotOfKey(key);
      counts[kind][slot] = (counts[kind][slot] ?? 0) + 1;
    }
    this[kind] += keys.length;
  }

  get slotsWithAbsentKeys(): number[] {
    const all = [...this.byDatabase.values()];
    return [...Array(SLOT_COUNT).keys()].filter((slot) => all.some(({ absent }) => absent[slot] !== 0));
  }

  /** Whether the keeper lacks too large a share for clients to have deleted it, where nothing proves that they did. */
  get mostlyAbsent(): boolean {
    return this.absent > 0 && (this.present === 0 || this.absent >= Math.max(VANISHED_DATABASE_KEYS, this.present));
  }

  /** Whether slots that held many keys now hold none at all on the keeper. */
  async anyVanished({ server, slots }: Keeper, signal: AbortSignal): Promise<boolean> {
    for (const [database, { present, absent }] of this.byDatabase) {
      const emptied = new Set(slots.filter((slot) => present[slot] === 0));
      const isSuspect = (): boolean => {
        let run = 0;
        const runs = slots.map((slot) => (run = emptied.has(slot) ? run + (absent[slot] ?? 0) : 0));
        const everything = emptied.size === slots.length && sum(absent) >= VANISHED_DATABASE_KEYS;
        return everything || runs.some((keys) => keys >= VANISHED_KEYS);
      };
      if (!isSuspect()) continue;
      // A queue's keys are all replaced by others, in other slots, so the keeper's own keys are looked at too.
      await server.select(database);
      for await (const keys of scanSlots(server, [...emptied], signal)) {
        for (const key of keys) emptied.delete(slotOfKey(key));
        if (!isSuspect()) break;
      }
      if (isSuspect()) return true;
    }
    return false;
  }
}

export function lastCopies(loser: string, keeper: Keeper, findings: Findings, trust: Trust): CodisError {
  const slots = findings.slotsWithAbsentKeys;
  const cause = trust.level === 'doubted' ? trust.reason : `${keeper.server.address} seems to have lost keys`;
  const holding = `${loser} holds ${counted(findings.absent, 'key')} of ${describeSlots(slots)}`;
  const strays = `codis-admin key strays --slots ${formatSlots(keeper.slots)}`;
  return refused('last-copy', `${cause}, and ${holding} that it lacks or has with another value, so those are kept`, {
    hint:
      `to see them: ${strays}; to give it those that it lacks: ${strays} --return; ` +
      `to delete them for good, which loses their data: ${strays} --drop`,
  });
}
