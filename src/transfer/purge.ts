/**
 * Deletes a server's keys of slots that another server, the keeper, now serves. A key that the keeper has with the same
 * value can always go. Any other goes only if it has not been written since the switch, and all that is known says that
 * clients changed it on the keeper. Those that the keeper lacks go last.
 */
import { describeSlots } from '../model/change.js';
import { refused } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { counted, sum } from '../model/quantities.js';
import { ALL_SLOTS, formatSlots, SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { allEnded, throwIfStopped } from '../model/stop.js';
import type { Clock, Keeper, Leftovers, Page, PurgeScope, Throttle, Trust } from './interfaces.js';
import { concurrencyFor, inPages, PAGE_KEYS, StepQueue, without } from './step-queue.js';

export interface PurgeContext {
  readonly clock: Clock;
  readonly throttle: Pick<Throttle, 'pacePurged' | 'checkpoint' | 'batchSize'>;
  readonly signal: AbortSignal;
  /** A longer one is hidden by more pages in flight. */
  readonly roundTripMs?: number;
}

/** The feed of the server that loses the keys, if it has been on since they were compared. */
export interface LateWriteCheck {
  readonly isOverHighWater: boolean;
  barrier(): Promise<void>;
  isWritten(key: Buffer): boolean;
  /** Reports what was written, and forgets what has only expired. */
  check(): Promise<void>;
}

type Visit = (keeper: Keeper, page: Page) => Promise<void>;

const PAGES_IN_FLIGHT = 4;
/** How long a successful `confirmUnused` stays valid. */
const EVIDENCE_LIFE_MS = 1000;
/** With more absent keys than this, a second scan finds them again. */
const MAX_REMEMBERED_KEYS = 50_000;
/** A key that keeps being written makes a sweep find it each time. */
const MAX_SWEEPS = 10;
/**
 * If adjacent slots that held this many keys are all empty on the keeper, that is a loss and not clients' deletions.
 */
const VANISHED_KEYS = 32;
/** As `VANISHED_KEYS`, for when all the slots are empty in one database. */
const VANISHED_DATABASE_KEYS = 8;

export async function purge(
  context: PurgeContext,
  scope: PurgeScope,
  detectors: readonly LateWriteCheck[] = [],
): Promise<void> {
  const slots = scope.keepers.flatMap((keeper) => keeper.slots);
  if (slots.length === 0) return;
  await refuseLastCopies(context, scope);
  for (let sweeps = 1; ; sweeps++) {
    const { hasDeleted, hasLeftKeys } = await new Sweep(context, scope, detectors).run();
    if (!hasLeftKeys && !(hasDeleted && (await scope.leftovers.hasKeysLeft(slots)))) return;
    if (sweeps < MAX_SWEEPS) continue;
    const message = `keys of ${describeSlots(slots)} keep changing on ${scope.leftovers.name}, which does not serve them`;
    throw refused('deletion-unsafe', message, { hint: 'stop whatever writes to it past the proxies' });
  }
}

/** Changes nothing. Where a keeper is not proven, every key is looked up before the first one is deleted. */
export async function refuseLastCopies(context: PurgeContext, { leftovers, keepers }: PurgeScope): Promise<void> {
  const unproven = new Map<Keeper, { trust: Trust; found: KeyCounts }>();
  for (const [index, trust] of (await allEnded(keepers.map((keeper) => keeper.trust()))).entries()) {
    const isUnproven = trust.level === 'likely' || trust.level === 'doubted';
    if (isUnproven) unproven.set(keepers[index] as Keeper, { trust, found: new KeyCounts() });
  }
  if (unproven.size === 0) return;
  const checkpoint = (): Promise<void> => context.throttle.checkpoint(context.signal);
  await visitKeys(context, { leftovers, keepers: [...unproven.keys()] }, checkpoint, async (keeper, page) => {
    const { trust, found } = unproven.get(keeper) ?? {};
    const absent = await keeper.absent(page);
    const present = without(page, absent);
    const differing = trust?.level === 'doubted' ? await keeper.differing(present) : [];
    found?.add('present', present);
    found?.add('absent', await stillOn(leftovers, { ...page, keys: [...absent, ...differing] }));
  });
  for (const [keeper, { trust, found }] of unproven) {
    const isUnsafe =
      trust.level === 'doubted' ? found.absent > 0 : found.mostlyAbsent || (await found.anyVanished(keeper, context));
    if (isUnsafe) throw lastCopies(leftovers, keeper, found, trust);
  }
}

/** Changes nothing. Whether a purge would take each key that the keeper lacks for one that a client deleted. */
export async function isKeeperIntact(context: PurgeContext, leftovers: Leftovers, keeper: Keeper): Promise<boolean> {
  if (keeper.slots.length === 0 || (await keeper.trust()).level !== 'proven') return false;
  const found = new KeyCounts();
  const checkpoint = (): Promise<void> => context.throttle.checkpoint(context.signal);
  await visitKeys(context, { leftovers, keepers: [keeper] }, checkpoint, async (_, page) => {
    const absent = await keeper.absent(page);
    found.add('present', without(page, absent));
    found.add('absent', { ...page, keys: absent });
  });
  return !(await found.anyVanished(keeper, context));
}

/** One scan, and the deletion of what it finds. */
class Sweep {
  private readonly keyCounts: Map<Keeper, KeyCounts>;
  private absentPages: Page[] | undefined = [];
  /** Not deleted because the feed had named them, which an expiry may yet explain. */
  private readonly skipped: Buffer[] = [];
  private hasDeleted = false;
  private hasLeftKeys = false;
  private confirmedAt = -Infinity;

  constructor(
    private readonly context: PurgeContext,
    private readonly scope: PurgeScope,
    private readonly detectors: readonly LateWriteCheck[],
  ) {
    this.keyCounts = new Map(scope.keepers.map((keeper) => [keeper, new KeyCounts()]));
  }

  /** `hasLeftKeys`: a key was left that another sweep may delete. */
  async run(): Promise<{ hasDeleted: boolean; hasLeftKeys: boolean }> {
    const { context, scope } = this;
    await this.checkLateWrites();
    await this.visit((keeper, page) => this.deletePresent(keeper, page), true);

    if (sum([...this.keyCounts.values()].map(({ absent }) => absent)) > 0) {
      for (const [keeper, found] of this.keyCounts) {
        if (found.absent === 0) continue;
        // Ask the keeper again, since it may have been flushed during the scan.
        const trust = await keeper.trust();
        if (trust.level === 'evicting') continue;
        if (trust.level === 'doubted' || (await found.anyVanished(keeper, context))) {
          throw lastCopies(scope.leftovers, keeper, found, trust);
        }
      }
      await this.confirmUnused();
      if (this.absentPages === undefined) await this.visit((keeper, page) => this.deleteChanged(keeper, page), false);
      else await this.deleteRemembered(this.absentPages);
    }
    await this.checkLateWrites();
    return { hasDeleted: this.hasDeleted, hasLeftKeys: this.hasLeftKeys };
  }

  private async deletePresent(keeper: Keeper, found: Page): Promise<void> {
    const { leftovers } = this.scope;
    const page = this.unwritten(found);
    if (page.keys.length === 0) return;
    let left = { ...page, keys: (await leftovers.removeIfAsCopied?.(page, keeper)) ?? page.keys };
    if (left.keys.length > 0) left = { ...page, keys: await leftovers.removeIfEqual(left, await keeper.digest(left)) };
    const absent = left.keys.length === 0 ? [] : await keeper.absent(left);
    const keyCounts = this.keyCounts.get(keeper) as KeyCounts;
    keyCounts.add('present', without(page, absent));
    keyCounts.add('absent', { ...page, keys: absent });
    this.hasDeleted ||= absent.length < page.keys.length;
    if (keyCounts.absent > MAX_REMEMBERED_KEYS) this.absentPages = undefined;
    // Copies, since a key is a view that would keep its whole page alive.
    if (absent.length > 0) this.absentPages?.push({ ...page, keys: absent.map((key) => Buffer.from(key)) });
    await this.deleteChanged(keeper, without(left, absent));
  }

  /**
   * For keys that clients have changed on the keeper. Their digests are taken before the barrier, and each is deleted
   * only if it still has its digest, so that no write can slip in between.
   */
  private async deleteChanged(keeper: Keeper, found: Page): Promise<void> {
    const { leftovers } = this.scope;
    let page = this.unwritten(found);
    if (page.keys.length === 0) return;
    let digests = await leftovers.digest(page);
    const [trust] = await Promise.all([keeper.trust(), allEnded(this.detectors.map((detector) => detector.barrier()))]);
    if (trust.level === 'doubted') {
      const lacking = [...(await keeper.absent(page)), ...(await keeper.differing(page))];
      const last = new KeyCounts();
      last.add('absent', await stillOn(leftovers, { ...page, keys: [...new Set(lacking)] }));
      if (last.absent > 0) throw lastCopies(leftovers, keeper, last, trust);
    }
    const unwritten = this.unwritten(page);
    if (unwritten.keys.length < page.keys.length) {
      const size = digests.length / page.keys.length;
      const deletable = new Set(unwritten.keys);
      const each = page.keys.flatMap((key, at) =>
        deletable.has(key) ? digests.subarray(at * size, (at + 1) * size) : [],
      );
      [page, digests] = [unwritten, Buffer.concat(each)];
    }
    if (page.keys.length === 0) return;
    const left = await leftovers.removeIfEqual(page, digests);
    this.hasDeleted = true;
    this.hasLeftKeys ||= left.length > 0;
  }

  private async deleteRemembered(pages: readonly Page[]): Promise<void> {
    const options = { clock: this.context.clock, concurrency: () => PAGES_IN_FLIGHT };
    await StepQueue.run(options, async (queue) => {
      for (const page of pages) {
        const slot = slotOfKey(page.keys[0] as Buffer);
        const keeper = this.scope.keepers.find(({ slots }) => slots.includes(slot)) as Keeper;
        await this.confirmUnusedIfDue();
        await queue.add({ keys: page.keys, run: () => this.deleteChanged(keeper, page).then(() => ({ done: 0 })) });
      }
    });
  }

  private visit(visit: Visit, isCounted: boolean): Promise<void> {
    const { throttle, signal, clock } = this.context;
    let since = clock.now();
    const beforePage = async (keys: number, queue: StepQueue): Promise<void> => {
      await throttle.pacePurged(isCounted ? keys : 0, since, signal);
      since = clock.now();
      if (this.detectors.some(({ isOverHighWater }) => isOverHighWater)) {
        await queue.finish();
        await this.checkLateWrites();
      }
      // The throttle can pause for hours, so the age of the last confirmation is checked after it.
      await this.confirmUnusedIfDue();
    };
    return visitKeys(this.context, this.scope, beforePage, visit);
  }

  private async confirmUnusedIfDue(): Promise<void> {
    if (this.context.clock.now() - this.confirmedAt >= EVIDENCE_LIFE_MS) await this.confirmUnused();
  }

  private async confirmUnused(): Promise<void> {
    const askedAt = this.context.clock.now();
    await this.scope.leftovers.confirmUnused();
    this.confirmedAt = askedAt;
  }

  private async checkLateWrites(): Promise<void> {
    for (const detector of this.detectors) {
      await detector.barrier();
      await detector.check();
    }
    const skipped = this.skipped.splice(0);
    this.hasLeftKeys ||= skipped.some((key) => !this.isWritten(key));
  }

  private unwritten(page: Page): Page {
    const written = page.keys.filter((key) => this.isWritten(key));
    this.skipped.push(...written.map((key) => Buffer.from(key)));
    return without(page, written);
  }

  private isWritten(key: Buffer): boolean {
    return this.detectors.some((detector) => detector.isWritten(key));
  }
}

/** One scan serves all the keepers. */
async function visitKeys(
  { clock, throttle, roundTripMs = 0 }: PurgeContext,
  { leftovers, keepers }: PurgeScope,
  beforePage: (keys: number, queue: StepQueue) => Promise<void>,
  visit: Visit,
): Promise<void> {
  const keeperOf = new Uint16Array(SLOT_COUNT);
  keepers.forEach(({ slots }, index) => slots.forEach((slot) => (keeperOf[slot] = index)));
  const share = (keys: Buffer[], index: number): Buffer[] =>
    keepers.length === 1 ? keys : keys.filter((key) => keeperOf[slotOfKey(key)] === index);
  const concurrency = (): number => Math.max(PAGES_IN_FLIGHT, concurrencyFor(roundTripMs));
  await StepQueue.run({ clock, concurrency }, async (queue) => {
    for await (const { database, keys: found } of leftovers.scan(keepers.flatMap(({ slots }) => slots))) {
      if (found.length === 0) await beforePage(0, queue);
      for (const keys of inPages(found, () => Math.min(PAGE_KEYS, 10 * throttle.batchSize(PAGE_KEYS)))) {
        await beforePage(keys.length, queue);
        const run = async (): Promise<{ done: number }> => {
          const shares = keepers.map((keeper, index) => ({ keeper, page: { database, keys: share(keys, index) } }));
          await allEnded(shares.flatMap(({ keeper, page }) => (page.keys.length === 0 ? [] : visit(keeper, page))));
          return { done: keys.length };
        };
        await queue.add({ keys, run });
      }
    }
  });
}

/** A key that has expired since the scan is missing from both servers, and is no loss. */
async function stillOn(leftovers: Leftovers, page: Page): Promise<Page> {
  return page.keys.length === 0 ? page : without(page, await leftovers.absent(page));
}

/** How many of the leftovers the keeper has and lacks, by database and slot. */
class KeyCounts {
  private readonly byDatabase = new Map<number, { present: Uint32Array; absent: Uint32Array }>();
  present = 0;
  absent = 0;

  add(kind: 'present' | 'absent', { database, keys }: Page): void {
    const counts = this.byDatabase.get(database) ?? {
      present: new Uint32Array(SLOT_COUNT),
      absent: new Uint32Array(SLOT_COUNT),
    };
    this.byDatabase.set(database, counts);
    for (const key of keys) {
      const slot = slotOfKey(key);
      counts[kind][slot] = (counts[kind][slot] ?? 0) + 1;
    }
    this[kind] += keys.length;
  }

  get slotsWithAbsentKeys(): number[] {
    const all = [...this.byDatabase.values()];
    return ALL_SLOTS.filter((slot) => all.some(({ absent }) => absent[slot] !== 0));
  }

  /** Whether the keeper lacks too large a share for clients to have deleted it, where nothing proves that they did. */
  get mostlyAbsent(): boolean {
    return this.absent > 0 && (this.present === 0 || this.absent >= Math.max(VANISHED_DATABASE_KEYS, this.present));
  }

  /** Whether slots that held many keys now hold none at all on the keeper. */
  async anyVanished(keeper: Keeper, { signal }: PurgeContext): Promise<boolean> {
    const { slots } = keeper;
    for (const [database, { present, absent }] of this.byDatabase) {
      const emptied = new Set(slots.filter((slot) => present[slot] === 0));
      const isSuspect = (): boolean => {
        let run = 0;
        const runs = slots.map((slot) => (run = emptied.has(slot) ? run + (absent[slot] ?? 0) : 0));
        const everything = emptied.size === slots.length && sum(absent) >= VANISHED_DATABASE_KEYS;
        return everything || runs.some((keys) => keys >= VANISHED_KEYS);
      };
      if (!isSuspect()) continue;
      // A queue's keys are all replaced by others, in other slots, so the keeper's own keys are looked at too.
      for await (const page of keeper.scan([...emptied])) {
        throwIfStopped(signal);
        if (page.database === database) for (const key of page.keys) emptied.delete(slotOfKey(key));
        if (!isSuspect()) break;
      }
      if (isSuspect()) return true;
    }
    return false;
  }
}

function lastCopies(leftovers: Leftovers, keeper: Keeper, keyCounts: KeyCounts, trust: Trust): CodisError {
  const slots = keyCounts.slotsWithAbsentKeys;
  const cause = trust.level === 'doubted' ? trust.reason : `${keeper.name} seems to have lost keys`;
  const holding = `${leftovers.name} holds ${counted(keyCounts.absent, 'key')} of ${describeSlots(slots)}`;
  const strays = `codis-admin key strays --slots ${formatSlots(keeper.slots)}`;
  return refused('last-copy', `${cause}, and ${holding} that it lacks or has with another value, so those are kept`, {
    hint:
      `to see them: ${strays}; to give it those that it lacks: ${strays} --return; ` +
      `to delete them for good, which loses their data: ${strays} --drop`,
  });
}
