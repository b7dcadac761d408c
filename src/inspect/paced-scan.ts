/** Measures keys with little load: on a replica where there is one, a small page at a time, and at a set rate. */
import { setMaxListeners } from 'node:events';
import type { Context } from '../clients/context.js';
import { measureKeys } from '../clients/key-size.js';
import type { KeySize } from '../clients/key-size.js';
import type { Server } from '../clients/remotes.js';
import { matchAddress } from '../clients/resolve.js';
import { scanEachSlot, scanKeys } from '../clients/scan.js';
import { isOwnKey } from '../model/keys.js';
import { counted } from '../model/quantities.js';
import type { SurveyedServer } from '../model/reports.js';
import { slotOfKey } from '../model/slots.js';
import { pause, throwIfStopped } from '../model/stop.js';
import { requireMaster } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { readLiveTopology, requireGroupsInScope, survey } from './survey.js';
import type { GroupSlots, Scope, Survey } from './survey.js';

export interface ScanRequest extends Scope {
  /** Keys a second on each server. */
  readonly rate: number;
  /** Scan the masters even where there are replicas. */
  readonly masters?: boolean;
  /** A pattern as SCAN takes it. */
  readonly match?: string;
}

export interface ScanServer extends GroupSlots {
  readonly address: string;
  readonly server: Server;
  readonly replica: boolean;
}

export interface MeasuredPage {
  /** Only the keys that clients can see. */
  readonly sizes: readonly KeySize[];
  /** How many keys the scan returned, before filtering. */
  readonly listed: number;
}

const MAX_PAGE_KEYS = 100;

export async function chooseScanServers(cluster: Cluster, request: ScanRequest): Promise<Survey<ScanServer>> {
  const topology = await readLiveTopology(cluster);
  const groups = requireGroupsInScope(topology, request).map((groupSlots) => ({
    ...groupSlots,
    address: requireMaster(topology, groupSlots.group.id),
  }));
  // Every scan listens for the signal while it pauses.
  setMaxListeners(0, cluster.signal);
  return survey(cluster, groups, async (groupSlots): Promise<ScanServer> => {
    const replica = request.masters ? undefined : await findHealthyReplica(cluster, groupSlots, groupSlots.address);
    const server = replica ?? (await cluster.remotes.inspect(groupSlots.address));
    return { ...groupSlots, address: server.address, server, replica: replica !== undefined };
  });
}

export function describeScanServers(scanServers: readonly ScanServer[]): string {
  const replicas = scanServers.filter(({ replica }) => replica).length;
  return Object.entries({ replica: replicas, master: scanServers.length - replicas })
    .flatMap(([role, count]) => (count > 0 ? counted(count, role) : []))
    .join(' and ');
}

export function toSurveyedServer({ address, group, replica }: ScanServer): SurveyedServer {
  return { address, group: group.id, role: replica ? 'replica' : 'master' };
}

export async function* scanAndMeasure(
  { remotes, signal }: Context,
  { address, server, slots }: ScanServer,
  database: number,
  { rate, match, slots: named }: ScanRequest,
): AsyncGenerator<MeasuredPage> {
  const count = Math.min(MAX_PAGE_KEYS, Math.ceil(rate / 10));
  const bySlot = named !== undefined && match === undefined && server.flavour === 'codis';
  const connection = await remotes.connect(address);
  try {
    await connection.select(database);
    let due = performance.now();
    const pages = bySlot ? scanEachSlot(connection, database, slots, count) : scanKeys(connection, count, match);
    for await (const page of pages) {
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

/** A replica that is linked to this group's master. Any other has stale keys, or another master's. */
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
