/**
 * Keys on a group that does not own their slot. A proxy sends a script to its first key's group, so the script's other
 * keys live there, and the application finds them again. An old move may have left such keys too, and nothing on the
 * server tells which is which. So the operator chooses.
 */
import type { CutoverFinding, StrayChoice } from '../model/cutover.js';
import { counted, formatNumber } from '../model/quantities.js';
import { ALL_SLOTS } from '../model/slots.js';
import { allEnded, throwIfStopped } from '../model/stop.js';
import type { SourceGroup } from '../product/sources.js';
import type { Page } from '../transfer/interfaces.js';
import { inPages } from '../transfer/step-queue.js';
import { KeyCount, problem, warning } from './findings.js';
import type { Sides } from './sides.js';

/** Their names are all in memory. */
const MAX_STRAYS = 1_000_000;
const LIST_HINT = 'codis-admin key strays lists them';

export type StraySources = Pick<Sides, 'sources' | 'server' | 'ownerOf' | 'byOwner' | 'absent'>;

interface Stray {
  /** The one group whose key of this name may be copied. */
  source: SourceGroup;
  /** The groups that have it, the owner too. */
  holders: readonly SourceGroup[];
}

export class Strays {
  /** By database and name. */
  private readonly known = new Map<number, Map<string, Stray>>();
  private size = 0;
  private hasOverflowed = false;

  constructor(
    private readonly sides: StraySources,
    private readonly choice: StrayChoice | undefined,
  ) {}

  get count(): number {
    return this.size;
  }

  get areCopied(): boolean {
    return this.choice === 'copy' && this.size > 0;
  }

  /** The group whose key of this name the target must have, or lack. */
  sourceOf(database: number, key: Buffer): SourceGroup {
    return this.find(database, key)?.source ?? this.homeOf(key);
  }

  /** Takes note of the strays in a page of one group. Gives the keys that are to be copied from it and compared. */
  async select(group: SourceGroup, page: Page): Promise<Page> {
    const { sides } = this;
    const { database } = page;
    const doubtful = page.keys.filter((key) => sides.ownerOf(key) !== group || this.find(database, key) !== undefined);
    if (doubtful.length === 0) return page;

    const absent = new Set(await sides.absent({ source: group, database, keys: doubtful }));
    const fresh = doubtful.filter((key) => !absent.has(key) && this.find(database, key) === undefined);
    const batches = this.choice === 'copy' ? sides.byOwner(database, fresh) : [];
    const notOnOwner = new Set((await allEnded(batches.map((batch) => sides.absent(batch)))).flat());
    const skipped = new Set<Buffer>();
    for (const key of doubtful) {
      const isHeld = !absent.has(key);
      const isStray = isHeld && sides.ownerOf(key) !== group;
      const stray =
        this.find(database, key) ?? (isStray ? this.add(database, key, group, notOnOwner.has(key)) : undefined);
      if (stray !== undefined) this.setHolder(database, key, stray, group, isHeld);
      const isTaken = !isStray || (this.choice === 'copy' && stray !== undefined);
      if (!isTaken || this.sourceOf(database, key) !== group) skipped.add(key);
    }
    return { database, keys: page.keys.filter((key) => !skipped.has(key)) };
  }

  /** Call it as the copies of keys that their group has lost are deleted. Another group's key may take their place. */
  copiesRemoved(group: SourceGroup, { database, keys }: Page): void {
    for (const key of keys) {
      const stray = this.find(database, key);
      if (this.choice !== 'copy' || stray?.source !== group || stray.holders.includes(group)) continue;
      const [next] = stray.holders;
      if (next !== undefined) this.sides.server((stray.source = next)).markWritten(database, key);
      this.forgetIfGone(database, key, stray, true);
    }
  }

  /** For a check, which copies nothing. On a codis-server it costs little, since that counts the keys of each slot. */
  async scan(signal: AbortSignal): Promise<void> {
    const scanGroup = async (group: SourceGroup): Promise<void> => {
      const owned = new Set(group.slots);
      const slots = ALL_SLOTS.filter((slot) => !owned.has(slot));
      if (slots.length === 0) return;
      for await (const page of this.sides.server(group).scan(slots)) {
        throwIfStopped(signal);
        await this.select(group, page);
      }
    };
    await allEnded(this.sides.sources.map(scanGroup));
  }

  /** Asks the groups again, since the deletion of a key may have gone unseen while its slot was not followed. */
  async refresh(): Promise<void> {
    for (const [database, strays] of this.known) {
      for (const group of this.sides.sources) {
        const names = [...strays].flatMap(([name, { holders }]) => (holders.includes(group) ? [name] : []));
        for (const keys of inPages(names.map((name) => Buffer.from(name, 'latin1')))) {
          await this.select(group, { database, keys });
        }
      }
    }
  }

  /** What must stop a switch. It costs little when there is nothing, since clients may be waiting. */
  get problems(): CutoverFinding[] {
    const hasClash = (strays: Map<string, Stray>): boolean =>
      [...strays.values()].some(({ holders }) => holders.length > 1);
    if (this.choice === 'leave') return [];
    if (this.choice === 'copy' && !this.hasOverflowed && ![...this.known.values()].some(hasClash)) return [];
    return this.findings;
  }

  get findings(): CutoverFinding[] {
    const [all, clashing] = [new KeyCount(), new KeyCount()];
    const [groups, clashingGroups] = [new Set<number>(), new Set<number>()];
    for (const [name, { holders }] of [...this.known.values()].flatMap((strays) => [...strays])) {
      const key = Buffer.from(name, 'latin1');
      const misplaced = holders.filter((group) => group !== this.sides.ownerOf(key));
      if (misplaced.length > 0) all.add([key]);
      for (const { group } of misplaced) groups.add(group);
      if (holders.length < 2) continue;
      clashing.add([key]);
      for (const { group } of holders) clashingGroups.add(group);
    }
    if (all.count === 0 && !this.hasOverflowed) return [];
    const keys = this.hasOverflowed ? `over ${formatNumber(MAX_STRAYS)} keys` : counted(all.count, 'key');
    const message = `${nameGroups(groups)} ${groups.size > 1 ? 'hold' : 'holds'} ${keys} outside ${groups.size > 1 ? 'their' : 'its'} own slots`;
    if (this.choice === 'leave') return [warning('strays', `${message}, which are not copied`, LIST_HINT, all)];
    if (this.choice === undefined) {
      const hint = `${LIST_HINT}; run the command with --strays copy if the applications use them, or with --strays leave`;
      return [problem('strays', `${message}, where scripts and commands with several keys may use them`, hint, all)];
    }
    if (this.hasOverflowed) return [problem('strays', `${message}, which is too many to copy`, LIST_HINT, all)];
    if (clashing.count === 0) return [warning('strays', `${message}, which count with the rest`, LIST_HINT, all)];
    const clash = `${nameGroups(clashingGroups)} hold ${counted(clashing.count, 'key')} of the same name, and the target can take only one of each`;
    return [problem('strays-clash', clash, `${LIST_HINT}; delete the wrong one of each on its server`, clashing)];
  }

  /** A slot that has no owner is left to the first group, so that old copies of its keys are deleted too. */
  private homeOf(key: Buffer): SourceGroup {
    return this.sides.ownerOf(key) ?? (this.sides.sources[0] as SourceGroup);
  }

  private find(database: number, key: Buffer): Stray | undefined {
    return this.size === 0 ? undefined : this.known.get(database)?.get(key.toString('latin1'));
  }

  private add(database: number, key: Buffer, group: SourceGroup, isFree: boolean): Stray | undefined {
    this.hasOverflowed ||= this.size === MAX_STRAYS;
    if (this.size === MAX_STRAYS) return undefined;
    const home = this.homeOf(key);
    const stray = isFree
      ? { source: group, holders: [] }
      : { source: home, holders: this.choice === 'copy' ? [home] : [] };
    this.known.set(database, (this.known.get(database) ?? new Map<string, Stray>()).set(key.toString('latin1'), stray));
    this.size++;
    return stray;
  }

  private setHolder(database: number, key: Buffer, stray: Stray, group: SourceGroup, isHeld: boolean): void {
    stray.holders = [...stray.holders.filter((other) => other !== group), ...(isHeld ? [group] : [])];
    // This group's old value may have landed on the other group's copy; or that group's key must take its place.
    const isShared = stray.source !== group || stray.holders.length > 0;
    if (!isHeld && isShared && this.choice === 'copy') this.sides.server(stray.source).markWritten(database, key);
    this.forgetIfGone(database, key, stray, stray.source === this.homeOf(key));
  }

  /** A stray that was copied is known until its copy is deleted. */
  private forgetIfGone(database: number, key: Buffer, { holders }: Stray, hasNoCopy: boolean): void {
    if (!hasNoCopy || holders.some((group) => group !== this.sides.ownerOf(key))) return;
    if (this.known.get(database)?.delete(key.toString('latin1'))) this.size--;
  }
}

function nameGroups(groups: ReadonlySet<number>): string {
  const ids = [...groups].sort((a, b) => a - b).map(String);
  return `${ids.length > 1 ? 'groups' : 'group'} ${new Intl.ListFormat('en').format(ids)}`;
}
