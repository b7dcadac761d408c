/** A dashboard has no place for copies or drain marks, so they are kept in the coordinator, under a lock of our own. */
import type { AdminApi } from '../clients/codis-api.js';
import type { Context } from '../clients/context.js';
import type { Caller } from '../model/audit.js';
import { afterChange } from '../model/change.js';
import type { Change } from '../model/change.js';
import { CodisError, messageOf } from '../model/errors.js';
import { pause } from '../model/stop.js';
import { withJournal } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { describeOwner } from '../product/lock.js';
import type { Store, Writer } from '../zk-store/store.js';

const JOURNAL_CHANGES: readonly Change['kind'][] = ['set-drained', 'remove-group', 'assign-slots', 'move-slots'];
const RETRY_MS = 200;

/**
 * The store, if this dashboard holds its lock: with `--dashboard`, an environment variable may name another cluster's.
 */
export async function storeIfOwnedBy(
  { report }: Context,
  { model }: AdminApi,
  store: Store | undefined,
): Promise<Store | undefined> {
  try {
    return (await store?.readLock(model.product_name))?.token === model.token ? store : undefined;
  } catch (error) {
    report.warn(`${messageOf(error)}; going on without the journal of copies and drained groups`);
    return undefined;
  }
}

/** Taken on first use, and held to the end of the edit, so that two runs never move slots at once. */
export class JournalLock {
  private writer: Writer | undefined;

  constructor(
    private readonly context: Context,
    readonly store: Store,
    private readonly product: string,
    private readonly caller: Caller,
  ) {}

  get writes(): number {
    return this.writer?.writes ?? 0;
  }

  /** Only the journal may be changed through the returned writer. */
  async take(): Promise<Writer> {
    const { store, product } = this;
    const { settings, report, signal } = this.context;
    const deadline = performance.now() + settings.lockTimeoutMs;
    for (let isAnnounced = false; ; isAnnounced = true) {
      this.writer ??= await store.tryLockJournal(product, this.caller);
      if (this.writer !== undefined) return this.writer;
      const owner = await store.readJournalLock(product);
      const holder = owner === undefined ? 'another run' : describeOwner(owner);
      if (performance.now() >= deadline) {
        throw new CodisError('locked', 'locked', `the slots of product ${product} are locked by ${holder}`, {
          hint: 'run the command again later, or wait with --lock-timeout; to see the move: codis-admin move status',
        });
      }
      if (!isAnnounced) report.note(`waiting for the lock, held by ${holder}`);
      await pause(RETRY_MS, signal);
    }
  }

  /** Stores what the change does to the journal. A move ends its own copies. */
  async record(change: Change): Promise<void> {
    if (!JOURNAL_CHANGES.includes(change.kind)) return;
    const edit = (topology: Topology): Topology => {
      const { journal } = afterChange(topology, change);
      return withJournal(topology, change.kind === 'move-slots' ? { drained: journal.drained } : journal);
    };
    const stored = await this.store.load(this.product, []);
    if (stored === undefined || JSON.stringify(edit(stored).journal) === JSON.stringify(stored.journal)) return;
    await (await this.take()).update(edit);
  }

  async release(): Promise<void> {
    await this.writer?.release();
  }
}
