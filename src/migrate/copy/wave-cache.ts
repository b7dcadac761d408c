/**
 * What the copy of one wave has read from a codis-server, so that the comparison and the purge need not read it again:
 * the source's one thread is what limits a move. It only saves time. Whatever it cannot vouch for is read afresh.
 */
import { matchPack } from '../../clients/compare-scripts.js';
import type { PackedMatch } from '../../clients/compare-scripts.js';
import type { RedisConnection } from '../../clients/redis.js';
import type { DeletionPermit } from '../../deletion/guard.js';
import { SLOT_COUNT, slotOfKey } from '../../model/slots.js';
import { DirtyKeys } from '../../transfer/copy-state.js';
import type { KeyWrite, Leftovers, Page } from '../../transfer/interfaces.js';
import { PackedStrings } from '../../transfer/redis/key-reader.js';
import type { ServerKeyspace } from '../../transfer/redis/server-keyspace.js';
import type { ServerSource } from '../../transfer/redis/server-source.js';
import { inPages } from '../../transfer/step-queue.js';
import type { MoveConnections } from '../connections.js';

/** For each source. A wave that is larger is read again. */
const MAX_BYTES = 32 * 1024 * 1024;
/** What the runtime spends on a name, beyond its bytes. */
const NAME_BYTES = 120;

interface CopiedStrings {
  readonly pack: Buffer;
  /** In the order of the pack. */
  readonly keys: readonly Buffer[];
}

interface CachedWave {
  readonly slots: ReadonlySet<number>;
  readonly pages: Page[];
  /** By the first key of the page that they were copied with. */
  readonly strings: Map<Buffer, CopiedStrings>;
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
    this.grow(0);
  }

  /** Takes the keys that a script has read, and the pack that it made of them. */
  addPack(keys: readonly Buffer[], pack: Buffer): void {
    if (this.wave === undefined || keys[0] === undefined) return;
    const strings = new PackedStrings(pack);
    let next = 0;
    const isNext = (key: Buffer): boolean => next < strings.count && key.equals(strings.key(next)) && ++next > 0;
    const packed = strings.count === keys.length ? keys : keys.filter(isNext);
    if (packed.length > 0) this.wave.strings.set(keys[0], { pack, keys: packed });
    this.grow(pack.length);
  }

  /** The first scan of some slots reads the server, and the next ones only what has changed. */
  async *scan(slots: readonly number[]): AsyncGenerator<Page, void> {
    if (this.has(slots)) return yield* this.scanAgain(this.wave as CachedWave, slots);
    const wave: CachedWave = {
      ...{ slots: new Set(slots), pages: [], strings: new Map(), written: new DirtyKeys() },
      ...{ bytes: 0, state: 'scanning' },
    };
    this.wave = wave;
    for await (const page of this.source.scanServer(slots)) {
      if (this.wave === wave) wave.pages.push(page);
      else wave.pages.length = 0;
      this.grow(page.keys.length * (NAME_BYTES + (page.keys[0]?.length ?? 0)));
      yield page;
    }
    wave.state = 'scanned';
  }

  /** Those of the slots in which the target has another number of keys than the source. Only these can have extra ones. */
  async unevenSlots(target: ServerKeyspace, slots: readonly number[]): Promise<readonly number[]> {
    const uneven = new Set<number>();
    for (const database of await target.databases()) {
      const [here, there] = await Promise.all([this.source.keyspace, target].map((each) => each.countSlots(database)));
      if (there === undefined) return slots;
      for (const slot of slots) if (here?.get(slot) !== there.get(slot)) uneven.add(slot);
    }
    return [...uneven];
  }

  /** Gives the keys of the page that the target may not have as the source does. */
  async compare(target: RedisConnection, page: Page): Promise<readonly Buffer[]> {
    return this.withoutMatches(page, (match) => matchPack(target, match));
  }

  /** The same leftovers, with a first scan that reads nothing, and a cheaper way to delete what is as it was copied. */
  cachedLeftovers(
    leftovers: Leftovers,
    permit: DeletionPermit,
    [connections, ...others]: readonly MoveConnections[],
  ): Leftovers {
    if (connections === undefined || others.length > 0) return leftovers;
    return {
      ...leftovers,
      scan: (slots) => (this.has(slots) ? this.scanAgain(this.wave as CachedWave, slots, true) : leftovers.scan(slots)),
      removeIfAsCopied: (page) =>
        this.withoutMatches(page, async (match) => {
          await matchPack(connections.target, { ...match, mayHaveGrown: true });
          await permit.deleteIfAsPacked(page.keys, match);
        }),
    };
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
    const wanted = new Set(slots);
    for (const { database, keys } of wave.pages) {
      const bySlot = found.get(database) ?? new Uint32Array(SLOT_COUNT);
      const isWanted = (key: Buffer): boolean => {
        const slot = slotOfKey(key);
        bySlot[slot] = (bySlot[slot] ?? 0) + 1;
        return wanted.has(slot);
      };
      yield { database, keys: keys.filter(isWanted) };
    }
    for (const database of databases) {
      for (const keys of inPages(wave.written.list(slots, database))) yield { database, keys };
    }
    const isShort = (slot: number): boolean =>
      databases.some(
        (database, at) =>
          (counts[at]?.get(slot) ?? 0) > (found.get(database)?.[slot] ?? 0) + wave.written.count([slot]),
      );
    const short = slots.filter(isShort);
    if (short.length > 0) yield* source.scanServer(short);
  }

  private async withoutMatches(page: Page, run: (match: PackedMatch) => Promise<void>): Promise<readonly Buffer[]> {
    const { wave } = this;
    const copied = wave?.strings.get(page.keys[0] as Buffer);
    if (wave === undefined || copied === undefined) return page.keys;
    const isWhole = copied.keys.length === page.keys.length && copied.keys.every((key, at) => key === page.keys[at]);
    const asked = isWhole ? undefined : new Set(page.keys);
    const isUnwritten = (key: Buffer): boolean => wave.written.bytes === 0 || !wave.written.has(slotOfKey(key), key);
    const wanted = new Uint8Array(copied.keys.length);
    copied.keys.forEach((key, at) => (wanted[at] = Number((asked?.has(key) ?? true) && isUnwritten(key))));
    await run({ database: page.database, pack: copied.pack, wanted });
    if (isWhole) return page.keys.filter((_, at) => wanted[at] === 0);
    const matched = new Set(copied.keys.filter((_, at) => wanted[at] === 1));
    return page.keys.filter((key) => !matched.has(key));
  }

  private grow(bytes: number): void {
    const { wave } = this;
    if (wave !== undefined && (wave.bytes += bytes) + wave.written.bytes > MAX_BYTES) this.wave = undefined;
  }
}
