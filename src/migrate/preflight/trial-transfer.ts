/**
 * Sends one key of our own from source to target, the way that the move's keys go, and deletes it. Nothing less shows
 * that the target can load the source's dumps, or that a source which sends keys itself reaches that very server.
 */
import { canLoad } from '../../clients/compatibility.js';
import type { Context } from '../../clients/context.js';
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { messageOf, refused } from '../../model/errors.js';
import { allEnded, pause } from '../../model/stop.js';
import { withProbeKey } from '../probe-key.js';
import type { CheckedPair } from './pair.js';

/** A source serves nobody while it waits for the target, so it is given several short waits and never a long one. */
const WAITS_MS = [20, 30, 50, 80, 120, 200];
const MOST_PAUSE_MS = 400;

export async function tryTransfers(context: Context, pairs: readonly CheckedPair[]): Promise<void> {
  // Two servers that send to each other at once both wait. Neither half of this split has such a circle.
  const upward = pairs.filter(({ move }) => move.source < move.target);
  for (const half of [upward, pairs.filter((pair) => !upward.includes(pair))]) {
    await allEnded(half.map((pair) => tryTransfer(context, pair)));
  }
}

async function tryTransfer(context: Context, pair: CheckedPair): Promise<void> {
  const { move, source: from, target: to } = pair;
  const { timeoutMs } = context.settings;
  const [source, target] = [await context.remotes.server(from.address), await context.remotes.server(to.address)];
  const obstacle = await withProbeKey(move, { source, target, timeoutMs }, async ({ key, value }) => {
    // A full source takes no probe key, so the versions have to speak for its dumps.
    if (value === undefined && !canLoad(to, from)) return 'payload version';
    try {
      await sendPatiently(context, pair, { source, target }, key);
      if (value === undefined || (await target.text(['GET', key])) === value) return undefined;
      return 'from there, that address is another server';
    } catch (error) {
      if (!isReplyError(error)) throw error;
      return messageOf((error as Error).cause);
    }
  });
  if (obstacle === undefined) return;
  if (/payload version/i.test(obstacle)) {
    throw refused('dump-incompatible', `${to.address} cannot load the dumps of ${from.address}, which is newer`, {
      hint: 'give the target group a server at least as new: codis-admin server add, then server promote',
    });
  }
  throw refused('transfer-impossible', `${from.address} cannot send keys to ${to.address}: ${obstacle}`, {
    hint: pair.mover.sendHint,
  });
}

async function sendPatiently(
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
    // At random, so that two runs whose probes met do not meet again.
    await pause(Math.random() * Math.min(MOST_PAUSE_MS, 2 * waitMs), context.signal);
    // The first two calls wait out a busy server, and the next two show how far apart the servers can be.
    await Promise.all([source.call(['PING']), target.call(['PING'])]);
    const since = performance.now();
    await Promise.all([source.call(['PING']), target.call(['PING'])]);
    distanceMs = Math.ceil(2 * (performance.now() - since));
  }
}
