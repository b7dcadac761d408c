/**
 * After a switch the source's feed stays on, since a lock can be broken and a script can write any key. A write that
 * it shows to a switched slot is carried over to the sink if that is safe, and is otherwise reported and kept.
 */
import { slotOfKey } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import { DirtyKeys } from './copy-state.js';
import type { CopyState } from './copy-state.js';
import type { CopyResult, Feed, Page, Source, Transfer } from './interfaces.js';

/** What the detector needs of the source's follower. */
interface FollowedSource<S extends Source> {
  readonly source: S;
  readonly state: CopyState;
  readonly sinkFeed: Feed | undefined;
  barrier(): Promise<void>;
  findDatabases(): Promise<unknown>;
  pagesOfWritten(written: DirtyKeys, slots: readonly number[]): Page[];
  removeCopies(page: Page): Promise<void>;
}

export class LateWriteDetector<S extends Source> {
  /** Reported, and so never purged. */
  private readonly kept = new DirtyKeys();
  /** Late writes that the sink lacks, and those of them that it still lacked after `carryOver`. */
  private unreported: Page[] = [];
  private notCarried: Page[] | undefined;

  constructor(
    private readonly transfer: Transfer<S>,
    private readonly follower: FollowedSource<S>,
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

  /** Only a feed on the sink shows that no client has written the same keys there. */
  get canCarryOver(): boolean {
    return this.unreported.length > 0 && this.follower.sinkFeed !== undefined;
  }

  /** Reports the writes to switched slots. No deletion of the purge may be under way. */
  async check(): Promise<void> {
    const { state, source } = this.follower;
    if (state.late.bytes === 0) return;
    await this.collect(state.among(source.slots, 'switched'), async (page) =>
      this.differing({ ...page, keys: await this.stillWritten(page) }),
    );
    await this.report();
  }

  /** Must run however the transfer ends: a later run cannot know of these writes, and would purge their keys. */
  async finalCheck(): Promise<void> {
    const { state, source } = this.follower;
    const switched = state.among(source.slots, 'switched');
    // What a broken feed has reported is still true.
    if (switched.length > 0) await this.barrier().catch(() => undefined);
    try {
      await this.check();
    } catch (error) {
      // The sink may be what failed. A write that cannot be compared with it is reported all the same.
      await this.collect(switched, (page) => this.stillWritten(page));
      throw error;
    } finally {
      await this.report();
    }
  }

  /** For slots that have just switched: notes the keys in which the source took a write that the sink lacks. */
  async findLateWrites(slots: readonly number[]): Promise<void> {
    const { source, sinkFeed } = this.follower;
    await this.barrier();
    await this.collect(slots, async (page) => {
      const differing = await this.differing(page);
      if (differing.length === 0) return differing;
      const [live] = await Promise.all([source.notExpired({ ...page, keys: differing }), sinkFeed?.barrier()]);
      // A key that has expired on the source may have been written anew on the sink.
      const written = new Set(live);
      return differing.filter((key) => written.has(key) || this.isUntouchedOnSink(page, key));
    });
  }

  /** With the slots locked again: copies the late writes that no write on the sink contradicts. */
  async carryOver(): Promise<void> {
    const { source, sinkFeed } = this.follower;
    const copyAll = async (database: number, { absent = [], rest = [] }: CopyResult): Promise<void> => {
      if (absent.length > 0) await this.follower.removeCopies({ database, keys: absent });
      for (const more of rest) await copyAll(database, await more.copy());
    };
    await sinkFeed?.barrier();
    // Chosen before the first is copied, which the sink's feed reports too.
    const safe = this.unreported.map((page) => ({
      ...page,
      keys: page.keys.filter((key) => this.isUntouchedOnSink(page, key)),
    }));
    for (const page of safe.filter(({ keys }) => keys.length > 0)) {
      await copyAll(page.database, await this.transfer.sink.copy(source, page, true));
    }
    this.notCarried = await allEnded(
      this.unreported.map(async (page) => ({ ...page, keys: await this.differing(page) })),
    );
  }

  /** Call it once the sink is known to hold what was carried over. */
  forgetCarried(): void {
    this.unreported = this.notCarried ?? this.unreported;
  }

  async report(): Promise<void> {
    const keys = this.unreported.flatMap((page) => page.keys);
    [this.unreported, this.notCarried] = [[], undefined];
    for (const key of keys) this.kept.add(slotOfKey(key), key);
    if (keys.length > 0) await this.transfer.switch.reportLateWrites(keys);
  }

  /** False without a feed on the sink, since it cannot then be known. */
  private isUntouchedOnSink({ database }: Page, key: Buffer): boolean {
    const { sinkFeed, state } = this.follower;
    return sinkFeed !== undefined && !state.unverified.has(slotOfKey(key), key, database);
  }

  private async stillWritten(page: Page): Promise<readonly Buffer[]> {
    const keys = page.keys.filter((key) => !this.kept.has(slotOfKey(key), key));
    return keys.length === 0 ? [] : this.follower.source.notExpired({ ...page, keys }, true);
  }

  private async differing(page: Page): Promise<readonly Buffer[]> {
    if (page.keys.length === 0) return [];
    return (await this.transfer.sink.compare(this.follower.source, page)).map(({ key }) => key);
  }

  /**
   * Adds the late keys that `pick` returns to `unreported`. They leave `state.late` first, so that a later write marks
   * them again, and go back if they could not be examined.
   */
  private async collect(slots: readonly number[], pick: (page: Page) => Promise<readonly Buffer[]>): Promise<void> {
    const { follower } = this;
    const taken = new DirtyKeys();
    follower.state.late.moveTo(taken, slots);
    if (taken.bytes === 0) return;
    try {
      await follower.findDatabases();
      const pages = follower.pagesOfWritten(taken, slots);
      const picked = await allEnded(pages.map(async (page) => ({ ...page, keys: await pick(page) })));
      this.unreported.push(...picked.filter(({ keys }) => keys.length > 0));
    } catch (error) {
      taken.moveTo(follower.state.late, slots);
      throw error;
    }
  }
}
