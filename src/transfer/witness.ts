/**
 * After a switch the source's feed stays on, since a lock can be broken and a script can write any key. A write that
 * it shows to a switched slot is carried over to the sink if that is safe, and is otherwise reported and kept.
 */
import { slotOfKey } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import { DirtyKeys } from './dirty-keys.js';
import type { Follower } from './follower.js';
import type { CopyResult, Page, Source, Transfer } from './interfaces.js';

const BATCH_KEYS = 20_000;

export class Witness<S extends Source> {
  /** Reported, and so never purged. */
  private readonly kept = new DirtyKeys();

  constructor(
    private readonly transfer: Transfer<S>,
    private readonly follower: Follower<S>,
  ) {}

  barrier(): Promise<void> {
    return this.follower.barrier();
  }

  /** Whether the key has been written since its slot switched, as far as the feed has reported. */
  isWritten(key: Buffer): boolean {
    const { late } = this.follower.state;
    if (late.bytes === 0 && this.kept.bytes === 0) return false;
    const slot = slotOfKey(key);
    return late.has(slot, key) || this.kept.has(slot, key);
  }

  get isOverHighWater(): boolean {
    return this.follower.state.isOverHighWater;
  }

  /** Reports the writes to switched slots. No deletion of the purge may be under way. */
  async check(): Promise<void> {
    const { state, source } = this.follower;
    if (state.late.bytes === 0) return;
    for (const keys of state.late.takeInBatches(state.among(source.slots, 'switched'), BATCH_KEYS)) {
      const written = await this.inEachDatabase(keys, async (page) =>
        this.differing({ ...page, keys: await source.notExpired(page) }),
      );
      await this.report(written.flatMap((page) => page.keys));
    }
  }

  /** The keys of slots that have just switched in which the source took a write that the sink lacks. */
  async findLateWrites(slots: readonly number[]): Promise<Page[]> {
    const { state, source } = this.follower;
    await this.barrier();
    const keys = slots.flatMap((slot) => state.late.list(slot));
    return this.inEachDatabase(keys, async (page) => {
      const differing = await this.differing(page);
      if (differing.length === 0) return differing;
      const [live] = await Promise.all([
        source.notExpired({ ...page, keys: differing }),
        this.follower.sinkFeed?.barrier(),
      ]);
      // A key that has expired on the source may have been written anew on the sink.
      const written = new Set(live);
      return differing.filter((key) => written.has(key) || this.isUntouchedOnSink(key));
    });
  }

  /** With the slots locked again: copies the late writes that no write on the sink contradicts. */
  async carryOver(slots: readonly number[]): Promise<void> {
    const { source } = this.follower;
    const { sink } = this.transfer;
    const copyAll = async (database: number, { absent = [], rest = [] }: CopyResult): Promise<void> => {
      if (absent.length > 0) await this.follower.removeCopies({ database, keys: absent });
      for (const more of rest) await copyAll(database, await more.copy());
    };
    const pages = await this.findLateWrites(slots);
    // Chosen before the first is copied, which the sink's feed reports too.
    const safe = pages.map((page) => ({ ...page, keys: page.keys.filter((key) => this.isUntouchedOnSink(key)) }));
    for (const page of safe.filter(({ keys }) => keys.length > 0)) {
      await copyAll(page.database, await sink.copy(source, page, true));
    }
    const left = await allEnded(pages.map((page) => this.differing(page)));
    const { late } = this.follower.state;
    for (const slot of slots) late.take(slot);
    for (const key of left.flat()) this.kept.add(slotOfKey(key), key);
  }

  /** Ends the switch of these slots. `late` is what `findLateWrites` gave, unless it has been carried over since. */
  async settle(slots: readonly number[], late: readonly Page[]): Promise<void> {
    const { state } = this.follower;
    state.set(slots, 'switched');
    await this.report([...slots.flatMap((slot) => this.kept.list(slot)), ...late.flatMap(({ keys }) => keys)]);
  }

  /** Without a feed on the sink, nothing shows that. */
  private isUntouchedOnSink(key: Buffer): boolean {
    const { sinkFeed, state } = this.follower;
    return sinkFeed !== undefined && !state.unverified.has(slotOfKey(key), key);
  }

  private async report(keys: readonly Buffer[]): Promise<void> {
    for (const key of keys) this.kept.add(slotOfKey(key), key);
    if (keys.length > 0) await this.transfer.switch.reportLateWrites(keys);
  }

  private async differing(page: Page): Promise<readonly Buffer[]> {
    if (page.keys.length === 0) return [];
    return (await this.transfer.sink.compare(this.follower.source, page)).map(({ key }) => key);
  }

  /** Gives the pages in which `pick` has picked any key. */
  private async inEachDatabase(
    keys: readonly Buffer[],
    pick: (page: Page) => Promise<readonly Buffer[]>,
  ): Promise<Page[]> {
    const { follower } = this;
    if (keys.length === 0) return [];
    await follower.findDatabases();
    const picked = [...follower.pagesOf(keys, follower.state.databases)].map(async (page) => ({
      database: page.database,
      keys: await pick(page),
    }));
    return (await allEnded(picked)).filter((page) => page.keys.length > 0);
  }
}
