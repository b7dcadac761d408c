/** Watches a server of any kind for flushes alone, at no cost to its writes. */
import { failed } from '../../model/errors.js';
import { isReplyError } from '../../remote/redis.js';
import type { Remotes } from '../../remote/remotes.js';
import { startListening, track } from './tracking.js';

export interface FlushWatch {
  /**
   * Takes one round trip. Fails with `server-flushed` if FLUSHALL, FLUSHDB, SWAPDB or SLOTSDEL has run since the watch
   * began, and with `server-unreachable` if the server has restarted.
   */
  confirm(): Promise<void>;
  close(): void;
}

export async function watchFlushes(remotes: Remotes, address: string): Promise<FlushWatch> {
  let wasFlushed = false;
  const listener = { written: () => undefined, flushed: () => void (wasFlushed = true) };
  const feed = await startListening(remotes, address, listener, (subscriber) =>
    // A server without tracking is watched by its counts of commands alone.
    track(subscriber, []).catch((error: unknown) => {
      if (!isReplyError(error)) throw error;
    }),
  );
  return {
    async confirm() {
      await feed.barrier();
      if (!wasFlushed) return;
      throw failed('server-flushed', `server ${address} was flushed during the copy`, {
        cause: address,
        hint: 'codis-admin check',
      });
    },
    close: () => void feed.close(),
  };
}
