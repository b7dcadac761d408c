/** Picks the write feed of a server: tracking while that is enough, since it costs the server least. */
import { isReplyError } from '../../clients/redis.js';
import { failed, hasCode, messageOf } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { isOwnKey } from '../../model/own-keys.js';
import { slotOfKey } from '../../model/slots.js';
import type { Feed, Marker } from '../interfaces.js';
import type { FeedContext } from './backlog.js';
import type { FeedListener, KeyWrite, WriteFeed } from './feed.js';
import { startReplicationFeed, whyNoReplicationFeed } from './replication.js';
import { rejoinSinkFeed, startSinkFeed } from './sink.js';
import { canTrack, startTrackingFeed } from './tracking.js';

export interface FeedOptions {
  /** A sink's feed only names keys, and is cheap to start again. It may miss what a script does not declare. */
  readonly role?: 'source' | 'sink';
  /** A command or script wrote a key outside the slot by which a proxy routed it. Tracking cannot tell. */
  readonly onCrossSlot?: (keys: Buffer[]) => void;
  /** Starts with the feed that has commands, if the server allows it. */
  readonly wantsDetail?: boolean;
}

export class ServerFeed implements Feed {
  private feed!: WriteFeed;
  private wasFlushed = false;
  private isClosed = false;
  private upgrade: Promise<void> | undefined;
  private upgradedAt = -Infinity;
  /** By slot, the streams whose consumer groups tracking would let change unseen. */
  private readonly streams = new Map<number, Set<string>>();
  private readonly barriers = new Set<Promise<void>>();
  /** The key whose write is being reported. */
  private reporting: Buffer | undefined;
  private readonly listener: FeedListener;

  private constructor(
    private readonly context: FeedContext,
    private readonly address: string,
    onWrite: (write: KeyWrite) => void,
    { onCrossSlot }: FeedOptions,
  ) {
    this.listener = {
      written: (write) => {
        if (this.isClosed || isOwnKey(write.key)) return;
        this.reporting = write.key;
        onWrite(write);
        this.reporting = undefined;
      },
      flushed: () => void (this.wasFlushed = true),
      crossedSlots: onCrossSlot,
    };
  }

  /** Fails with `feed-refused` where some of the server's writes could not be seen. */
  static async start(
    context: FeedContext,
    address: string,
    onWrite: (write: KeyWrite) => void,
    options: FeedOptions = {},
  ): Promise<ServerFeed> {
    const chosen = new ServerFeed(context, address, onWrite, options);
    const { listener } = chosen;
    const isSink = options.role === 'sink';
    chosen.feed =
      (isSink ? await rejoinSinkFeed(context, address, listener) : undefined) ??
      (await startTrackingFeed(context, address, listener, { isSink }).catch((error: unknown) => {
        if (!isReplyError(error)) throw error;
        return (isSink ? startSinkFeed : startReplicationFeed)(context, address, listener);
      }));
    if (options.wantsDetail) await chosen.becomeDetailed();
    return chosen;
  }

  /** Whether it has the commands, and tells of a stream's consumer groups. */
  get isDetailed(): boolean {
    return this.feed.kind === 'replication';
  }

  async barrier(slots: readonly number[] = []): Promise<void> {
    if (!this.isDetailed) this.reportStreams(slots);
    const barrier = this.feed.barrier();
    this.barriers.add(barrier);
    await barrier.finally(() => this.barriers.delete(barrier));
    if (this.wasFlushed) throw serverFlushed(this.address);
  }

  marker(): Marker | undefined {
    return this.feed.marker?.();
  }

  /** Call it right after reading them. */
  foundStreams(keys: readonly Buffer[]): void {
    // A read that began under tracking can end after the upgrade, though not later than its deadline.
    const mayBeStale = performance.now() - this.upgradedAt < 2 * this.context.remotes.timeoutMs;
    if (this.isDetailed && !mayBeStale) return this.streams.clear();
    for (const key of keys) {
      const [slot, name] = [slotOfKey(key), key.toString('latin1')];
      const known = this.streams.get(slot) ?? new Set();
      if (known.has(name)) continue;
      this.streams.set(slot, known.add(name));
      if (this.isDetailed) this.listener.written({ key, database: undefined });
    }
    if (keys.length > 0) void this.becomeDetailed();
  }

  /** Asks for the commands that write a big key: the one given, or else the one whose write is being reported. */
  wantDetail(key: Buffer | undefined = this.reporting): void {
    this.feed.wantScriptCommands?.(key);
    void this.becomeDetailed();
  }

  /** Changes to the replication stream, if the server allows it. No write goes unreported meanwhile. Never fails. */
  becomeDetailed(): Promise<void> {
    return (this.upgrade ??= this.isDetailed || this.isClosed ? Promise.resolve() : this.replaceTracking());
  }

  async close(): Promise<void> {
    this.isClosed = true;
    await this.upgrade;
    await this.feed.close();
  }

  private async replaceTracking(): Promise<void> {
    const { context, address, feed: tracking } = this;
    let detailed: WriteFeed | undefined;
    try {
      detailed = await startReplicationFeed(context, address, this.listener);
      // The writes from before the stream began.
      await tracking.barrier();
    } catch (error) {
      await detailed?.close();
      if (this.isClosed || context.signal.aborted || hasCode(error, 'server-unreachable')) return;
      return context.report.warn(`${messageOf(error)}; big keys and streams are copied again after each write`);
    }
    [this.feed, this.upgradedAt] = [detailed, performance.now()];
    this.reportStreams([...this.streams.keys()]);
    await Promise.allSettled(this.barriers);
    await tracking.close();
  }

  private reportStreams(slots: readonly number[]): void {
    for (const slot of slots) {
      for (const name of this.streams.get(slot) ?? []) {
        this.listener.written({ key: Buffer.from(name, 'latin1'), database: undefined });
      }
    }
  }
}

/** Says why a server cannot be followed as a source, in words that name it. It changes nothing. */
export function whyUnfollowable(
  { remotes }: Pick<FeedContext, 'remotes'>,
  address: string,
): Promise<string | undefined> {
  return remotes.withConnection(address, async (connection) =>
    (await canTrack(connection)) ? undefined : whyNoReplicationFeed(connection),
  );
}

export function serverFlushed(address: string): CodisError {
  return failed('server-flushed', `server ${address} was flushed during the copy`, {
    hint: 'run the command again',
    cause: address,
  });
}
