/** Polls what changes more slowly than the cluster's status, each on its own timer, and caches the results. */
import { setTimeout } from 'node:timers/promises';
import { Remotes } from '../clients/remotes.js';
import { sampleSlots } from '../keyspace/slot-scan.js';
import type { SlotSample } from '../keyspace/slot-scan.js';
import type { HistoryEntry } from '../model/audit.js';
import { messageOf } from '../model/errors.js';
import type { SlotKeys } from '../model/page.js';
import { sum } from '../model/quantities.js';
import { isSplit, servingGroup } from '../model/routes.js';
import { ALL_SLOTS } from '../model/slots.js';
import { slotsInvolving } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { readSentinelReports } from './dashboard-documents.js';
import type { SentinelReports } from './dashboard-documents.js';
import type { PollResult, StatusCache } from './status-cache.js';
import { TREND_INTERVAL_MS, TrendLog } from './trends.js';

const HISTORY_INTERVAL_MS = 3000;
const SENTINELS_INTERVAL_MS = 5000;
const SLOT_KEYS_INTERVAL_MS = 15_000;

export class BackgroundPoller {
  readonly trendLog = new TrendLog();
  history: readonly HistoryEntry[] = [];
  sentinels: SentinelReports = new Map();
  slotKeys = NO_SLOT_KEYS;
  private readonly remotes: Remotes;

  constructor(
    private readonly cluster: Cluster,
    private readonly cache: StatusCache,
    timeoutMs: number,
  ) {
    this.remotes = new Remotes(cluster.settings, timeoutMs);
  }

  /** Resolves once the cluster's signal aborts. */
  async run(): Promise<void> {
    const { cluster, cache, remotes } = this;
    cluster.signal.addEventListener('abort', () => remotes.close());
    this.trendLog.add(cache.current);
    await Promise.all([
      repeat(TREND_INTERVAL_MS, cluster.signal, () => this.trendLog.add(cache.current)),
      this.every(HISTORY_INTERVAL_MS, async () => {
        this.history = (await (await cluster.records())?.readHistory()) ?? [];
      }),
      this.every(
        SENTINELS_INTERVAL_MS,
        async ({ seen }) => void (this.sentinels = await readSentinelReports(remotes, seen)),
      ),
      this.every(SLOT_KEYS_INTERVAL_MS, async (poll) => void (this.slotKeys = await countSlotKeys(remotes, poll))),
    ]);
  }

  /** A failure keeps the last result. It is only logged as detail, since the status poll reports the same cause. */
  private async every(pauseMs: number, read: (poll: PollResult) => Promise<void>): Promise<void> {
    const { report, signal } = this.cluster;
    const attempt = async (): Promise<void> => {
      const poll = this.cache.current;
      if (poll) await read(poll).catch((error: unknown) => report.detail(messageOf(error)));
    };
    await attempt();
    await repeat(pauseMs, signal, attempt);
  }
}

/** Runs `task`, which must not throw, after each pause until `signal` ends it. Two runs never overlap. */
export async function repeat(pauseMs: number, signal: AbortSignal, task: () => Promise<void> | void): Promise<void> {
  while (await setTimeout(pauseMs, true, { signal }).catch(() => false)) await task();
}

const NO_SLOT_KEYS: SlotKeys = { counts: ALL_SLOTS.map(() => null), estimated: false };

/** A stock server keeps no count by slot, so about this many of its keys are read for each slot that it has. */
const SAMPLES_PER_SLOT = 32;

/**
 * Keys by slot, for the page's map, at a cost that does not grow with the number of keys. It asks one master at a time,
 * and the slots of one that does not answer are unknown.
 */
async function countSlotKeys(remotes: Remotes, { seen: { topology }, servers }: PollResult): Promise<SlotKeys> {
  const samples = new Map<number, SlotSample | undefined>();
  for (const { id, servers: members } of topology.groups) {
    const master = servers.get(members[0]?.server ?? '');
    const budget = slotsInvolving(topology, id).length * SAMPLES_PER_SLOT;
    // Pika can report a full slot as empty.
    if (master === undefined || master.flavour === 'pika' || budget === 0) continue;
    samples.set(id, await sampleSlots(remotes, master, budget).catch(() => undefined));
  }
  const counts = topology.slots.map((slot) => {
    const holders = (isSplit(slot) ? [slot.group_id, servingGroup(slot)] : [servingGroup(slot)]).map((id) =>
      samples.get(id),
    );
    if (holders.includes(undefined)) return null;
    return Math.round(sum(holders.map((holder) => holder?.keys[slot.id] ?? 0)));
  });
  return { counts, estimated: [...samples.values()].some((sample) => sample?.estimated) };
}
