/**
 * When the fields of a hash's copy expire. A master replicates the expiry of a field as HDEL, even while its slot is
 * locked. The copy loses that field by itself, so such a write must not hold up a switch.
 */
import type { Clock } from '../redis/server-traits.js';
import type { Words } from './key-ends.js';

/** Some 20 MB of this process's memory. The expiry of any other field passes for a write. */
const MOST_FIELDS = 200_000;
/** For this long after a field has left the source, it may also leave the copy. */
const RECENT_MS = 2000;

export class FieldDeadlines {
  private readonly byField = new Map<string, number>();
  private expiredAt = -Infinity;

  /** Takes the source's clock. */
  constructor(private readonly clock: Clock) {}

  get hasRecentExpiry(): boolean {
    return performance.now() - this.expiredAt < RECENT_MS;
  }

  /** By the source's clock. A negative one for a field that does not expire. */
  set(field: Buffer, deadline: number): void {
    if (deadline < 0 && this.byField.size > 0) this.byField.delete(field.toString('latin1'));
    else if (deadline >= 0 && this.byField.size < MOST_FIELDS) this.byField.set(field.toString('latin1'), deadline);
  }

  /** Takes each write, in order. `fields` are those that it names, whose deadlines are no longer known. */
  isExpiry(command: string, fields: Words): boolean {
    if (this.byField.size === 0) return false;
    const now = Date.now() + this.clock.aheadMs + this.clock.errorMs;
    // eslint-disable-next-line no-restricted-syntax -- The command is only recognized here, and never sent.
    let areDue = command === 'HDEL';
    for (const field of fields.map((name) => name.toString('latin1'))) {
      areDue &&= (this.byField.get(field) ?? Infinity) <= now;
      this.byField.delete(field);
    }
    if (areDue) this.expiredAt = performance.now();
    return areDue;
  }
}
