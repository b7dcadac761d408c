/** Estimates how many waves a move takes, and how long. A dry run moves nothing, so the speeds are typical ones. */
import type { Context } from '../clients/context.js';
import type { ProxyStats } from '../clients/proxy.js';
import { totalOver } from '../keyspace/census.js';
import type { Census } from '../keyspace/census.js';
import { chooseBatchLimits, methodOf, nextWave } from '../migrate/slotsmgrt/tuning.js';
import { waveSlots } from '../migrate/waves.js';
import { counted, formatBytes, formatDuration, sum } from '../model/quantities.js';
import { DEFAULT_PARALLEL } from '../model/settings.js';
import type { Pacing } from '../model/settings.js';
import type { Move } from '../model/topology.js';
import type { Backend } from '../product/backend.js';
import { nextWave as nextDashboardWave, slotBySlot, SLOTS_PER_ASSIGNMENT } from './dashboard-waves.js';

export interface MeasuredMove extends Move {
  /** The keys and bytes of each slot on the move's source. */
  readonly census: Pick<Census, 'keys' | 'bytes'>;
  /** True if this tool copies the keys; false if the servers send them with SLOTSMGRT. */
  readonly isCopied: boolean;
  /** A stock server cannot list a slot, so a copy from it or to it scans all its keys. */
  readonly isStock: boolean;
  readonly roundTripMs: number;
}

export interface ForecastOptions {
  readonly via: Backend['via'];
  readonly pacing: Pacing;
  readonly proxies: readonly ProxyStats[];
}

interface Cost {
  readonly move: MeasuredMove;
  readonly keys: number;
  readonly keysPerSecond: number;
  readonly waves: number;
  readonly workMs: number;
}

const KEYS_PER_SECOND = { 'semi-async': 100_000, sync: 8000, copy: 100_000, 'stock-copy': 90_000 };
const BYTES_PER_SECOND = 100 * 1024 ** 2;
const START_MS = 400;
const WAVE_MS = 30;
const ROUND_TRIPS_PER_WAVE = 20;
const KEYS_PER_ROUND_TRIP = 1000;
/** A dashboard takes a slot at a time, and sleeps in between. */
const DASHBOARD_SLOT_MS = 20;
const ASSIGNMENT_SLOT_MS = 2.4;

export function forecastDuration(
  context: Context,
  moves: readonly MeasuredMove[],
  options: ForecastOptions,
): { waves: number; durationMs: number; basis: string } {
  const { via, pacing } = options;
  const { rate = Infinity, pauseMs = 0, parallel = DEFAULT_PARALLEL } = pacing;
  const costs = moves.map((move) => costOf(context, move, options));
  // A group takes part in one move at a time.
  const groups = [...new Set(moves.flatMap(({ source, target }) => [source, target]))];
  const longest = (figure: (cost: Cost) => number): number =>
    Math.max(
      sum(costs.map(figure)) / parallel,
      ...groups.map((id) => sum(costs.filter(({ move }) => [move.source, move.target].includes(id)).map(figure))),
    );
  const queuedWaves =
    via === 'dashboard'
      ? dashboardWaves(
          moves.filter(({ isCopied }) => !isCopied),
          pacing,
        )
      : 0;
  const waves = queuedWaves + sum(costs.map((cost) => cost.waves));
  const pauses = queuedWaves + Math.ceil(longest((cost) => cost.waves)) - 1;
  const atRateMs = (1000 * sum(costs.map(({ keys }) => keys))) / rate;
  const workMs = Math.max(
    atRateMs,
    longest((cost) => cost.workMs),
  );

  const slowest = Math.min(...costs.map(({ keysPerSecond }) => keysPerSecond));
  const assumptions = [
    workMs === atRateMs
      ? `--rate ${rate}`
      : `usual speeds (${counted(slowest, 'key')}/s, ${formatBytes(BYTES_PER_SECOND)}/s)`,
    `a measured round trip of ${formatDuration(Math.max(1, ...moves.map(({ roundTripMs }) => roundTripMs)))}`,
    ...(pauseMs > 0 && pauses > 0 ? [`${counted(pauses, 'pause')} of ${formatDuration(pauseMs)}`] : []),
  ];
  const slower = pacing.maxLatencyMs === undefined ? 'Heavy writes add' : 'Heavy writes and --max-latency add';
  return {
    waves,
    durationMs: Math.round(START_MS + workMs + Math.max(0, pauses) * pauseMs),
    basis: `The duration is estimated from ${assumptions.join(', ')}. ${slower} to it.`,
  };
}

function costOf(
  { settings: { migration } }: Context,
  move: MeasuredMove,
  { via, pacing, proxies }: ForecastOptions,
): Cost {
  const { census, slots, roundTripMs } = move;
  const keys = totalOver(census.keys, slots);
  const isByDashboard = via === 'dashboard' && !move.isCopied;
  const copy = move.isStock ? 'stock-copy' : 'copy';
  const way = move.isCopied ? copy : isByDashboard ? migration.method : methodOf(pacing);
  const slotsPerSwitch = via === 'dashboard' ? SLOTS_PER_ASSIGNMENT : undefined;
  let waves = isByDashboard ? 0 : Math.ceil(slots.length / waveSlots(pacing, roundTripMs, slotsPerSwitch));
  if (!move.isCopied && !isByDashboard) {
    const limits = chooseBatchLimits(pacing, migration, proxies, roundTripMs);
    const counts = slots.map((slot) => ({ slot, keys: census.keys[slot] ?? 0 }));
    waves = 0;
    for (let done = 0; done < slots.length; waves++) done += nextWave(slots.slice(done), counts, limits).length;
  }
  const transferMs = 1000 * (keys / KEYS_PER_SECOND[way] + totalOver(census.bytes, slots) / BYTES_PER_SECOND);
  const slotMs = via === 'dashboard' ? (isByDashboard ? DASHBOARD_SLOT_MS : ASSIGNMENT_SLOT_MS) : 0;
  const roundTrips = isByDashboard ? 0 : waves * ROUND_TRIPS_PER_WAVE + keys / KEYS_PER_ROUND_TRIP;
  const waitingMs = slots.length * slotMs + waves * WAVE_MS + roundTrips * roundTripMs;
  return { move, keys, keysPerSecond: KEYS_PER_SECOND[way], waves, workMs: transferMs + waitingMs };
}

function dashboardWaves(moves: readonly Move[], pacing: Pacing): number {
  let waves = 0;
  for (let left = slotBySlot(moves); left.length > 0; waves++) {
    const wave = new Set(nextDashboardWave(left, pacing));
    left = left.filter((slot) => !wave.has(slot));
  }
  return waves;
}
