import { failed } from '../../model/errors.js';
import { slotOfKey } from '../../model/slots.js';
import type { RedisConnection, Reply } from '../../remote/redis.js';

/** Key names by slot. They are kept as latin1 strings, which hold any bytes and can be compared in a set. */
export class KeySet {
  private readonly bySlot = new Map<number, Set<string>>();
  size = 0;

  add(key: Buffer, slot = slotOfKey(key)): void {
    const names = this.bySlot.get(slot) ?? new Set();
    this.size -= names.size;
    this.bySlot.set(slot, names.add(key.toString('latin1')));
    this.size += names.size;
  }

  of(slots: readonly number[]): Buffer[] {
    return slots.flatMap((slot) => [...(this.bySlot.get(slot) ?? [])].map((name) => Buffer.from(name, 'latin1')));
  }

  take(slots: readonly number[]): Buffer[] {
    const keys = this.of(slots);
    for (const slot of slots) this.bySlot.delete(slot);
    this.size -= keys.length;
    return keys;
  }
}

/** Learns from client tracking which keys are written during a copy. A notice names a key, not its database. */
export class WriteLog {
  readonly written = new KeySet();
  private readonly slots: Set<number>;
  private flushed = false;

  private constructor(
    private readonly subscriber: RedisConnection,
    slots: readonly number[],
  ) {
    this.slots = new Set(slots);
    subscriber.onMessage((payload) => this.record(payload));
  }

  /** With no slots it only watches for a flush. */
  static async start(subscriber: RedisConnection, slots: readonly number[]): Promise<WriteLog> {
    const log = new WriteLog(subscriber, slots);
    // One connection tracks and listens: with two, an idle timeout would end the tracking in silence.
    const id = await subscriber.text(['CLIENT', 'ID']);
    await subscriber.call(['CLIENT', 'TRACKING', 'ON', 'REDIRECT', id, ...(slots.length > 0 ? ['BCAST'] : [])]);
    await subscriber.call(['subscribe', '__redis__:invalidate']);
    return log;
  }

  /** Once this returns, every write that the server has acknowledged is in `written`. */
  async catchUp(): Promise<void> {
    await this.subscriber.call(['PING']);
    const { address } = this.subscriber;
    if (this.flushed)
      throw failed('server-flushed', `server ${address} was flushed during the copy`, { cause: address });
  }

  /** For slots that have switched. Their leftovers on the source still send notices as they expire. */
  forget(slots: readonly number[]): void {
    for (const slot of slots) this.slots.delete(slot);
    this.written.take(slots);
  }

  private record(payload: Reply): void {
    if (!Array.isArray(payload)) return void (this.flushed = true);
    for (const key of payload as Buffer[]) {
      const slot = slotOfKey(key);
      if (this.slots.has(slot)) this.written.add(key, slot);
    }
  }
}
