import type { Argument, RedisConnection, Reply } from '../remote/redis.js';

/** Sends a command to one database of a server. Calls made without waiting are pipelined, in order. */
export type DatabaseCall = (database: number, command: readonly Argument[], timeoutMs?: number) => Promise<Reply>;

/** Lets work on several databases share a connection. */
export function acrossDatabases(connection: RedisConnection): DatabaseCall {
  const accepted = new Set([0]);
  const trials = new Map<number, Promise<void>>();
  // Behind a SELECT that is refused, a pipelined command would run in the wrong database. So each is tried alone once.
  const tryDatabase = (database: number): Promise<void> =>
    connection.select(database).then(
      () => void accepted.add(database),
      (error: unknown) => {
        connection.close();
        throw error;
      },
    );
  return async (database, command, timeoutMs) => {
    if (!accepted.has(database)) {
      if (!trials.has(database)) trials.set(database, tryDatabase(database));
      await trials.get(database);
    }
    const [, reply] = await Promise.all([connection.select(database), connection.call(command, timeoutMs)]);
    return reply;
  };
}
