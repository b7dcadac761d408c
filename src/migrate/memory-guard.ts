import { failed } from '../model/errors.js';
import { counted, formatBytes } from '../model/quantities.js';
import type { RedisConnection } from '../remote/redis.js';
import { readInfo } from '../remote/server-info.js';
import type { ServerInfo } from '../remote/server-info.js';

/** A move leaves a twentieth of `maxmemory` to the target's own clients. */
const USABLE_SHARE = 0.95;
/** How often to look at a target that has no limit, in case it is given one. */
const UNLIMITED_INTERVAL_MS = 100;

export function freeMemory({ maxMemory, usedMemory }: ServerInfo): number {
  return maxMemory === 0 ? Infinity : Math.max(0, maxMemory * USABLE_SHARE - usedMemory);
}

/** Stops a move before its target is full, since with an evicting policy it would drop keys in silence. */
export class MemoryGuard {
  private readonly evictedAtStart: number;
  private checkedAt = performance.now();

  constructor(
    private readonly target: RedisConnection,
    private last: ServerInfo,
  ) {
    this.evictedAtStart = last.evictedKeys;
  }

  /** Before each batch. Where its size is unknown, it is taken to be like the last one's. */
  async admit(bytes?: number): Promise<void> {
    if (this.last.maxMemory === 0 && performance.now() - this.checkedAt < UNLIMITED_INTERVAL_MS) return;
    const before = this.last.usedMemory;
    await this.confirmNoEviction();
    if (freeMemory(this.last) > (bytes ?? Math.max(0, this.last.usedMemory - before))) return;
    const { address, usedMemory, maxMemory } = this.last;
    const message = `server ${address} is running out of memory: ${formatBytes(usedMemory)} of ${formatBytes(maxMemory)} used`;
    throw failed('target-full', message, { hint: 'raise its maxmemory, then run the command again' });
  }

  async confirmNoEviction(): Promise<void> {
    this.last = await readInfo(this.target);
    this.checkedAt = performance.now();
    const evicted = this.last.evictedKeys - this.evictedAtStart;
    if (evicted <= 0) return;
    throw failed('target-full', `server ${this.last.address} is full, and has evicted ${counted(evicted, 'key')}`, {
      hint: 'raise its maxmemory, then run the command again',
    });
  }
}
