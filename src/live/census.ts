/** How many keys, and how much memory, each slot has on one server. */
import { sum } from '../model/quantities.js';
import { ALL_SLOTS, SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { throwIfStopped } from '../model/stop.js';
import { measureKeys } from '../remote/key-size.js';
import type { RedisConnection } from '../remote/redis.js';
import { readSlotCounts, sampleSlot, scanKeys } from '../remote/scan.js';
import type { Context } from './context.js';

/** Each array has one figure for each of the 1024 slots. */
export interface Census {
  readonly keys: readonly number[];
  readonly keysByDatabase: ReadonlyMap<number, readonly number[]>;
  /** All 0 unless asked for. */
  readonly bytes: readonly number[];
}

/** Bounds the cost of an estimate: at most this many keys are measured in each slot of each database. */
const SAMPLES_PER_SLOT = 32;

interface DatabaseCensus {
  readonly keys: number[];
  readonly samples: Buffer[][];
}

/** A codis-server keeps these counts; any other server is scanned in full. */
export async function takeCensus(
  context: Context,
  address: string,
  options: { bytes?: boolean } = {},
): Promise<Census> {
  const server = await context.remotes.inspect(address);
  const samplesPerSlot = options.bytes ? SAMPLES_PER_SLOT : 0;
  const keysByDatabase = new Map<number, number[]>();
  const bytes = zeroes();
  await context.remotes.withConnection(address, async (connection) => {
    for (const database of server.keyspace.keys()) {
      await connection.select(database);
      const count = server.flavour === 'codis' ? countBySlotCommands : countByScan;
      const { keys, samples } = await count(connection, samplesPerSlot, context.signal);
      keysByDatabase.set(database, keys);
      for (const [slot, sample] of samples.entries()) {
        throwIfStopped(context.signal);
        const sampled = sum((await measureKeys(connection, sample)).map((size) => size.bytes));
        bytes[slot] = (bytes[slot] ?? 0) + Math.round((sampled / Math.max(1, sample.length)) * (keys[slot] ?? 0));
      }
    }
  });
  const keys = ALL_SLOTS.map((slot) => sum([...keysByDatabase.values()].map((counts) => counts[slot] ?? 0)));
  return { keys, keysByDatabase, bytes };
}

export function totalOver(figures: readonly number[], slots: readonly number[]): number {
  return sum(slots.map((slot) => figures[slot] ?? 0));
}

async function countBySlotCommands(connection: RedisConnection, samplesPerSlot: number): Promise<DatabaseCensus> {
  const counts = await readSlotCounts(connection);
  const samples: Buffer[][] = [];
  for (const slot of ALL_SLOTS) {
    samples.push(samplesPerSlot > 0 && counts.has(slot) ? await sampleSlot(connection, slot, samplesPerSlot) : []);
  }
  return { keys: ALL_SLOTS.map((slot) => counts.get(slot) ?? 0), samples };
}

async function countByScan(
  connection: RedisConnection,
  samplesPerSlot: number,
  signal: AbortSignal,
): Promise<DatabaseCensus> {
  const keys = zeroes();
  const samples = ALL_SLOTS.map((): Buffer[] => []);
  for await (const page of scanKeys(connection)) {
    throwIfStopped(signal);
    for (const key of page) {
      const slot = slotOfKey(key);
      const seen = keys[slot] ?? 0;
      keys[slot] = seen + 1;
      // A copy, since the key is a view that would keep its whole page alive.
      if (seen < samplesPerSlot) samples[slot]?.push(Buffer.from(key));
    }
  }
  return { keys, samples };
}

function zeroes(): number[] {
  return new Array<number>(SLOT_COUNT).fill(0);
}
