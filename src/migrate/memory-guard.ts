import type { WriteContext } from '../live/context.js';
import { failed } from '../model/errors.js';
import { counted, formatBytes } from '../model/quantities.js';
import type { Pacing } from '../model/settings.js';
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

/** Whether the server is a cache that makes room by itself, and the operator has allowed that. */
export function mayEvict({ allowEviction }: Pacing, server: ServerInfo): boolean {
  return allowEviction === true && evicts(server);
}

export function hintWhenFull(server: ServerInfo): string {
  const evict = evicts(server) ? '; or, if it is a cache that may lose keys, add --allow-eviction' : '';
  return `raise its maxmemory and run the command again${evict}`;
}

function evicts({ fields }: ServerInfo): boolean {
  return (fields.get('maxmemory_policy') ?? 'noeviction') !== 'noeviction';
}

/** Stops a move before its target is full, since with an evicting policy it would drop keys in silence. */
export class MemoryGuard {
  private checkedAt = performance.now();

  constructor(
    private readonly target: RedisConnection,
    private last: ServerInfo,
    private readonly context?: Pick<WriteContext, 'pacing' | 'meter'>,
  ) {}

  /** Before each batch. Where its size is unknown, it is taken to be like the last one's. */
  async admit(bytes?: number): Promise<void> {
    if (this.last.maxMemory === 0 && performance.now() - this.checkedAt < UNLIMITED_INTERVAL_MS) return;
    const before = this.last.usedMemory;
    await this.confirmNoEviction();
    if (mayEvict(this.context?.pacing ?? {}, this.last)) return;
    if (freeMemory(this.last) > (bytes ?? Math.max(0, this.last.usedMemory - before))) return;
    const { address, usedMemory, maxMemory } = this.last;
    const message = `server ${address} is running out of memory: ${formatBytes(usedMemory)} of ${formatBytes(maxMemory)} used`;
    throw failed('target-full', message, { hint: hintWhenFull(this.last) });
  }

  async confirmNoEviction(): Promise<void> {
    const info = await readInfo(this.target);
    const evicted = info.evictedKeys - this.last.evictedKeys;
    this.last = info;
    this.checkedAt = performance.now();
    if (evicted <= 0) return;
    if (this.context?.pacing.allowEviction) return;
    throw failed('target-full', `server ${this.last.address} is full, and has evicted ${counted(evicted, 'key')}`, {
      hint: hintWhenFull(this.last),
    });
  }
}
