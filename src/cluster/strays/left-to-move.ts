/**
 * An unfinished stock move has copies on the end that does not serve. If the serving end has lost nothing, a key that it
 * lacks was deleted by a client, and must not come back. Such copies are the move's to delete, and are no strays.
 */
import type { Context } from '../../live/context.js';
import { Findings, lookUp } from '../../live/deletion/evidence.js';
import type { Keeper } from '../../live/deletion/evidence.js';
import { scanSlots } from '../../live/slot-scan.js';
import { switchedSlots, unswitchedSlots } from '../../migrate/stock/journal.js';
import { partByReceipt, sourceAsKeeper, targetAsKeeper } from '../../migrate/stock/keepers.js';
import { hasCode } from '../../model/errors.js';
import { requireMaster } from '../../model/topology.js';
import type { Move, Topology } from '../../model/topology.js';
import type { RedisConnection } from '../../remote/redis.js';
import { readDatabases } from '../../remote/server-info.js';

export async function slotsLeftToMoves(
  context: Context,
  topology: Topology,
  asked: readonly number[],
): Promise<number[]> {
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
      const intact = (await isIntact(ofSwitched, source, signal)) ? [...switched] : [];
      for (const part of await partByReceipt(topology, { ...move, slots: unswitched }, target)) {
        if (await isIntact(sourceAsKeeper(topology, part, ends), target, signal)) intact.push(...part.slots);
      }
      return intact;
    }),
  );
}

/** The test that a purge makes, so that whatever it refuses to delete is a stray. */
async function isIntact(keeper: Keeper, other: RedisConnection, signal: AbortSignal): Promise<boolean> {
  if (keeper.slots.length === 0 || (await keeper.trust()).level !== 'proven') return false;
  const found = new Findings();
  for (const database of await readDatabases(other)) {
    await other.select(database);
    for await (const keys of scanSlots(other, keeper.slots, signal)) {
      const { present, absent } = await lookUp(keeper.server, database, keys);
      found.add('present', database, present);
      found.add('absent', database, absent);
    }
  }
  return !(await found.anyVanished(keeper, signal));
}
