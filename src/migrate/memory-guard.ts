/** Keeps a move within its target's `maxmemory`. */
import { WHOLE_BYTES } from '../clients/key-size.js';
import type { RedisConnection } from '../clients/redis.js';
import { readInfo } from '../clients/server-info.js';
import type { ServerInfo } from '../clients/server-info.js';
import { failed } from '../model/errors.js';
import { counted, formatBytes } from '../model/quantities.js';
import type { Pacing } from '../model/settings.js';
import type { WriteContext } from '../routing/write-context.js';

/** A move leaves a twentieth of `maxmemory` to the target's own clients. */
const USABLE_SHARE = 0.95;
/** A target with more room than can be sent in this time is checked only this often, in case its limit changes. */
const AMPLE_ROOM_INTERVAL_MS = 100;
const AMPLE_ROOM_BYTES = 512 * 1024 ** 2;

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
  /** Since the guard was made. Checks run side by side, and each must fail, not only the first to see an eviction. */
  private evicted = 0;

  /** A return trip may use the last twentieth too: its keys were there before, and an abort must be able to end. */
  constructor(
    private readonly target: RedisConnection,
    private last: ServerInfo,
    private readonly context?: Pick<WriteContext, 'pacing' | 'meter'>,
    private readonly isReturnTrip = false,
  ) {
    if (context?.pacing.allowEviction) context.meter.addEvicted(0);
  }

  /** The bytes that may still be sent, as of the last INFO. */
  get room(): number {
    if (mayEvict(this.context?.pacing ?? {}, this.last)) return Infinity;
    const { maxMemory, usedMemory } = this.last;
    return this.isReturnTrip && maxMemory > 0 ? Math.max(0, maxMemory - usedMemory) : freeMemory(this.last);
  }

  /** Checks for room before each batch. A batch of unknown size is taken to be as large as the last one. */
  async admit(bytes?: number, look: 'now' | 'if-due' = 'if-due'): Promise<void> {
    const isRecent = performance.now() - this.checkedAt < AMPLE_ROOM_INTERVAL_MS;
    if (look === 'if-due' && isRecent && this.room - (bytes ?? 0) > AMPLE_ROOM_BYTES) return;
    const before = this.last.usedMemory;
    await this.confirmNoEviction();
    const stored = bytes ?? Math.max(0, this.last.usedMemory - before);
    // A batch is also in the query buffer and in the command's arguments, and a server evicts for those too.
    if (this.room > stored + (evicts(this.last) ? 2 * Math.min(stored, WHOLE_BYTES) : 0)) return;
    const { address, usedMemory, maxMemory } = this.last;
    const message = `server ${address} is running out of memory: ${formatBytes(usedMemory)} of ${formatBytes(maxMemory)} used`;
    throw failed('target-full', message, { hint: hintWhenFull(this.last) });
  }

  async confirmNoEviction(): Promise<void> {
    const info = await readInfo(this.target);
    const evicted = info.evictedKeys - this.last.evictedKeys;
    this.last = info;
    this.checkedAt = performance.now();
    if (evicted > 0 && this.context?.pacing.allowEviction) return this.context.meter.addEvicted(evicted);
    this.evicted += Math.max(0, evicted);
    if (this.evicted === 0) return;
    throw failed(
      'target-full',
      `server ${this.last.address} is full, and has evicted ${counted(this.evicted, 'key')}`,
      {
        hint: hintWhenFull(this.last),
      },
    );
  }
}
