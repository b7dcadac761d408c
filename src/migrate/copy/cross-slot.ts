/**
 * A proxy sends a script, or a command such as RPOPLPUSH, to the group of its first key, and its other keys then live
 * there too, whatever their slots. Such an application keeps working only if the whole group moves, and at once.
 */
import { describeSlots } from '../../model/change.js';
import { failed } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { describeKeys, isOwnKey } from '../../model/keys.js';
import { formatNumber } from '../../model/quantities.js';
import { servingGroup } from '../../model/routes.js';
import { slotOfKey, sortedSlots } from '../../model/slots.js';
import { pause } from '../../model/stop.js';
import { slotOf } from '../../model/topology.js';
import type { Move } from '../../model/topology.js';
import type { WriteContext } from '../../routing/write-context.js';
import type { KeyWrite, Page } from '../../transfer/interfaces.js';
import { compareServers } from '../../transfer/redis/server-keyspace.js';
import type { ServerKeyspace } from '../../transfer/redis/server-keyspace.js';

const MAX_EXAMPLES = 6;
const MIN_OBSERVATION_MS = 2000;

/** What the source's feed has shown of such writes. It outlives a pass. */
export class CrossSlotWrites {
  /** A key was written on the source in a slot that it does not own. */
  hasWrittenStrays = false;
  private observeUntil: number | undefined;
  private readonly examples = new Map<string, Buffer>();

  /** `owned` are the source's slots as the move begins, and `moving` those that leave it. */
  constructor(
    private readonly source: string,
    private readonly owned: ReadonlySet<number>,
    private readonly moving: ReadonlySet<number>,
  ) {}

  get areSeen(): boolean {
    return this.examples.size > 0;
  }

  /** A scan can outrun the first such write, so the feed gets some time, once, before their absence counts. */
  async observe(signal: AbortSignal): Promise<void> {
    this.observeUntil ??= performance.now() + MIN_OBSERVATION_MS;
    while (!this.areSeen && performance.now() < this.observeUntil) await pause(20, signal);
  }

  /** Takes the keys of one command. It makes no difference to one whose slots all stay. */
  addCommand(keys: readonly Buffer[]): void {
    if (keys.map(slotOfKey).some((slot) => this.moving.has(slot) || !this.owned.has(slot)))
      keys.forEach((key) => this.add(key));
  }

  /** Takes every write. Without its command, it may be an expiry. */
  addWrite({ key, command, isRemoval }: KeyWrite): void {
    if (command === undefined || isRemoval || this.owned.has(slotOfKey(key)) || isOwnKey(key)) return;
    this.add(key);
  }

  error(): CodisError {
    const keys = [...this.examples.values()];
    const where = `on ${this.source}, such as ${describeKeys(keys)} in ${describeSlots(sortedSlots(keys.map(slotOfKey)))}`;
    const message = `clients write keys outside the slot of their command's first key ${where}`;
    return failed('cross-slot', `${message}, and would no longer find them if only a part of the group moved`, {
      hint:
        'give the keys of one command one {tag}; or move all the slots of the group to one target; ' +
        'or, to let such keys be parted, add --allow-cross-slot',
    });
  }

  private add(key: Buffer): void {
    this.hasWrittenStrays ||= !this.owned.has(slotOfKey(key));
    if (this.examples.size < MAX_EXAMPLES) this.examples.set(key.toString('latin1'), Buffer.from(key));
  }
}

/** Their names are all in memory. */
const MAX_STRAYS = 1_000_000;

/**
 * When a whole group moves, the keys that it holds in other groups' slots go along, since a script will look for them
 * on the target. The target may have keys of those slots too, so only the copies that this run made are ever changed.
 * None is made in a slot that the target serves: clients would see it before the switch, and could write it.
 */
export class StrayCopies {
  /** By name, the databases in which the target's key is our copy. */
  private readonly copies = new Map<string, number[]>();
  private readonly slotSet: ReadonlySet<number>;

  constructor(
    private readonly move: Move,
    /** Those that the source does not own. */
    readonly slots: readonly number[],
    private readonly crossSlot: CrossSlotWrites,
  ) {
    this.slotSet = new Set(slots);
  }

  get count(): number {
    return this.copies.size;
  }

  has(slot: number): boolean {
    return this.slotSet.has(slot);
  }

  isCopy(key: Buffer, database?: number): boolean {
    const databases = this.copies.get(key.toString('latin1'));
    return databases !== undefined && (database === undefined || databases.includes(database));
  }

  /** Whether the target's key of that name is in a stray's slot, and is not our copy. */
  isForeign(key: Buffer, database?: number): boolean {
    return this.has(slotOfKey(key)) && !this.isCopy(key, database);
  }

  /** Gives the keys of the page whose copies may be written or compared, and claims the names that are free. */
  async claim(context: WriteContext, source: ServerKeyspace, target: ServerKeyspace, page: Page): Promise<Page> {
    const { database } = page;
    const unclaimed = page.keys.filter((key) => this.isForeign(key, database));
    if (unclaimed.length === 0) return page;
    const gone = new Set(await source.absent({ database, keys: unclaimed }));
    const strays = unclaimed.filter((key) => !gone.has(key));
    if (strays.length > 0) await this.crossSlot.observe(context.signal);
    const kinds = new Map(
      (await compareServers(source, target, { database, keys: strays })).map(({ key, kind }) => [key, kind]),
    );
    const clashing: Buffer[] = [];
    for (const key of strays) {
      const kind = kinds.get(key);
      if (this.isServed(context, slotOfKey(key))) {
        // An equal key that no script writes was left by an old move, and needs no copy.
        if (kind !== undefined || this.crossSlot.areSeen) clashing.push(key);
      } else if (kind === undefined || kind === 'missing') this.add(key, database);
      else clashing.push(key);
    }
    if (clashing.length > 0 && context.pacing.allowCrossSlot !== true) throw this.clash(source, target, clashing);
    return { database, keys: page.keys.filter((key) => !this.isForeign(key, database)) };
  }

  /** The slots in which the target can have copies, of this run or of an earlier one. */
  unservedSlots(context: WriteContext): number[] {
    return this.slots.filter((slot) => !this.isServed(context, slot));
  }

  /** Takes keys that only the target has. An earlier run may have copied them, and a script have deleted them since. */
  copiesAmong({ pacing }: WriteContext, target: string, { database, keys }: Page): Buffer[] {
    const foreign = keys.filter((key) => this.isForeign(key, database));
    if (foreign.length === 0 || pacing.allowCrossSlot || (this.count === 0 && !this.crossSlot.areSeen))
      return keys.filter((key) => !this.isForeign(key, database));
    const message = `${target} holds ${describeKeys(foreign)} in slots that it does not own`;
    throw failed('cross-slot', `${message}, where the scripts of group ${this.move.source} would find them`, {
      hint: `codis-admin key strays --group ${this.move.target} lists them, and --drop deletes them; or, to keep them, add --allow-cross-slot`,
    });
  }

  private isServed({ writer }: WriteContext, slot: number): boolean {
    return servingGroup(slotOf(writer.topology, slot)) === this.move.target;
  }

  private add(key: Buffer, database: number): void {
    const name = key.toString('latin1');
    this.copies.set(name, [...(this.copies.get(name) ?? []), database]);
    if (this.copies.size <= MAX_STRAYS) return;
    const message = `group ${this.move.source} holds over ${formatNumber(MAX_STRAYS)} keys of slots that it does not own`;
    throw failed('cross-slot', `${message}, which is too many to take along`, { hint: this.hint });
  }

  private clash(source: ServerKeyspace, target: ServerKeyspace, keys: readonly Buffer[]): Error {
    const holding = `${source.name} holds ${describeKeys(keys)} in slots that it does not own, where scripts may use them`;
    return failed('cross-slot', `${holding}, and ${target.name} has other values for them, or serves those slots`, {
      hint: `${this.hint}; or move the group to an empty one; or, to leave them behind, add --allow-cross-slot`,
    });
  }

  private get hint(): string {
    return `codis-admin key strays --group ${this.move.source} lists them; --return keeps them, and --drop deletes them`;
  }
}
