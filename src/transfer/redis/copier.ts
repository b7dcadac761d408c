/** Makes one destination's copies of keys equal to one server's, in bounded steps. It never changes the source. */
import pLimit from 'p-limit';
import { isReplyError } from '../../clients/redis.js';
import { sum } from '../../model/quantities.js';
import { allEnded } from '../../model/stop.js';
import { BigKeyCopy, PassBudget } from '../big-keys/big-key-copy.js';
import { KeyPair } from '../big-keys/part-copier.js';
import type { BigKey, CopyResult, Page } from '../interfaces.js';
import { KeyWriter } from './destination.js';
import type { Destination } from './destination.js';
import { inGroups } from './key-reader.js';
import type { KeyReader, KeyValue, SizedKey } from './key-reader.js';
import type { ServerSource } from './server-source.js';
import { keyUnsupported, lacksDatabase } from './unsupported-keys.js';
import { isCollectionType } from './value-commands.js';
import type { Contents } from './value-commands.js';

/** About what two servers manage with large values. */
const USUAL_BYTES_PER_MS = 50_000;
const DUMP_REFUSED = /payload version|Bad data format|NOPERM|no permissions|can't run this command/i;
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
    this.writer = new KeyWriter(destination, this.reader.traits);
  }

  /** `mayExist` says that the destination may have these keys. */
  async copy(page: Page, mayExist: boolean): Promise<CopyResult> {
    try {
      return await this.withFallback(page.keys, (isAgain) => this.copyBatch(page, mayExist || isAgain));
    } catch (error) {
      const [{ database }, [key]] = [page, page.keys];
      if (key === undefined || !isReplyError(error, /DB index|SELECT is not allowed/i)) throw error;
      throw keyUnsupported({ database, key, reason: lacksDatabase(this.destination.traitsFor(key), database) });
    }
  }

  /** Once a dump is refused, these keys and all later ones go by commands. */
  private async withFallback(
    keys: readonly Buffer[],
    copy: (isAgain: boolean) => Promise<CopyResult>,
  ): Promise<CopyResult> {
    const encoding = this.writer.encodingFor(keys);
    try {
      return await copy(false);
    } catch (error) {
      if (encoding === 'commands' || !isReplyError(error, DUMP_REFUSED)) throw error;
      this.writer.stopUsingDumps();
      return copy(true);
    }
  }

  private async copyBatch({ database, keys }: Page, mayExist: boolean): Promise<CopyResult> {
    const { reader, writer } = this;
    const { storeStrings } = this.destination;
    const packing = writer.takesPacks ? 'all' : storeStrings && !mayExist ? 'strings' : 'nothing';
    const batch = await reader.readBatch(
      database,
      keys,
      packing,
      this.destination.room?.limit,
      writer.encodingFor(keys),
    );
    const { values, strings, valueCount, contents, absent, unread, unvisited } = batch;
    this.source.foundStreams(batch.streams);
    for (const size of unread) writer.requireSupported(database, size);
    const writes = [this.build(database, contents)];
    if (!Buffer.isBuffer(values)) writes.push(writer.store(database, values));
    else if (valueCount > 0) writes.push(writer.storePack(database, values, valueCount));
    if (strings && storeStrings) writes.push(storeStrings(database, strings));
    await allEnded(writes);
    if (!mayExist && Buffer.isBuffer(values)) this.onPack?.(keys.slice(0, keys.length - unvisited.length), values);
    const big = unread.filter((size) => this.isBig(size)).map((size) => this.inParts(database, size));
    const medium = unread.filter((size) => !this.isBig(size));
    const rest = inGroups(medium, this.roomBytes).map(({ members, bytes }) => {
      const names = members.map(({ key }) => key);
      // After a refusal they are measured again, since some may need parts now.
      const copy = (isAgain: boolean): Promise<CopyResult> =>
        isAgain ? this.copy({ database, keys: names }, true) : limitGroups(() => this.copyWhole(database, members));
      return { keys: names, expectedMs: bytes / USUAL_BYTES_PER_MS, copy: () => this.withFallback(names, copy) };
    });
    if (unvisited.length > 0) {
      rest.push({ keys: unvisited, expectedMs: 0, copy: () => this.copy({ database, keys: unvisited }, mayExist) });
    }
    return { copied: valueCount + contents.length, absent, big, rest };
  }

  private get roomBytes(): number {
    return Math.min(this.reader.room.limit, this.destination.room?.limit ?? Infinity);
  }

  private isBig(size: SizedKey): boolean {
    return this.reader.needsParts(size, this.writer.encodingFor([size.key]), this.roomBytes);
  }

  private async build(database: number, values: readonly Contents[], timeoutMs?: number): Promise<void> {
    for (const { key, type, fieldExpireTimes } of values) {
      this.writer.requireSupported(database, { key, type, hasExpiringFields: fieldExpireTimes.some((at) => at >= 0) });
    }
    await this.writer.build(database, values, timeoutMs);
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
    const [values, contents] = [[] as KeyValue[], [] as Contents[]];
    const read = async (size: SizedKey): Promise<boolean> => {
      const { key, type, length } = size;
      const hasDumps = writer.encodingFor([key]) === 'dumps';
      if (!hasDumps && isCollectionType(type)) {
        const found = await reader.readContents(database, size);
        return found !== undefined && contents.push(found) > 0;
      }
      // A dump is compressed, so it can fit where the string itself does not.
      const asDump = type !== 'string' || (hasDumps && !writer.fits(key, length));
      const found = await reader.readValue(database, size, asDump);
      return found !== undefined && values.push(found) > 0;
    };
    const exists = await allEnded(keys.map(read));
    // A key that has just expired is not copied again under a lock, and its older copy may have no TTL.
    const absent = keys.filter((_, index) => !exists[index]).map(({ key }) => key);
    const timeoutMs = reader.timeoutFor(sum(keys.map(({ bytes }) => bytes)));
    await allEnded([writer.store(database, values, timeoutMs), this.build(database, contents, timeoutMs)]);
    return { copied: values.length + contents.length, absent };
  }
}

/** For a page whose keys went to several destinations. */
export function mergeResults(results: readonly CopyResult[]): CopyResult {
  return {
    copied: sum(results.map(({ copied }) => copied)),
    absent: results.flatMap(({ absent = [] }) => absent),
    big: results.flatMap(({ big = [] }) => big),
    rest: results.flatMap(({ rest = [] }) => rest),
  };
}
