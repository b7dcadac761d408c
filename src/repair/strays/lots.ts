/** Finds which servers hold strays, and walks through them a page at a time. */
import type { Context } from '../../clients/context.js';
import type { RedisConnection } from '../../clients/redis.js';
import { scanEachSlot } from '../../clients/scan.js';
import { readDatabases } from '../../clients/server-info.js';
import { holdersOf, survey } from '../../inspect/survey.js';
import type { Scope, Survey } from '../../inspect/survey.js';
import { takeCensus } from '../../keyspace/census.js';
import { scanSlots } from '../../keyspace/slot-scan.js';
import { refusePika } from '../../migrate/preflight/masters.js';
import { describeSlots } from '../../model/change.js';
import { refuseIfCutOver } from '../../model/cutover.js';
import { refused } from '../../model/errors.js';
import { unfinishedSlots } from '../../model/moves.js';
import { isOwnKey } from '../../model/own-keys.js';
import { ALL_SLOTS, slotOfKey } from '../../model/slots.js';
import { throwIfStopped } from '../../model/stop.js';
import { requireGroup, slotOf } from '../../model/topology.js';
import type { Topology } from '../../model/topology.js';
import { slotsLeftToMoves } from './left-to-move.js';

/** The slots in which one server has strays that the same groups should hold. */
export interface Lot {
  /** None for slots with no group. Two for split slots: the source, then the target. */
  readonly owners: readonly number[];
  readonly slots: readonly number[];
}

export interface StrayServer {
  readonly group: number;
  readonly address: string;
  readonly listsSlots: boolean;
  readonly lots: readonly Lot[];
}

const PAGE_KEYS = 1000;

/** `moving` are the slots that something may be at work on. They are left out: their holders change as we look. */
export async function findStrayServers(
  context: Context,
  topology: Topology,
  scope: Scope,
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
  const inMotion = new Set(moving);
  const atRest = asked.filter((slot) => !inMotion.has(slot));
  const left = new Set([...moving, ...(await slotsLeftToMoves(context, topology, atRest))]);
  const isLeftOut = (slot: number, group: number): boolean =>
    inMotion.has(slot) || (left.has(slot) && [moves.get(slot)?.source, moves.get(slot)?.target].includes(group));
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
    return { group: id, address, listsSlots: server.flavour === 'codis', lots: inLots(topology, populated) };
  });
  return { answers: answers.filter(({ lots }) => lots.length > 0), unanswered };
}

/** One scan of each database serves all the lots. A key can come twice. */
export function visitStrays(
  { remotes, signal }: Context,
  { address, listsSlots, lots }: StrayServer,
  visit: (lot: Lot, database: number, keys: Buffer[]) => Promise<void>,
): Promise<void> {
  const lotOf = new Map(lots.flatMap((lot) => lot.slots.map((slot) => [slot, lot])));
  const slots = [...lotOf.keys()];
  const pagesOf = (connection: RedisConnection): AsyncGenerator<Buffer[]> =>
    listsSlots ? scanEachSlot(connection, slots, PAGE_KEYS) : scanSlots(connection, slots, signal);
  return remotes.withConnection(address, async (connection) => {
    for (const database of await readDatabases(connection)) {
      await connection.select(database);
      const gathered = new Map(lots.map((lot): [Lot, Buffer[]] => [lot, []]));
      for await (const page of pagesOf(connection)) {
        throwIfStopped(signal);
        for (const key of page) {
          const lot = lotOf.get(slotOfKey(key));
          // A copy, since the key is a view that would keep its whole page alive.
          if (lot !== undefined && !isOwnKey(key)) gathered.get(lot)?.push(Buffer.from(key));
        }
        for (const [lot, keys] of gathered) {
          if (keys.length >= PAGE_KEYS / 2) await visit(lot, database, keys.splice(0));
        }
      }
      for (const [lot, keys] of gathered) if (keys.length > 0) await visit(lot, database, keys);
    }
  });
}

function inLots(topology: Topology, slots: readonly number[]): Lot[] {
  const lots = new Map<string, { owners: number[]; slots: number[] }>();
  for (const slot of slots) {
    const owners = holdersOf(slotOf(topology, slot));
    const lot = lots.get(owners.join()) ?? { owners, slots: [] };
    lots.set(owners.join(), lot);
    lot.slots.push(slot);
  }
  return [...lots.values()];
}
