/** The keys that a move leaves on the server that does not serve their slots, as the engine's purge sees them. */
import type { RedisConnection } from '../../clients/redis.js';
import type { DeletionPermit } from '../../deletion/guard.js';
import { throwIfStopped } from '../../model/stop.js';
import { systemClock } from '../../transfer/clock.js';
import type { Leftovers } from '../../transfer/interfaces.js';
import type { PurgeContext } from '../../transfer/purge.js';
import { ServerKeyspace } from '../../transfer/redis/server-keyspace.js';

/** A permit that has just been given needs no renewal. */
const FRESH_PERMIT_MS = 100;

/** Without a permit they can only be looked at. */
export function leftoversOn(server: RedisConnection, permit?: DeletionPermit): Leftovers {
  const keyspace = new ServerKeyspace(server);
  const givenAt = performance.now();
  const required = (): DeletionPermit => {
    if (permit === undefined) throw new RangeError('no key is deleted without a permit');
    return permit;
  };
  return {
    name: server.address,
    scan: (slots) => keyspace.scan(slots),
    absent: (page) => keyspace.absent(page),
    digest: async (page) => (await keyspace.digest(page)).digests,
    removeIfEqual: ({ database, keys }, digests) => required().deleteIfEqual(database, keys, digests),
    async confirmUnused() {
      if (performance.now() - givenAt > FRESH_PERMIT_MS) await required().renew();
    },
    // Only a codis-server's scan can skip keys, and its counts take no scan.
    async hasKeysLeft(slots) {
      for (const database of await keyspace.databases()) {
        const counts = await keyspace.countSlots(database);
        if (slots.some((slot) => counts?.has(slot))) return true;
      }
      return false;
    },
  };
}

/** For a look that is no part of a run. */
export function unpaced(signal: AbortSignal): PurgeContext {
  const stopIfAsked = (): Promise<void> => Promise.resolve().then(() => throwIfStopped(signal));
  const throttle = { pacePurged: stopIfAsked, checkpoint: stopIfAsked, batchSize: (most: number) => most };
  return { clock: systemClock, throttle, signal };
}
