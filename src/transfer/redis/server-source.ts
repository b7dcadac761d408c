/** One master, as the source of a transfer. */
import type { Context } from '../../clients/context.js';
import { asText } from '../../clients/resp.js';
import { readInfo } from '../../clients/server-info.js';
import { ServerFeed } from '../feeds/server-feed.js';
import type { FeedOptions } from '../feeds/server-feed.js';
import type { Difference, Feed, KeyWrite, Page, Source } from '../interfaces.js';
import { without } from '../step-queue.js';
import { DeletionFilter } from './deletion-filter.js';
import { KeyReader } from './key-reader.js';
import { compareServers, ServerKeyspace } from './server-keyspace.js';
import { readTraits } from './server-traits.js';

export interface SourceOptions {
  readonly address: string;
  readonly slots: readonly number[];
  /** The only database to transfer; all if absent. */
  readonly database?: number;
  /** Leaves out the other keys, as if the server did not have them. */
  readonly takes?: (key: Buffer) => boolean;
  /** The longest round trip to a server of the sink. */
  readonly sinkRoundTripMs: number;
  readonly feed?: FeedOptions;
  /** The server allows no feed, so only a comparison finds its writes. Never for a transfer that switches. */
  readonly isUnfollowed?: boolean;
  /** Sees each write, of any slot, before the engine does. */
  readonly onWrite?: (write: KeyWrite) => void;
  /** For a caller that can list the keys with less work for the server. */
  readonly scan?: (slots: readonly number[]) => AsyncIterable<Page> | undefined;
  /** Fails unless the server is still its group's master, and nobody is replacing it. */
  confirmMaster(): Promise<unknown>;
}

export class ServerSource implements Source {
  readonly name: string;
  readonly slots: readonly number[];
  readonly roundTripMs: number;
  readonly keyspace: ServerKeyspace;
  /** For a source that has no feed of its own to tell. */
  onStreams: ((keys: readonly Buffer[]) => void) | undefined;
  private feed: ServerFeed | undefined;
  private onWrite: ((write: KeyWrite) => void) | undefined;
  private readonly deletions = new DeletionFilter(
    (keys) => this.existing(keys),
    (write) => this.onWrite?.(write),
  );
  private hasHadExpiringFields = false;
  private readonly databasesSeen = new Set<number>();

  private constructor(
    private readonly context: Context,
    private readonly options: SourceOptions,
    readonly reader: KeyReader,
  ) {
    this.keyspace = new ServerKeyspace(reader.source);
    [this.name, this.slots] = [options.address, options.slots];
    this.roundTripMs = Math.max(reader.traits.roundTripMs, options.sinkRoundTripMs);
  }

  /** The connection never reconnects, so a restart cannot go unseen. The caller must `close` it. */
  static async open(context: Context, options: SourceOptions): Promise<ServerSource> {
    const connection = await context.remotes.connect(options.address, { exactIntegers: true });
    try {
      const reader = new KeyReader(connection, await readTraits(connection), context.settings.timeoutMs);
      return new ServerSource(context, options, reader);
    } catch (error) {
      connection.close();
      throw error;
    }
  }

  async databases(): Promise<number[]> {
    const { keyspace, fields } = await readInfo(this.reader.source, 'keyspace');
    this.hasHadExpiringFields ||= [...fields.values()].some((counts) =>
      /(subexpiry|volatile_items)=[1-9]/.test(counts),
    );
    for (const database of keyspace.keys()) this.databasesSeen.add(database);
    // Tracking names no database and no command, so it cannot tell a write from an expiry of a namesake or of a field.
    if (this.databasesSeen.size > 1 || this.hasHadExpiringFields) await this.feed?.upgradeToReplication();
    return [...keyspace.keys()].filter((database) => database === (this.options.database ?? database));
  }

  scan(slots: readonly number[]): AsyncIterable<Page> {
    return this.options.scan?.(slots) ?? this.scanServer(slots);
  }

  async *scanServer(slots: readonly number[]): AsyncIterable<Page> {
    const { takes } = this.options;
    for await (const page of this.keyspace.scan(slots, () => this.databases())) {
      yield takes === undefined ? page : { ...page, keys: page.keys.filter(takes) };
    }
  }

  async barrier(slots?: readonly number[]): Promise<void> {
    try {
      await this.feed?.barrier(slots);
    } finally {
      await this.deletions.flush();
    }
  }

  /** Takes keys of switched slots that are about to be deleted. The feed may leave out those that are gone. */
  expectDeletion(keys: readonly Buffer[]): void {
    if (this.feed?.hasCommands === false) this.deletions.expect(keys);
  }

  absent(page: Page): Promise<readonly Buffer[]> {
    return this.keyspace.absent(page);
  }

  /** From Redis 7.4 and Valkey 9 a hash also changes when a field of it expires. */
  async notExpired(page: Page, isAfterSwitch = false): Promise<readonly Buffer[]> {
    const hasCommands = this.feed?.hasCommands ?? false;
    const databases = [...new Set([page.database, ...(hasCommands || isAfterSwitch ? [] : this.databasesSeen)])];
    const absent = new Set((await Promise.all(databases.map((database) => this.absent({ ...page, database })))).flat());
    const present = page.keys.filter((key) => !absent.has(key));
    // After the switch, a feed with commands has told writes from expired fields already.
    if (!this.hasHadExpiringFields || (hasCommands && isAfterSwitch)) return present;
    const types = await Promise.all(present.map((key) => this.reader.source.callIn(page.database, ['TYPE', key])));
    return present.filter((_, index) => asText(types[index]) !== 'hash');
  }

  async watch(onWrite: (write: KeyWrite) => void): Promise<Feed> {
    const { address, feed, database, takes, onWrite: first } = this.options;
    const report = (write: KeyWrite): void => {
      first?.(write);
      if (takes?.(write.key) === false) return;
      if (database !== undefined && (write.database ?? database) !== database) return;
      if (this.deletions.hold(write)) return;
      const mayBeFieldExpiry = this.hasHadExpiringFields && /^hdel$/i.test(write.command?.[0]?.toString() ?? '');
      onWrite(mayBeFieldExpiry ? { ...write, mayBeFieldExpiry } : write);
    };
    this.onWrite = onWrite;
    if (this.options.isUnfollowed) return { barrier: () => Promise.resolve(), close: () => Promise.resolve() };
    // Unless the feed names databases, an expiry in one looks like a write to the key of that name in another.
    const wantsCommands =
      feed?.wantsCommands === true || (await this.databases()).length > 1 || this.hasHadExpiringFields;
    const started = (this.feed = await ServerFeed.start(this.context, address, report, { ...feed, wantsCommands }));
    return { barrier: (slots) => this.barrier(slots), marker: () => started.marker(), close: () => started.close() };
  }

  /** Has the key copied again, as if it had been written. */
  markWritten(database: number, key: Buffer): void {
    this.onWrite?.({ key, database });
  }

  async confirmIntact(): Promise<void> {
    await this.options.confirmMaster();
  }

  /** The feed is told of the streams, since one that is found equal may never have been copied by this thread. */
  async compareWith(sink: ServerKeyspace, page: Page): Promise<Difference[]> {
    const streams: Buffer[] = [];
    const found = await compareServers(this.keyspace, sink, page, (key) => streams.push(key));
    this.foundStreams(streams);
    return found;
  }

  /** Call it right after reading these streams. */
  foundStreams(keys: readonly Buffer[]): void {
    this.feed?.foundStreams(keys);
    this.onStreams?.(keys);
  }

  /** A big key is being written, so the feed should report the commands. Returns whether it can. Never fails. */
  async wantCommands(key: Buffer): Promise<boolean> {
    this.feed?.wantCommands(key);
    await this.feed?.upgradeToReplication();
    return this.feed?.hasCommands ?? false;
  }

  close(): void {
    this.reader.source.close();
  }

  private async existing(keys: readonly Buffer[]): Promise<Buffer[]> {
    const presentIn = async (database: number): Promise<readonly Buffer[]> => {
      const absent = await this.absent({ database, keys });
      return absent.length === keys.length ? [] : without({ database, keys }, absent).keys;
    };
    return (await Promise.all((await this.databases()).map(presentIn))).flat();
  }
}
