/** Makes one destination's copies of keys equal to one server's, in bounded steps. It never changes the source. */
import pLimit from 'p-limit';
import { isBig } from '../../clients/key-size.js';
import { sum } from '../../model/quantities.js';
import { allEnded } from '../../model/stop.js';
import { BigKeyCopy, PassBudget } from '../big-keys/big-key-copy.js';
import { KeyPair } from '../big-keys/part-copier.js';
import type { BigKey, CopyResult, Page } from '../interfaces.js';
import { KeyWriter } from './destination.js';
import type { Destination } from './destination.js';
import type { KeyReader, SizedKey } from './key-reader.js';
import type { ServerSource } from './server-source.js';

/** Values that a script left unread are fetched in groups of this size. */
const GROUP_BYTES = 2 * 1024 * 1024;
/** However full the source is, a value of this size is not worth reading in parts. */
const ALWAYS_WHOLE_BYTES = 128 * 1024;
/** About what two servers manage with large values. */
const USUAL_BYTES_PER_MS = 50_000;
const MAX_BUDGETS = 10_000;

/** Memory belongs to the process, so all copiers share this limit. */
const limitGroups = pLimit(4);

export class Copier {
  private readonly reader: KeyReader;
  private readonly writer: KeyWriter;
  /** By database and name. A key that keeps being deleted and built again does not get a new budget each time. */
  private readonly budgets = new Map<string, PassBudget>();

  constructor(
    private readonly source: ServerSource,
    private readonly destination: Destination,
    /** Gets each pack of a first copy, with the keys that it was made of. */
    private readonly onPack?: (keys: readonly Buffer[], pack: Buffer) => void,
  ) {
    this.reader = source.reader;
    this.writer = new KeyWriter(destination, this.reader.traits.clock);
  }

  /** `mayExist` says that the destination may have these keys. */
  async copy({ database, keys }: Page, mayExist: boolean): Promise<CopyResult> {
    const { reader, writer } = this;
    const { storeStrings } = this.destination;
    const packing = writer.takesPacks ? 'all' : storeStrings && !mayExist ? 'strings' : 'nothing';
    const batch = await reader.readBatch(database, keys, packing, this.destination.room?.limit);
    const { values, strings, valueCount, absent, unread, unvisited } = batch;
    this.source.foundStreams(batch.streams);
    const writes: Promise<void>[] = [];
    if (!Buffer.isBuffer(values)) writes.push(writer.store(database, values));
    else if (valueCount > 0) writes.push(writer.storePack(database, values, valueCount));
    if (strings && storeStrings) writes.push(storeStrings(database, strings));
    await allEnded(writes);
    if (!mayExist && Buffer.isBuffer(values)) this.onPack?.(keys.slice(0, keys.length - unvisited.length), values);
    const big = unread.filter((size) => this.isBig(size)).map((size) => this.inParts(database, size));
    const rest = this.inGroups(
      database,
      unread.filter((size) => !this.isBig(size)),
    );
    if (unvisited.length > 0) {
      rest.push({ keys: unvisited, expectedMs: 0, copy: () => this.copy({ database, keys: unvisited }, mayExist) });
    }
    return { copied: valueCount, absent, big, rest };
  }

  private get roomBytes(): number {
    return Math.min(this.reader.room.limit, this.destination.room?.limit ?? Infinity);
  }

  private isBig(size: SizedKey): boolean {
    return isBig(size) || size.bytes > Math.max(ALWAYS_WHOLE_BYTES, this.roomBytes);
  }

  private inGroups(database: number, unread: readonly SizedKey[]): NonNullable<CopyResult['rest']>[number][] {
    const groups: { members: SizedKey[]; bytes: number }[] = [];
    const maxBytes = Math.min(GROUP_BYTES, this.roomBytes);
    for (const each of unread) {
      const last = groups.at(-1);
      if (last === undefined || last.bytes + each.bytes > maxBytes) groups.push({ members: [each], bytes: each.bytes });
      else {
        last.members.push(each);
        last.bytes += each.bytes;
      }
    }
    return groups.map(({ members, bytes }) => ({
      keys: members.map(({ key }) => key),
      expectedMs: bytes / USUAL_BYTES_PER_MS,
      copy: () => limitGroups(() => this.copyWhole(database, members)),
    }));
  }

  private inParts(database: number, size: SizedKey): BigKey {
    const { source, writer, budgets } = this;
    // A key is a view that would keep its whole page alive.
    const key = Buffer.from(size.key);
    const name = `${database} ${key.toString('latin1')}`;
    const budget = budgets.get(name) ?? new PassBudget();
    if (budgets.size === MAX_BUDGETS) budgets.clear();
    budgets.set(name, budget);
    const pair = new KeyPair(database, key, source, writer);
    return new BigKeyCopy(pair, { ...size, key }, budget, (now) => this.isBig(now));
  }

  private async copyWhole(database: number, keys: readonly SizedKey[]): Promise<CopyResult> {
    const { reader, writer } = this;
    // A dump is compressed, so it can fit where the string itself does not.
    const asDump = ({ key, type, length }: SizedKey): boolean => type !== 'string' || !writer.fits(key, length);
    const read = await allEnded(keys.map((each) => reader.readValue(database, each, asDump(each))));
    const values = read.filter((value) => value !== undefined);
    // A key that has just expired is not copied again under a lock, and its older copy may have no TTL.
    const absent = keys.filter((_, index) => read[index] === undefined).map(({ key }) => key);
    await writer.store(database, values, reader.timeoutFor(sum(keys.map(({ bytes }) => bytes))));
    return { copied: values.length, absent };
  }
}
