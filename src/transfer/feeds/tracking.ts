/** The write feed that uses client tracking. It cannot resume: a server keeps no notices for a client that has left. */
import type { Context } from '../../clients/context.js';
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { readInfo } from '../../clients/server-info.js';
import type { FeedListener, WriteFeed } from './feed.js';
import { startFlushCounter } from './flush-counter.js';
import { HeldSettings, settingsLeft, subscriberLimit } from './settings.js';

/** It also counts flushes, since tracking says nothing of SWAPDB. */
export async function startTrackingFeed(
  { remotes, report }: Pick<Context, 'remotes' | 'report'>,
  address: string,
  listener: FeedListener,
  { isSink = false } = {},
): Promise<WriteFeed> {
  const opening = [remotes.connect(address), remotes.connect(address)] as const;
  let settings: HeldSettings | undefined;
  const close = async (): Promise<void> => {
    await Promise.allSettled(opening.map(async (connection) => (await connection).close()));
    await settings?.release().catch((error: unknown) => report.warn(settingsLeft(error)));
  };
  try {
    const [subscriber, control] = await Promise.all(opening);
    subscriber.onMessage((keys) => {
      if (!subscriber.isOpen) return;
      if (!Array.isArray(keys)) return listener.flushed();
      for (const key of keys as Buffer[]) listener.written({ key, database: undefined });
    });
    const [wasFlushed, server] = await Promise.all([startFlushCounter(control), readInfo(control), track(subscriber)]);
    if (!isSink && server.maxMemory > 0) {
      settings = new HeldSettings(remotes, server);
      // Tracking is complete without it, and many hosted servers have no CONFIG.
      await settings.hold(control, subscriberLimit(server)).catch((error: unknown) => {
        if (!isReplyError(error)) throw error;
      });
    }
    const barrier = async (): Promise<void> => {
      // A server sends a write's notice before its reply, so the notices are ahead of the answer to this PING.
      await Promise.all([subscriber.call(['PING']), wasFlushed().then((flushed) => flushed && listener.flushed())]);
    };
    return { kind: 'tracking', barrier, close };
  } catch (error) {
    await close();
    throw error;
  }
}

export async function canTrack(connection: RedisConnection): Promise<boolean> {
  try {
    await connection.call(['CLIENT', 'TRACKING', 'OFF']);
    return true;
  } catch (error) {
    if (isReplyError(error)) return false;
    throw error;
  }
}

async function track(subscriber: RedisConnection): Promise<void> {
  // One connection tracks and listens: with two, an idle timeout would end the tracking in silence.
  const id = await subscriber.text(['CLIENT', 'ID']);
  await subscriber.call(['CLIENT', 'TRACKING', 'ON', 'REDIRECT', id, 'BCAST']);
  await subscriber.call(['subscribe', '__redis__:invalidate']);
}
