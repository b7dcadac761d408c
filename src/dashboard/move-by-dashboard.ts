/** The dashboard moves the keys. This queues the slots, waits, and verifies what it has done. */
import { takeCensus } from '../keyspace/census.js';
import { describeSlots } from '../model/change.js';
import { CodisError, failed } from '../model/errors.js';
import { groupByPair } from '../model/moves.js';
import type { SlotMove } from '../model/moves.js';
import type { MoveTotals } from '../model/progress.js';
import { counted, sum } from '../model/quantities.js';
import { formatSlots } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import { findGroup, masterOf } from '../model/topology.js';
import type { Move, Topology } from '../model/topology.js';
import { hasArrived, idsOf, isQueued, nextWave, slotBySlot } from '../plan/dashboard-waves.js';
import { readTopology, routerFor } from './context.js';
import type { DashboardContext } from './context.js';
import { cancelPending, refuseMeddling } from './enqueue.js';
import { MoveGuard } from './move-guard.js';
import { SteeredWave } from './steered-wave.js';

export function moveByDashboard(context: DashboardContext, moves: readonly Move[]): Promise<MoveTotals> {
  return moveSlots(context, slotBySlot(moves), 'run the command again to follow it, or slot-migrate --abort');
}

export async function abortByDashboard(context: DashboardContext, moves: readonly Move[]): Promise<MoveTotals | void> {
  const slots = slotBySlot(moves);
  await cancelPending(context, slots);
  // A started slot can only go forward, and the dashboard may have finished some since the plan was made.
  const now = await readTopology(context);
  const started = slots.filter((move) => isQueued(now, move) || hasArrived(now, move));
  if (started.length === 0) return undefined;
  const back = started.map(({ slot, source, target }) => ({ slot, source: target, target: source }));
  // The dashboard keeps no mark on a return trip, so a second --abort would not know of these.
  const commands = groupByPair(back).map(
    ({ slots, target }) => `codis-admin slot-migrate --slots ${formatSlots(slots)} --target ${target}`,
  );
  const advice = `to return the started slots: codis-admin slot-migrate --resume, then ${commands.join(' and ')}`;
  await context.meter.beforeOtherMoves(1, () => moveSlots(context, started, advice));
  return moveSlots({ ...context, meter: context.meter.restarted() }, back, advice);
}

async function moveSlots(context: DashboardContext, slots: readonly SlotMove[], advice: string): Promise<MoveTotals> {
  const { meter, pacing, signal } = context;
  let topology = await readTopology(context);
  const keys = await countKeys(context, topology, slots);
  const guard = await MoveGuard.open(context, topology, slots);
  const done = new Set<SlotMove>();
  meter.expect(slots.length, sum(keys.values()));

  function count(seen: Topology): void {
    const arrived = slots.filter((move) => !done.has(move) && hasArrived(seen, move));
    for (const move of arrived) done.add(move);
    meter.addKeys(sum(arrived.map(({ slot }) => keys.get(slot) ?? 0)));
    meter.addSlots(arrived.length);
  }

  try {
    // What is in the queue already moves whatever we do, so it makes up the first wave.
    let left = slots.toSorted((a, b) => Number(isQueued(topology, b)) - Number(isQueued(topology, a)));
    while (left.length > 0) {
      await (done.size > 0 ? meter.betweenWaves(signal) : meter.checkpoint(signal));
      const wave = new SteeredWave(context, nextWave(left, pacing));
      await guard.beforeWave(wave.slots);
      topology = await wave.run(topology, (seen) => {
        count(seen);
        return guard.look(seen, wave.slots);
      });
      await verify(context, topology, wave.slots);
      await guard.afterWave(topology, wave.slots);
      left = left.filter((move) => !wave.slots.includes(move));
    }
  } catch (error) {
    if (!(error instanceof CodisError)) throw error;
    const moved = `${done.size} of ${counted(slots.length, 'slot')} moved`;
    const hint = error.hint === undefined ? advice : `${error.hint}; then ${advice}`;
    const message = `${error.message}; ${moved}, and the dashboard goes on with any that are queued`;
    throw new CodisError(error.kind, error.code, message, { hint, cause: error });
  }
  meter.enter('done');
  return meter.totals;
}

/** The keys that each slot has on its source. */
async function countKeys(
  context: DashboardContext,
  topology: Topology,
  slots: readonly SlotMove[],
): Promise<Map<number, number>> {
  const counts = new Map<number, number>();
  await allEnded(
    [...new Set(slots.map(({ source }) => source))].map(async (group) => {
      const master = masterOf(topology, group);
      const keys = master === undefined ? [] : (await takeCensus(context, master)).keys;
      for (const { slot, source } of slots) if (source === group) counts.set(slot, keys[slot] ?? 0);
    }),
  );
  return counts;
}

async function verify(context: DashboardContext, topology: Topology, wave: readonly SlotMove[]): Promise<void> {
  refuseMeddling(wave.filter((move) => !hasArrived(topology, move)));
  const behind = await countKeys(context, topology, wave);
  const populated = idsOf(wave).filter((slot) => behind.get(slot) !== 0);
  if (populated.length > 0) {
    const message = `${counted(sum(behind.values()), 'key')} of ${describeSlots(populated)} stayed on the source`;
    throw failed('keys-left', message, { hint: 'codis-admin check --deep' });
  }
  for (const target of new Set(wave.map((move) => move.target))) {
    // The dashboard's last route for a moved slot has no replica reads.
    const reads = findGroup(topology, target)?.servers.some((member) => member.replica_group);
    if (reads) await context.api.put('group/resync', [target]);
  }
  await routerFor(context, topology).verify(idsOf(wave));
}
