import type { Context } from '../../clients/context.js';
import { isReplyError } from '../../clients/redis.js';
import { refused } from '../../model/errors.js';
import { allEnded } from '../../model/stop.js';
import { findMissingLibraries } from '../../transfer/redis/functions.js';
import type { Mover, Pair, PairCheck } from '../mover.js';
import { chooseMovers } from '../movers.js';

export interface CheckedPair extends Pair {
  readonly mover: Mover;
}

/** Refuses two servers between which no mover can work. Gives the pair once for each mover that it needs. */
export async function checkPair(context: PairCheck, pair: Pair): Promise<CheckedPair[]> {
  const { source, target } = pair;
  const parts = (await chooseMovers(context, pair)).map((part) => ({ ...pair, ...part }));
  if (source.runId === target.runId) {
    throw refused('duplicate-server', `${source.address} and ${target.address} are the same server`, {
      hint: 'codis-admin server list',
    });
  }
  for (const part of parts) await part.mover.check(context, part);
  await allEnded<unknown>([
    refuseMissingDatabase(context, pair),
    findMissingLibraries(context, { source: source.address, target: target.address }),
  ]);
  return parts;
}

async function refuseMissingDatabase({ remotes }: Context, { source, target }: Pair): Promise<void> {
  const highest = Math.max(0, ...source.keyspace.keys());
  if (highest === 0) return;
  await remotes.withConnection(target.address, (server) =>
    server.select(highest).catch((error: unknown) => {
      if (!isReplyError(error)) throw error;
      throw refused(
        'database-missing',
        `${source.address} has keys in database ${highest}, which ${target.address} lacks`,
        {
          hint: "raise the target's `databases` setting, and restart it",
        },
      );
    }),
  );
}
