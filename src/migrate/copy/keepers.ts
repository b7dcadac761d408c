/**
 * A keeper is the server that keeps the keys which the other server of a move is about to delete. This file judges, by
 * the receipt and the server's counters, how far it can be trusted to have them.
 */
import { unmatchable } from '../../clients/compare-scripts.js';
import type { RedisConnection } from '../../clients/redis.js';
import { readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { describeSlots } from '../../model/change.js';
import { failed } from '../../model/errors.js';
import type { Pacing } from '../../model/settings.js';
import { requireMaster } from '../../model/topology.js';
import type { Move, Topology } from '../../model/topology.js';
import type { WriteContext } from '../../routing/write-context.js';
import type { Keeper, Page, Trust } from '../../transfer/interfaces.js';
import { ServerKeyspace } from '../../transfer/redis/server-keyspace.js';
import { serverSide, ValueComparer } from '../../transfer/redis/value-comparer.js';
import type { Verdict } from '../../transfer/redis/value-comparer.js';
import type { MoveConnections } from '../connections.js';
import {
  disputedSlots,
  handedOverSlots,
  journalledSlots,
  receiptIdOf,
  sourceRunsOf,
  withoutHandedOver,
} from './journal.js';
import { lossCountersOf, readReceipt, receiptKey, STAGES } from './receipt.js';
import type { ReceiptData } from './receipt.js';

type Masters = Omit<MoveConnections, 'move'>;
/** By `run_id`. */
type FlushCounts = Readonly<Record<string, { readonly flushes: number }>>;

const MATCHING_VERDICTS: readonly (Verdict | undefined)[] = ['same', 'gone', 'ttl'];
const EVICTING: Trust = { level: 'evicting' };
const PROVEN: Trust = { level: 'proven' };
const LIKELY: Trust = { level: 'likely' };
const doubted = (reason: string): Trust => ({ level: 'doubted', reason });

/** For slots that have switched, whose leftovers are on the source. Late writes to `excused` slots raise no doubt. */
export function targetAsKeeper(
  topology: Topology,
  move: Move,
  masters: Masters,
  { allowEviction }: Pacing,
  excused: readonly number[] = [],
): Keeper {
  const { target } = masters;
  const id = receiptIdOf(topology, move);
  const evicted = doubted(`${target.address} has evicted keys (--allow-eviction accepts that)`);
  const inJournal = disputedSlots(topology, move);
  const trust = async (): Promise<Trust> => {
    if (id === undefined) return LIKELY;
    const [receipt, info] = await Promise.all([
      readReceipt(target, receiptKey(topology.product, move), id),
      readInfo(target, 'all'),
    ]);
    const disputed = move.slots.filter(
      (slot) => (inJournal.includes(slot) || receipt?.stages[slot] === STAGES.disputed) && !excused.includes(slot),
    );
    if (disputed.length > 0) {
      return doubted(`${masters.source.address} took writes to ${describeSlots(disputed)} after the switch`);
    }
    // A cache can evict the receipt like any other key.
    if (receipt === undefined && allowEviction && info.evictedKeys > 0) {
      return lossCountersOf(info).flushes === 0 ? EVICTING : LIKELY;
    }
    if (receipt === undefined && info.evictedKeys > 0) return evicted;
    if (receipt === undefined) return doubted(`${target.address} has been flushed or has restarted without its data`);
    const before = receipt.target[info.runId];
    // A snapshot can date from a switch that was given up, so after a restart `received` is no proof.
    const proofs: string[] = [STAGES.switched, STAGES.disputed, ...(before === undefined ? [] : [STAGES.received])];
    const unproven = move.slots.filter((slot) => !proofs.includes(receipt.stages[slot] ?? ''));
    if (unproven.length > 0) {
      return doubted(`${target.address} has data from before it took over ${describeSlots(unproven)}`);
    }
    if (wasFlushed(info, receipt.target)) return doubted(`${target.address} has been flushed`);
    if (info.evictedKeys <= (before?.evicted ?? 0)) return PROVEN;
    return allowEviction ? EVICTING : evicted;
  };
  return keeperOn(target, move, masters, trust);
}

/**
 * Groups slots that have not switched by whether their copy has begun. The receipt says nothing of slots that were
 * added to the move later, and that is no reason to doubt the others.
 */
export async function groupByReceipt(
  topology: Topology,
  move: Move,
  target: RedisConnection,
  issued?: ReceiptData,
): Promise<Move[]> {
  const receipt =
    issued ?? (await readReceipt(target, receiptKey(topology.product, move), receiptIdOf(topology, move)));
  const isAdded = (slot: number): boolean => receipt?.stages[slot] === STAGES.none;
  const parts = [move.slots.filter(isAdded), move.slots.filter((slot) => !isAdded(slot))];
  return parts.filter((slots) => slots.length > 0).map((slots) => ({ ...move, slots }));
}

/** For slots that have not switched, whose copies are on the target. `issued` is this run's own receipt, if any. */
export function sourceAsKeeper(topology: Topology, move: Move, masters: Masters, issued?: ReceiptData): Keeper {
  const { source, target } = masters;
  const id = receiptIdOf(topology, move);
  const trust = async (): Promise<Trust> => {
    if (id === undefined) return LIKELY;
    const [receipt, info] = await Promise.all([
      issued ?? readReceipt(target, receiptKey(topology.product, move), id),
      readInfo(source, 'all'),
    ]);
    // A target that filled up evicts the receipt first, and its move must still be able to go back.
    if (receipt === undefined && (await readInfo(target, 'stats')).evictedKeys > 0) {
      const runs = sourceRunsOf(topology, move);
      const known = runs && sourceTrust(info, Object.fromEntries(runs.map((run) => [run.run_id, run])));
      return known?.level === 'doubted' ? known : LIKELY;
    }
    const copying: string[] = [STAGES.copying, STAGES.received];
    if (!move.slots.every((slot) => copying.includes(receipt?.stages[slot] ?? '')) || receipt === undefined) {
      return doubted(`the journal may be older than the data, or ${source.address} may have lost keys`);
    }
    return sourceTrust(info, receipt.source);
  };
  return keeperOn(source, move, masters, trust);
}

function sourceTrust(info: ServerInfo, before: FlushCounts): Trust {
  if (wasFlushed(info, before)) return doubted(`${info.address} has been flushed`);
  if (info.runId in before) return PROVEN;
  return info.fields.get('aof_enabled') === '1' ? LIKELY : doubted(`${info.address} has restarted`);
}

/** CONFIG RESETSTAT takes the count to 0, and a restart begins it there. */
function wasFlushed(info: ServerInfo, before: FlushCounts): boolean {
  const { flushes } = lossCountersOf(info);
  return flushes > 0 && flushes !== before[info.runId]?.flushes;
}

function keeperOn(server: RedisConnection, { slots }: Move, masters: Masters, trust: () => Promise<Trust>): Keeper {
  const keyspace = new ServerKeyspace(server);
  return {
    ...{ name: server.address, slots, trust },
    scan: (some) => keyspace.scan(some),
    absent: (page) => keyspace.absent(page),
    digest: async (page) => unmatchable((await keyspace.digest(page)).digests),
    differing: (page) => differing(masters, page),
  };
}

async function differing({ source, target }: Masters, { database, keys }: Page): Promise<Buffer[]> {
  const verdicts = await new ValueComparer(serverSide(source, database), serverSide(target, database)).compare(keys);
  return keys.filter((_, index) => !MATCHING_VERDICTS.includes(verdicts[index]));
}

/**
 * Keys that were purged from the source exist only on the target. If it has lost them, this fails with `keys-lost` in
 * every run, until `--accept-loss` clears the journal's record of them.
 */
export async function refuseLossOfPurged(context: WriteContext, move: Move): Promise<void> {
  const { remotes, writer, pacing } = context;
  const { topology } = writer;
  const unfinished = new Set(journalledSlots(topology, move));
  const slots = handedOverSlots(topology, move).filter((slot) => !unfinished.has(slot));
  if (slots.length === 0) return;
  const target = await remotes.server(requireMaster(topology, move.target));
  // Only the target is asked, so this works while the source is down.
  const trust = await targetAsKeeper(topology, { ...move, slots }, { source: target, target }, pacing).trust();
  if (trust.level !== 'doubted') return;
  const message = `${trust.reason}, so keys of ${describeSlots(slots)}, which had moved to it, are lost`;
  await refuseLoss(context, { ...move, slots }, message);
}

/** The same for a purge that was cut short. `refuseLastCopies` comes first, since what the source still has is no loss. */
export async function refuseLossOfPartlyPurged(
  context: WriteContext,
  connections: MoveConnections,
  refuseLastCopies: () => Promise<void>,
): Promise<void> {
  const { topology } = context.writer;
  const slots = handedOverSlots(topology, connections.move).filter((slot) => connections.move.slots.includes(slot));
  if (slots.length === 0) return;
  const move = { ...connections.move, slots };
  const trust = await targetAsKeeper(topology, move, connections, context.pacing, slots).trust();
  if (trust.level !== 'doubted') return;
  await refuseLastCopies();
  const purged = `any keys of ${describeSlots(slots)} that were already deleted from ${connections.source.address}`;
  await refuseLoss(context, move, `${trust.reason}, so ${purged} are lost`);
}

async function refuseLoss({ writer, pacing, report }: WriteContext, move: Move, message: string): Promise<void> {
  if (pacing.acceptLoss !== true) {
    throw failed('keys-lost', message, {
      hint: 'restore them from a backup or a replica if you can; to go on without them, add --accept-loss',
    });
  }
  report.warn(message);
  await writer.update((stored) => withoutHandedOver(stored, move));
}
