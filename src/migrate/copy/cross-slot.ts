/**
 * A proxy sends a script, or a command such as RPOPLPUSH, to the group of its first key, and its other keys then live
 * there too, whatever their slots. Such an application keeps working only if the whole group moves, and at once.
 */
import { describeSlots } from '../../model/change.js';
import { failed } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { namesOf } from '../../model/key-name.js';
import { isOwnKey } from '../../model/own-keys.js';
import { slotOfKey, sortedSlots } from '../../model/slots.js';
import { pause } from '../../model/stop.js';
import type { KeyWrite } from '../../transfer/feeds/feed.js';

const MOST_EXAMPLES = 6;
const MIN_OBSERVATION_MS = 2000;

/** What the source's feed has shown of such writes. It outlives a pass. */
export class CrossSlotWrites {
  /** A key was written on the source in a slot that it does not own. */
  hasWrittenStrays = false;
  private observeUntil: number | undefined;
  private readonly examples = new Map<string, Buffer>();

  /** `owned` are the source's slots as the move begins, and `moving` those that leave it. */
  constructor(
    private readonly source: string,
    private readonly owned: ReadonlySet<number>,
    private readonly moving: ReadonlySet<number>,
  ) {}

  get areSeen(): boolean {
    return this.examples.size > 0;
  }

  /** A scan can outrun the first such write, so the feed gets some time, once, before their absence counts. */
  async observe(signal: AbortSignal): Promise<void> {
    this.observeUntil ??= performance.now() + MIN_OBSERVATION_MS;
    while (!this.areSeen && performance.now() < this.observeUntil) await pause(20, signal);
  }

  /** Takes the keys of one command. It makes no difference to one whose slots all stay. */
  addCommand(keys: readonly Buffer[]): void {
    if (keys.map(slotOfKey).some((slot) => this.moving.has(slot) || !this.owned.has(slot)))
      keys.forEach((key) => this.add(key));
  }

  /** Takes every write. Without its command, it may be an expiry. */
  addWrite({ key, command, isRemoval }: KeyWrite): void {
    if (command === undefined || isRemoval || this.owned.has(slotOfKey(key)) || isOwnKey(key)) return;
    this.add(key);
  }

  error(): CodisError {
    const keys = [...this.examples.values()];
    const where = `on ${this.source}, such as ${namesOf(keys)} in ${describeSlots(sortedSlots(keys.map(slotOfKey)))}`;
    const message = `clients write keys outside the slot of their command's first key ${where}`;
    return failed('cross-slot', `${message}, and would no longer find them if only a part of the group moved`, {
      hint:
        'give the keys of one command one {tag}; or move all the slots of the group to one target; ' +
        'or, to let such keys be parted, add --allow-cross-slot',
    });
  }

  private add(key: Buffer): void {
    this.hasWrittenStrays ||= !this.owned.has(slotOfKey(key));
    if (this.examples.size < MOST_EXAMPLES) this.examples.set(key.toString('latin1'), Buffer.from(key));
  }
}
