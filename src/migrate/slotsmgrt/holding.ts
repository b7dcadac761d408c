/** What a codis-server holds of some slots. */
import type { RedisConnection } from '../../clients/redis.js';
import { readSlotCounts } from '../../clients/scan.js';
import { readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { sum } from '../../model/quantities.js';

export interface SlotInDatabase {
  readonly slot: number;
  readonly database: number;
  readonly keys: number;
}

export interface Holding {
  /** Only those that have keys, by database. */
  readonly slots: readonly SlotInDatabase[];
  /** Every section, read after the counts. */
  readonly info: ServerInfo;
}

const databasesSeen = new WeakMap<RedisConnection, readonly number[]>();

/** One round trip, unless a database has keys for the first time. It changes the selected database. */
export async function readHolding(server: RedisConnection, slots: readonly number[]): Promise<Holding> {
  const count = async (database: number): Promise<SlotInDatabase[]> => {
    if (slots.length === 0) return [];
    const [, counts] = await Promise.all([
      server.select(database),
      readSlotCounts(server, Math.min(...slots), Math.max(...slots)),
    ]);
    return slots.flatMap((slot) => (counts.has(slot) ? { slot, database, keys: counts.get(slot) ?? 0 } : []));
  };
  for (;;) {
    const databases = databasesSeen.get(server) ?? [0];
    const [counts, info] = await Promise.all([Promise.all(databases.map(count)), readInfo(server, 'all')]);
    const unseen = [...info.keyspace.keys()].filter((database) => !databases.includes(database));
    if (unseen.length === 0) return { slots: counts.flat(), info };
    databasesSeen.set(
      server,
      [...databases, ...unseen].sort((a, b) => a - b),
    );
  }
}

export function within({ slots, info }: Holding, some: readonly number[]): Holding {
  const wanted = new Set(some);
  return { slots: slots.filter(({ slot }) => wanted.has(slot)), info };
}

export function keysIn({ slots }: Pick<Holding, 'slots'>): number {
  return sum(slots.map(({ keys }) => keys));
}

export function hasExpiries({ fields }: ServerInfo, database: number): boolean {
  return /\bexpires=[1-9]/.test(fields.get(`db${database}`) ?? '');
}

export function averageKeyBytes({ usedMemory, keyspace }: ServerInfo): number {
  return usedMemory / Math.max(1, sum(keyspace.values()));
}
