/**
 * A key on the target that records which slots it has received. It shares the fate of those slots' keys: a replica has
 * it, a flush removes it, and an old snapshot has an old one. The journal can show none of that.
 */
import { randomUUID } from 'node:crypto';
import * as v from 'valibot';
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import type { Remotes } from '../../clients/remotes.js';
import { asText } from '../../clients/resp.js';
import { callsOf, readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { OWN_KEY_PREFIX } from '../../model/keys.js';
import { SLOT_COUNT } from '../../model/slots.js';
import { requireGroup } from '../../model/topology.js';
import type { Group, Move } from '../../model/topology.js';
import type { WriteContext } from '../../routing/write-context.js';
import { FLUSHES } from '../../transfer/feeds/command-stats.js';
import {
  handedOverSlots,
  journalledSlots,
  receiptIdOf,
  sourceRunsOf,
  switchedSlots,
  withReceiptId,
  withSourceRuns,
} from './journal.js';

/**
 * A slot's stage is one character, so that a receipt stays about a kilobyte. A slot is `disputed` once its source has
 * taken a write after the switch.
 */
export const STAGES = { none: '-', copying: 'c', received: 'r', switched: 's', disputed: 'd' } as const;
type Stage = (typeof STAGES)[keyof typeof STAGES];

/** Each process's counts of flushes and evictions when the copy began, by its `run_id`. */
const LOSS_COUNTERS = v.record(v.string(), v.object({ flushes: v.number(), evicted: v.number() }));
const STORED = v.pipe(
  v.string(),
  v.parseJson(),
  v.object({ version: v.literal(1), id: v.string(), stages: v.string(), source: LOSS_COUNTERS, target: LOSS_COUNTERS }),
);
export type ReceiptData = v.InferOutput<typeof STORED>;
export type LossCounters = v.InferOutput<typeof LOSS_COUNTERS>;

/** `info` must have every section. */
export function lossCountersOf(info: ServerInfo): LossCounters[string] {
  return { flushes: callsOf(info, ...FLUSHES), evicted: info.evictedKeys };
}

/**
 * Includes the replicas, so that one that takes over is recognised. One that does not answer will count as restarted.
 */
async function readLossCounters(remotes: Remotes, { servers }: Group): Promise<LossCounters> {
  const answers = await Promise.allSettled(servers.map(({ server }) => remotes.info(server, 'all')));
  const infos = answers.flatMap((answer) => (answer.status === 'fulfilled' ? [answer.value] : []));
  return Object.fromEntries(infos.map((info) => [info.runId, lossCountersOf(info)]));
}

export function receiptKey(product: string, { source }: Pick<Move, 'source'>): Buffer {
  return Buffer.from(`${OWN_KEY_PREFIX}receipt:${product}:${source}`);
}

/** Undefined unless the target has the receipt, and with this id if one is given. */
export async function readReceipt(target: RedisConnection, key: Buffer, id?: string): Promise<ReceiptData | undefined> {
  const stored = v.safeParse(STORED, asText(await target.callInFirstDatabase(['GET', key])));
  return stored.success && stored.output.id === (id ?? stored.output.id) ? stored.output : undefined;
}

/** For the slots that are about to be copied. */
export async function issueReceipt(
  { remotes, writer }: WriteContext,
  server: RedisConnection,
  move: Move,
): Promise<Receipt> {
  const known = receiptIdOf(writer.topology, move);
  const id = known ?? randomUUID();
  if (known === undefined) await writer.update((topology) => withReceiptId(topology, move, id));
  const { topology } = writer;
  const key = receiptKey(topology.product, move);
  const switched = switchedSlots(topology, { ...move, slots: journalledSlots(topology, move) });
  const [source, target, stored, info] = await Promise.all([
    readLossCounters(remotes, requireGroup(topology, move.source)),
    readLossCounters(remotes, requireGroup(topology, move.target)),
    switched.length + handedOverSlots(topology, move).length > 0 ? readReceipt(server, key, id) : undefined,
    readInfo(server),
  ]);
  // A target that evicts the receipt must not take with it all that shows a loss on the source.
  if (info.maxMemory > 0 || info.evictedKeys > 0 || sourceRunsOf(topology, move) !== undefined) {
    const runs = Object.entries(source).map(([run_id, { flushes }]) => ({ run_id, flushes }));
    await writer.update((current) => withSourceRuns(current, move, runs));
  }
  if (stored !== undefined) {
    // What it says of slots that have switched is carried over, since the target may have lost them a moment ago.
    const carried = new Receipt(server, key, { ...stored, source });
    if (await carried.markCopying(move.slots)) return carried;
  }
  const stages = withStage(STAGES.none.repeat(SLOT_COUNT), move.slots, STAGES.copying);
  const fresh: ReceiptData = { version: 1, id, source, target, stages };
  await server.callInFirstDatabase(['SET', key, JSON.stringify(fresh)]);
  return new Receipt(server, key, fresh);
}

/** The receipt of a copy that this run is making. */
export class Receipt {
  constructor(
    private readonly target: RedisConnection,
    private readonly key: Buffer,
    private current: ReceiptData,
  ) {}

  /** What was last written, which outlives a flush of the target. */
  get data(): ReceiptData {
    return this.current;
  }

  /** False if the receipt is gone. */
  markCopying(slots: readonly number[]): Promise<boolean> {
    return this.rewrite(slots, STAGES.copying);
  }

  /**
   * Under the lock: behind the wave's last key, and before its replicas are waited for and the switch is stored. False
   * if the receipt is gone.
   */
  markReceived(slots: readonly number[]): Promise<boolean> {
    return this.rewrite(slots, STAGES.received);
  }

  /** Once the switch is stored. A journal that is rolled back past this point is then seen to be old. */
  async markSwitched(slots: readonly number[]): Promise<void> {
    await this.rewrite(slots, STAGES.switched).catch((error: unknown) => {
      if (!isReplyError(error, /^OOM/)) throw error;
    });
  }

  /** So that no later run takes the source's keys of these slots for leftovers. */
  async markDisputed(slots: readonly number[]): Promise<void> {
    await this.rewrite(slots, STAGES.disputed);
  }

  /** Never recreates a receipt that is gone, since it would then vouch for keys that were lost with it. */
  private async rewrite(slots: readonly number[], stage: Stage): Promise<boolean> {
    this.current = { ...this.current, stages: withStage(this.current.stages, slots, stage) };
    return (await this.target.callInFirstDatabase(['SET', this.key, JSON.stringify(this.current), 'XX'])) !== null;
  }
}

function withStage(stages: string, slots: readonly number[], stage: Stage): string {
  const changed = [...stages];
  for (const slot of slots) changed[slot] = stage;
  return changed.join('');
}
