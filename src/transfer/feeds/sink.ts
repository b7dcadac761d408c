/**
 * The feed of a target that has no tracking. A move watches its target anew for each wave, and joining a replication
 * stream without a fork takes many round trips. So a stream that was let go stays open for a moment, for the next wave.
 */
import type { Remotes } from '../../clients/remotes.js';
import type { FeedContext } from './backlog.js';
import type { FeedListener, WriteFeed } from './feed.js';
import { startReplicationFeed } from './replication.js';
import type { ReplicationFeed } from './replication.js';

const LINGER_MS = 5000;

interface Stream {
  readonly feed: ReplicationFeed;
  /** Those who get its writes just now. */
  readonly listeners: Set<FeedListener>;
}

const idleStreams = new WeakMap<Remotes, Map<string, Stream>>();

export async function startSinkFeed(context: FeedContext, address: string, listener: FeedListener): Promise<WriteFeed> {
  const listeners = new Set([listener]);
  const relay: FeedListener = {
    written: (write) => listeners.forEach((each) => each.written(write)),
    flushed: () => listeners.forEach((each) => each.flushed()),
  };
  const feed = await startReplicationFeed(context, address, relay, { withoutEvents: true });
  return lend(context.remotes, address, { feed, listeners });
}

/** Takes one round trip. Undefined unless a stream of this server is still open. */
export async function rejoinSinkFeed(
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
  return lend(remotes, address, stream);
}

function lend(remotes: Remotes, address: string, { feed, listeners }: Stream): WriteFeed {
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
