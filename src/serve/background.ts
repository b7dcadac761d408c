/** What is read less often than the observation, each on a timer of its own, and kept for whoever asks. */
import { Remotes } from '../clients/remotes.js';
import type { Cluster } from '../edit/cluster.js';
import { messageOf } from '../model/errors.js';
import type { HistoryEntry } from '../model/history.js';
import { readSentinelReports } from './dashboard/sentinel-reports.js';
import type { SentinelReports } from './dashboard/sentinel-reports.js';
import type { Lookout } from './lookout.js';
import { countSlotKeys, NO_SLOT_KEYS } from './page/slot-keys.js';
import { TREND_STEP_MS, TrendLog } from './page/trends.js';
import type { Reading } from './reading.js';
import { repeat } from './repeat.js';

const HISTORY_PAUSE_MS = 3000;
const SENTINELS_PAUSE_MS = 5000;
const SLOT_KEYS_PAUSE_MS = 15_000;

export class Background {
  readonly trendLog = new TrendLog();
  history: readonly HistoryEntry[] = [];
  sentinels: SentinelReports = new Map();
  slotKeys = NO_SLOT_KEYS;
  private readonly remotes: Remotes;

  constructor(
    private readonly cluster: Cluster,
    private readonly lookout: Lookout,
    timeoutMs: number,
  ) {
    this.remotes = new Remotes(cluster.settings, timeoutMs);
  }

  /** Resolves once the signal has ended it. */
  async run(): Promise<void> {
    const { cluster, lookout, remotes } = this;
    cluster.signal.addEventListener('abort', () => remotes.close());
    this.trendLog.add(lookout.current);
    await Promise.all([
      repeat(TREND_STEP_MS, cluster.signal, () => this.trendLog.add(lookout.current)),
      this.every(HISTORY_PAUSE_MS, async () => {
        this.history = (await (await cluster.records())?.readHistory()) ?? [];
      }),
      this.every(
        SENTINELS_PAUSE_MS,
        async ({ seen }) => void (this.sentinels = await readSentinelReports(remotes, seen)),
      ),
      this.every(SLOT_KEYS_PAUSE_MS, async (reading) => void (this.slotKeys = await countSlotKeys(remotes, reading))),
    ]);
  }

  /** A failure keeps the last result. The observation that fails with it says why. */
  private async every(pauseMs: number, read: (reading: Reading) => Promise<void>): Promise<void> {
    const { report, signal } = this.cluster;
    const attempt = async (): Promise<void> => {
      const reading = this.lookout.current;
      if (reading) await read(reading).catch((error: unknown) => report.detail(messageOf(error)));
    };
    await attempt();
    await repeat(pauseMs, signal, attempt);
  }
}
