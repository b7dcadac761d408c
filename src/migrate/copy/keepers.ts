/** How far each end of a copy can be trusted to hold the keys that the other end is about to lose. */
import { unmatchable } from '../../clients/digest.js';
import type { RedisConnection } from '../../clients/redis.js';
import { readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { describeSlots } from '../../model/change.js';
import type { Pacing } from '../../model/settings.js';
import type { Move, Topology } from '../../model/topology.js';
import type { Keeper, Page, Trust } from '../../transfer/interfaces.js';
import { ServerKeyspace } from '../../transfer/redis/server-keyspace.js';
import { ValueComparer } from '../../transfer/values/comparer.js';
import type { Verdict } from '../../transfer/values/comparer.js';
import { serverSide } from '../../transfer/values/side.js';
import type { Ends as MoveEnds } from './ends.js';
import { receiptIdOf } from './journal.js';
import { lossesOf, readReceipt, receiptKey, STAGES } from './receipt.js';
import type { Losses, ReceiptData } from './receipt.js';

type Ends = Omit<MoveEnds, 'move'>;

const ALIKE: readonly (Verdict | undefined)[] = ['same', 'gone', 'ttl'];
const EVICTING: Trust = { level: 'evicting' };
const PROVEN: Trust = { level: 'proven' };
const LIKELY: Trust = { level: 'likely' };
const doubted = (reason: string): Trust => ({ level: 'doubted', reason });

/** For slots that have switched, whose leftovers are on the source. */
export function targetAsKeeper(topology: Topology, move: Move, ends: Ends, { allowEviction }: Pacing): Keeper {
  const { target } = ends;
  const id = receiptIdOf(topology, move);
  const evicted = doubted(`${target.address} has evicted keys (--allow-eviction accepts that)`);
  const trust = async (): Promise<Trust> => {
    if (id === undefined) return LIKELY;
    const [receipt, info] = await Promise.all([
      readReceipt(target, receiptKey(topology.product, move), id),
      readInfo(target, 'all'),
    ]);
    // A cache can evict the receipt like any other key.
    if (receipt === undefined && allowEviction && info.evictedKeys > 0) {
      return lossesOf(info).flushes === 0 ? EVICTING : LIKELY;
    }
    if (receipt === undefined && info.evictedKeys > 0) return evicted;
    if (receipt === undefined) return doubted(`${target.address} has been flushed or has restarted without its data`);
    const disputed = move.slots.filter((slot) => receipt.stages[slot] === STAGES.disputed);
    if (disputed.length > 0) {
      return doubted(`${ends.source.address} took writes to ${describeSlots(disputed)} after the switch`);
    }
    const before = receipt.target[info.runId];
    // A snapshot can date from a try at the switch that was given up, so a new process needs the switch itself.
    const proofs: string[] = before === undefined ? [STAGES.switched] : [STAGES.received, STAGES.switched];
    const unproven = move.slots.filter((slot) => !proofs.includes(receipt.stages[slot] ?? ''));
    if (unproven.length > 0) {
      return doubted(`${target.address} has data from before it took over ${describeSlots(unproven)}`);
    }
    if (wasFlushed(info, receipt.target)) return doubted(`${target.address} has been flushed`);
    if (info.evictedKeys <= (before?.evicted ?? 0)) return PROVEN;
    return allowEviction ? EVICTING : evicted;
  };
  return keeperOn(target, move, ends, trust);
}

/**
 * Parts slots that have not switched by whether their copy has begun. The receipt says nothing of slots that were added
 * to the move later, and that is no reason to doubt the others.
 */
export async function partByReceipt(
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
export function sourceAsKeeper(topology: Topology, move: Move, ends: Ends, issued?: ReceiptData): Keeper {
  const { source, target } = ends;
  const id = receiptIdOf(topology, move);
  const trust = async (): Promise<Trust> => {
    if (id === undefined) return LIKELY;
    const [receipt, info] = await Promise.all([
      issued ?? readReceipt(target, receiptKey(topology.product, move), id),
      readInfo(source, 'all'),
    ]);
    // A target that filled up evicts the receipt first, and its move must still be able to go back.
    if (receipt === undefined && (await readInfo(target, 'stats')).evictedKeys > 0) return LIKELY;
    const copying: string[] = [STAGES.copying, STAGES.received];
    if (!move.slots.every((slot) => copying.includes(receipt?.stages[slot] ?? '')) || receipt === undefined) {
      return doubted(`the journal may be older than the data, or ${source.address} may have lost keys`);
    }
    if (wasFlushed(info, receipt.source)) return doubted(`${source.address} has been flushed`);
    if (info.runId in receipt.source) return PROVEN;
    return info.fields.get('aof_enabled') === '1' ? LIKELY : doubted(`${source.address} has restarted`);
  };
  return keeperOn(source, move, ends, trust);
}

/** CONFIG RESETSTAT takes the count to 0, and a restart begins it there. */
function wasFlushed(info: ServerInfo, before: Losses): boolean {
  const { flushes } = lossesOf(info);
  return flushes > 0 && flushes !== before[info.runId]?.flushes;
}

function keeperOn(server: RedisConnection, { slots }: Move, ends: Ends, trust: () => Promise<Trust>): Keeper {
  const keyspace = new ServerKeyspace(server);
  return {
    ...{ name: server.address, slots, trust },
    scan: (some) => keyspace.scan(some),
    absent: (page) => keyspace.absent(page),
    digest: async (page) => unmatchable((await keyspace.digest(page)).digests),
    differing: (page) => differing(ends, page),
  };
}

async function differing({ source, target }: Ends, { database, keys }: Page): Promise<Buffer[]> {
  const verdicts = await new ValueComparer(serverSide(source, database), serverSide(target, database)).compare(keys);
  return keys.filter((_, index) => !ALIKE.includes(verdicts[index]));
}
