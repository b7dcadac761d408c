/**
 * The names that a copy has listed on its source, and digests of the strings that it has read, so that the comparison
 * and the purge need not read them again: the source's one thread is what limits a move. It only saves time. Whatever
 * it cannot vouch for is read afresh.
 */
import { keysOfGroups, matchGroups } from '../../clients/compare-scripts.js';
import type { StringGroup } from '../../clients/compare-scripts.js';
import type { RedisConnection } from '../../clients/redis.js';
import type { DeletionPermit } from '../../deletion/guard.js';
import { SLOT_COUNT, slotOfKey } from '../../model/slots.js';
import { DirtyKeys } from '../../transfer/copy-state.js';
import type { Keeper, KeyWrite, Leftovers, Page } from '../../transfer/interfaces.js';
import { PackedStrings } from '../../transfer/redis/key-reader.js';
import type { ServerKeyspace } from '../../transfer/redis/server-keyspace.js';
import type { ServerSource } from '../../transfer/redis/server-source.js';
import { inPages, without } from '../../transfer/step-queue.js';
import { CachedPage } from './cached-page.js';

/** For each source: some three million short names. A wave that is larger, or is written more, is read again. */
const MAX_BYTES = 64 * 1024 * 1024;
const MAX_WRITTEN_BYTES = 16 * 1024 * 1024;

interface CachedWave {
  readonly slots: ReadonlySet<number>;
  /** By the memory that their names are views of. */
  readonly pages: Map<ArrayBufferLike, CachedPage>;
  /** The keys that were written since the scan began. */
  readonly written: DirtyKeys;
  bytes: number;
  state: 'scanning' | 'scanned' | 'purging';
}

export class WaveCache {
  private wave: CachedWave | undefined;

  constructor(private readonly source: ServerSource) {}

  /** Takes every write of the source. */
  addWrite({ key, database }: KeyWrite): void {
    const { wave } = this;
    if (wave === undefined || wave.state === 'purging') return;
    const slot = slotOfKey(key);
    if (wave.slots.has(slot)) wave.written.add(slot, key, database);
    if (wave.written.bytes > MAX_WRITTEN_BYTES) this.wave = undefined;
  }

  /** Takes the keys that a script has read, and the pack that it made of them. */
  addPack(keys: readonly Buffer[], pack: Buffer): void {
    this.grow(this.pageOf(keys)?.addStrings(keys, new PackedStrings(pack)) ?? 0);
  }

  /** The first scan of some slots reads the server, and the next ones only what has changed. */
  async *scan(slots: readonly number[]): AsyncGenerator<Page, void> {
    if (this.has(slots)) return yield* this.scanAgain(this.wave as CachedWave, slots);
    const wave: CachedWave = {
      slots: new Set(slots),
      pages: new Map(),
      written: new DirtyKeys(),
      bytes: 0,
      state: 'scanning',
    };
    this.wave = wave;
    for await (const page of this.source.scanServer(slots)) {
      if (this.wave !== wave) wave.pages.clear();
      yield this.wave === wave && page.keys.length > 0 ? this.addPage(wave, page) : page;
    }
    wave.state = 'scanned';
  }

  /** Those of the slots in which the target has another number of keys than the source. */
  async unevenSlots(target: ServerKeyspace, slots: readonly number[]): Promise<readonly number[]> {
    const uneven = new Set<number>();
    for (const database of await target.databases()) {
      const [here, there] = await Promise.all([this.source.keyspace, target].map((each) => each.countSlots(database)));
      if (here === undefined || there === undefined) return slots;
      for (const slot of slots) if (here.get(slot) !== there.get(slot)) uneven.add(slot);
    }
    return [...uneven];
  }

  /** Gives the keys of the page that the target may not have as the source does. */
  async compare(target: RedisConnection, page: Page): Promise<readonly Buffer[]> {
    return withoutGroups(page, await matchGroups(target, page.database, this.groupsOf(page)));
  }

  /** The same leftovers, with a first scan that reads nothing, and a cheaper way to delete what is as it was copied. */
  cachedLeftovers(leftovers: Leftovers, permit: DeletionPermit): Leftovers {
    return {
      ...leftovers,
      scan: (slots) => (this.has(slots) ? this.scanAgain(this.wave as CachedWave, slots, true) : leftovers.scan(slots)),
      removeIfEqual: (page, digests) => {
        this.source.expectDeletion(page.keys);
        return leftovers.removeIfEqual(page, digests);
      },
      removeIfAsCopied: (page, keeper) => this.removeIfAsCopied(page, keeper, permit),
    };
  }

  /** Where a proven keeper has another value, a client wrote it. So only the key must be there, and no value is read. */
  private async removeIfAsCopied(page: Page, keeper: Keeper, permit: DeletionPermit): Promise<readonly Buffer[]> {
    const groups = this.groupsOf(page);
    if (groups.length === 0) return page.keys;
    const [absent, { level }] = await Promise.all([keeper.absent(page), keeper.trust()]);
    if (level !== 'proven') return page.keys;
    const kept = absent.length === 0 ? groups : this.groupsOf(without(page, absent));
    this.source.expectDeletion(keysOfGroups(kept));
    return withoutGroups(page, await permit.deleteEqualGroups(page.database, kept));
  }

  private has(slots: readonly number[]): boolean {
    const { wave } = this;
    return wave?.state === 'scanned' && slots.every((slot) => wave.slots.has(slot));
  }

  /** The keys that were found, those that were written since, and any slot that has more keys than those. */
  private async *scanAgain(wave: CachedWave, slots: readonly number[], isLast = false): AsyncGenerator<Page, void> {
    const { source } = this;
    const databases = await source.databases();
    const counts = await Promise.all(databases.map((database) => source.keyspace.countSlots(database)));
    await source.barrier();
    if (this.wave !== wave) return void (yield* source.scanServer(slots));
    if (isLast) wave.state = 'purging';
    const found = new Map(databases.map((database) => [database, new Uint32Array(SLOT_COUNT)]));
    const wanted = new Uint8Array(SLOT_COUNT);
    for (const slot of slots) wanted[slot] = 1;
    for (const page of wave.pages.values()) {
      const { database } = page;
      const bySlot = found.get(database) ?? new Uint32Array(SLOT_COUNT);
      // A written key comes later, and apart from its page, so that its old digest is never used.
      const isDue = (key: Buffer): boolean => {
        const slot = slotOfKey(key);
        bySlot[slot] = (bySlot[slot] ?? 0) + 1;
        return wanted[slot] === 1 && !wave.written.has(slot, key, database);
      };
      yield { database, keys: page.keys().filter(isDue) };
    }
    for (const database of databases) {
      for (const keys of inPages(wave.written.list(slots, database))) {
        // A purge takes a key that is on neither server for one that the keeper has, which would hide a loss.
        yield without({ database, keys }, isLast ? await source.absent({ database, keys }) : []);
      }
    }
    const isShort = (slot: number): boolean =>
      databases.some(
        (database, at) =>
          (counts[at]?.get(slot) ?? 0) > (found.get(database)?.[slot] ?? 0) + wave.written.count([slot]),
      );
    const short = slots.filter(isShort);
    if (short.length > 0) yield* source.scanServer(short);
  }

  private addPage(wave: CachedWave, page: Page): Page {
    const cached = new CachedPage(page);
    wave.pages.set(cached.names.buffer, cached);
    this.grow(cached.names.length);
    return { ...page, keys: cached.keys() };
  }

  private pageOf([first]: readonly Buffer[]): CachedPage | undefined {
    return first && this.wave?.pages.get(first.buffer);
  }

  private groupsOf({ keys }: Page): StringGroup[] {
    return this.pageOf(keys)?.wholeGroups(keys) ?? [];
  }

  private grow(bytes: number): void {
    if (this.wave !== undefined && (this.wave.bytes += bytes) > MAX_BYTES) this.wave = undefined;
  }
}

function withoutGroups(page: Page, groups: readonly StringGroup[]): readonly Buffer[] {
  const keys = keysOfGroups(groups);
  return keys.length === page.keys.length ? [] : without(page, keys).keys;
}
