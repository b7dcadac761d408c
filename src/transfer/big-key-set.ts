/** The keys of one source that are being copied by members. */
import { sum } from '../model/quantities.js';
import { slotOfKey } from '../model/slots.js';
import type { Reply } from '../remote/redis.js';
import { BigKeyCopy } from './big-keys/big-key-copy.js';
import type { KeyCommand } from './destination.js';
import type { KeyWrite } from './feeds/feed.js';
import type { KeyReader } from './key-reader.js';
import { nameOf } from './key-writer.js';
import type { KeyWriter } from './key-writer.js';
import type { Piece, PieceResult } from './pipeline.js';

/** A key that has needed this many passes is replaced too often for its members to be followed. */
const MOST_PASSES = 4;

interface BigKey {
  readonly key: Buffer;
  readonly database: number;
  readonly copy: BigKeyCopy;
  /** The work of copying it like any other key. */
  readonly asWhole: Piece;
  /** How many passes it had had when its copy was last found current. */
  passesBefore: number;
}

export interface CopyEnds {
  readonly reader: KeyReader;
  readonly writer: KeyWriter;
}

export interface BigKeyFeed {
  barrier(): Promise<void>;
  /** Called before each step of a pass, when no slot is locked. */
  improve(): Promise<void>;
  /** Whether so many other keys have been written that a pass must wait for them to be copied. */
  isCrowded(): boolean;
  warn(message: string): void;
}

export class BigKeySet {
  private readonly bySlot = new Map<number, BigKey[]>();
  private readonly givenUp = new Set<string>();
  /** The next step of each pass that has given way to the log. */
  private readonly interrupted = new Map<BigKey, Piece>();

  constructor(private readonly feed: BigKeyFeed) {}

  get hasInterruptedPass(): boolean {
    return this.interrupted.size > 0;
  }

  takeInterruptedPasses(): Piece[] {
    const pieces = [...this.interrupted.values()];
    this.interrupted.clear();
    return pieces;
  }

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

  /** Gives the work of the key's first copy; nothing for a key that must be copied whole. */
  add(database: number, key: Buffer, { reader, writer }: CopyEnds, asWhole: Piece): Piece | undefined {
    if (this.givenUp.has(key.toString('latin1'))) return undefined;
    // A scan can give a key twice.
    if (this.has(database, key)) return { keys: [], run: () => Promise.resolve({ keys: 0 }) };
    const { feed } = this;
    const { destination } = writer;
    const send = async (commands: readonly KeyCommand[]): Promise<Reply[]> => {
      await destination.admit?.(sum(commands.flat().map((part) => (typeof part === 'number' ? 0 : part.length))));
      return writer.send(database, commands);
    };
    const copy = new BigKeyCopy(key, {
      source: { call: (command) => reader.source.callIn(database, command), traits: reader.traits },
      target: { send, traits: destination.traitsFor(key) },
      // The barrier fails for a source that has been flushed, whose copy is then the last.
      deleter: {
        deleteKeys: (keys) => feed.barrier().then(() => destination.deleteKeys(database, keys)),
        deleteMembers: (_, type, members) =>
          feed.barrier().then(() => destination.deleteMembers(database, key, type, members)),
      },
      barrier: () => feed.barrier(),
    });
    const [slot, bigKey] = [slotOfKey(key), { key, database, copy, asWhole, passesBefore: 0 }];
    this.bySlot.set(slot, [...(this.bySlot.get(slot) ?? []), bigKey]);
    return this.piece(bigKey, 0, 1);
  }

  /** Members that are left to copy; Infinity while a key needs a whole pass. */
  backlog(slots: Iterable<number>): number {
    return sum(this.of(slots).map(({ copy }) => copy.backlog));
  }

  /** The work of copying what was written up to now. It does not chase later writes. */
  pieces(slots: Iterable<number>): Piece[] {
    return this.of(slots).flatMap((bigKey) => {
      const { backlog, passes } = bigKey.copy;
      if (backlog === 0) bigKey.passesBefore = passes;
      if (backlog === 0 || this.interrupted.has(bigKey)) return [];
      return [this.piece(bigKey, Number.isFinite(backlog) ? backlog : 0, 0)];
    });
  }

  forget(slot: number): void {
    for (const bigKey of this.of([slot])) this.interrupted.delete(bigKey);
    this.bySlot.delete(slot);
  }

  private piece(bigKey: BigKey, members: number, keysWhenDone: number): Piece {
    const { key, copy } = bigKey;
    const isPass = copy.backlog === Infinity;
    const run = async (): Promise<PieceResult> => {
      if (isPass && this.feed.isCrowded()) {
        this.interrupted.set(bigKey, this.piece(bigKey, members, keysWhenDone));
        return { keys: 0 };
      }
      if (isPass) await this.feed.improve();
      const left = members - (await copy.step()).members;
      const isRestless = copy.passes - bigKey.passesBefore > MOST_PASSES;
      if (isRestless) {
        this.givenUp.add(key.toString('latin1'));
        this.feed.warn(`big key ${nameOf(key)} cannot be followed by members; copying it whole makes clients wait`);
      }
      if (isRestless || copy.isOtherType) {
        const slot = slotOfKey(key);
        this.bySlot.set(slot, this.bySlot.get(slot)?.filter((each) => each !== bigKey) ?? []);
        return { keys: 0, next: [bigKey.asWhole] };
      }
      const goesOn = copy.backlog === Infinity || (copy.backlog > 0 && left > 0);
      return goesOn ? { keys: 0, next: [this.piece(bigKey, left, keysWhenDone)] } : { keys: keysWhenDone };
    };
    // A pass is never begun under a lock.
    return { keys: [], expectedMs: isPass ? Infinity : 0, run };
  }

  private of(slots: Iterable<number>): BigKey[] {
    return this.bySlot.size === 0 ? [] : [...slots].flatMap((slot) => this.bySlot.get(slot) ?? []);
  }

  private find(slot: number, key: Buffer, database: number | undefined): BigKey[] {
    const matches = (each: BigKey): boolean => each.key.equals(key) && (database ?? each.database) === each.database;
    return this.bySlot.get(slot)?.filter(matches) ?? [];
  }
}
