/** Gives the passes of a large move to worker threads, where thread-work.ts does them. */
import type { ServerInfo } from '../../clients/server-info.js';
import { sum } from '../../model/quantities.js';
import type { WriteContext } from '../../routing/write-context.js';
import type { Pass, ScannedPage } from '../../transfer/interfaces.js';
import type { ServerSource } from '../../transfer/redis/server-source.js';
import { passInThread } from '../../transfer/threads/pass.js';
import { threadsFor } from '../../transfer/threads/pool.js';
import type { MoveConnections } from '../connections.js';
import { isReturnTrip } from './journal.js';
import type { ThreadPlan } from './thread-work.js';

/** A smaller wave is not worth a thread's connections. */
const SMALLEST_WAVE_BYTES = 8 * 1024 * 1024;
/**
 * Only the engine's thread has the wave cache, which halves a source's work. So it keeps as many sources as it can keep
 * busy, and any whose keys are small: it would purge those anyway, which with no cache costs as much as all it saved.
 * But no wave may be too large for the cache.
 */
const CACHED = { sources: 2, bytesPerKey: 1024, keys: 3_000_000 };
const cachedMoves = new Set<MoveThreads>();

export class MoveThreads {
  private readonly maxThreads: number;
  private readonly perSlot: { readonly keys: number; readonly bytes: number };

  /** The source's keys are taken to be spread evenly over the slots that it owns. The caller must `close` it. */
  constructor(
    private readonly context: WriteContext,
    private readonly connections: readonly MoveConnections[],
    { keyspace, usedMemory }: ServerInfo,
    ownedSlots: number,
  ) {
    const share = sum(connections.map(({ move }) => move.slots.length)) / ownedSlots;
    this.maxThreads = threadsFor(context.settings, { keys: sum(keyspace.values()) * share, bytes: usedMemory * share });
    this.perSlot = { keys: sum(keyspace.values()) / ownedSlots, bytes: usedMemory / ownedSlots };
    if (this.maxThreads > 0 && cachedMoves.size < CACHED.sources) cachedMoves.add(this);
  }

  close(): void {
    cachedMoves.delete(this);
  }

  /** Undefined if the engine's own thread should do it. */
  pass(source: ServerSource, pass: Pass): AsyncIterable<ScannedPage> | undefined {
    const { settings, writer } = this.context;
    const [keys, bytes] = [this.perSlot.keys * pass.slots.length, this.perSlot.bytes * pass.slots.length];
    const isCached = (cachedMoves.has(this) || bytes < keys * CACHED.bytesPerKey) && keys < CACHED.keys;
    const isWorthwhile = settings.threads !== undefined || (!isCached && bytes >= SMALLEST_WAVE_BYTES);
    // Beside a dashboard, the slots must be confirmed before each write.
    return this.maxThreads > 0 && isWorthwhile && !writer.confirmSlots ? this.run(source, pass) : undefined;
  }

  private async *run(source: ServerSource, pass: Pass): AsyncGenerator<ScannedPage> {
    const { context, maxThreads } = this;
    const { writer, pacing } = context;
    const targets = this.connections
      .filter(({ move }) => move.slots.some((slot) => pass.slots.includes(slot)))
      .map(({ target: { address }, move }) => ({
        ...{ address, slots: move.slots },
        isReturnTrip: isReturnTrip(writer.topology, move),
      }));
    const scan = { slots: pass.slots, databases: await source.databases() };
    const plan: ThreadPlan = { source: source.name, targets, allowEviction: pacing.allowEviction, scan };
    const watched = [source.name, ...targets.map(({ address }) => address)];
    const job = { name: source.name, module: new URL('thread-work.js', import.meta.url), plan, maxThreads, watched };
    yield* passInThread(context, { ...job, confirm: () => writer.confirmLock() }, pass);
  }
}
