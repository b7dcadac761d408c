/** Makes one destination's copies of keys equal to one server's, in bounded steps. It never changes the source. */
import pLimit from 'p-limit';
import { sum } from '../model/quantities.js';
import { allEnded } from '../model/stop.js';
import { BigKeyCopy, isBigKey } from './big-keys/big-key-copy.js';
import type { Destination } from './destination.js';
import type { BigKey, CopyResult, Feed, Page } from './interfaces.js';
import type { KeyReader, SizedKey } from './key-reader.js';
import { KeyWriter } from './key-writer.js';
import type { ServerSource } from './server-source.js';

/** Values that a script left unread are fetched in groups of this size. A larger one travels alone. */
const GROUP_BYTES = 2 * 1024 * 1024;
/** About what two servers manage with one large value. */
const USUAL_BYTES_PER_MS = 50_000;
/** Memory belongs to the process, so these limits are shared by every copy in it. */
const fewGroupsAtOnce = pLimit(4);
const oneLargeValueAtOnce = pLimit(1);

export class Copier {
  private readonly reader: KeyReader;
  private readonly writer: KeyWriter;

  constructor(
    private readonly source: ServerSource,
    private readonly destination: Destination,
  ) {
    this.reader = source.reader;
    this.writer = new KeyWriter(destination, this.reader.traits.clock);
  }

  /** `again` says that the destination may have these keys. */
  async copy({ database, keys }: Page, again: boolean): Promise<CopyResult> {
    const { reader, writer } = this;
    const { storeStrings } = this.destination;
    const packing = writer.takesPacks ? 'all' : storeStrings && !again ? 'strings' : 'nothing';
    const { values, strings, valueCount, absent, unread, streams } = await reader.readBatch(database, keys, packing);
    this.source.foundStreams(streams);
    const writes: Promise<void>[] = [];
    const readBack = this.readsBack(again);
    if (!Buffer.isBuffer(values)) writes.push(writer.store(database, values, readBack));
    else if (valueCount > 0) writes.push(writer.storePack(database, values, valueCount, readBack));
    if (strings && storeStrings) writes.push(storeStrings(database, strings));
    await allEnded(writes);
    const big = unread.filter(isBigKey).map(({ key }) => this.inParts(database, Buffer.from(key)));
    const rest = this.inGroups(
      database,
      unread.filter((each) => !isBigKey(each)),
      again,
    );
    return { copied: valueCount, absent, big, rest };
  }

  private inGroups(database: number, unread: readonly SizedKey[], again: boolean): CopyResult['rest'] {
    const groups: { members: SizedKey[]; bytes: number }[] = [];
    for (const each of unread) {
      const last = groups.at(-1);
      if (last === undefined || last.bytes + each.bytes > GROUP_BYTES)
        groups.push({ members: [each], bytes: each.bytes });
      else {
        last.members.push(each);
        last.bytes += each.bytes;
      }
    }
    return groups.map(({ members, bytes }) => ({
      keys: members.map(({ key }) => key),
      expectedMs: bytes / USUAL_BYTES_PER_MS,
      copy: () =>
        (bytes > GROUP_BYTES ? oneLargeValueAtOnce : fewGroupsAtOnce)(() => this.copyWhole(database, members, again)),
    }));
  }

  private inParts(database: number, key: Buffer): BigKey {
    const { source, reader, writer, destination } = this;
    let feed: Pick<Feed, 'barrier'>;
    const barrier = (): Promise<void> => feed.barrier();
    const copy = new BigKeyCopy(key, {
      source: { call: (command) => reader.source.callIn(database, command), traits: reader.traits },
      target: { send: (commands) => writer.send(database, commands), traits: destination.traitsFor(key) },
      deleter: {
        deleteKeys: (keys) => barrier().then(() => destination.deleteKeys(database, keys)),
        deleteMembers: (_, type, members) =>
          barrier().then(() => destination.deleteMembers(database, key, type, members)),
      },
      barrier,
    });
    return {
      ...{ database, key, wholeMs: 0 },
      get backlog() {
        return copy.backlog;
      },
      get hasEnded() {
        return copy.isOtherType;
      },
      written(write) {
        source.wantDetail(key);
        copy.written(write);
      },
      compare: () => undefined,
      async step(given) {
        feed = given;
        return { parts: (await copy.step()).members, hasWritten: true };
      },
    };
  }

  private readsBack(again: boolean): boolean {
    return again && !this.destination.mayEvict;
  }

  private async copyWhole(database: number, keys: readonly SizedKey[], again: boolean): Promise<CopyResult> {
    const { reader, writer } = this;
    const bytes = sum(keys.map((each) => each.bytes));
    // A dump is compressed, so it can fit where the string itself does not.
    const asDump = ({ key, type, length }: SizedKey): boolean => type !== 'string' || !writer.fits(key, length);
    const read = await allEnded(keys.map((each) => reader.readValue(database, each, asDump(each))));
    const values = read.filter((value) => value !== undefined);
    // A key that has just expired is not copied again under a lock, and its older copy may have no TTL.
    const absent = keys.filter((_, index) => read[index] === undefined).map(({ key }) => key);
    await writer.store(database, values, this.readsBack(again), reader.timeoutFor(bytes));
    return { copied: values.length, absent };
  }
}
