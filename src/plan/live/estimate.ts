/** The forecast of a dry run: keys, memory and duration, measured on the servers. A real run never waits for it. */
import type { Context } from '../../clients/context.js';
import type { Server } from '../../clients/remotes.js';
import { takeCensus, totalOver } from '../../keyspace/census.js';
import type { Census } from '../../keyspace/census.js';
import { chooseMovers } from '../../migrate/choose-mover.js';
import { copyMover } from '../../migrate/copy/mover.js';
import type { CheckContext } from '../../migrate/mover.js';
import type { Change } from '../../model/change.js';
import { keyFields } from '../../model/keys.js';
import { groupByPair, slotsOfMoves, unfinishedSlots } from '../../model/moves.js';
import { counted, formatNumber, sum } from '../../model/quantities.js';
import type { BigKey, Forecast, GroupMemory } from '../../model/reports.js';
import { slotOfKey } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import { findServer, masterOf, UNASSIGNED } from '../../model/topology.js';
import type { Move, Topology } from '../../model/topology.js';
import { forecastDuration } from '../duration.js';
import type { ForecastOptions, MeasuredMove } from '../duration.js';

interface Plan {
  readonly changes: readonly Change[];
  readonly before: Topology;
  readonly after: Topology;
}

interface Master {
  readonly server: Server;
  readonly roundTripMs: number;
  /** The keys and bytes of the slots that leave this master. */
  readonly census: Census | undefined;
}

/** A few seconds of measuring on each source. */
const MEASURED_KEYS = 250_000;
/** A sample that explains less than this share of a server's memory has missed something big. */
const MIN_EXPLAINED_SHARE = 0.6;
const BIGGEST_NAMED = 5;

/** Undefined if the changes move no slot. */
export async function estimateChanges(
  context: Context,
  plan: Plan,
  { via, pacing }: Omit<ForecastOptions, 'proxies'>,
): Promise<Forecast | undefined> {
  const { settings, remotes, report, signal } = context;
  const moves = plan.changes.flatMap((change) => movesOf(change, plan.before));
  if (moves.length === 0) return undefined;
  const groups = [...new Set(moves.flatMap(({ source, target }) => [source, target]))].sort((a, b) => a - b);
  const masters = new Map<number, Master>();
  await allEnded(
    groups.map(async (group) => {
      const leaving = slotsOfMoves(moves.filter(({ source }) => source === group));
      const address = serverWithKeys(plan, group);
      if (address !== undefined) masters.set(group, await readMaster(context, address, leaving));
    }),
  );
  const check = { settings, remotes, report, signal, topology: plan.before, pacing, viaDashboard: via === 'dashboard' };
  const measuredMoves = (await allEnded(moves.map((move) => measureMove(check, move, masters)))).flat();
  const answers = await Promise.allSettled(plan.before.proxies.map((proxy) => context.remotes.proxy(proxy).stats()));
  const proxies = answers.flatMap((answer) => (answer.status === 'fulfilled' ? [answer.value] : []));
  const { waves, durationMs, basis } = forecastDuration(context, measuredMoves, { via, pacing, proxies });

  const keys = totalOf(measuredMoves, 'keys');
  const keysMeasured = Math.min(keys, sum([...masters.values()].map(({ census }) => census?.measured ?? 0)));
  const isEstimated = [...masters.values()].some(({ server, census }) => census && server.flavour === 'codis');
  return {
    keys,
    bytes: totalOf(measuredMoves, 'bytes'),
    keysMeasured,
    waves,
    durationMs,
    groups: groups.flatMap((group) => memoryOf(group, masters.get(group), measuredMoves)),
    biggestKeys: biggestOf(masters),
    basis: [describeMeasuring(keys, keysMeasured, isEstimated), basis],
  };
}

/** Splits the move by how its slots would go: by copy or by SLOTSMGRT. */
async function measureMove(
  context: CheckContext,
  whole: Move,
  masters: ReadonlyMap<number, Master>,
): Promise<MeasuredMove[]> {
  const [source, target] = [masters.get(whole.source), masters.get(whole.target)];
  const parts =
    source && target
      ? await chooseMovers(context, { move: whole, source: source.server, target: target.server })
      : [{ move: whole, mover: undefined }];
  return parts.map(({ move, mover }) => ({
    ...move,
    census: source?.census ?? { keys: [], bytes: [] },
    isCopied: mover === copyMover,
    isStock: [source, target].some((master) => master !== undefined && master.server.flavour !== 'codis'),
    roundTripMs: Math.max(source?.roundTripMs ?? 0, target?.roundTripMs ?? 0),
  }));
}

/** A server that the plan adds to a group gets its keys only then, and a master that the plan replaces may be dead. */
function serverWithKeys({ before, after }: Plan, group: number): string | undefined {
  const next = masterOf(after, group);
  return next !== undefined && findServer(before, next) ? next : (masterOf(before, group) ?? next);
}

/** An abort sends back the slots that clients may have written on the target. */
function movesOf(change: Change, topology: Topology): readonly Move[] {
  if (change.kind === 'move-slots') {
    const arrived = new Set(unfinishedSlots(topology).flatMap(({ slot, state }) => (state === 'finished' ? slot : [])));
    return change.moves.map((move) => ({ ...move, slots: move.slots.filter((slot) => !arrived.has(slot)) }));
  }
  if (change.kind !== 'abort-moves' || change.force) return [];
  const slots = slotsOfMoves(change.moves);
  const returning = unfinishedSlots(topology).flatMap(({ slot, source, target, state, returnTrip }) => {
    if (!slots.includes(slot) || source === UNASSIGNED) return [];
    if (returnTrip) return [{ slot, source, target }];
    return ['prepared', 'migrating', 'finished'].includes(state) ? [{ slot, source: target, target: source }] : [];
  });
  return groupByPair(returning);
}

async function readMaster(context: Context, address: string, slots: readonly number[]): Promise<Master> {
  const server = await context.remotes.inspect(address);
  const connection = await context.remotes.server(address);
  const ping = async (): Promise<number> => {
    const sentAt = performance.now();
    await connection.call(['PING']);
    return performance.now() - sentAt;
  };
  const roundTripMs = Math.min(await ping(), await ping(), await ping());
  if (slots.length === 0) return { server, roundTripMs, census: undefined };
  const sampled = await takeCensus(context, address, { bytes: true, slots, budget: MEASURED_KEYS });
  if (explainsMemory(sampled, slots, server)) return { server, roundTripMs, census: sampled };
  context.report.note(`A sample does not explain the memory of ${address}, so every key that would move is measured.`);
  return { server, roundTripMs, census: await takeCensus(context, address, { bytes: true, slots, budget: Infinity }) };
}

function explainsMemory(census: Census, slots: readonly number[], { usedMemory, fields }: Server): boolean {
  const keys = totalOver(census.keys, slots);
  const backlog = fields.get('repl_backlog_active') === '1' ? Number(fields.get('repl_backlog_size')) : 0;
  const extrapolated = (totalOver(census.bytes, slots) * sum(census.keys)) / keys;
  return keys <= MEASURED_KEYS || extrapolated >= MIN_EXPLAINED_SHARE * (usedMemory - backlog);
}

function totalOf(moves: readonly MeasuredMove[], figure: 'keys' | 'bytes'): number {
  return sum(moves.map(({ census, slots }) => totalOver(census[figure], slots)));
}

function memoryOf(group: number, master: Master | undefined, moves: readonly MeasuredMove[]): GroupMemory[] {
  if (master === undefined) return [];
  const { usedMemory, maxMemory } = master.server;
  const bytesAs = (end: 'source' | 'target'): number =>
    totalOf(
      moves.filter((move) => move[end] === group),
      'bytes',
    );
  const bytesAfter = Math.max(0, usedMemory + bytesAs('target') - bytesAs('source'));
  return [{ group, bytesBefore: usedMemory, bytesAfter, maxBytes: maxMemory || null }];
}

function biggestOf(masters: ReadonlyMap<number, Master>): BigKey[] {
  return [...masters]
    .flatMap(([group, { census }]) =>
      (census?.biggest ?? []).map(({ key, ...size }) => ({ ...keyFields(key), ...size, slot: slotOfKey(key), group })),
    )
    .sort((a, b) => b.bytes - a.bytes)
    .slice(0, BIGGEST_NAMED);
}

function describeMeasuring(keys: number, measured: number, isEstimated: boolean): string {
  const how = isEstimated ? 'by length and a few elements' : 'by MEMORY USAGE';
  return measured >= keys
    ? `Memory is estimated from every key, measured ${how}.`
    : `Memory is estimated from a sample of ${formatNumber(measured)} of the ${counted(keys, 'key')}, measured ${how}; ` +
        'codis-admin key big measures them all.';
}
