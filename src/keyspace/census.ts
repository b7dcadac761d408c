/** How many keys, and how much memory, each slot has on one server. */
import pLimit from 'p-limit';
import type { Context } from '../clients/context.js';
import { measureKeys } from '../clients/key-size.js';
import type { KeySize } from '../clients/key-size.js';
import type { RedisConnection } from '../clients/redis.js';
import { readSlotCounts, scanKeys, scanSlotsInTurn } from '../clients/scan.js';
import { isOwnKey } from '../model/keys.js';
import type { StoredKey } from '../model/observation.js';
import { sum } from '../model/quantities.js';
import { ALL_SLOTS, SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { allEnded, throwIfStopped } from '../model/stop.js';

/** Each array has one figure for each of the 1024 slots. */
export interface Census {
  readonly keys: readonly number[];
  readonly keysByDatabase: ReadonlyMap<number, readonly number[]>;
  /** All 0 unless asked for. */
  readonly bytes: readonly number[];
  /** How many keys were measured for `bytes`, and the largest of them. */
  readonly measured: number;
  readonly biggest: readonly MeasuredKey[];
  /** This tool's own keys on a stock server, which no figure includes. */
  readonly ownKeys: readonly Buffer[];
}

export interface CensusOptions {
  readonly bytes?: boolean;
  /** The slots whose bytes are measured. Keys are counted in every slot. */
  readonly slots?: readonly number[];
  /** How many keys to measure one by one. Past that, each slot is estimated from a sample. */
  readonly budget?: number;
  /** Keys of this tool that the caller has found. A codis-server counts them, and only a few are noticed unaided. */
  readonly known?: readonly StoredKey[];
}

type Measure = (keys: readonly Buffer[]) => Promise<void>;

const DEFAULT_BUDGET = 20_000;
const SLOT_PAGE_KEYS = 100;
const MAX_OWN_KEYS = 3;
/** Hides the network latency. The server still gets only a few milliseconds of work at a time. */
const SLOTS_AT_ONCE = 8;

/** A codis-server keeps these counts; any other server is scanned in full. */
export async function takeCensus(context: Context, address: string, options: CensusOptions = {}): Promise<Census> {
  const { remotes, signal } = context;
  const server = await remotes.inspect(address);
  const estimator = new SlotMemoryEstimator(
    options.bytes ? (options.slots ?? ALL_SLOTS) : [],
    options.budget ?? DEFAULT_BUDGET,
  );
  const keysByDatabase = new Map<number, number[]>();
  const ownKeys: Buffer[] = [];
  await remotes.withConnection(address, async (connection) => {
    for (const database of server.keyspace.keys()) {
      await connection.select(database);
      const measure: Measure = async (keys) => {
        throwIfStopped(signal);
        if (options.bytes) estimator.add(database, await measureKeys(connection, estimator.choose(database, keys)));
      };
      const counts =
        server.flavour === 'codis'
          ? countBySlotCommands(
              connection,
              database,
              measure,
              (slot) => estimator.keysWanted(database, slot),
              options.known,
            )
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
    bytes: overDatabases((database, slot, keys) => estimator.bytesOf(database, slot, keys)),
    measured: estimator.measured,
    biggest: estimator.biggest,
    ownKeys,
  };
}

export function totalOver(figures: readonly number[], slots: readonly number[]): number {
  return sum(slots.map((slot) => figures[slot] ?? 0));
}

async function countBySlotCommands(
  connection: RedisConnection,
  database: number,
  measure: Measure,
  keysWanted: (slot: number) => number,
  known: readonly StoredKey[] = [],
): Promise<number[]> {
  const counts = await readSlotCounts(connection, { database });
  const scanSlot = (slot: number, count: number): AsyncGenerator<Buffer[]> =>
    scanSlotsInTurn(connection, [{ slot, database, keys: counts.get(slot) ?? 0 }], count);
  // The counts include our own keys, which matters where they would make an empty slot seem to have keys.
  const own = known.filter((each) => each.database === database).map(({ key }) => slotOfKey(key));
  const sparse = [...counts].filter(
    ([slot, keys]) => keys <= MAX_OWN_KEYS + own.filter((each) => each === slot).length,
  );
  const recount = async ([slot]: readonly [number, number]): Promise<void> => {
    const names = new Set<string>();
    for await (const page of scanSlot(slot, SLOT_PAGE_KEYS)) {
      for (const key of page) if (!isOwnKey(key)) names.add(key.toString('latin1'));
    }
    counts.set(slot, names.size);
  };
  await Promise.all(sparse.map(recount));
  const measureSlot = async (slot: number): Promise<void> => {
    for await (const page of scanSlot(slot, Math.min(SLOT_PAGE_KEYS, keysWanted(slot)))) {
      await measure(page.filter((key) => !isOwnKey(key)));
      if (keysWanted(slot) <= 0) return;
    }
  };
  const inTurn = pLimit(SLOTS_AT_ONCE);
  await allEnded([...counts.keys()].filter((slot) => keysWanted(slot) > 0).map((slot) => inTurn(measureSlot, slot)));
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

export interface MeasuredKey extends KeySize {
  readonly database: number;
}

interface Sample {
  chosen: number;
  measured: number;
  bytes: number;
  largest: number;
}

/** Each slot of each database gets this many keys measured, even when the budget is spent. */
const MIN_SAMPLE = 32;
const BIGGEST_KEPT = 5;

/** Estimates the memory of each slot from a sample of its keys. */
export class SlotMemoryEstimator {
  /** Largest first. */
  readonly biggest: MeasuredKey[] = [];
  private readonly samples = new Map<number, Sample[]>();
  private readonly wanted: ReadonlySet<number>;

  /** Every key of the slots is measured until the budget of keys is spent. */
  constructor(
    slots: readonly number[],
    private budget: number,
  ) {
    this.wanted = new Set(slots);
  }

  get measured(): number {
    return sum([...this.samples.values()].flat().map(({ measured }) => measured));
  }

  /** How many more keys of the slot should be measured. */
  keysWanted(database: number, slot: number): number {
    return this.wanted.has(slot) ? Math.max(this.budget, MIN_SAMPLE - this.sampleOf(database, slot).chosen) : 0;
  }

  /** Picks the keys that are to be measured. */
  choose(database: number, keys: readonly Buffer[]): Buffer[] {
    return keys.filter((key) => {
      const slot = slotOfKey(key);
      if (this.keysWanted(database, slot) <= 0) return false;
      this.sampleOf(database, slot).chosen++;
      this.budget--;
      return true;
    });
  }

  add(database: number, sizes: readonly KeySize[]): void {
    for (const size of sizes) {
      const sample = this.sampleOf(database, slotOfKey(size.key));
      sample.measured++;
      sample.bytes += size.bytes;
      sample.largest = Math.max(sample.largest, size.bytes);
      if (size.bytes <= (this.biggest[BIGGEST_KEPT - 1]?.bytes ?? 0)) continue;
      if (this.biggest.some((known) => known.database === database && known.key.equals(size.key))) continue;
      this.biggest.push({ ...size, key: Buffer.from(size.key), database });
      this.biggest.sort((a, b) => b.bytes - a.bytes).splice(BIGGEST_KEPT);
    }
  }

  /** A sample's largest key stands only for itself: one huge key would otherwise count for every key like it. */
  bytesOf(database: number, slot: number, keys: number): number {
    const { measured, bytes, largest } = this.sampleOf(database, slot);
    const usual = measured > 1 ? (bytes - largest) / (measured - 1) : bytes;
    return Math.round(bytes + Math.max(0, keys - measured) * usual);
  }

  private sampleOf(database: number, slot: number): Sample {
    const samples =
      this.samples.get(database) ?? ALL_SLOTS.map(() => ({ chosen: 0, measured: 0, bytes: 0, largest: 0 }));
    this.samples.set(database, samples);
    return samples[slot] as Sample;
  }
}
