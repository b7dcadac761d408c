/** Whether keys can move from one master to another. */
import type { Context } from '../clients/context.js';
import { isReplyError } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import { messageOf, refused } from '../model/errors.js';
import { allEnded, pause } from '../model/stop.js';
import { findMissingLibraries } from '../transfer/redis/functions.js';
import { chooseMovers } from './choose-mover.js';
import type { CheckContext, Mover, Pair } from './mover.js';
import { withProbeKey } from './probe-key.js';

export interface CheckedPair extends Pair {
  readonly mover: Mover;
}

/** Refuses two servers between which no mover can work. Gives the pair once for each mover that it needs. */
export async function checkPair(context: CheckContext, pair: Pair): Promise<CheckedPair[]> {
  const { source, target } = pair;
  const parts = (await chooseMovers(context, pair)).map((part) => ({ ...pair, ...part }));
  if (source.runId === target.runId) {
    throw refused('duplicate-server', `${source.address} and ${target.address} are the same server`, {
      hint: 'codis-admin server list',
    });
  }
  await allEnded<unknown>([
    refuseMissingDatabase(context, pair),
    findMissingLibraries(context, { source: source.address, target: target.address }),
  ]);
  for (const part of parts) await part.mover.check(context, part);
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

/** A source serves nobody while it waits for the target, so it is given several short waits and never a long one. */
const WAITS_MS = [20, 30, 50, 80, 120, 200];
const MAX_PAUSE_MS = 400;

/**
 * Sends a probe key from each source to its target, the way that the move's keys go, and deletes it. Only this shows
 * that a source which sends keys itself reaches the right server, and that this server can load its dumps.
 */
export async function sendProbeKeys(context: Context, pairs: readonly CheckedPair[]): Promise<void> {
  // Two servers that send to each other at once block each other. Neither of these two halves contains a cycle.
  const upward = pairs.filter(({ move }) => move.source < move.target);
  for (const half of [upward, pairs.filter((pair) => !upward.includes(pair))]) {
    await allEnded(half.map((pair) => sendProbeKey(context, pair)));
  }
}

async function sendProbeKey(context: Context, pair: CheckedPair): Promise<void> {
  const { move, source: from, target: to } = pair;
  const { timeoutMs } = context.settings;
  const [source, target] = [await context.remotes.server(from.address), await context.remotes.server(to.address)];
  const obstacle = await withProbeKey(move, { source, target, timeoutMs }, async ({ key, value }) => {
    try {
      await sendWithRetries(context, pair, { source, target }, key);
      if (value === undefined || (await target.text(['GET', key])) === value) return undefined;
      return 'from there, that address is another server';
    } catch (error) {
      if (!isReplyError(error)) throw error;
      return messageOf((error as Error).cause);
    }
  });
  if (obstacle === undefined) return;
  throw refused('transfer-impossible', `${from.address} cannot send keys to ${to.address}: ${obstacle}`, {
    hint: pair.mover.sendHint,
  });
}

async function sendWithRetries(
  context: Context,
  pair: CheckedPair,
  { source, target }: Record<'source' | 'target', RedisConnection>,
  key: Buffer,
): Promise<void> {
  let distanceMs = 0;
  for (const [attempt, waitMs] of WAITS_MS.entries()) {
    try {
      return await pair.mover.sendKey(context, pair, key, waitMs + distanceMs);
    } catch (error) {
      // Any error gets a second try, since the source may have kept a socket from before the target restarted.
      const mayPass = isReplyError(error, attempt === 0 ? undefined : /IOERR|timeout|connect/i);
      if (!mayPass || attempt === WAITS_MS.length - 1) throw error;
    }
    // Wait a random time, so that two runs whose probes collided do not collide again.
    await pause(Math.random() * Math.min(MAX_PAUSE_MS, 2 * waitMs), context.signal);
    // The first PINGs wait out a busy server, and the second ones bound the latency between the two servers.
    await Promise.all([source.call(['PING']), target.call(['PING'])]);
    const since = performance.now();
    await Promise.all([source.call(['PING']), target.call(['PING'])]);
    distanceMs = Math.ceil(2 * (performance.now() - since));
  }
}
