/** Finds the largest keys by a paced scan. Memory follows the number of keys asked for, not the data. */
import type { KeySize } from '../clients/key-size.js';
import { keyFields } from '../model/keys.js';
import { counted, formatDuration, sum } from '../model/quantities.js';
import type { BigKey, BigKeyReport } from '../model/reports.js';
import { slotOfKey } from '../model/slots.js';
import type { Cluster } from '../product/cluster.js';
import { chooseScanServers, describeScanServers, scanAndMeasure, toSurveyedServer } from './paced-scan.js';
import type { ScanRequest, ScanServer } from './paced-scan.js';
import { survey } from './survey.js';

interface BigKeyRequest extends ScanRequest {
  /** Keys to keep of each type. */
  readonly top: number;
  readonly type?: string;
  /** Only keys that never expire. */
  readonly withoutTtl?: boolean;
}

interface TypeTally {
  keys: number;
  bytes: number;
  /** Largest first. */
  readonly largest: BigKey[];
}

export async function findBigKeys(cluster: Cluster, request: BigKeyRequest): Promise<BigKeyReport> {
  const chosen = await chooseScanServers(cluster, request);
  cluster.report.note(describeScan(chosen.answers, request));
  const isWanted = ({ type, ttlMs }: KeySize): boolean =>
    (request.type ?? type) === type && (!request.withoutTtl || ttlMs === null);
  const tallies = new Map<string, TypeTally>();
  const scanned = await survey(cluster, chosen.answers, async (scanServer) => {
    for (const database of scanServer.server.keyspace.keys()) {
      for await (const { sizes } of scanAndMeasure(cluster, scanServer, database, request)) {
        for (const size of sizes.filter(isWanted)) {
          const tally = tallies.get(size.type) ?? { keys: 0, bytes: 0, largest: [] };
          tallies.set(size.type, tally);
          record(tally, size, { database, group: scanServer.group.id }, request.top);
        }
      }
    }
    return toSurveyedServer(scanServer);
  });
  return {
    keys: [...tallies.values()].flatMap(({ largest }) => largest).sort(largestFirst),
    types: [...tallies].map(([type, { keys, bytes }]) => ({ type, keys, bytes })).sort(largestFirst),
    servers: scanned.answers,
    unanswered: [...chosen.unanswered, ...scanned.unanswered],
  };
}

function describeScan(scanServers: readonly ScanServer[], { rate, slots }: BigKeyRequest): string {
  const seconds = Math.ceil(Math.max(...scanServers.map(({ server }) => sum(server.keyspace.values()))) / rate);
  const time = slots === undefined && seconds > 1 ? `: ${formatDuration(seconds * 1000)} or more` : '';
  return `Scanning ${describeScanServers(scanServers)}, at up to ${counted(rate, 'key')}/s each${time}.`;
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
