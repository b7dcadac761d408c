/**
 * Lets a later run see that the target lost keys while no run was looking. A slot's action records which processes the
 * two masters were, how often the target had been flushed, and how many keys it holds once the started slots arrive.
 */
import type { ServerInfo } from '../../clients/server-info.js';
import { counted, sum } from '../../model/quantities.js';
import { slotOf, withSlots } from '../../model/topology.js';
import type { Topology } from '../../model/topology.js';
import { keysLost } from './comparison.js';
import { expiredOrEvicted, flushesOf, mostDeleted } from './removals.js';

export interface Masters {
  readonly source: ServerInfo;
  readonly target: ServerInfo;
}

const FORMAT = /^1:(\w*):(\w*):(\d+):(\d+)$/;

/** `coming` is what the source holds of the started slots. */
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
  const explained = (server: ServerInfo): number => expiredOrEvicted(server) + mostDeleted(server);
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
export function withoutCounts(topology: Topology, slots: readonly number[]): Topology {
  const receipt = readReceipt(topology, slots);
  return receipt === undefined ? topology : withReceipt(topology, slots, `1:${receipt.sourceRunId ?? ''}::0:0`);
}
