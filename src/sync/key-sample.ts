/** A sample of the keys that a copy takes, with the memory that they will need on the target. */
import { measureKeys } from '../clients/key-size.js';
import type { KeySize } from '../clients/key-size.js';
import { isReplyError } from '../clients/redis.js';
import { asNumber } from '../clients/resp.js';
import { scanDatabase } from '../clients/scan.js';
import type { ServerInfo } from '../clients/server-info.js';
import { sum } from '../model/quantities.js';
import { allEnded } from '../model/stop.js';
import type { SourceGroup } from '../product/sources.js';
import { PROBE_LIFETIME_MS, withProbeKeys } from '../target/probe-keys.js';
import { usableMemory } from '../target/room.js';
import type { Sides } from './sides.js';

export interface SampledKey extends KeySize {
  readonly source: SourceGroup;
  readonly database: number;
  /** How many keys it stands for. */
  readonly weight: number;
}

export interface KeySample {
  readonly keys: readonly SampledKey[];
  /** Memory of the sources that the sample does not explain: that of large keys, too few to be drawn. */
  readonly missedBytes: number;
}

const SAMPLE_KEYS = { ofAll: 10_000, ofOneDatabase: 200 };
/** A key with more than this share of a sample's bytes was drawn by luck, and stands only for itself. */
const OUTLIER_SHARE = 0.02;
/** The memory of an empty server, where INFO does not give it. */
const EMPTY_SERVER_BYTES = 3 * 1024 * 1024;
/** What a server's memory may have beyond its keys' sizes: the allocator's rounding, and the tables of its slots. */
const SLACK = { share: 0.15, bytesPerKey: 60 };

export async function sampleKeys(sides: Sides): Promise<KeySample> {
  const databases = sum(sides.sources.map(({ info }) => info.keyspace.size));
  const size = Math.max(SAMPLE_KEYS.ofOneDatabase, Math.ceil(SAMPLE_KEYS.ofAll / databases));
  const samples = await allEnded(sides.sources.map((source) => sampleGroup(sides, source, size)));
  return { keys: samples.flatMap(({ keys }) => keys), missedBytes: sum(samples.map(({ missedBytes }) => missedBytes)) };
}

/** The databases that stay behind are sampled too, to tell whose the server's memory is. */
async function sampleGroup(sides: Sides, source: SourceGroup, size: number): Promise<KeySample> {
  const all: SampledKey[] = [];
  for (const [database, count] of source.info.keyspace) {
    const connection = sides.connection(source);
    const names: Buffer[] = [];
    let isWhole = true;
    for await (const page of scanDatabase(connection, database, 1)) {
      isWhole = names.push(...page) < size || names.length >= count;
      if (names.length >= size) break;
    }
    const sizes = await measureKeys(connection, names, database);
    const [scale, outlierBytes] = [
      isWhole ? 1 : count / names.length,
      sum(sizes.map(({ bytes }) => bytes)) * OUTLIER_SHARE,
    ];
    for (const each of sizes) all.push({ ...each, source, database, weight: each.bytes > outlierBytes ? 1 : scale });
  }
  const isCopied = ({ key, database, type }: SampledKey): boolean =>
    database === (sides.databases.only ?? database) && type !== 'none' && sides.takes(key);
  const explained = bytesOf(all) * (1 + SLACK.share) + sum(source.info.keyspace.values()) * SLACK.bytesPerKey;
  const partial = all.filter(({ weight }) => weight > 1);
  const share = bytesOf(partial.filter(isCopied)) / Math.max(1, bytesOf(partial));
  return { keys: all.filter(isCopied), missedBytes: Math.max(0, dataBytes(source.info) - explained) * share };
}

export function bytesOf(keys: readonly SampledKey[]): number {
  return sum(keys.map(({ bytes, weight }) => bytes * weight));
}

function dataBytes({ usedMemory, fields }: ServerInfo): number {
  const backlog = fields.get('repl_backlog_active') === '1' ? fields.get('repl_backlog_size') : 0;
  const idle = Number(fields.get('used_memory_startup') ?? EMPTY_SERVER_BYTES);
  const clients = Number(fields.get('mem_clients_normal') ?? 0) + Number(fields.get('mem_clients_slaves') ?? 0);
  return Math.max(0, usedMemory - idle - clients - Number(fields.get('mem_replication_backlog') ?? backlog));
}

const MAX_PROBES = 40;
const MAX_PROBED_BYTES = 256 * 1024;
/** A packed value can take this many times its size on the target, and a probe must not make that evict. */
const PROBE_GROWTH = 40;
/** What MEMORY USAGE leaves out: a key's place in the table of keys, and in that of TTLs. */
const UNCOUNTED_BYTES = { key: 16, ttl: 40 };

/**
 * The two sides may pack values by other limits, or lay them out otherwise. So one key of each type and size is tried on
 * the target, and the others of its kind are scaled by the result. A kind that cannot be tried keeps its size.
 */
export async function asOnTarget(sides: Sides, keys: readonly SampledKey[]): Promise<SampledKey[]> {
  const { target } = sides;
  const byKind = new Map<string, SampledKey[]>();
  for (const each of keys) {
    const kind = [each.type, ...[each.length, each.bytes].map((size) => Math.ceil(Math.log2(size)))].join();
    if (byKind.get(kind)?.push(each) === undefined) byKind.set(kind, [each]);
  }
  const kinds = [...byKind.values()].map((members) => ({ members, bytes: bytesOf(members), ratio: 1 }));
  const masters = await target.masters();
  const maxBytes = Math.min(MAX_PROBED_BYTES, ...masters.map(({ info }) => usableMemory(info) / PROBE_GROWTH));
  if (masters.every(({ traits }) => traits.hasMemoryUsage && traits.hasRestore)) {
    await withProbeKeys(target, 0, async ([probe]) => {
      for (const kind of kinds.sort((a, b) => b.bytes - a.bytes).slice(0, MAX_PROBES)) {
        const example = kind.members[0] as SampledKey;
        if (probe === undefined || example.bytes > maxBytes) continue;
        kind.ratio = ((await measureOnTarget(sides, example, probe)) ?? example.bytes) / example.bytes;
      }
    });
  }
  return kinds.flatMap(({ members, ratio }) =>
    members.map((each) => {
      const uncounted = UNCOUNTED_BYTES.key + (each.ttlMs === null ? 0 : UNCOUNTED_BYTES.ttl);
      return { ...each, bytes: each.bytes * ratio + uncounted };
    }),
  );
}

async function measureOnTarget(sides: Sides, example: SampledKey, probe: Buffer): Promise<number | undefined> {
  const { source, database, key, bytes } = example;
  const { reader } = sides.server(source);
  try {
    await reader.room.refresh();
    if (bytes > reader.room.limit) return undefined;
    const dump = await reader.source.callIn(database, ['DUMP', key]);
    if (!Buffer.isBuffer(dump)) return undefined;
    const [restored, usage] = await sides.target.send(0, [
      ['RESTORE', probe, PROBE_LIFETIME_MS, dump, 'REPLACE'],
      ['MEMORY', 'USAGE', probe],
    ]);
    if (restored instanceof Error || usage instanceof Error || !usage) return undefined;
    return asNumber(usage) - probe.length + key.length;
  } catch (error) {
    if (isReplyError(error)) return undefined;
    throw error;
  }
}
