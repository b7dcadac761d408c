/** The connections on which strays are compared with their owners' keys, and sent to them. */
import type { Context } from '../../clients/context.js';
import type { RedisConnection } from '../../clients/redis.js';
import type { StrayState } from '../../model/strays.js';
import { requireMaster } from '../../model/topology.js';
import type { Topology } from '../../model/topology.js';
import { readTraits } from '../../transfer/redis/server-traits.js';
import type { ServerTraits } from '../../transfer/redis/server-traits.js';
import { ValueComparer } from '../../transfer/values/comparer.js';
import type { Verdict } from '../../transfer/values/comparer.js';
import { serverSide } from '../../transfer/values/side.js';
import type { Lot } from './lots.js';

export interface End {
  /** It gives exact integers. */
  readonly server: RedisConnection;
  readonly traits: ServerTraits;
}

/** Undefined where the stray is gone, or is about to expire. */
const STATES: Readonly<Record<Verdict, StrayState | undefined>> = {
  same: 'equal',
  'only-first': 'absent',
  type: 'conflicting',
  value: 'conflicting',
  ttl: 'conflicting',
  'only-second': undefined,
  gone: undefined,
};

export class StrayEnds {
  private readonly opened = new Map<number, End>();

  constructor(
    private readonly context: Context,
    private readonly topology: Topology,
  ) {}

  /** Calls must not overlap. */
  async of(group: number): Promise<End> {
    const known = this.opened.get(group);
    if (known !== undefined) return known;
    const server = await this.context.remotes.connect(requireMaster(this.topology, group), { exactIntegers: true });
    const end = { server, traits: await readTraits(server) };
    this.opened.set(group, end);
    return end;
  }

  /** In a split slot the source is asked first, since a key only ever goes from there to the target. */
  async classify(
    group: number,
    { owners }: Lot,
    database: number,
    keys: readonly Buffer[],
  ): Promise<Record<StrayState, Buffer[]>> {
    const found: Record<StrayState, Buffer[]> = { absent: [...keys], equal: [], conflicting: [] };
    const strays = serverSide((await this.of(group)).server, database);
    for (const owner of owners) {
      const served = serverSide((await this.of(owner)).server, database);
      const unmatched = found.absent.splice(0);
      const verdicts = await new ValueComparer(strays, served, this.context.signal).compare(unmatched);
      for (const [index, key] of unmatched.entries()) {
        const state = STATES[verdicts[index] ?? 'gone'];
        if (state !== undefined) found[state].push(key);
      }
    }
    return found;
  }

  close(): void {
    for (const { server } of this.opened.values()) server.close();
  }
}
