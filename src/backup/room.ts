/**
 * Keeps a restore below a master's `maxmemory`. A script writes past that, and queries and replies count against it too.
 * The server would then evict live keys, or refuse its clients' writes.
 */
import type { RedisConnection } from '../clients/redis.js';
import { bytesBelowLimit, readInfo } from '../clients/server-info.js';
import { CodisError, failed } from '../model/errors.js';
import { formatBytes, sum } from '../model/quantities.js';
import { RoomBudget } from '../target/room.js';

/** For the connections' buffers, and the 24 KB of statistics that Redis 7 allocates when it first runs a command. */
const RESERVE_BYTES = 1024 * 1024;
/** A table of keys doubles at each power of two. */
const DOUBLING_BYTES_PER_KEY = 32;
/** The least that a write of one key is charged. */
const LEAST_KEY_BYTES = 512;
const FULL_HINT = 'raise its maxmemory or move slots off it, and run the command again';

export function roomOf(server: RedisConnection): RoomBudget {
  return new RoomBudget(async (wanted) => {
    const info = await readInfo(server);
    const { usedMemory, maxMemory, keyspace } = info;
    if (maxMemory === 0) return Infinity;
    const free = bytesBelowLimit(info) - RESERVE_BYTES;
    const mayDouble = (keys: number): boolean => 2 ** Math.ceil(Math.log2(keys)) - keys < free / LEAST_KEY_BYTES;
    const room = free - DOUBLING_BYTES_PER_KEY * sum([...keyspace.values()].filter(mayDouble));
    if (wanted <= room) return room;
    const use = `${formatBytes(usedMemory)} of its ${formatBytes(maxMemory)}`;
    throw failed('target-full', `${server.address} uses ${use}, which leaves no room for the restore`, {
      hint: FULL_HINT,
    });
  });
}

/** Clients can fill a server between two looks. Any command may then be refused, also within a script. */
export function asTargetFull(error: unknown): unknown {
  const isFull = error instanceof CodisError && typeof error.cause === 'string' && /\bOOM\b/.test(error.cause);
  return isFull ? failed('target-full', error.message, { hint: FULL_HINT, cause: error }) : error;
}
