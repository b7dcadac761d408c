/**
 * Detects and records lost keys. A loss is stored with the slots that are still to move, so that every run reports it
 * until one accepts it.
 */
import type { ServerInfo } from '../../clients/server-info.js';
import { hasCode } from '../../model/errors.js';
import { groupByPair, slotsOfMoves, unfinishedSlots } from '../../model/moves.js';
import { counted, sum } from '../../model/quantities.js';
import { requireMaster, slotOf, withSlots } from '../../model/topology.js';
import type { Move, Slot, Topology } from '../../model/topology.js';
import type { WriteContext } from '../../routing/write-context.js';
import type { Link } from '../connections.js';
import { isUnstarted } from '../slot-states.js';
import { expiredOrEvicted, flushesOf, keysLost, maxDeleted } from './count-comparison.js';
import { countSlotKeys, keysIn } from './slot-keys.js';
import type { SlotKeyCounts } from './slot-keys.js';

/** Runs `work`, and stores the loss if it reports a new one. */
export async function recordingLoss<T>(context: WriteContext, { slots }: Move, work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (error) {
    if (!hasCode(error, 'keys-lost') || recordedLoss(context, slots) !== undefined) throw error;
    await context.writer.update((topology) => {
      const unfinished = slots.filter((id) => slotOf(topology, id).action.state !== undefined);
      const carriers = unfinished.filter((id) => carriesReceipt(slotOf(topology, id)));
      const marked = withSlots(topology, carriers, (slot) => ({
        ...slot,
        action: { ...slot.action, lost: error.message },
      }));
      return withoutCounts(marked, carriers);
    });
    throw error;
  }
}

/** Fails for a loss on record, unless this run accepts it, and for one that the receipt shows. */
export async function refuseLoss(
  context: WriteContext,
  { slots }: Move,
  { source, target }: { readonly source: SlotKeyCounts; readonly target: SlotKeyCounts['info'] },
): Promise<void> {
  await refuseRecordedLoss(context, slots);
  const { topology } = context.writer;
  const begun = source.slots.filter(({ slot }) => slotOf(topology, slot).action.state !== 'pending');
  refuseLossSinceReceipt(topology, slots, { source: source.info, target }, keysIn({ slots: begun }));
}

/** Stores a loss that the receipt of split slots shows, and leaves it to the move to report. */
export async function recordLossSinceReceipt(
  context: WriteContext,
  move: Move,
  connections: Pick<Link, 'source' | 'target'>,
): Promise<void> {
  await recordingLoss(context, move, async () => {
    // The source first: a key that moves in between is then counted twice, and never missed.
    const here = await countSlotKeys(connections.source, move.slots);
    const { info: target } = await countSlotKeys(connections.target, []);
    refuseLossSinceReceipt(context.writer.topology, move.slots, { source: here.info, target }, keysIn(here));
  }).catch((error: unknown) => {
    if (!hasCode(error, 'keys-lost')) throw error;
  });
}

/** For moves that stopped between two waves. To cancel their queued slots, or to copy them, drops the receipt. */
export async function refuseLossBetweenWaves(context: WriteContext, moves: readonly Move[]): Promise<void> {
  const { remotes, writer } = context;
  const { topology } = writer;
  const asked = new Set(slotsOfMoves(moves));
  const journalled = unfinishedSlots(topology).filter(
    ({ slot, state }) => asked.has(slot) && state !== 'copying' && carriesReceipt(slotOf(topology, slot)),
  );
  for (const move of groupByPair(journalled)) {
    const records = move.slots.map((id) => slotOf(topology, id));
    if (!records.every(isUnstarted) || !records.some(({ action }) => action.receipt ?? action.lost)) continue;
    await refuseRecordedLoss(context, move.slots);
    const read = (group: number, slots: readonly number[]): Promise<SlotKeyCounts> =>
      remotes.withConnection(requireMaster(topology, group), (server) => countSlotKeys(server, slots));
    await recordingLoss(context, move, async () => {
      const [source, target] = await Promise.all([read(move.source, move.slots), read(move.target, [])]);
      await refuseLoss(context, move, { source, target: target.info });
    }).catch((error: unknown) => {
      // An abort must be able to cancel while a server is down.
      if (!hasCode(error, 'server-unreachable')) throw error;
      context.report.warn(`cannot tell whether the keys that have moved are safe: ${error.message}`);
    });
  }
}

async function refuseRecordedLoss(context: WriteContext, slots: readonly number[]): Promise<void> {
  const { writer, pacing, report } = context;
  const loss = recordedLoss(context, slots);
  if (loss === undefined) return;
  if (pacing.acceptLoss !== true) throw keysLost(loss);
  report.warn(`accepting that keys are lost: ${loss}`);
  await writer.update((topology) =>
    withSlots(topology, slots, (slot) => {
      const { lost, ...action } = slot.action;
      return lost === undefined ? slot : { ...slot, action };
    }),
  );
}

function recordedLoss({ writer }: WriteContext, slots: readonly number[]): string | undefined {
  return slots.map((id) => slotOf(writer.topology, id).action.lost).find((loss) => loss !== undefined);
}

/** The slots of a wave, and the queued one that carries the receipt from wave to wave. */
function carriesReceipt({ action }: Slot): boolean {
  return action.state !== 'pending' || action.receipt !== undefined;
}

export interface Masters {
  readonly source: ServerInfo;
  readonly target: ServerInfo;
}

const FORMAT = /^1:(\w*):(\w*):(\d+):(\d+)$/;

/**
 * A receipt lets a later run see that the target lost keys between runs. It records, in a slot's action, which
 * processes the two masters were, how often the target had been flushed, and how many keys it holds once the started
 * slots arrive. `coming` is what the source holds of those slots.
 */
export function receiptFor({ source, target }: Masters, coming: number): string {
  return `1:${source.runId}:${target.runId}:${flushesOf(target)}:${sum(target.keyspace.values()) + coming}`;
}

export function withReceipt(topology: Topology, slots: readonly number[], receipt: string): Topology {
  return withSlots(topology, slots, (slot) => {
    const { action } = slot;
    return action.receipt === receipt || action.state === undefined
      ? slot
      : { ...slot, action: { ...action, receipt } };
  });
}

export function isSourceReplaced(topology: Topology, slots: readonly number[], source: ServerInfo): boolean {
  const receipt = readReceipt(topology, slots);
  return receipt !== undefined && receipt.sourceRunId !== source.runId;
}

export function refuseLossSinceReceipt(
  topology: Topology,
  slots: readonly number[],
  { source, target }: Masters,
  coming: number,
): void {
  const receipt = readReceipt(topology, slots);
  if (receipt === undefined) return;
  const missing = receipt.due - coming - sum(target.keyspace.values());
  const keys = counted(missing, 'key');
  if (receipt.targetRunId === target.runId && flushesOf(target) > receipt.flushes) {
    throw keysLost(`${target.address} was flushed during the move${missing > 0 ? `, and lacks ${keys}` : ''}`);
  }
  const replaced = receipt.targetRunId !== target.runId ? target : receipt.sourceRunId !== source.runId && source;
  // The count is of all the target's keys, so whatever has ever left it may explain a shortfall.
  const explained = (server: ServerInfo): number => expiredOrEvicted(server) + maxDeleted(server);
  if (!replaced || missing <= explained(target) + (replaced === source ? explained(source) : 0)) return;
  const message = `${replaced.address} has restarted or become the master during the move, and lacks ${keys}`;
  // A new process has not counted the keys that the old one saw expire or deleted.
  const hint =
    'they may only have expired or been deleted before; if it came back with all its data, restore nothing, and add --accept-loss';
  throw target.keyspace.size > 0 && replaced === target ? keysLost(message).withHint(hint) : keysLost(message);
}

function readReceipt(
  topology: Topology,
  slots: readonly number[],
): { sourceRunId?: string; targetRunId?: string; flushes: number; due: number } | undefined {
  const receipt = slots.map((id) => FORMAT.exec(slotOf(topology, id).action.receipt ?? '')).find(Boolean);
  if (!receipt) return undefined;
  const [, sourceRunId, targetRunId, flushes, due] = receipt;
  return { sourceRunId, targetRunId, flushes: Number(flushes), due: Number(due) };
}

/**
 * Once a loss is on record, the counts have done their work. Which process the source was stays: a source that is
 * restored next has old keys back, and they must not overwrite the target's.
 */
function withoutCounts(topology: Topology, slots: readonly number[]): Topology {
  const receipt = readReceipt(topology, slots);
  return receipt === undefined ? topology : withReceipt(topology, slots, `1:${receipt.sourceRunId ?? ''}::0:0`);
}
