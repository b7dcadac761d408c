/**
 * When a whole group moves, the keys that it holds in other groups' slots go along, since a script will look for them
 * on the target. The target may have keys of those slots too, so only the copies that this run made are ever changed.
 */
import type { WriteContext } from '../../live/context.js';
import { failed } from '../../model/errors.js';
import { namesOf } from '../../model/key-name.js';
import { formatNumber } from '../../model/quantities.js';
import { servingGroup } from '../../model/routes.js';
import { slotOfKey } from '../../model/slots.js';
import { slotOf } from '../../model/topology.js';
import type { Move } from '../../model/topology.js';
import { compareServers } from '../../transfer/compare-servers.js';
import type { Page } from '../../transfer/interfaces.js';
import type { ServerKeyspace } from '../../transfer/server-keyspace.js';
import type { CrossSlotWrites } from './cross-slot.js';

/** Their names are all in memory. */
const MOST_STRAYS = 1_000_000;

export class Strays {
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

  /** Whether the target's key of that name is none of the move's business. */
  isForeign(key: Buffer, database?: number): boolean {
    return this.has(slotOfKey(key)) && !this.isCopy(key, database);
  }

  pages(): Page[] {
    const byDatabase = new Map<number, Buffer[]>();
    for (const [name, databases] of this.copies) {
      for (const database of databases) {
        if (!byDatabase.has(database)) byDatabase.set(database, []);
        byDatabase.get(database)?.push(Buffer.from(name, 'latin1'));
      }
    }
    return [...byDatabase].map(([database, keys]) => ({ database, keys }));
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
    const isServed = (key: Buffer): boolean =>
      servingGroup(slotOf(context.writer.topology, slotOfKey(key))) === this.move.target;
    const free = new Set(await target.absent({ database, keys: strays.filter((key) => !kinds.has(key)) }));
    const clashing: Buffer[] = [];
    for (const key of strays) {
      const kind = kinds.get(key);
      // Every client would see it there, and one that an old move left behind must not come back.
      const mayBeStale = isServed(key) && kind === 'missing' && !this.crossSlot.areSeen;
      if ((kind !== undefined && kind !== 'missing') || mayBeStale) clashing.push(key);
      // An equal key is an earlier run's copy, unless clients have it from the target already.
      else if (kind === 'missing' || free.has(key) || !isServed(key) || this.crossSlot.areSeen) this.add(key, database);
    }
    if (clashing.length > 0 && context.pacing.allowCrossSlot !== true) throw this.clash(source, target, clashing);
    return { database, keys: page.keys.filter((key) => !this.isForeign(key, database)) };
  }

  private add(key: Buffer, database: number): void {
    const name = key.toString('latin1');
    this.copies.set(name, [...(this.copies.get(name) ?? []), database]);
    if (this.copies.size <= MOST_STRAYS) return;
    const message = `group ${this.move.source} holds over ${formatNumber(MOST_STRAYS)} keys of slots that it does not own`;
    throw failed('cross-slot', `${message}, which is too many to take along`, { hint: this.hint });
  }

  private clash(source: ServerKeyspace, target: ServerKeyspace, keys: readonly Buffer[]): Error {
    const holding = `${source.name} holds ${namesOf(keys)} in slots that it does not own, where scripts may use them`;
    return failed('cross-slot', `${holding}, and ${target.name} has other values for them, or serves those slots`, {
      hint: `${this.hint}; or, to leave them behind, add --allow-cross-slot`,
    });
  }

  private get hint(): string {
    return `codis-admin key strays --group ${this.move.source} lists them; --return keeps them, and --drop deletes them`;
  }
}
