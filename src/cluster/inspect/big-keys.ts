/** Finds the largest keys by a paced scan. Memory follows the number of keys asked for, not the data. */
import { setMaxListeners } from 'node:events';
import type { Context } from '../../live/context.js';
import type { BigKey, BigKeyReport } from '../../model/inspection.js';
import { keyFields } from '../../model/key-name.js';
import { counted, formatDuration, sum } from '../../model/quantities.js';
import { slotOfKey } from '../../model/slots.js';
import { pause, throwIfStopped } from '../../model/stop.js';
import { requireMaster } from '../../model/topology.js';
import { measureKeys } from '../../remote/key-size.js';
import type { KeySize } from '../../remote/key-size.js';
import type { RedisConnection } from '../../remote/redis.js';
import type { Server } from '../../remote/remotes.js';
import { matchAddress } from '../../remote/resolve.js';
import { readSlotCounts, scanKeys, scanSlot } from '../../remote/scan.js';
import type { Cluster } from '../cluster.js';
import { readLiveTopology, requireHoldings, survey } from './survey.js';
import type { Holding, Scope } from './survey.js';

export interface BigKeyRequest extends Scope {
  /** Keys to keep of each type. */
  readonly top: number;
  readonly type?: string;
  /** Keys a second on each server. */
  readonly rate: number;
  /** Leave the replicas alone. */
  readonly masters?: boolean;
}

interface Source extends Holding {
  readonly address: string;
  readonly server: Server;
  readonly replica: boolean;
}

interface TypeTally {
  keys: number;
  bytes: number;
  /** Largest first. */
  readonly largest: BigKey[];
}

/** A page is measured by one script, during which the server answers nobody else. */
const LARGEST_PAGE = 100;

export async function findBigKeys(cluster: Cluster, request: BigKeyRequest): Promise<BigKeyReport> {
  const topology = await readLiveTopology(cluster);
  const groups = requireHoldings(topology, request).map((holding) => ({
    ...holding,
    address: requireMaster(topology, holding.group.id),
  }));
  const chosen = await survey(cluster, groups, async (holding): Promise<Source> => {
    const replica = request.masters ? undefined : await findHealthyReplica(cluster, holding, holding.address);
    const server = replica ?? (await cluster.remotes.inspect(holding.address));
    return { ...holding, address: server.address, server, replica: replica !== undefined };
  });
  cluster.report.note(describeScan(chosen.answers, request));
  // Every scan listens for the signal while it pauses.
  setMaxListeners(0, cluster.signal);
  const tallies = new Map<string, TypeTally>();
  const scanned = await survey(cluster, chosen.answers, async (source) => {
    await scanServer(cluster, source, request, (size, database) => {
      if (size.type === 'none' || (request.type ?? size.type) !== size.type) return;
      const tally = tallies.get(size.type) ?? { keys: 0, bytes: 0, largest: [] };
      tallies.set(size.type, tally);
      record(tally, size, { database, group: source.group.id }, request.top);
    });
    return { address: source.address, group: source.group.id, role: source.replica ? 'replica' : 'master' } as const;
  });
  return {
    keys: [...tallies.values()].flatMap(({ largest }) => largest).sort(largestFirst),
    types: [...tallies].map(([type, { keys, bytes }]) => ({ type, keys, bytes })).sort(largestFirst),
    servers: scanned.answers,
    unanswered: [...chosen.unanswered, ...scanned.unanswered],
  };
}

/** One that is linked to this group's master: any other has stale keys, or someone else's. */
async function findHealthyReplica(
  { remotes }: Context,
  { group }: Holding,
  master: string,
): Promise<Server | undefined> {
  const replicas = await Promise.all(
    group.servers.slice(1).map(async ({ server: address }) => {
      const server = await remotes.inspect(address).catch(() => undefined);
      if (server?.masterAddress === undefined || server.fields.get('master_link_status') !== 'up') return undefined;
      return (await matchAddress(server.masterAddress, [master], remotes.timeoutMs)) ? server : undefined;
    }),
  );
  return replicas.find((replica) => replica !== undefined);
}

function describeScan(sources: readonly Source[], { rate, slots }: BigKeyRequest): string {
  const keys = sources.map(({ server }) => sum(server.keyspace.values()));
  const replicas = sources.filter(({ replica }) => replica).length;
  const servers = Object.entries({ replica: replicas, master: sources.length - replicas })
    .flatMap(([role, count]) => (count > 0 ? counted(count, role) : []))
    .join(' and ');
  const seconds = Math.ceil(Math.max(...keys) / rate);
  const time = slots === undefined && seconds > 1 ? `: ${formatDuration(seconds * 1000)} or more` : '';
  return `Scanning ${servers}, at up to ${counted(rate, 'key')}/s each${time}.`;
}

async function scanServer(
  { remotes, signal }: Context,
  { address, server, slots }: Source,
  request: BigKeyRequest,
  found: (size: KeySize, database: number) => void,
): Promise<void> {
  const count = Math.min(LARGEST_PAGE, Math.ceil(request.rate / 10));
  const bySlot = request.slots !== undefined && server.flavour === 'codis';
  await remotes.withConnection(address, async (connection) => {
    let due = performance.now();
    for (const database of server.keyspace.keys()) {
      await connection.select(database);
      for await (const page of bySlot ? scanSlots(connection, slots, count) : scanKeys(connection, count)) {
        throwIfStopped(signal);
        const wanted = page.filter((key) => slots.has(slotOfKey(key)));
        for (const size of await measureKeys(connection, wanted)) found(size, database);
        // Time lost to a slow server is not made up for with a burst.
        due = Math.max(due + (page.length * 1000) / request.rate, performance.now());
        if (due - performance.now() >= 1) await pause(due - performance.now(), signal);
      }
    }
  });
}

async function* scanSlots(
  connection: RedisConnection,
  slots: ReadonlySet<number>,
  count: number,
): AsyncGenerator<Buffer[]> {
  for (const slot of (await readSlotCounts(connection)).keys()) {
    if (slots.has(slot)) yield* scanSlot(connection, slot, count);
  }
}

function record(tally: TypeTally, size: KeySize, place: Pick<BigKey, 'database' | 'group'>, top: number): void {
  const { largest } = tally;
  const { key, ...measures } = size;
  tally.keys++;
  tally.bytes += size.bytes;
  if (size.bytes <= (largest[top - 1]?.bytes ?? -1)) return;
  const entry = { ...keyFields(key), ...measures, ...place, slot: slotOfKey(key) };
  // A scan can give a key twice, and a moving key can be met on both servers.
  if (largest.some(({ keyHex, database }) => keyHex === entry.keyHex && database === entry.database)) return;
  largest.push(entry);
  largest.sort(largestFirst).splice(top);
}

function largestFirst(a: { readonly bytes: number }, b: { readonly bytes: number }): number {
  return b.bytes - a.bytes;
}
