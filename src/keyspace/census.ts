/** How many keys, and how much memory, each slot has on one server. */
import pLimit from 'p-limit';
import type { Context } from '../clients/context.js';
import { measureKeys } from '../clients/key-size.js';
import type { RedisConnection } from '../clients/redis.js';
import { readSlotCounts, scanKeys, scanSlot } from '../clients/scan.js';
import { isOwnKey } from '../model/own-keys.js';
import { sum } from '../model/quantities.js';
import { ALL_SLOTS, SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { allEnded, throwIfStopped } from '../model/stop.js';
import { SlotScales } from './slot-scales.js';
import type { MeasuredKey } from './slot-scales.js';

/** Each array has one figure for each of the 1024 slots. */
export interface Census {
  readonly keys: readonly number[];
  readonly keysByDatabase: ReadonlyMap<number, readonly number[]>;
  /** All 0 unless asked for. */
  readonly bytes: readonly number[];
  /** How many keys `bytes` rests on, and the largest of them. */
  readonly measured: number;
  readonly biggest: readonly MeasuredKey[];
  /** This tool's own keys on a stock server, which no figure takes in. */
  readonly ownKeys: readonly Buffer[];
}

export interface CensusOptions {
  readonly bytes?: boolean;
  /** Measure only these. Keys are counted in all. */
  readonly slots?: readonly number[];
  /** How many keys to measure one by one. Past that, each slot is judged by a sample. */
  readonly budget?: number;
}

type Measure = (keys: readonly Buffer[]) => Promise<void>;

const USUAL_BUDGET = 20_000;
const SLOT_PAGE_KEYS = 100;
const MOST_OWN_KEYS = 3;
/** Hides the distance to a server, which still gets only a few milliseconds of work at a time. */
const SLOTS_AT_ONCE = 8;

/** A codis-server keeps these counts; any other server is scanned in full. */
export async function takeCensus(context: Context, address: string, options: CensusOptions = {}): Promise<Census> {
  const { remotes, signal } = context;
  const server = await remotes.inspect(address);
  const scales = new SlotScales(options.bytes ? (options.slots ?? ALL_SLOTS) : [], options.budget ?? USUAL_BUDGET);
  const keysByDatabase = new Map<number, number[]>();
  const ownKeys: Buffer[] = [];
  await remotes.withConnection(address, async (connection) => {
    for (const database of server.keyspace.keys()) {
      await connection.select(database);
      const measure: Measure = async (keys) => {
        throwIfStopped(signal);
        if (options.bytes) scales.add(database, await measureKeys(connection, scales.choose(database, keys)));
      };
      const counts =
        server.flavour === 'codis'
          ? countBySlotCommands(connection, measure, (slot) => scales.appetite(database, slot))
          : countByScan(connection, measure, ownKeys);
      keysByDatabase.set(database, await counts);
    }
  });
  const overDatabases = (figure: (database: number, slot: number, keys: number) => number): number[] =>
    ALL_SLOTS.map((slot) =>
      sum([...keysByDatabase].map(([database, keys]) => figure(database, slot, keys[slot] ?? 0))),
    );
  return {
    keys: overDatabases((_database, _slot, keys) => keys),
    keysByDatabase,
    bytes: overDatabases((database, slot, keys) => scales.bytesOf(database, slot, keys)),
    measured: scales.measured,
    biggest: scales.biggest,
    ownKeys,
  };
}

export function totalOver(figures: readonly number[], slots: readonly number[]): number {
  return sum(slots.map((slot) => figures[slot] ?? 0));
}

async function countBySlotCommands(
  connection: RedisConnection,
  measure: Measure,
  appetite: (slot: number) => number,
): Promise<number[]> {
  const counts = await readSlotCounts(connection);
  // The counts take in our own keys, which matters where they would make an empty slot seem to have keys.
  const sparse = [...counts].filter(([, keys]) => keys <= MOST_OWN_KEYS);
  const recount = async ([slot]: readonly [number, number]): Promise<void> => {
    const names = new Set<string>();
    for await (const page of scanSlot(connection, slot, SLOT_PAGE_KEYS)) {
      for (const key of page) if (!isOwnKey(key)) names.add(key.toString('latin1'));
    }
    counts.set(slot, names.size);
  };
  await Promise.all(sparse.map(recount));
  const measureSlot = async (slot: number): Promise<void> => {
    for await (const page of scanSlot(connection, slot, Math.min(SLOT_PAGE_KEYS, appetite(slot)))) {
      await measure(page.filter((key) => !isOwnKey(key)));
      if (appetite(slot) <= 0) return;
    }
  };
  const inTurn = pLimit(SLOTS_AT_ONCE);
  await allEnded([...counts.keys()].filter((slot) => appetite(slot) > 0).map((slot) => inTurn(measureSlot, slot)));
  return ALL_SLOTS.map((slot) => counts.get(slot) ?? 0);
}

async function countByScan(connection: RedisConnection, measure: Measure, ownKeys: Buffer[]): Promise<number[]> {
  const counts = new Array<number>(SLOT_COUNT).fill(0);
  for await (const page of scanKeys(connection)) {
    const keys = page.filter((key) => !isOwnKey(key));
    if (keys.length < page.length) ownKeys.push(...page.filter(isOwnKey).map((key) => Buffer.from(key)));
    for (const slot of keys.map(slotOfKey)) counts[slot] = (counts[slot] ?? 0) + 1;
    await measure(keys);
  }
  return counts;
}
