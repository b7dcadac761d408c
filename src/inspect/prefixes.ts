/**
 * Estimates keys and memory by prefix. A scan lists keys in the order of their hashes, so its first keys are a fair
 * sample. Each database of each server is sampled and scaled up by itself, and their variances add up.
 *
 * A sample misses a few huge keys, or multiplies them. So such keys count once, and where the estimate falls short of
 * the server's own memory, the scan goes on in search of them.
 */
import type { KeySize } from '../clients/key-size.js';
import type { Server } from '../clients/remotes.js';
import { keyFields } from '../model/keys.js';
import { counted, formatBytes, formatDuration, sum } from '../model/quantities.js';
import type { PrefixReport, PrefixUsage } from '../model/reports.js';
import { SLOT_COUNT } from '../model/slots.js';
import type { Cluster } from '../product/cluster.js';
import { chooseScanServers, describeScanServers, scanAndMeasure, toSurveyedServer } from './paced-scan.js';
import type { MeasuredPage, ScanRequest, ScanServer } from './paced-scan.js';
import { survey } from './survey.js';

interface PrefixRequest extends ScanRequest {
  readonly depth: number;
  readonly separator: string;
  /** Keys to measure, over all servers. */
  readonly sample: number;
  readonly top: number;
}

interface Tally {
  sampled: number;
  keys: number;
  bytes: number;
  persistent: number;
  /** In a sample, the sum of squares; once it is scaled up, the variance. */
  keysSpread: number;
  bytesSpread: number;
  readonly types: Record<string, number>;
}

/** By prefix, as Latin-1. */
type Tallies = Map<string | typeof OTHER_PREFIXES, Tally>;

/** Where every key has a prefix of its own, those past this many are taken together. */
const MAX_PREFIXES = 50_000;
const OTHER_PREFIXES = Symbol('unlisted');
const MAX_PREFIX_BYTES = 200;
/** The z-score of a 95% confidence interval. */
const Z_95 = 1.96;
/** A key is big if, scaled up, it alone would be this share of its server's data. */
const BIG_KEY = { share: 0.02, minBytes: 64 * 1024 };
/** The allocator rounds sizes up, so ordinary keys leave a gap of about a tenth between the sample and the server. */
const TOLERATED_GAP = { share: 0.15, minBytes: 1024 * 1024 };
const MAX_SEARCH_MS = 60_000;

/** The scan of one database, which can be continued. */
interface Sample {
  readonly pages: AsyncGenerator<MeasuredPage>;
  readonly population: number;
  readonly bigFromBytes: number;
  readonly ordinary: Tallies;
  readonly big: Tallies;
  listed: number;
  measured: number;
  isComplete: boolean;
}

export async function findPrefixes(cluster: Cluster, request: PrefixRequest): Promise<PrefixReport> {
  const chosen = await chooseScanServers(cluster, request);
  const population = sum(chosen.answers.flatMap(({ server }) => [...server.keyspace.values()]));
  const sampleSize = counted(Math.min(request.sample, population), 'key');
  const pace = `at up to ${counted(request.rate, 'key')}/s each`;
  cluster.report.note(`Sampling ${sampleSize} on ${describeScanServers(chosen.answers)}, ${pace}.`);
  const totals: Tallies = new Map();
  let [exact, serverBytes] = [true, 0];
  const scanned = await survey(cluster, chosen.answers, async (scanServer) => {
    const samples = await sampleServer(cluster, scanServer, request, request.sample / population);
    for (const sample of samples) scaleInto(totals, sample);
    exact &&= samples.every(({ isComplete }) => isComplete);
    serverBytes += dataBytesOf(scanServer.server);
    return toSurveyedServer(scanServer);
  });
  const all = [...totals].sort(([, a], [, b]) => b.bytes - a.bytes);
  const prefixes = all
    .flatMap(([prefix, tally]) => (prefix === OTHER_PREFIXES ? [] : [[prefix, tally] as const]))
    .slice(0, request.top)
    .map(([prefix, tally]) => usageOf(prefix, tally));
  const totalOf = (figure: 'keys' | 'bytes' | 'sampled'): number =>
    Math.round(sum(all.map(([, tally]) => tally[figure])));
  const restOf = (figure: 'keys' | 'bytes'): number =>
    all.length > prefixes.length ? Math.max(0, totalOf(figure) - sum(prefixes.map((usage) => usage[figure]))) : 0;
  return {
    prefixes,
    others: { prefixes: all.length - prefixes.length, keys: restOf('keys'), bytes: restOf('bytes') },
    keys: totalOf('keys'),
    bytes: totalOf('bytes'),
    sampled: totalOf('sampled'),
    exact,
    serverBytes: request.slots === undefined ? serverBytes : null,
    unexplainedBytes: request.slots === undefined ? Math.max(0, serverBytes - totalOf('bytes')) : null,
    servers: scanned.answers,
    unanswered: [...chosen.unanswered, ...scanned.unanswered],
  };
}

/** The key up to and including its `depth`th separator, or its last one if it has fewer. */
function prefixOf(key: Buffer, separator: Buffer, depth: number): Buffer {
  let end = 0;
  for (let part = 0; part < depth; part++) {
    const found = key.indexOf(separator, end);
    if (found < 0) break;
    end = found + separator.length;
  }
  return key.subarray(0, Math.min(end, MAX_PREFIX_BYTES));
}

/** `fraction` is the share of all keys that the sample is to have. */
async function sampleServer(
  cluster: Cluster,
  scanServer: ScanServer,
  request: PrefixRequest,
  fraction: number,
): Promise<Sample[]> {
  const dataBytes = dataBytesOf(scanServer.server);
  const bigFromBytes = Math.max(BIG_KEY.minBytes, dataBytes * BIG_KEY.share * Math.min(1, fraction));
  const samples = [...scanServer.server.keyspace].map(([database, population]): Sample => ({
    pages: scanAndMeasure(cluster, scanServer, database, { rate: request.rate }),
    ...{ population, bigFromBytes, ordinary: new Map(), big: new Map(), listed: 0, measured: 0, isComplete: false },
  }));
  // A scan slot by slot would be no fair sample, so keys of other slots are passed over, and the quota grows to match.
  const share = fraction >= 1 ? Infinity : (fraction * SLOT_COUNT) / (request.slots?.length ?? SLOT_COUNT);
  try {
    for (const sample of samples) await continueScan(sample, sample.population * share, request);
    const open = samples.filter(({ isComplete }) => !isComplete);
    const gap = open.length === 0 ? 0 : unexplainedBytesOf(samples, dataBytes);
    if (gap === 0) return samples;
    const search = `looking for big keys there, for up to ${formatDuration(MAX_SEARCH_MS)}`;
    cluster.report.note(`The sample leaves ${formatBytes(gap)} of ${scanServer.address} unexplained; ${search}.`);
    const endsAt = performance.now() + MAX_SEARCH_MS;
    // Small databases first, since they can be finished.
    for (const sample of open.sort((a, b) => a.population - b.population))
      await continueScan(sample, Infinity, request, endsAt);
    return samples;
  } finally {
    await Promise.all(samples.map(({ pages }) => pages.return(undefined)));
  }
}

async function continueScan(sample: Sample, quota: number, request: PrefixRequest, endsAt = Infinity): Promise<void> {
  const separator = Buffer.from(request.separator);
  const count = ({ key, type, bytes, ttlMs }: KeySize): void => {
    const figures = { sampled: 1, keys: 1, bytes, persistent: Number(ttlMs === null), types: { [type]: 1 } };
    const prefix = prefixOf(key, separator, request.depth).toString('latin1');
    if (bytes >= sample.bigFromBytes) add(sample.big, prefix, { ...figures, keysSpread: 0, bytesSpread: 0 });
    else add(sample.ordinary, prefix, { ...figures, keysSpread: 1, bytesSpread: bytes ** 2 });
  };
  // A scan that has listed all the keys is asked once more, to learn that it has ended.
  while ((sample.listed < quota || sample.listed >= sample.population) && performance.now() < endsAt) {
    const page = await sample.pages.next();
    if (page.done) return void (sample.isComplete = true);
    sample.listed += page.value.listed;
    sample.measured += page.value.sizes.length;
    page.value.sizes.forEach(count);
  }
}

/** By how much the estimate falls short of the server's memory; 0 if by little. */
function unexplainedBytesOf(samples: readonly Sample[], dataBytes: number): number {
  const estimate: Tallies = new Map();
  for (const sample of samples) scaleInto(estimate, sample);
  // Keys of other slots are not measured, and are taken to have their share of the memory.
  const inScope = sum(samples.map(({ measured }) => measured)) / Math.max(1, sum(samples.map(({ listed }) => listed)));
  const gap = dataBytes * inScope - sum([...estimate.values()].map(({ bytes }) => bytes));
  return gap > Math.max(TOLERATED_GAP.minBytes, dataBytes * inScope * TOLERATED_GAP.share) ? Math.round(gap) : 0;
}

function scaleInto(totals: Tallies, { ordinary, big, listed, isComplete, ...sample }: Sample): void {
  const population = isComplete ? listed : Math.max(sample.population, listed);
  const scale = population / listed;
  for (const [prefix, tally] of big) add(totals, prefix, { ...tally, types: { ...tally.types } });
  // The variance of an estimated total, for a sample drawn without replacement.
  const variance = (total: number, squares: number): number =>
    (population * (population - listed) * (squares - total ** 2 / listed)) / (listed * Math.max(1, listed - 1));
  for (const [prefix, { sampled, keys, bytes, persistent, keysSpread, bytesSpread, types }] of ordinary) {
    add(totals, prefix, {
      sampled,
      keys: keys * scale,
      bytes: bytes * scale,
      persistent: persistent * scale,
      keysSpread: variance(keys, keysSpread),
      bytesSpread: variance(bytes, bytesSpread),
      types: Object.fromEntries(Object.entries(types).map(([type, count]) => [type, count * scale])),
    });
  }
}

function add(tallies: Tallies, prefix: string | typeof OTHER_PREFIXES, more: Tally): void {
  const name = tallies.has(prefix) || tallies.size < MAX_PREFIXES ? prefix : OTHER_PREFIXES;
  const tally = tallies.get(name);
  if (tally === undefined) return void tallies.set(name, more);
  for (const figure of ['sampled', 'keys', 'bytes', 'persistent', 'keysSpread', 'bytesSpread'] as const) {
    tally[figure] += more[figure];
  }
  for (const [type, count] of Object.entries(more.types)) tally.types[type] = (tally.types[type] ?? 0) + count;
}

function usageOf(prefix: string, tally: Tally): PrefixUsage {
  const { key, keyHex } = keyFields(Buffer.from(prefix, 'latin1'));
  const errorOf = (variance: number): number => Math.round(Z_95 * Math.sqrt(Math.max(0, variance)));
  const types = Object.entries(tally.types).sort(([, a], [, b]) => b - a);
  return {
    prefix: key,
    prefixHex: keyHex,
    keys: Math.round(tally.keys),
    bytes: Math.round(tally.bytes),
    withoutTtl: Number((tally.persistent / tally.keys).toFixed(4)),
    keysWithoutTtl: Math.round(tally.persistent),
    types: Object.fromEntries(types.map(([type, count]) => [type, Math.round(count)])),
    sampled: tally.sampled,
    keysError: errorOf(tally.keysSpread),
    bytesError: errorOf(tally.bytesSpread),
  };
}

/** Estimates, since Redis 3.2 reports neither its startup memory nor its clients' buffers. */
const CODIS_STARTUP_BYTES = 3.3 * 1024 * 1024;
const CLIENT_BYTES = 20 * 1024;
/** The main table and that of the TTLs, which no key's own size includes. */
const TABLE_BYTES = { perKey: 16, perTtl: 40 };

/** How much of a server's memory is its keys, by its INFO. The sample is checked against this. */
function dataBytesOf({ usedMemory, keyspace, fields }: Server): number {
  const field = (name: string): number | undefined => (fields.has(name) ? Number(fields.get(name)) : undefined);
  const backlog = field('repl_backlog_active') === 1 ? field('repl_backlog_size') : 0;
  const ttls = [...keyspace.keys()].map((database) => /expires=(\d+)/.exec(fields.get(`db${database}`) ?? '')?.[1]);
  const overheads = [
    field('used_memory_startup') ?? CODIS_STARTUP_BYTES,
    field('mem_clients_normal') ?? (field('connected_clients') ?? 0) * CLIENT_BYTES,
    field('mem_replication_backlog') ?? backlog,
    ...['mem_clients_slaves', 'mem_aof_buffer', 'used_memory_scripts'].map(field),
    sum(keyspace.values()) * TABLE_BYTES.perKey,
    sum(ttls.map((count) => Number(count ?? 0))) * TABLE_BYTES.perTtl,
  ];
  return Math.max(0, usedMemory - sum(overheads.map((bytes) => bytes ?? 0)));
}
