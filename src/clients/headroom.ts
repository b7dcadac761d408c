/**
 * A server counts its replies and query buffers against `maxmemory`. So reads that are under way together must fit into
 * what it has free, or it evicts keys, or refuses its clients' writes.
 */
import { isReplyError } from './redis.js';
import type { RedisConnection } from './redis.js';
import { bytesBelowLimit, readInfo } from './server-info.js';

/** The most bytes in flight to one server, however much room it has. This also bounds our own memory. */
const MAX_BYTES = 8 * 1024 * 1024;
/** A cache is always full, and must be read all the same. A connection's own buffers are about this large. */
const MIN_BYTES = 32 * 1024;
/** A reply takes up to twice its bytes, the tool has several connections, and clients need room too. */
const SHARE_OF_FREE = 1 / 8;
/** One member cannot be read in parts. Up to this size, it is read even from a server that is full. */
const ALWAYS_READ_BYTES = 1024 * 1024;
/** Clients do not fill this much within `AMPLE_CACHE_MS`. */
const AMPLE_BYTES = 256 * 1024 * 1024;
const CACHE_MS = 50;
const AMPLE_CACHE_MS = 1000;

/** Limits the bytes in flight to one server to a share of its free memory. */
export class Headroom {
  private free = Infinity;
  private readAt = -Infinity;
  private reading: Promise<void> | undefined;
  private inFlight = 0;
  private readonly waiting: { bytes: number; start(): void }[] = [];

  /** Without `readFree`, the server is taken to have no limit. */
  constructor(private readonly readFree?: () => Promise<number>) {}

  /** The most bytes in flight, as of the last refresh. */
  get limit(): number {
    return Math.floor(Math.min(MAX_BYTES, Math.max(MIN_BYTES, this.free * SHARE_OF_FREE)));
  }

  /** The largest reply that may be asked for, where there is no smaller one. */
  get largestReply(): number {
    return Math.floor(Math.min(Number.MAX_SAFE_INTEGER, Math.max(ALWAYS_READ_BYTES, this.free / 2)));
  }

  /** Waits until `wanted` bytes fit; a read above the limit runs alone. `read` is told how many bytes it may use. */
  async use<T>(wanted: number, read: (bytes: number) => Promise<T>): Promise<T> {
    await this.refresh();
    await new Promise<void>((start) => {
      this.waiting.push({ bytes: wanted, start });
      this.startWaiting();
    });
    try {
      return await read(Math.min(wanted, this.limit));
    } finally {
      this.inFlight -= wanted;
      this.startWaiting();
    }
  }

  /** Reads the server's free memory again, if the last figure is old. */
  async refresh(): Promise<void> {
    const ageMs = performance.now() - this.readAt;
    if (this.readFree === undefined || ageMs < CACHE_MS) return;
    const isFirst = this.reading === undefined;
    this.reading ??= this.readFree()
      .then((free) => void ([this.free, this.readAt] = [free, performance.now()]))
      .finally(() => (this.reading = undefined));
    // One read need not wait for a server that had much room, which saves a round trip under a lock.
    const mayGoOn = this.free >= AMPLE_BYTES && (ageMs < AMPLE_CACHE_MS || (isFirst && ageMs < Infinity));
    if (!mayGoOn) return this.reading;
    // A failure here can be ignored: the read that follows fails for the same reason.
    this.reading.catch(() => undefined);
  }

  private startWaiting(): void {
    for (let [next] = this.waiting; next !== undefined; [next] = this.waiting) {
      if (this.inFlight > 0 && this.inFlight + next.bytes > this.limit) return;
      this.inFlight += next.bytes;
      this.waiting.shift();
      next.start();
    }
  }
}

const byConnection = new WeakMap<RedisConnection, Headroom>();

export function headroomOf(server: RedisConnection): Headroom {
  const room = byConnection.get(server) ?? new Headroom(() => readFree(server));
  byConnection.set(server, room);
  return room;
}

async function readFree(server: RedisConnection): Promise<number> {
  try {
    return bytesBelowLimit(await readInfo(server, 'memory'));
  } catch (error) {
    if (isReplyError(error)) return 0;
    throw error;
  }
}
