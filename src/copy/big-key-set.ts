/** The keys of one source that are being copied by members. */
import { sum } from '../model/quantities.js';
import { slotOfKey } from '../model/slots.js';
import type { KeyWrite } from './feeds/feed.js';
import type { Piece, PieceResult } from './pipeline.js';

interface BigKeyCopy {
  readonly backlog: number;
  readonly passes: number;
  readonly isOtherType: boolean;
  written(write: KeyWrite): void;
  step(): Promise<{ members: number }>;
}

interface BigKey {
  readonly key: Buffer;
  readonly database: number;
  readonly copy: BigKeyCopy;
  /** The work of copying it like any other key, should it change its type. */
  readonly asWhole: Piece;
}

export class BigKeySet {
  private readonly bySlot = new Map<number, BigKey[]>();

  has(database: number, key: Buffer): boolean {
    return this.bySlot.size > 0 && this.find(slotOfKey(key), key, database).length > 0;
  }

  isBehind(slot: number, key: Buffer): boolean {
    return this.find(slot, key, undefined).some(({ copy }) => copy.backlog > 0);
  }

  /** Says whether the write was to a big key. */
  written(slot: number, write: KeyWrite): boolean {
    if (!this.bySlot.has(slot)) return false;
    const found = this.find(slot, write.key, write.database);
    for (const { copy } of found) copy.written(write);
    return found.length > 0;
  }

  /** Members that are left to copy; Infinity if a key must be copied whole. */
  backlog(slots: Iterable<number>): number {
    return sum(this.of(slots).map(({ copy }) => copy.backlog));
  }

  /** The work of copying what was written up to now. It does not chase later writes. */
  pieces(slots: Iterable<number>): Piece[] {
    return this.of(slots)
      .filter(({ copy }) => copy.backlog > 0)
      .map((each) =>
        this.piece(each, Number.isFinite(each.copy.backlog) ? each.copy.backlog : 0, each.copy.passes + 2, 0),
      );
  }

  forget(slot: number): void {
    this.bySlot.delete(slot);
  }

  /** `lastPass` ends the work on a key that is replaced faster than it can be copied. */
  private piece(bigKey: BigKey, members: number, lastPass: number, keysWhenDone: number): Piece {
    const { key, copy } = bigKey;
    const run = async (): Promise<PieceResult> => {
      const left = members - (await copy.step()).members;
      if (copy.isOtherType) {
        const slot = slotOfKey(key);
        this.bySlot.set(slot, this.bySlot.get(slot)?.filter((each) => each !== bigKey) ?? []);
        return { keys: 0, next: [bigKey.asWhole] };
      }
      const goesOn = copy.backlog === Infinity ? copy.passes <= lastPass : copy.backlog > 0 && left > 0;
      return goesOn ? { keys: 0, next: [this.piece(bigKey, left, lastPass, keysWhenDone)] } : { keys: keysWhenDone };
    };
    return { keys: [], run };
  }

  private of(slots: Iterable<number>): BigKey[] {
    return this.bySlot.size === 0 ? [] : [...slots].flatMap((slot) => this.bySlot.get(slot) ?? []);
  }

  private find(slot: number, key: Buffer, database: number | undefined): BigKey[] {
    const matches = (each: BigKey): boolean => each.key.equals(key) && (database ?? each.database) === each.database;
    return this.bySlot.get(slot)?.filter(matches) ?? [];
  }
}
