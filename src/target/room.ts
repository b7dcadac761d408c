/**
 * A master that evicts never refuses a write: past `maxmemory` it drops keys, and they may be someone else's. So each
 * write is charged the most that it can take, and waits for a new look at the memory when the last one is used up.
 */
import pLimit from 'p-limit';
import { Headroom } from '../clients/headroom.js';
import { bytesBelowLimit, readInfo } from '../clients/server-info.js';
import type { ServerInfo } from '../clients/server-info.js';
import { failed } from '../model/errors.js';
import { formatBytes } from '../model/quantities.js';
import { allEnded } from '../model/stop.js';
import type { KeyCommand } from '../transfer/redis/destination.js';
import type { TargetNode } from './node.js';

const MB = 1024 * 1024;
/** Left for replies, and for the target's own clients. */
const RESERVE = { bytes: 2 * MB, leastShare: 0.02, mostShare: 0.1 };
/** With more than this free, reads need no limit. */
const AMPLE_BYTES = 256 * MB;
/** More than a master can take in before each thread has had a new look. */
const SHARED_BYTES = 1024 * MB;
/** Others write there too. */
const LOOK_INTERVAL_MS = 250;
/** What a key with its claim, and a member, cost a server beyond their bytes. */
export const KEY_OVERHEAD_BYTES = 300;
const WORD_OVERHEAD_BYTES = 80;
/** A dump is compressed up to 88 times. A value that would take more than `bytes` goes in parts. */
const DUMP_GROWTH = { factor: 100, bytes: 2 * MB };

export function evicts({ fields, maxMemory }: ServerInfo): boolean {
  return maxMemory > 0 && fields.get('maxmemory_policy') !== 'noeviction';
}

/** What a copy may take of a master's memory. */
export function usableMemory(info: ServerInfo): number {
  const { maxMemory } = info;
  if (maxMemory === 0) return Infinity;
  const reserve = Math.max(maxMemory * RESERVE.leastShare, Math.min(RESERVE.bytes, maxMemory * RESERVE.mostShare));
  return Math.max(0, bytesBelowLimit(info) - (evicts(info) ? reserve : 0));
}

/** The most by which a write makes a server grow. A string's first range allocates all of it, which is charged apart. */
export function growthOf(command: KeyCommand): number {
  let bytes = KEY_OVERHEAD_BYTES;
  for (const word of command) {
    const length = typeof word === 'object' ? word.length : 0;
    const unpacked = command[0] === 'RESTORE' ? Math.min(length * DUMP_GROWTH.factor, DUMP_GROWTH.bytes) : 0;
    // Once in the query buffer, and once stored.
    bytes += WORD_OVERHEAD_BYTES + Math.max(2 * length, unpacked);
  }
  return bytes;
}

/** Lets work start while it fits into the room that the last look has found. No look is made while work is under way. */
export class RoomBudget {
  /** The bytes that the last look allowed. Undefined before the first. */
  allowed: number | undefined;
  private left = 0;
  private lookedAt = -Infinity;
  private readonly underWay = new Set<Promise<unknown>>();
  private readonly inTurn = pLimit(1);

  /** `readRoom` gives the free bytes, and fails if they are fewer than wanted. */
  constructor(private readonly readRoom: (wanted: number) => Promise<number>) {}

  async use<T>(bytes: number, work: () => Promise<T>): Promise<T> {
    const [result] = await this.inTurn(async () => {
      if (bytes > this.left || performance.now() - this.lookedAt > LOOK_INTERVAL_MS) await this.look(bytes);
      this.left -= bytes;
      const started = work();
      const ended: Promise<unknown> = Promise.allSettled([started]).then(() => this.underWay.delete(ended));
      this.underWay.add(ended);
      return [started] as const;
    });
    return result;
  }

  private async look(wanted: number): Promise<void> {
    await Promise.all(this.underWay);
    // Only half, since a table that doubles is charged to no write.
    this.left = this.allowed = (await this.readRoom(wanted)) / 2;
    this.lookedAt = performance.now();
  }
}

/** One for all masters, since any batch may go to a single one. */
export class TargetRoom {
  private readonly reads = new Headroom(async () => (await this.readTightest()).bytes);
  private readonly writes = new RoomBudget((wanted) => this.requireRoom(wanted));

  constructor(
    private readonly masters: ReadonlyMap<string, TargetNode>,
    private readonly describe: (address: string) => string,
  ) {}

  get canEvict(): boolean {
    return this.evicting.length > 0;
  }

  /** Whether several threads may write, each of which charges only its own writes. */
  get canBeShared(): boolean {
    if (2 * (this.writes.allowed ?? Infinity) < SHARED_BYTES) return false;
    return this.evicting.every(({ latest }) => usableMemory(latest) >= SHARED_BYTES);
  }

  /** Replies count against `maxmemory` too. Undefined where they cannot fill it. */
  get forReads(): Headroom | undefined {
    return this.evicting.some(({ latest }) => usableMemory(latest) < AMPLE_BYTES) ? this.reads : undefined;
  }

  /** The most that one call of `use` should ask for, if its work can be divided. */
  get batchBytes(): number {
    return this.writes.allowed ?? 0;
  }

  /** Fails with `target-full`, and does no work, if the bytes do not fit. */
  use<T>(bytes: number, work: () => Promise<T>): Promise<T> {
    return this.writes.use(bytes, work);
  }

  private get evicting(): TargetNode[] {
    return [...this.masters.values()].filter(({ latest }) => evicts(latest));
  }

  private async requireRoom(wanted: number): Promise<number> {
    const { address, bytes } = await this.readTightest();
    if (wanted > bytes) {
      const message = `${this.describe(address)} has room for ${formatBytes(bytes)} more, and would evict keys for the copy`;
      throw failed('target-full', message, {
        hint: 'give it more memory or more masters, then run the command again; for a cache, add --allow-eviction',
      });
    }
    return bytes;
  }

  private async readTightest(): Promise<{ address: string; bytes: number }> {
    const infos = await allEnded(this.evicting.map(({ control }) => readInfo(control, 'memory')));
    return infos
      .map((info) => ({ address: info.address, bytes: usableMemory(info) }))
      .reduce((least, each) => (each.bytes < least.bytes ? each : least), { address: '', bytes: Infinity });
  }
}
