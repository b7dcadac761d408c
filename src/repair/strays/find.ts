/** Finds stray keys, which are on a group that does not own their slot, and compares them with their owners' keys. */
import type { Context } from '../../clients/context.js';
import type { RedisConnection } from '../../clients/redis.js';
import { scanEachSlot } from '../../clients/scan.js';
import { readDatabases } from '../../clients/server-info.js';
import { holdersOf, survey } from '../../inspect/survey.js';
import type { Scope, Survey } from '../../inspect/survey.js';
import { takeCensus } from '../../keyspace/census.js';
import { scanSlots } from '../../keyspace/slot-scan.js';
import { refusePika } from '../../migrate/check-master.js';
import { switchedSlots, unswitchedSlots } from '../../migrate/copy/journal.js';
import { groupByReceipt, sourceAsKeeper, targetAsKeeper } from '../../migrate/copy/keepers.js';
import { leftoversOn, unthrottled } from '../../migrate/copy/purge.js';
import { describeSlots } from '../../model/change.js';
import { refuseIfCutOver } from '../../model/cutover.js';
import { hasCode, refused } from '../../model/errors.js';
import type { KeyFilter } from '../../model/glob.js';
import { isOwnKey } from '../../model/keys.js';
import { unfinishedSlots } from '../../model/moves.js';
import type { StrayState } from '../../model/reports.js';
import { ALL_SLOTS, slotOfKey } from '../../model/slots.js';
import { throwIfStopped } from '../../model/stop.js';
import { requireGroup, requireMaster, slotOf } from '../../model/topology.js';
import type { Move, Topology } from '../../model/topology.js';
import { isKeeperIntact } from '../../transfer/purge.js';
import { readTraits } from '../../transfer/redis/server-traits.js';
import type { ServerTraits } from '../../transfer/redis/server-traits.js';
import { serverSide, ValueComparer } from '../../transfer/redis/value-comparer.js';
import type { Verdict } from '../../transfer/redis/value-comparer.js';

/** Slots with the same owners, in which one server has strays. */
export interface SlotSet {
  /** The groups that own the slots: none if they are unassigned, and source then target if they are split. */
  readonly owners: readonly number[];
  readonly slots: readonly number[];
}

export interface StrayServer {
  readonly group: number;
  readonly address: string;
  readonly canScanBySlot: boolean;
  readonly slotSets: readonly SlotSet[];
  readonly filter: KeyFilter | undefined;
}

export interface StrayScope extends Scope {
  readonly filter?: KeyFilter;
}

const PAGE_KEYS = 1000;

/**
 * The `moving` slots may be in the middle of a move. They are left out, since their keys change servers during the
 * scan.
 */
export async function findStrayServers(
  context: Context,
  topology: Topology,
  scope: StrayScope,
  moving: readonly number[],
): Promise<Survey<StrayServer>> {
  refuseIfCutOver(topology, 'look for stray keys');
  const [corrupt] = topology.corrupt;
  // An unreadable slot has no owner, so all its keys would pass for strays.
  if (corrupt !== undefined) {
    throw refused('corrupt-node', `${corrupt.path} is corrupt: ${corrupt.reason}`, { hint: 'codis-admin check' });
  }
  const asked = scope.slots ?? ALL_SLOTS;
  const moves = new Map(unfinishedSlots(topology).map((move) => [move.slot, move]));
  const beingMoved = new Set(moving);
  const idle = asked.filter((slot) => !beingMoved.has(slot));
  const left = new Set([...moving, ...(await slotsLeftToMoves(context, topology, idle))]);
  const isLeftOut = (slot: number, group: number): boolean =>
    beingMoved.has(slot) || (left.has(slot) && [moves.get(slot)?.source, moves.get(slot)?.target].includes(group));
  if (asked.some((slot) => left.has(slot))) {
    const advice = moving.length > 0 ? '' : ', which has lost nothing: codis-admin slot-migrate --resume, or --abort';
    context.report.note(
      `Leaving ${describeSlots(asked.filter((slot) => left.has(slot)))} to an unfinished move${advice}`,
    );
  }
  const groups = scope.group === undefined ? topology.groups : [requireGroup(topology, scope.group)];
  const masters = groups.flatMap(({ id, servers: [master] }) => (master ? [{ id, address: master.server }] : []));
  const { answers, unanswered } = await survey(context, masters, async ({ id, address }): Promise<StrayServer> => {
    const server = await context.remotes.inspect(address);
    refusePika(server);
    const foreign = asked.filter((slot) => !holdersOf(slotOf(topology, slot)).includes(id) && !isLeftOut(slot, id));
    const keys = foreign.length === 0 ? [] : (await takeCensus(context, address)).keys;
    const populated = foreign.filter((slot) => keys[slot] !== 0);
    return {
      group: id,
      address,
      canScanBySlot: server.flavour === 'codis',
      slotSets: groupByOwners(topology, populated),
      filter: scope.filter,
    };
  });
  return { answers: answers.filter(({ slotSets }) => slotSets.length > 0), unanswered };
}

/** One scan of each database serves all the slot sets. A key can be visited twice. */
export function visitStrays(
  { remotes, signal }: Context,
  { address, canScanBySlot, slotSets, filter }: StrayServer,
  visit: (slotSet: SlotSet, database: number, keys: Buffer[]) => Promise<void>,
): Promise<void> {
  const setOfSlot = new Map(slotSets.flatMap((slotSet) => slotSet.slots.map((slot) => [slot, slotSet])));
  const slots = [...setOfSlot.keys()];
  const pagesOf = (connection: RedisConnection, database: number): AsyncGenerator<Buffer[]> =>
    canScanBySlot ? scanEachSlot(connection, database, slots, PAGE_KEYS) : scanSlots(connection, slots, signal);
  return remotes.withConnection(address, async (connection) => {
    for (const database of await readDatabases(connection)) {
      await connection.select(database);
      const gathered = new Map(slotSets.map((slotSet): [SlotSet, Buffer[]] => [slotSet, []]));
      for await (const page of pagesOf(connection, database)) {
        throwIfStopped(signal);
        for (const key of page) {
          const slotSet = setOfSlot.get(slotOfKey(key));
          if (slotSet === undefined || isOwnKey(key) || filter?.matches(key) === false) continue;
          // A copy, since the key is a view that would keep its whole page alive.
          gathered.get(slotSet)?.push(Buffer.from(key));
        }
        for (const [slotSet, keys] of gathered) {
          if (keys.length >= PAGE_KEYS / 2) await visit(slotSet, database, keys.splice(0));
        }
      }
      for (const [slotSet, keys] of gathered) if (keys.length > 0) await visit(slotSet, database, keys);
    }
  });
}

function groupByOwners(topology: Topology, slots: readonly number[]): SlotSet[] {
  const slotSets = new Map<string, { owners: number[]; slots: number[] }>();
  for (const slot of slots) {
    const owners = holdersOf(slotOf(topology, slot));
    const slotSet = slotSets.get(owners.join()) ?? { owners, slots: [] };
    slotSets.set(owners.join(), slotSet);
    slotSet.slots.push(slot);
  }
  return [...slotSets.values()];
}

/**
 * An unfinished move has copies of keys on the server that does not serve the slot. If the serving one has lost
 * nothing, a key that it lacks was deleted by a client, and must not come back. So such copies are not strays: the move
 * deletes them.
 */
async function slotsLeftToMoves(context: Context, topology: Topology, asked: readonly number[]): Promise<number[]> {
  const left: number[] = [];
  for (const copy of topology.journal.copies.filter(({ slots }) => slots.some((slot) => asked.includes(slot)))) {
    try {
      left.push(...(await intactSlots(context, topology, copy)));
    } catch (error) {
      // The search itself reports the server.
      if (!hasCode(error, 'server-unreachable')) throw error;
    }
  }
  return left;
}

function intactSlots({ remotes, signal }: Context, topology: Topology, move: Move): Promise<number[]> {
  return remotes.withConnection(requireMaster(topology, move.source), (source) =>
    remotes.withConnection(requireMaster(topology, move.target), async (target) => {
      const [switched, unswitched] = [switchedSlots(topology, move), unswitchedSlots(topology, move)];
      const ends = { source, target };
      const ofSwitched = targetAsKeeper(topology, { ...move, slots: switched }, ends, {});
      const intact = (await isKeeperIntact(unthrottled(signal), leftoversOn(source), ofSwitched)) ? [...switched] : [];
      for (const part of await groupByReceipt(topology, { ...move, slots: unswitched }, target)) {
        if (await isKeeperIntact(unthrottled(signal), leftoversOn(target), sourceAsKeeper(topology, part, ends)))
          intact.push(...part.slots);
      }
      return intact;
    }),
  );
}

export interface MasterConnection {
  /** Opened with `exactIntegers`. */
  readonly server: RedisConnection;
  readonly traits: ServerTraits;
}

/** Undefined where the stray is gone, or is about to expire. */
const STATE_BY_VERDICT: Readonly<Record<Verdict, StrayState | undefined>> = {
  same: 'equal',
  'only-first': 'absent',
  type: 'conflicting',
  value: 'conflicting',
  ttl: 'conflicting',
  'only-second': undefined,
  gone: undefined,
};

/** Compares strays with their owners' keys. It keeps one connection to each group's master. */
export class StrayComparer {
  private readonly opened = new Map<number, MasterConnection>();

  constructor(
    private readonly context: Context,
    private readonly topology: Topology,
  ) {}

  /** Calls must not overlap. */
  async of(group: number): Promise<MasterConnection> {
    const known = this.opened.get(group);
    if (known !== undefined) return known;
    const server = await this.context.remotes.connect(requireMaster(this.topology, group), { exactIntegers: true });
    const master = { server, traits: await readTraits(server) };
    this.opened.set(group, master);
    return master;
  }

  /** In a split slot the source is asked first, since a key only ever goes from there to the target. */
  async classify(
    group: number,
    { owners }: SlotSet,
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
        const state = STATE_BY_VERDICT[verdicts[index] ?? 'gone'];
        if (state !== undefined) found[state].push(key);
      }
    }
    return found;
  }

  close(): void {
    for (const { server } of this.opened.values()) server.close();
  }
}
