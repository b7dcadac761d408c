/** `npm run bench -- [--runs N] [--scale FACTOR] [ROW...]` runs the contenders of each row in turn, and prints medians and ratios. */
import { cpus, totalmem } from 'node:os';
import { parseArgs } from 'node:util';
import { hasRealCodis, stopAll, withOwnCleanup } from '../test/support/index.js';
import type { Measurement } from './contenders.js';
import { type Row, ROWS } from './rows.js';

function median(runs: readonly Measurement[], field: keyof Measurement): number | undefined {
  const values = runs.flatMap((run) => run[field] ?? []).sort((a, b) => a - b);
  if (values.length === 0) return undefined;
  return (values[(values.length - 1) >> 1]! + values[values.length >> 1]!) / 2;
}

function describe(name: string, runs: readonly Measurement[], ours: readonly Measurement[]): string {
  const seconds = median(runs, 'seconds')!;
  const all = runs.map((run) => run.seconds.toPrecision(3)).join(' ');
  const figure = (field: keyof Measurement, label: string, unit: string): string[] => {
    const value = median(runs, field);
    return value ? [`${label} ${value.toFixed(1)} ${unit}`] : [];
  };
  const line = [
    `  ${name.padEnd(12)} ${seconds.toPrecision(3).padStart(7)} s (${all})`,
    ...(runs === ours ? [] : [`${(seconds / median(ours, 'seconds')!).toFixed(2)}x our time`]),
    ...figure('copySeconds', 'copy', 's'),
    ...figure('heldMs', 'held', 'ms'),
    ...figure('peakMegabytes', 'memory', 'MB'),
    ...figure('scanCalls', 'SCAN', 'calls'),
    ...figure('p99Ms', 'p99', 'ms'),
    ...figure('longestMs', 'longest', 'ms'),
  ].join(', ');
  const cpu = describeCpu(runs);
  return cpu === '' ? line : `${line}\n${' '.repeat(17)}CPU: ${cpu}`;
}

function describeCpu(runs: readonly Measurement[]): string {
  const own = median(runs, 'cpuSeconds') ?? 0;
  const per = (field: 'keys' | 'bytes', unit: number): number => (own * unit) / (median(runs, field) ?? Infinity);
  const figures = {
    'of its own': own,
    'per million keys moved': per('keys', 1e6),
    'per GB moved': per('bytes', 1e9),
    'on sources': median(runs, 'sourceCpuSeconds'),
    'on targets': median(runs, 'targetCpuSeconds'),
  };
  return Object.entries(figures)
    .flatMap(([label, seconds]) => (seconds ? `${seconds.toFixed(2)} s ${label}` : []))
    .join(', ');
}

async function runRow(row: Row, runs: number, scale: number): Promise<void> {
  const results = Object.entries(row.contenders).map(([name, measure]) => ({
    name,
    measure,
    runs: [] as Measurement[],
  }));
  for (let round = 0; round < runs; round++) {
    for (const result of results) result.runs.push(await withOwnCleanup(() => result.measure(scale)));
  }
  console.log([row.name, ...results.map((result) => describe(result.name, result.runs, results[0]!.runs))].join('\n'));
}

const { values, positionals } = parseArgs({
  options: { runs: { type: 'string', default: '3' }, scale: { type: 'string', default: '1' } },
  allowPositionals: true,
});
const [runs, scale] = [Number(values.runs), Number(values.scale)];
if (!(runs >= 1) || !(scale > 0) || positionals.some((name) => !ROWS.some((row) => row.name === name))) {
  console.error(
    `usage: npm run bench -- [--runs N] [--scale FACTOR] [ROW...]\nrows: ${ROWS.map((row) => row.name).join(' ')}`,
  );
  process.exit(2);
}

// Loading these certificates would add the same delay to every Node process, and flatter the start-up ratio.
delete process.env.NODE_EXTRA_CA_CERTS;
console.log(`${cpus().length} x ${cpus()[0]?.model}, ${Math.round(totalmem() / 2 ** 30)} GB, Node ${process.version}`);
if (!hasRealCodis)
  console.log("CODIS_BIN is not set: the Codis rows are skipped, and the proxy is the tests' stand-in.");
for (const row of ROWS) {
  if ((positionals.length === 0 || positionals.includes(row.name)) && (hasRealCodis || !row.needsCodis))
    await runRow(row, runs, scale);
}
await stopAll();
