/** Picks the write feed of a server: tracking while that is enough, since it costs the server least. */
import type { Context } from '../../clients/context.js';
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import type { Remotes } from '../../clients/remotes.js';
import type { Reply } from '../../clients/resp.js';
import { readInfo } from '../../clients/server-info.js';
import { failed, hasCode, messageOf } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { isServerLocalKey } from '../../model/keys.js';
import { slotOfKey } from '../../model/slots.js';
import type { Feed, KeyWrite, Marker } from '../interfaces.js';
import { startFlushCounter } from './command-stats.js';
import type { FeedListener, WriteFeed } from './feed.js';
import type { FeedContext } from './psync.js';
import { startReplicationFeed, whyNoReplicationFeed } from './replication.js';
import type { ReplicationFeed } from './replication.js';
import { HeldSettings, settingsLeft, subscriberLimit } from './settings.js';

export interface FeedOptions {
  /** A sink's feed only names keys, and is cheap to start again. It may miss what a script does not declare. */
  readonly role?: 'source' | 'sink';
  /** A command or script wrote a key outside the slot by which a proxy routed it. Tracking cannot tell. */
  readonly onCrossSlot?: (keys: Buffer[]) => void;
  readonly onScript?: FeedListener['sawScript'];
  /** Starts with the feed that has commands, if the server allows it. */
  readonly wantsCommands?: boolean;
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
    { onCrossSlot, onScript }: FeedOptions,
  ) {
    this.listener = {
      written: (write) => {
        if (this.isClosed || isServerLocalKey(write.key)) return;
        this.reporting = write.key;
        onWrite(write);
        this.reporting = undefined;
      },
      flushed: () => void (this.wasFlushed = true),
      crossedSlots: onCrossSlot,
      sawScript: onScript,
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
    if (options.wantsCommands) await chosen.upgradeToReplication();
    return chosen;
  }

  /** Whether it has the commands, and tells of a stream's consumer groups. */
  get hasCommands(): boolean {
    return this.feed.kind === 'replication';
  }

  async barrier(slots: readonly number[] = []): Promise<void> {
    if (!this.hasCommands) this.reportStreams(slots);
    const barrier = this.feed.barrier();
    this.barriers.add(barrier);
    await barrier.finally(() => this.barriers.delete(barrier));
    if (this.wasFlushed) throw serverFlushed(this.address);
  }

  marker(): Marker | undefined {
    return this.feed.marker?.();
  }

  /** Call it right after reading these streams. */
  foundStreams(keys: readonly Buffer[]): void {
    // A read that began under tracking can end after the upgrade, though not later than its deadline.
    const mayBeStale = performance.now() - this.upgradedAt < 2 * this.context.remotes.timeoutMs;
    if (this.hasCommands && !mayBeStale) return this.streams.clear();
    for (const key of keys) {
      const [slot, name] = [slotOfKey(key), key.toString('latin1')];
      const known = this.streams.get(slot) ?? new Set();
      if (known.has(name)) continue;
      this.streams.set(slot, known.add(name));
      if (this.hasCommands) this.listener.written({ key, database: undefined });
    }
    if (keys.length > 0) void this.upgradeToReplication();
  }

  /** Asks for the commands that write a big key: the one given, or else the one whose write is being reported. */
  wantCommands(key: Buffer | undefined = this.reporting): void {
    this.feed.wantScriptCommands?.(key);
    void this.upgradeToReplication();
  }

  /** Changes to the replication stream, if the server allows it. No write goes unreported meanwhile. Never fails. */
  upgradeToReplication(): Promise<void> {
    return (this.upgrade ??= this.hasCommands || this.isClosed ? Promise.resolve() : this.replaceTracking());
  }

  async close(): Promise<void> {
    this.isClosed = true;
    await this.upgrade;
    await this.feed.close();
  }

  private async replaceTracking(): Promise<void> {
    const { context, address, feed: tracking } = this;
    let replication: WriteFeed | undefined;
    try {
      replication = await startReplicationFeed(context, address, this.listener);
      // Let tracking report the writes from before the replication stream began.
      await tracking.barrier();
    } catch (error) {
      await replication?.close();
      if (this.isClosed || context.signal.aborted || hasCode(error, 'server-unreachable')) return;
      return context.report.warn(`${messageOf(error)}; big keys and streams are copied again after each write`);
    }
    [this.feed, this.upgradedAt] = [replication, performance.now()];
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
export async function whyUnfollowable(
  { remotes }: Pick<FeedContext, 'remotes'>,
  address: string,
): Promise<string | undefined> {
  const connection = await remotes.server(address);
  if (await allows(connection, ['CLIENT', 'TRACKING', 'OFF'])) return undefined;
  const [lack, hasConfig] = await Promise.all([
    whyNoReplicationFeed(connection),
    allows(connection, ['CONFIG', 'GET', 'maxmemory']),
  ]);
  if (lack !== undefined || hasConfig) return lack;
  return `server ${address} allows neither CLIENT TRACKING nor CONFIG, so its writes cannot be followed`;
}

export function serverFlushed(address: string): CodisError {
  return failed('server-flushed', `server ${address} was flushed during the copy`, {
    hint: 'run the command again',
    cause: address,
  });
}

/**
 * The write feed that uses client tracking. It cannot resume, since a server keeps no invalidations for a client that
 * has left. It also counts flushes, since tracking does not report SWAPDB.
 */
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
    const invalidated = (keys: Reply): void => {
      if (!subscriber.isOpen) return;
      if (!Array.isArray(keys)) return listener.flushed();
      for (const key of keys as Buffer[]) listener.written({ key, database: undefined });
    };
    const [wasFlushed, server] = await Promise.all([
      startFlushCounter(control),
      readInfo(control),
      track(subscriber, invalidated),
    ]);
    if (!isSink && server.maxMemory > 0) {
      settings = new HeldSettings(remotes, server);
      // Tracking is complete without this buffer limit, and many hosted servers have no CONFIG.
      await settings.hold(control, subscriberLimit(server)).catch((error: unknown) => {
        if (!isReplyError(error)) throw error;
      });
    }
    const barrier = async (): Promise<void> => {
      // A server sends a write's invalidation before its reply, so they all precede the answer to this PING.
      await Promise.all([subscriber.call(['PING']), wasFlushed().then((flushed) => flushed && listener.flushed())]);
    };
    return { kind: 'tracking', barrier, close };
  } catch (error) {
    await close();
    throw error;
  }
}

async function allows(connection: RedisConnection, command: readonly string[]): Promise<boolean> {
  try {
    await connection.call(command);
    return true;
  } catch (error) {
    if (isReplyError(error)) return false;
    throw error;
  }
}

async function track(subscriber: RedisConnection, invalidated: (keys: Reply) => void): Promise<void> {
  subscriber.onMessage(invalidated);
  // One connection tracks and listens: with two, an idle timeout would end the tracking in silence.
  const id = await subscriber.text(['CLIENT', 'ID']);
  await subscriber.call(['CLIENT', 'TRACKING', 'ON', 'REDIRECT', id, 'BCAST']);
  await subscriber.call(['subscribe', '__redis__:invalidate']).catch((error: unknown) => {
    // From Redis 7, a new user has no right to any channel.
    if (!isReplyError(error)) throw error;
    return subscriber.onInvalidation(invalidated);
  });
}

const LINGER_MS = 5000;

interface Stream {
  readonly feed: ReplicationFeed;
  /** Empty while the stream is idle. */
  readonly listeners: Set<FeedListener>;
}

const idleStreams = new WeakMap<Remotes, Map<string, Stream>>();

/**
 * The feed of a target that has no tracking. A move watches its target anew for each wave, and joining a replication
 * stream without a fork takes many round trips. So a stream that was let go stays open for a moment, for the next wave.
 */
async function startSinkFeed(context: FeedContext, address: string, listener: FeedListener): Promise<WriteFeed> {
  const listeners = new Set([listener]);
  const relay: FeedListener = {
    written: (write) => listeners.forEach((each) => each.written(write)),
    flushed: () => listeners.forEach((each) => each.flushed()),
  };
  const feed = await startReplicationFeed(context, address, relay, { withoutEvents: true });
  return reusableFeed(context.remotes, address, { feed, listeners });
}

/** Takes one round trip. Undefined unless a stream of this server is still open. */
async function rejoinSinkFeed(
  { remotes }: FeedContext,
  address: string,
  listener: FeedListener,
): Promise<WriteFeed | undefined> {
  const stream = idleStreams.get(remotes)?.get(address);
  if (stream === undefined) return undefined;
  idleStreams.get(remotes)?.delete(address);
  try {
    // What came before, a flush too, is not this listener's concern.
    await stream.feed.barrier();
  } catch {
    return undefined;
  }
  stream.listeners.add(listener);
  return reusableFeed(remotes, address, stream);
}

function reusableFeed(remotes: Remotes, address: string, { feed, listeners }: Stream): WriteFeed {
  let closing: Promise<void> | undefined;
  const close = async (): Promise<void> => {
    listeners.clear();
    const idle = idleStreams.get(remotes) ?? new Map<string, Stream>();
    // The process may end at any time from now on, so settings cannot wait.
    if (!feed.isOpen || feed.settings.hasChanges || idle.has(address)) return feed.close();
    const stream = { feed, listeners };
    idleStreams.set(remotes, idle.set(address, stream));
    setTimeout(() => idle.get(address) === stream && idle.delete(address) && void feed.close(), LINGER_MS).unref();
  };
  return { kind: 'replication', barrier: () => feed.barrier(), close: () => (closing ??= close()) };
}
