/** Picks the write feed of a server: tracking while that is enough, since it never makes the server fork. */
import type { Context } from '../live/context.js';
import { failed, messageOf } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { throwIfStopped } from '../model/stop.js';
import { isReplyError } from '../remote/redis.js';
import type { FeedListener, KeyWrite, WriteFeed } from './feeds/feed.js';
import { startReplicationFeed } from './feeds/replication.js';
import { startTrackingFeed } from './feeds/tracking.js';

export class ServerFeed {
  private feed!: WriteFeed;
  private wasFlushed = false;
  private upgrade: Promise<void> | undefined;
  private readonly listener: FeedListener;

  private constructor(
    private readonly context: Context,
    private readonly address: string,
    written: (write: KeyWrite) => void,
  ) {
    this.listener = { written, flushed: () => void (this.wasFlushed = true) };
  }

  static async start(context: Context, address: string, written: (write: KeyWrite) => void): Promise<ServerFeed> {
    const chosen = new ServerFeed(context, address, written);
    chosen.feed = await startTrackingFeed(context, address, chosen.listener).catch((error: unknown) => {
      if (!isReplyError(error)) throw error;
      return startReplicationFeed(context, address, chosen.listener);
    });
    return chosen;
  }

  /** Whether it names the members that were written, and tells of a stream's consumer groups. */
  get isDetailed(): boolean {
    return this.feed.kind === 'replication';
  }

  /** Once this returns, every write that the server acknowledged before the call has been reported. */
  async barrier(): Promise<void> {
    await this.upgrade;
    await this.feed.barrier();
    if (this.wasFlushed) throw serverFlushed(this.address);
  }

  /** Changes to the replication stream, if the server allows it. No write goes unreported meanwhile. */
  becomeDetailed(): Promise<void> {
    return (this.upgrade ??= this.isDetailed ? Promise.resolve() : this.replaceTracking());
  }

  async close(): Promise<void> {
    await this.upgrade?.catch(() => undefined);
    await this.feed.close();
  }

  private async replaceTracking(): Promise<void> {
    const { context, address, feed: tracking } = this;
    try {
      this.feed = await startReplicationFeed(context, address, this.listener);
    } catch (error) {
      throwIfStopped(context.signal);
      return context.report.warn(`${messageOf(error)}; big keys and streams are copied whole after each write`);
    }
    await tracking.barrier().finally(() => tracking.close());
  }
}

export function serverFlushed(address: string): CodisError {
  return failed('server-flushed', `server ${address} was flushed during the copy`, {
    hint: 'run the command again',
    cause: address,
  });
}
