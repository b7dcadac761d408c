/** Turns keys into pieces of work that make one destination equal to the source. It never changes the source. */
import pLimit from 'p-limit';
import { sum } from '../model/quantities.js';
import { allEnded } from '../model/stop.js';
import { isReplyError } from '../remote/redis.js';
import type { CopyEnds } from './big-key-set.js';
import { isBigKey } from './big-keys/big-key-copy.js';
import type { Destination } from './destination.js';
import type { KeyReader, SizedKey } from './key-reader.js';
import { KeyWriter } from './key-writer.js';
import type { Piece, PieceResult } from './pipeline.js';

/** Values that a script left unread are fetched in groups of this size. A larger one travels alone. */
const GROUP_BYTES = 2 * 1024 * 1024;
/** About what two servers manage with one large value. */
const USUAL_BYTES_PER_MS = 50_000;
/** Memory belongs to the process, so these limits are shared by every copy in it. */
const fewGroupsAtOnce = pLimit(4);
const oneLargeValueAtOnce = pLimit(1);

/** The keys that need more care than a copy of their whole value. */
export interface SpecialKeys {
  /** Whether the key is copied by members, so that nothing else may write it. */
  isByMembers(database: number, key: Buffer): boolean;
  /** Undefined if it must be copied whole after all. */
  copyByMembers(database: number, key: Buffer, ends: CopyEnds, asWhole: Piece, again: boolean): Piece | undefined;
  foundLargeValueWritten(key: Buffer, expectedMs: number): void;
  /** Fails if the source has been flushed. */
  barrier(): Promise<void>;
  foundStreams(keys: readonly Buffer[], largeBytes: number): void;
}

export class Copier {
  private readonly writer: KeyWriter;

  constructor(
    private readonly reader: KeyReader,
    private readonly destination: Destination,
    private readonly special: SpecialKeys,
  ) {
    this.writer = new KeyWriter(destination, reader.traits.clock);
  }

  /** `again` says that the destination may have these keys: those that are gone are deleted, and the rest read back. */
  piece(database: number, keys: readonly Buffer[], again: boolean): Piece {
    return { keys, run: () => this.copyBatch(database, keys, again) };
  }

  private async copyBatch(database: number, batch: readonly Buffer[], again: boolean): Promise<PieceResult> {
    const { reader, writer, special } = this;
    const keys = batch.filter((key) => !special.isByMembers(database, key));
    if (keys.length === 0) return { keys: 0 };
    const { storeStrings } = this.destination;
    const packing = writer.takesPacks ? 'all' : storeStrings && !again ? 'strings' : 'nothing';
    const { values, strings, valueCount, absent, unread, streams } = await reader.readBatch(database, keys, packing);
    special.foundStreams(streams, sum(unread.map(({ type, bytes }) => (type === 'stream' ? bytes : 0))));
    const writes: Promise<void>[] = [];
    const readBack = this.readsBack(again);
    if (!Buffer.isBuffer(values)) writes.push(writer.store(database, values, readBack));
    else if (valueCount > 0) writes.push(writer.storePack(database, values, valueCount, readBack));
    if (strings && storeStrings) writes.push(storeStrings(database, strings));
    if (again && absent.length > 0) writes.push(this.deleteGone(database, absent));
    await allEnded(writes);
    return { keys: valueCount + (again ? absent.length : 0), next: this.piecesFor(database, unread, again) };
  }

  private piecesFor(database: number, unread: readonly SizedKey[], again: boolean): Piece[] {
    const byMembers: Piece[] = [];
    const groups: { members: SizedKey[]; bytes: number }[] = [];
    for (const each of unread) {
      const last = groups.at(-1);
      const piece = isBigKey(each) ? this.pieceByMembers(database, each.key, again) : undefined;
      if (piece !== undefined) byMembers.push(piece);
      else if (last === undefined || last.bytes + each.bytes > GROUP_BYTES)
        groups.push({ members: [each], bytes: each.bytes });
      else {
        last.members.push(each);
        last.bytes += each.bytes;
      }
    }
    const whole = groups.map(({ members, bytes }): Piece => {
      const [keys, isLarge] = [members.map(({ key }) => key), bytes > GROUP_BYTES];
      const inTurn = isLarge ? oneLargeValueAtOnce : fewGroupsAtOnce;
      const expectedMs = bytes / USUAL_BYTES_PER_MS;
      if (isLarge && again) this.special.foundLargeValueWritten(keys[0] as Buffer, expectedMs);
      return {
        keys,
        expectedMs,
        alone: isLarge,
        run: () => inTurn(() => this.copyWhole(database, members, again)).then(() => ({ keys: members.length })),
      };
    });
    return [...whole, ...byMembers];
  }

  private pieceByMembers(database: number, name: Buffer, again: boolean): Piece | undefined {
    // The name is kept for long, and would keep the whole reply that it is a part of.
    const key = Buffer.from(name);
    return this.special.copyByMembers(
      database,
      key,
      { reader: this.reader, writer: this.writer },
      this.piece(database, [key], true),
      again,
    );
  }

  private readsBack(again: boolean): boolean {
    return again && !this.destination.mayEvict;
  }

  private async copyWhole(database: number, keys: readonly SizedKey[], again: boolean): Promise<void> {
    const { reader, writer } = this;
    const bytes = sum(keys.map((each) => each.bytes));
    if (bytes > GROUP_BYTES && (await this.migrate(database, keys[0] as SizedKey, again))) return;
    // A dump is compressed, so it can fit where the string itself does not.
    const asDump = ({ key, type, length }: SizedKey): boolean => type !== 'string' || !writer.fits(key, length);
    const read = await allEnded(keys.map((each) => reader.readValue(database, each, asDump(each))));
    const values = read.filter((value) => value !== undefined);
    // A key that has just expired is not copied again under a lock, and its older copy may have no TTL.
    const gone = again ? keys.filter((_, index) => read[index] === undefined).map(({ key }) => key) : [];
    await writer.store(database, values, this.readsBack(again), reader.timeoutFor(bytes));
    if (gone.length > 0) await this.deleteGone(database, gone);
  }

  /** A key is also gone from a source that has just been flushed, and its copy is then the last. */
  private async deleteGone(database: number, keys: readonly Buffer[]): Promise<void> {
    await this.special.barrier();
    await this.destination.deleteKeys(database, keys);
  }

  /** Has the source send a large value itself, so that it never passes through this process. Says whether it could. */
  private async migrate(database: number, { key, bytes }: SizedKey, again: boolean): Promise<boolean> {
    const { reader, writer, destination } = this;
    if (destination.direct?.migrate === undefined) return false;
    const deadline = await reader.readDeadline(database, key);
    // MIGRATE sends a time to live, which the target adds to its clock: near the last moment, that overflows.
    if (typeof deadline === 'bigint' && deadline > Number.MAX_SAFE_INTEGER) return false;
    await destination.admit?.(bytes);
    // To replace an older copy would free it in one go.
    if (again) await destination.deleteKeys(database, [key]);
    await destination.direct.migrate(database, key, reader.timeoutFor(bytes)).catch((error: unknown) => {
      throw isReplyError(error, /IOERR|Protocol error/) && !writer.fits(key, bytes)
        ? writer.tooLarge(key, bytes)
        : error;
    });
    if (typeof deadline === 'bigint') await writer.send(database, [writer.expiryCommand(key, deadline)]);
    return true;
  }
}
