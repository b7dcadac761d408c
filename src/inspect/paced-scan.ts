/** Measures keys gently: on a replica where there is one, a small page at a time, and at a set rate. */
import { setMaxListeners } from 'node:events';
import type { Context } from '../clients/context.js';
import { measureKeys } from '../clients/key-size.js';
import type { KeySize } from '../clients/key-size.js';
import type { Server } from '../clients/remotes.js';
import { matchAddress } from '../clients/resolve.js';
import { scanEachSlot, scanKeys } from '../clients/scan.js';
import type { Cluster } from '../edit/cluster.js';
import type { SurveyedServer } from '../model/inspection.js';
import { isOwnKey } from '../model/own-keys.js';
import { counted } from '../model/quantities.js';
import { slotOfKey } from '../model/slots.js';
import { pause, throwIfStopped } from '../model/stop.js';
import { requireMaster } from '../model/topology.js';
import { readLiveTopology, requireHoldings, survey } from './survey.js';
import type { GroupSlots, Scope, Survey } from './survey.js';

export interface ScanRequest extends Scope {
  /** Keys a second on each server. */
  readonly rate: number;
  /** Leave the replicas alone. */
  readonly masters?: boolean;
  /** A pattern as SCAN takes it. */
  readonly match?: string;
}

export interface Source extends GroupSlots {
  readonly address: string;
  readonly server: Server;
  readonly replica: boolean;
}

export interface MeasuredPage {
  /** Only the keys that clients can see. */
  readonly sizes: readonly KeySize[];
  /** All that the server listed. */
  readonly listed: number;
}

const LARGEST_PAGE = 100;

export async function chooseSources(cluster: Cluster, request: ScanRequest): Promise<Survey<Source>> {
  const topology = await readLiveTopology(cluster);
  const groups = requireHoldings(topology, request).map((holding) => ({
    ...holding,
    address: requireMaster(topology, holding.group.id),
  }));
  // Every scan listens for the signal while it pauses.
  setMaxListeners(0, cluster.signal);
  return survey(cluster, groups, async (holding): Promise<Source> => {
    const replica = request.masters ? undefined : await findHealthyReplica(cluster, holding, holding.address);
    const server = replica ?? (await cluster.remotes.inspect(holding.address));
    return { ...holding, address: server.address, server, replica: replica !== undefined };
  });
}

export function describeSources(sources: readonly Source[]): string {
  const replicas = sources.filter(({ replica }) => replica).length;
  return Object.entries({ replica: replicas, master: sources.length - replicas })
    .flatMap(([role, count]) => (count > 0 ? counted(count, role) : []))
    .join(' and ');
}

export function surveyed({ address, group, replica }: Source): SurveyedServer {
  return { address, group: group.id, role: replica ? 'replica' : 'master' };
}

export async function* measureSource(
  { remotes, signal }: Context,
  { address, server, slots }: Source,
  database: number,
  { rate, match, slots: named }: ScanRequest,
): AsyncGenerator<MeasuredPage> {
  const count = Math.min(LARGEST_PAGE, Math.ceil(rate / 10));
  const bySlot = named !== undefined && match === undefined && server.flavour === 'codis';
  const connection = await remotes.connect(address);
  try {
    await connection.select(database);
    let due = performance.now();
    for await (const page of bySlot ? scanEachSlot(connection, slots, count) : scanKeys(connection, count, match)) {
      throwIfStopped(signal);
      const wanted = page.filter((key) => slots.has(slotOfKey(key)) && !isOwnKey(key));
      const sizes = await measureKeys(connection, wanted);
      yield { sizes: sizes.filter(({ type }) => type !== 'none'), listed: page.length };
      // The server also walks the keys that do not match. Time lost to a slow server is not made up for with a burst.
      due = Math.max(due + ((match === undefined ? page.length : count) * 1000) / rate, performance.now());
      if (due - performance.now() >= 1) await pause(due - performance.now(), signal);
    }
  } finally {
    connection.close();
  }
}

/** One that is linked to this group's master: any other has stale keys, or someone else's. */
async function findHealthyReplica(
  { remotes }: Context,
  { group }: GroupSlots,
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
