/** What a master that is being replaced holds, and its successor does not. */
import type { Context } from '../../clients/context.js';
import { asNumber, isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { hasCode } from '../../model/errors.js';
import type { Topology } from '../../model/topology.js';
import { awaitFailovers } from '../../routing/failovers.js';
import { scanSlots } from './batches.js';
import type { Batch } from './batches.js';
import { readHolding } from './holding.js';

export type Keys = Pick<Batch, 'database' | 'keys'>;

const KEYS_AT_ONCE = 1000;
/** Each is held in memory as a dump, and may be big. */
const DUMPS_AT_ONCE = 16;
/** A longer one would overflow when the server adds its clock. */
const LONGEST_TTL = 9.2e18;

/** The server that Sentinel has chosen, or one of `replicas` that was made a master by hand. It waits out an election. */
export async function findSuccessor(
  { remotes }: Context,
  topology: Topology,
  group: number,
  replicas: readonly string[],
): Promise<string | undefined> {
  const chosen = await awaitFailovers(remotes, topology, [group]).catch((error: unknown) => {
    if (!hasCode(error, 'failover-in-progress')) throw error;
  });
  if (chosen?.has(group)) return chosen.get(group);
  const roles = await Promise.all(replicas.map((each) => remotes.info(each, 'replication').catch(() => undefined)));
  return roles.find((info) => info?.isMaster)?.address;
}

export async function absentFrom(server: RedisConnection, { database, keys }: Keys): Promise<Buffer[]> {
  const found = await Promise.all(keys.map((key) => server.callIn(database, ['EXISTS', key])));
  return keys.filter((_, index) => asNumber(found[index]) === 0);
}

/** The keys that `server` has and `other` lacks, in those of the slots where it has more. */
export async function* surplusOf(
  server: RedisConnection,
  other: RedisConnection,
  slots: readonly number[],
): AsyncGenerator<Keys> {
  const [more, fewer] = await Promise.all([readHolding(server, slots), readHolding(other, slots)]);
  for (const each of more.slots) {
    const { slot, database } = each;
    const known = fewer.slots.find((there) => there.slot === slot && there.database === database);
    if (each.keys <= (known?.keys ?? 0)) continue;
    for await (const { keys } of scanSlots(server, [each], KEYS_AT_ONCE)) {
      yield { database, keys: await absentFrom(other, { database, keys }) };
    }
  }
}

/** Gives the number copied. A key that the successor has is never overwritten: it may be newer. */
export async function copyKeys(
  old: RedisConnection,
  successor: RedisConnection,
  { database, keys }: Keys,
): Promise<number> {
  const copy = async (key: Buffer): Promise<boolean> => {
    const [ttl, dump] = await Promise.all([old.callIn(database, ['PTTL', key]), old.callIn(database, ['DUMP', key])]);
    if (!Buffer.isBuffer(dump)) return false;
    const milliseconds = asNumber(ttl) === -1 ? 0 : Math.min(Math.max(asNumber(ttl), 1), LONGEST_TTL);
    return successor.callIn(database, ['RESTORE', key, milliseconds, dump]).then(Boolean, (error: unknown) => {
      if (!isReplyError(error, /BUSYKEY/)) throw error;
      return false;
    });
  };
  let copied = 0;
  for (let start = 0; start < keys.length; start += DUMPS_AT_ONCE) {
    copied += (await Promise.all(keys.slice(start, start + DUMPS_AT_ONCE).map(copy))).filter(Boolean).length;
  }
  return copied;
}
