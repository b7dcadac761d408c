/**
 * Estimates keys and memory by prefix. A scan lists keys in the order of their hashes, so its first keys are a fair
 * sample. Each database of each server is sampled and scaled up by itself, and their variances add up.
 */
import type { PrefixReport, PrefixUsage } from '../../model/inspection.js';
import { keyFields } from '../../model/key-name.js';
import { counted, sum } from '../../model/quantities.js';
import { SLOT_COUNT } from '../../model/slots.js';
import type { Cluster } from '../cluster.js';
import { chooseSources, describeSources, measureSource, surveyed } from './paced-scan.js';
import type { ScanRequest, Source } from './paced-scan.js';
import { survey } from './survey.js';

export interface PrefixRequest extends ScanRequest {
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
  lasting: number;
  /** In a sample, the sum of squares; once it is scaled up, the variance. */
  keysSpread: number;
  bytesSpread: number;
  readonly types: Record<string, number>;
}

/** By prefix, as Latin-1. */
type Tallies = Map<string | typeof UNLISTED, Tally>;

/** Where every key has a prefix of its own, those past this many are taken together. */
const MOST_PREFIXES = 50_000;
const UNLISTED = Symbol('unlisted');
const LONGEST_PREFIX_BYTES = 200;
/** The standard errors within which 19 estimates of 20 lie. */
const CONFIDENCE = 1.96;

export async function findPrefixes(cluster: Cluster, request: PrefixRequest): Promise<PrefixReport> {
  const chosen = await chooseSources(cluster, request);
  const population = sum(chosen.answers.flatMap(({ server }) => [...server.keyspace.values()]));
  const sampleSize = counted(Math.min(request.sample, population), 'key');
  const pace = `at up to ${counted(request.rate, 'key')}/s each`;
  cluster.report.note(`Sampling ${sampleSize} on ${describeSources(chosen.answers)}, ${pace}.`);
  const totals: Tallies = new Map();
  let exact = true;
  const scanned = await survey(cluster, chosen.answers, async (source) => {
    for (const [database, keys] of source.server.keyspace) {
      const quota = request.sample >= population ? Infinity : Math.ceil((keys * request.sample) / population);
      const { tallies, listed, isWhole } = await takeSample(cluster, source, { database, quota }, request);
      scaleInto(totals, tallies, listed, isWhole ? listed : Math.max(keys, listed));
      exact &&= isWhole;
    }
    return surveyed(source);
  });
  const all = [...totals].sort(([, a], [, b]) => b.bytes - a.bytes);
  const prefixes = all
    .flatMap(([prefix, tally]) => (prefix === UNLISTED ? [] : [[prefix, tally] as const]))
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
    servers: scanned.answers,
    unanswered: [...chosen.unanswered, ...scanned.unanswered],
  };
}

/** Up to and with the last of the first `depth` separators. What follows the last separator is never part of it. */
export function prefixOf(key: Buffer, separator: Buffer, depth: number): Buffer {
  let end = 0;
  for (let part = 0; part < depth; part++) {
    const found = key.indexOf(separator, end);
    if (found < 0) break;
    end = found + separator.length;
  }
  return key.subarray(0, Math.min(end, LONGEST_PREFIX_BYTES));
}

async function takeSample(
  cluster: Cluster,
  source: Source,
  { database, quota }: { database: number; quota: number },
  request: PrefixRequest,
): Promise<{ tallies: Tallies; listed: number; isWhole: boolean }> {
  const tallies: Tallies = new Map();
  const separator = Buffer.from(request.separator);
  // A scan slot by slot would be no fair sample, so keys of other slots are passed over, and the quota grows to match.
  const most = request.slots === undefined ? quota : (quota * SLOT_COUNT) / request.slots.length;
  let listed = 0;
  for await (const page of measureSource(cluster, source, database, { rate: request.rate })) {
    if (listed >= most) return { tallies, listed, isWhole: false };
    listed += page.listed;
    for (const { key, type, bytes, ttlMs } of page.sizes) {
      const figures = { sampled: 1, keys: 1, bytes, lasting: Number(ttlMs === null), types: { [type]: 1 } };
      const prefix = prefixOf(key, separator, request.depth).toString('latin1');
      add(tallies, prefix, { ...figures, keysSpread: 1, bytesSpread: bytes ** 2 });
    }
  }
  return { tallies, listed, isWhole: true };
}

function scaleInto(totals: Tallies, sample: Tallies, listed: number, population: number): void {
  const scale = population / listed;
  // Of an estimated total, for a sample that is drawn without replacement.
  const variance = (total: number, squares: number): number =>
    (population * (population - listed) * (squares - total ** 2 / listed)) / (listed * Math.max(1, listed - 1));
  for (const [prefix, { sampled, keys, bytes, lasting, keysSpread, bytesSpread, types }] of sample) {
    add(totals, prefix, {
      sampled,
      keys: keys * scale,
      bytes: bytes * scale,
      lasting: lasting * scale,
      keysSpread: variance(keys, keysSpread),
      bytesSpread: variance(bytes, bytesSpread),
      types: Object.fromEntries(Object.entries(types).map(([type, count]) => [type, count * scale])),
    });
  }
}

function add(tallies: Tallies, prefix: string | typeof UNLISTED, more: Tally): void {
  const name = tallies.has(prefix) || tallies.size < MOST_PREFIXES ? prefix : UNLISTED;
  const tally = tallies.get(name);
  if (tally === undefined) return void tallies.set(name, more);
  for (const figure of ['sampled', 'keys', 'bytes', 'lasting', 'keysSpread', 'bytesSpread'] as const) {
    tally[figure] += more[figure];
  }
  for (const [type, count] of Object.entries(more.types)) tally.types[type] = (tally.types[type] ?? 0) + count;
}

function usageOf(prefix: string, tally: Tally): PrefixUsage {
  const { key, keyHex } = keyFields(Buffer.from(prefix, 'latin1'));
  const errorOf = (variance: number): number => Math.round(CONFIDENCE * Math.sqrt(Math.max(0, variance)));
  const types = Object.entries(tally.types).sort(([, a], [, b]) => b - a);
  return {
    prefix: key,
    prefixHex: keyHex,
    keys: Math.round(tally.keys),
    bytes: Math.round(tally.bytes),
    withoutTtl: Number((tally.lasting / tally.keys).toFixed(4)),
    keysWithoutTtl: Math.round(tally.lasting),
    types: Object.fromEntries(types.map(([type, count]) => [type, Math.round(count)])),
    sampled: tally.sampled,
    keysError: errorOf(tally.keysSpread),
    bytesError: errorOf(tally.bytesSpread),
  };
}
