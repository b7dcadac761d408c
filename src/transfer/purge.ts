/**
 * Deletes one end's keys of slots that another end serves. A key that the keeper has with the same value can always go.
 * Any other goes only if it has not been written since the switch, and all that is known says that clients changed it on
 * the keeper. Those that the keeper lacks go last.
 */
import { describeSlots } from '../model/change.js';
import { refused } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { counted, sum } from '../model/quantities.js';
import { ALL_SLOTS, formatSlots, SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { allEnded, throwIfStopped } from '../model/stop.js';
import type { Clock, Keeper, Leftovers, Page, PurgeEnds, Throttle, Trust } from './interfaces.js';
import { inPages, PAGE_KEYS, Pipeline } from './pipeline.js';

export interface PurgeContext {
  readonly clock: Clock;
  readonly throttle: Pick<Throttle, 'pacePurged' | 'checkpoint' | 'batchSize'>;
  readonly signal: AbortSignal;
}

/** The feed of the end that loses the keys, if it has been on since they were compared. */
export interface PurgeWitness {
  readonly isOverHighWater: boolean;
  barrier(): Promise<void>;
  isWritten(key: Buffer): boolean;
  /** Reports what was written, and forgets what has only expired. */
  check(): Promise<void>;
}

type Visit = (keeper: Keeper, page: Page) => Promise<void>;

const PAGES_IN_FLIGHT = 4;
/** How long the evidence that nobody uses the leftovers is good for. */
const EVIDENCE_LIFE_MS = 1000;
/** With more absent keys than this, a second scan finds them again. */
const MOST_REMEMBERED_KEYS = 50_000;
/** A key that keeps being written makes a sweep find it each time. */
const MOST_SWEEPS = 10;
/** Clients do not delete this many keys, in slots that lie side by side, and leave not one. */
const VANISHED_KEYS = 32;
/** The same, where that is all that the slots held in a database. */
const VANISHED_DATABASE_KEYS = 8;

export async function purge(
  context: PurgeContext,
  ends: PurgeEnds,
  witnesses: readonly PurgeWitness[] = [],
): Promise<void> {
  const slots = ends.keepers.flatMap((keeper) => keeper.slots);
  if (slots.length === 0) return;
  await refuseLastCopies(context, ends);
  for (let sweeps = 1; ; sweeps++) {
    const { hasDeleted, hasSpared } = await new Sweep(context, ends, witnesses).run();
    if (!hasSpared && !(hasDeleted && (await ends.leftovers.hasKeysLeft(slots)))) return;
    if (sweeps < MOST_SWEEPS) continue;
    const message = `keys of ${describeSlots(slots)} keep changing on ${ends.leftovers.name}, which does not serve them`;
    throw refused('deletion-unsafe', message, { hint: 'stop whatever writes to it past the proxies' });
  }
}

/** Changes nothing. Where a keeper is not proven, every key is looked up before the first one is deleted. */
export async function refuseLastCopies(context: PurgeContext, { leftovers, keepers }: PurgeEnds): Promise<void> {
  const unproven = new Map<Keeper, { trust: Trust; found: Findings }>();
  for (const [index, trust] of (await allEnded(keepers.map((keeper) => keeper.trust()))).entries()) {
    const isUnproven = trust.level === 'likely' || trust.level === 'doubted';
    if (isUnproven) unproven.set(keepers[index] as Keeper, { trust, found: new Findings() });
  }
  if (unproven.size === 0) return;
  const rest = (): Promise<void> => context.throttle.checkpoint(context.signal);
  await visitKeys(context, { leftovers, keepers: [...unproven.keys()] }, rest, async (keeper, page) => {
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
  const found = new Findings();
  const rest = (): Promise<void> => context.throttle.checkpoint(context.signal);
  await visitKeys(context, { leftovers, keepers: [keeper] }, rest, async (_, page) => {
    const absent = await keeper.absent(page);
    found.add('present', without(page, absent));
    found.add('absent', { ...page, keys: absent });
  });
  return !(await found.anyVanished(keeper, context));
}

/** One scan, and the deletion of what it finds. */
class Sweep {
  private readonly findings: Map<Keeper, Findings>;
  private absentPages: Page[] | undefined = [];
  /** Not deleted because the feed had named them, which an expiry may yet explain. */
  private readonly passedOver: Buffer[] = [];
  private hasDeleted = false;
  private hasSpared = false;
  private confirmedAt = -Infinity;

  constructor(
    private readonly context: PurgeContext,
    private readonly ends: PurgeEnds,
    private readonly witnesses: readonly PurgeWitness[],
  ) {
    this.findings = new Map(ends.keepers.map((keeper) => [keeper, new Findings()]));
  }

  /** `hasSpared`: a key was left that another sweep may delete. */
  async run(): Promise<{ hasDeleted: boolean; hasSpared: boolean }> {
    const { context, ends } = this;
    await this.checkWitnesses();
    await this.visit((keeper, page) => this.deletePresent(keeper, page), true);

    if (sum([...this.findings.values()].map(({ absent }) => absent)) > 0) {
      for (const [keeper, found] of this.findings) {
        if (found.absent === 0) continue;
        // Asked again, since the keeper may have been flushed during the scan.
        const trust = await keeper.trust();
        if (trust.level === 'evicting') continue;
        if (trust.level === 'doubted' || (await found.anyVanished(keeper, context))) {
          throw lastCopies(ends.leftovers, keeper, found, trust);
        }
      }
      await this.confirmUnused();
      if (this.absentPages === undefined) await this.visit((keeper, page) => this.deleteChanged(keeper, page), false);
      else await this.deleteRemembered(this.absentPages);
    }
    await this.checkWitnesses();
    return { hasDeleted: this.hasDeleted, hasSpared: this.hasSpared };
  }

  private async deletePresent(keeper: Keeper, found: Page): Promise<void> {
    const { leftovers } = this.ends;
    const page = this.unwritten(found);
    if (page.keys.length === 0) return;
    let left = { ...page, keys: (await leftovers.removeIfAsCopied?.(page)) ?? page.keys };
    if (left.keys.length > 0) left = { ...page, keys: await leftovers.removeIfEqual(left, await keeper.digest(left)) };
    const absent = left.keys.length === 0 ? [] : await keeper.absent(left);
    const findings = this.findings.get(keeper) as Findings;
    findings.add('present', without(page, absent));
    findings.add('absent', { ...page, keys: absent });
    this.hasDeleted ||= absent.length < page.keys.length;
    if (findings.absent > MOST_REMEMBERED_KEYS) this.absentPages = undefined;
    // Copies, since a key is a view that would keep its whole page alive.
    if (absent.length > 0) this.absentPages?.push({ ...page, keys: absent.map((key) => Buffer.from(key)) });
    await this.deleteChanged(keeper, without(left, absent));
  }

  /**
   * For keys that clients have changed on the keeper. Their digests are taken before the barrier, and each is deleted
   * only if it still has its digest, so that no write can slip in between.
   */
  private async deleteChanged(keeper: Keeper, found: Page): Promise<void> {
    const { leftovers } = this.ends;
    let page = this.unwritten(found);
    if (page.keys.length === 0) return;
    let digests = await leftovers.digest(page);
    const [trust] = await Promise.all([keeper.trust(), allEnded(this.witnesses.map((witness) => witness.barrier()))]);
    if (trust.level === 'doubted') {
      const lacking = [...(await keeper.absent(page)), ...(await keeper.differing(page))];
      const last = new Findings();
      last.add('absent', await stillOn(leftovers, { ...page, keys: [...new Set(lacking)] }));
      if (last.absent > 0) throw lastCopies(leftovers, keeper, last, trust);
    }
    const unwritten = this.unwritten(page);
    if (unwritten.keys.length < page.keys.length) {
      const size = digests.length / page.keys.length;
      const spared = new Set(unwritten.keys);
      const each = page.keys.flatMap((key, at) =>
        spared.has(key) ? digests.subarray(at * size, (at + 1) * size) : [],
      );
      [page, digests] = [unwritten, Buffer.concat(each)];
    }
    if (page.keys.length === 0) return;
    const left = await leftovers.removeIfEqual(page, digests);
    this.hasDeleted = true;
    this.hasSpared ||= left.length > 0;
  }

  private async deleteRemembered(pages: readonly Page[]): Promise<void> {
    const options = { clock: this.context.clock, width: () => PAGES_IN_FLIGHT };
    await Pipeline.run(options, async (pipeline) => {
      for (const page of pages) {
        const slot = slotOfKey(page.keys[0] as Buffer);
        const keeper = this.ends.keepers.find(({ slots }) => slots.includes(slot)) as Keeper;
        await this.confirmUnusedIfDue();
        await pipeline.add({ keys: page.keys, run: () => this.deleteChanged(keeper, page).then(() => ({ done: 0 })) });
      }
    });
  }

  private visit(visit: Visit, isCounted: boolean): Promise<void> {
    const { throttle, signal, clock } = this.context;
    let since = clock.now();
    const beforePage = async (keys: number, pipeline: Pipeline): Promise<void> => {
      await throttle.pacePurged(isCounted ? keys : 0, since, signal);
      since = clock.now();
      if (this.witnesses.some(({ isOverHighWater }) => isOverHighWater)) {
        await pipeline.finish();
        await this.checkWitnesses();
      }
      // A safe point can last for hours, so the age of the evidence is looked at after it.
      await this.confirmUnusedIfDue();
    };
    return visitKeys(this.context, this.ends, beforePage, visit);
  }

  private async confirmUnusedIfDue(): Promise<void> {
    if (this.context.clock.now() - this.confirmedAt >= EVIDENCE_LIFE_MS) await this.confirmUnused();
  }

  private async confirmUnused(): Promise<void> {
    const askedAt = this.context.clock.now();
    await this.ends.leftovers.confirmUnused();
    this.confirmedAt = askedAt;
  }

  private async checkWitnesses(): Promise<void> {
    for (const witness of this.witnesses) {
      await witness.barrier();
      await witness.check();
    }
    const passed = this.passedOver.splice(0);
    this.hasSpared ||= passed.some((key) => !this.isWritten(key));
  }

  private unwritten(page: Page): Page {
    const written = page.keys.filter((key) => this.isWritten(key));
    this.passedOver.push(...written.map((key) => Buffer.from(key)));
    return without(page, written);
  }

  private isWritten(key: Buffer): boolean {
    return this.witnesses.some((witness) => witness.isWritten(key));
  }
}

/** One scan serves all the keepers. */
async function visitKeys(
  { clock, throttle }: PurgeContext,
  { leftovers, keepers }: PurgeEnds,
  beforePage: (keys: number, pipeline: Pipeline) => Promise<void>,
  visit: Visit,
): Promise<void> {
  const keeperOf = new Uint16Array(SLOT_COUNT);
  keepers.forEach(({ slots }, index) => slots.forEach((slot) => (keeperOf[slot] = index)));
  const share = (keys: Buffer[], index: number): Buffer[] =>
    keepers.length === 1 ? keys : keys.filter((key) => keeperOf[slotOfKey(key)] === index);
  await Pipeline.run({ clock, width: () => PAGES_IN_FLIGHT }, async (pipeline) => {
    for await (const { database, keys: found } of leftovers.scan(keepers.flatMap(({ slots }) => slots))) {
      if (found.length === 0) await beforePage(0, pipeline);
      for (const keys of inPages(found, () => Math.min(PAGE_KEYS, 10 * throttle.batchSize(PAGE_KEYS)))) {
        await beforePage(keys.length, pipeline);
        const run = async (): Promise<{ done: number }> => {
          const shares = keepers.map((keeper, index) => ({ keeper, page: { database, keys: share(keys, index) } }));
          await allEnded(shares.flatMap(({ keeper, page }) => (page.keys.length === 0 ? [] : visit(keeper, page))));
          return { done: keys.length };
        };
        await pipeline.add({ keys, run });
      }
    }
  });
}

function without(page: Page, others: readonly Buffer[]): Page {
  if (others.length === 0) return page;
  const left = new Set(others);
  return { ...page, keys: page.keys.filter((key) => !left.has(key)) };
}

/** A key that has expired since the scan is missing from both ends, and is no loss. */
async function stillOn(leftovers: Leftovers, page: Page): Promise<Page> {
  return page.keys.length === 0 ? page : without(page, await leftovers.absent(page));
}

/** How many of the leftovers the keeper has and lacks, by database and slot. */
class Findings {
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

function lastCopies(leftovers: Leftovers, keeper: Keeper, findings: Findings, trust: Trust): CodisError {
  const slots = findings.slotsWithAbsentKeys;
  const cause = trust.level === 'doubted' ? trust.reason : `${keeper.name} seems to have lost keys`;
  const holding = `${leftovers.name} holds ${counted(findings.absent, 'key')} of ${describeSlots(slots)}`;
  const strays = `codis-admin key strays --slots ${formatSlots(keeper.slots)}`;
  return refused('last-copy', `${cause}, and ${holding} that it lacks or has with another value, so those are kept`, {
    hint:
      `to see them: ${strays}; to give it those that it lacks: ${strays} --return; ` +
      `to delete them for good, which loses their data: ${strays} --drop`,
  });
}
