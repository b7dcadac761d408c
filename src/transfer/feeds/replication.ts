/**
 * The write feed that reads a master's replication stream, with its keyspace events for what the stream leaves out.
 * A barrier is a message that the feed publishes, and then reads in the stream. It cannot resume after a cut, since a
 * server keeps no events for a client that has left.
 */
import { randomUUID } from 'node:crypto';
import { readCommandTable } from '../../clients/command-table.js';
import type { CommandTable } from '../../clients/command-table.js';
import { isReplyError, scriptsSentTo } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { asList, replyReader } from '../../clients/resp.js';
import type { Reply } from '../../clients/resp.js';
import { readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { CodisError, failed, hasCode, messageOf } from '../../model/errors.js';
import { formatDuration } from '../../model/quantities.js';
import type { Marker } from '../interfaces.js';
import { hasFlushed, readCommandCounts, wereReset } from './command-stats.js';
import type { CommandCounts } from './command-stats.js';
import type { FeedListener, Words, WriteFeed } from './feed.js';
import { EVENT_PATTERN, eventReader, MARKER_CHANNEL, sameBytes, SideChannel, withFeedFlags } from './notifications.js';
import type { KeyEvent, SideWindow, StreamItem } from './notifications.js';
import { backlogLimit, countFeeds, joinStream, replicationId } from './psync.js';
import type { FeedContext } from './psync.js';
import { HeldSettings, NOTIFICATIONS, readSettings, settingsLeft, subscriberLimit } from './settings.js';
import { notificationsOff, WriteReporter } from './write-reporter.js';
import type { EventOrder } from './write-reporter.js';

export interface ReplicationOptions {
  /** Without keyspace events, the feed misses writes that a script does not declare or does not replicate. */
  readonly withoutEvents?: boolean;
}

const NEEDED_COMMANDS =
  'PSYNC REPLCONF CONFIG INFO PUBLISH PUBSUB SUBSCRIBE UNSUBSCRIBE PSUBSCRIBE EVAL HMSET HGETALL HDEL'.split(' ');
/** Below the shortest `repl-timeout`, which is one second. */
const HEARTBEAT_MS = 400;
/** The longest that a write waits for a marker before it is reported. */
const MARKER_INTERVAL_MS = 25;
/** A marker whose transaction was never sent is forgotten after so many others. */
const MAX_MARKERS = 10_000;
const MIN_REPLICAS = 'min-slaves-to-write';
/** In INFO only while that setting is on. */
const GOOD_REPLICAS = 'min_slaves_good_slaves';
const PMESSAGE = Buffer.from('pmessage');
const PSUBSCRIBE = Buffer.from('psubscribe');
const MARKERS = Buffer.from(MARKER_CHANNEL);

/** By run id, the servers whose scripts may run a command that sends no event. */
const needMonitor = new Set<string>();

/** Fails with `feed-refused` where the server forbids it. */
export async function startReplicationFeed(
  context: FeedContext,
  address: string,
  listener: FeedListener,
  { withoutEvents = false }: ReplicationOptions = {},
): Promise<ReplicationFeed> {
  const control = await context.remotes.connect(address);
  let feed: ReplicationFeed | undefined;
  try {
    const lack = await whyNoReplicationFeed(control);
    if (lack !== undefined) throw feedRefused(lack);
    const [server, table] = await Promise.all([readInfo(control), readCommandTable(control)]);
    if (!server.isMaster) throw failed('not-a-master', `server ${address} is a replica`, { hint: 'codis-admin check' });
    if (server.fields.get('cluster_enabled') === '1') throw feedRefused(`server ${address} is a node of a cluster`);
    // Redis 3.2 lets a replica subscribe. The events then keep their order, and do not count against maxmemory.
    const events = withoutEvents ? 'none' : replicationId(server) === undefined ? 'inline' : 'beside';
    feed = new ReplicationFeed(context, control, server, events, table, listener);
    await feed.start();
    return feed;
  } catch (error) {
    control.close();
    await feed?.close();
    throw isReplyError(error) ? feedRefused(messageOf(error)) : error;
  }
}

/** Names the commands that a feed needs, and that the server lacks or has under another name. */
export async function whyNoReplicationFeed(connection: RedisConnection): Promise<string | undefined> {
  const found = await connection.call(['COMMAND', 'INFO', ...NEEDED_COMMANDS]).catch((error: unknown) => {
    if (!isReplyError(error)) throw error;
  });
  const missing = found ? NEEDED_COMMANDS.filter((_, index) => asList(found)[index] === null) : ['COMMAND'];
  if (missing.length === 0) return undefined;
  return `server ${connection.address} has no command named ${missing.join(' or ')}, so its writes cannot be followed`;
}

export class ReplicationFeed implements WriteFeed {
  readonly kind = 'replication';
  readonly settings: HeldSettings;
  private readonly connections: RedisConnection[];
  private readonly timers: NodeJS.Timeout[] = [];
  private readonly reporter: WriteReporter;
  private readonly readEvent = eventReader(false);
  private failure: Error | undefined;
  private closing: Promise<void> | undefined;

  private readonly id = randomUUID();
  private markersMade = 0;
  /** No write before this marker is reported, since the events had not begun. */
  private readonly firstMarker = this.nextMarker();
  private hasBegun = false;
  private readonly onMarker = new Map<string, () => void>();
  private readonly onFailure = new Set<(error: Error) => void>();
  private lastProgressAt = 0;
  private onSubscribed: (() => void) | undefined;

  private side: SideChannel | undefined;
  /** The state of MONITOR, which stays at `starting` if the server refuses the command. */
  private monitoring: 'off' | 'starting' | 'on' = 'off';
  private startingMonitor: Promise<void> | undefined;
  /** The big keys whose commands are wanted. Undefined stands for any key. */
  private readonly wantedKeys = new Set<string | undefined>();
  /** The wanted keys that scripts write, with their databases. */
  private readonly monitoredKeys = new Map<string, number>();
  private calls!: CommandCounts;

  constructor(
    private readonly context: FeedContext,
    /** This connection never reconnects, so its answers come from the server process that streams. */
    private readonly control: RedisConnection,
    private readonly server: ServerInfo,
    private readonly events: EventOrder,
    table: CommandTable,
    private readonly listener: FeedListener,
  ) {
    this.connections = [control];
    this.settings = new HeldSettings(context.remotes, server);
    this.reporter = new WriteReporter(server.address, table, events, listener, (event) => this.scriptWrote(event));
  }

  get isOpen(): boolean {
    return this.failure === undefined;
  }

  async start(): Promise<void> {
    const { context, control, server, events } = this;
    const forEvents = { [NOTIFICATIONS]: (value: string) => withFeedFlags(server, value) };
    await this.settings.hold(control, { ...backlogLimit(server), ...(events !== 'none' && forEvents) });
    const { replica, ended } = await joinStream(context, control, server, () => this.streamReader());
    this.connections.push(replica);
    ended.catch(() => this.fail(this.cut()));
    // A master drops a silent replica. Offset 0 keeps the feed from counting for WAIT.
    // A subscriber may only send a blank.
    this.every(HEARTBEAT_MS, () => replica.send(events === 'inline' ? '' : 'REPLCONF ACK 0'));
    this.every(HEARTBEAT_MS, () => this.requireProgress());
    if (events === 'inline') {
      replica.send(`PSUBSCRIBE ${EVENT_PATTERN}`);
      await this.until((done) => (this.onSubscribed = done));
    }
    const needsMonitor = events === 'inline' && needMonitor.has(server.runId);
    if (events === 'beside' || needsMonitor) await this.openSideChannel(this.firstMarker);
    if (needsMonitor) this.monitoring = 'on';
    const ownScripts = scriptsSentTo(server.address);
    this.calls = await readCommandCounts(control);
    this.reporter.silent.startFrom(this.calls, ownScripts);
    await this.barrierAt(this.firstMarker);
    if (server.fields.has(GOOD_REPLICAS)) this.every(HEARTBEAT_MS, () => this.requireMaster());
    if (events === 'none') return;
    this.every(HEARTBEAT_MS, () => this.requireNotifications());
    this.every(HEARTBEAT_MS, () => this.reviewMonitor());
    this.every(MARKER_INTERVAL_MS, () => (this.reporter.isWaiting || this.side?.isWaiting) && this.publish());
  }

  barrier(): Promise<void> {
    return this.barrierAt(this.nextMarker());
  }

  marker(): Marker {
    const marker = this.nextMarker();
    const onSeen = (listener: () => void): void => {
      if (this.onMarker.size >= MAX_MARKERS) this.onMarker.delete(this.onMarker.keys().next().value as string);
      this.onMarker.set(marker, listener);
    };
    return { command: ['PUBLISH', MARKER_CHANNEL, marker], onSeen };
  }

  wantScriptCommands(key: Buffer | undefined): void {
    if (this.events === 'inline') this.wantedKeys.add(key?.toString('latin1'));
  }

  async close(): Promise<void> {
    this.fail(this.broken('it is no longer followed'));
    await this.closing;
  }

  private async barrierAt(marker: string): Promise<void> {
    try {
      const [calls] = await Promise.all([
        readCommandCounts(this.control).then((now) => this.recordCounts(now)),
        this.publish(marker),
        this.requireMaster(),
        this.events !== 'none' && this.requireNotifications(),
      ]);
      this.requireSilentCommandsSeen(calls);
    } catch (error) {
      this.fail(error);
    }
    if (this.failure !== undefined) throw this.failure;
  }

  private async publish(marker = this.nextMarker()): Promise<void> {
    await Promise.all([
      this.until((done) => this.onMarker.set(marker, done)),
      this.control.call(['PUBLISH', MARKER_CHANNEL, marker]),
    ]);
  }

  private nextMarker(): string {
    return `${this.id} ${this.markersMade++}`;
  }

  private streamReader(): (bytes: Buffer) => void {
    const read = replyReader((reply) => this.receive(reply));
    return (bytes) => {
      try {
        read(bytes);
      } catch (error) {
        this.fail(error instanceof CodisError ? error : this.broken(`its stream cannot be read: ${messageOf(error)}`));
      }
    };
  }

  private receive(reply: Reply | Error): void {
    if (!Array.isArray(reply)) throw reply instanceof Error ? reply : new Error('a reply that is no command');
    const words = reply as Words;
    if (words.length === 4 && sameBytes(words[0], PMESSAGE)) {
      const event = this.readEvent(words[2] as Buffer, words[3] as Buffer);
      return event && this.receiveItem(event);
    }
    if (words.length === 3 && sameBytes(words[1], MARKERS) && /^publish$/i.test(String(words[0]))) {
      return this.receiveMarker(String(words[2]));
    }
    if (words.length === 3 && sameBytes(words[0], PSUBSCRIBE)) return this.onSubscribed?.();
    this.receiveItem(words);
  }

  private receiveItem(item: StreamItem): void {
    if (this.hasBegun && this.isOpen && !this.side?.holdItem(item)) this.reporter.add(item);
  }

  private receiveMarker(marker: string): void {
    this.hasBegun ||= marker === this.firstMarker;
    if (!this.side?.holdMarker(marker)) this.passMarker(marker);
  }

  private reportBetween(items: StreamItem[], side: SideWindow, marker: string): void {
    const { reporter } = this;
    if (!this.isOpen) return;
    if (this.events === 'beside') reporter.addBetweenMarkers(side.events, items as Words[]);
    else {
      // Both connections have had the same events.
      let place = 0;
      for (const item of items) {
        if ('kind' in item) item.command = side.events[place++]?.command;
        reporter.add(item);
      }
      for (const { words, database } of side.silent) reporter.addScriptCommand(words, database);
    }
    this.passMarker(marker);
  }

  private passMarker(marker: string): void {
    if (!this.isOpen) return;
    this.lastProgressAt = performance.now();
    this.reporter.passMarker();
    this.onMarker.get(marker)?.();
    this.onMarker.delete(marker);
  }

  private async openSideChannel(firstMarker: string): Promise<void> {
    const { context, control, server } = this;
    await this.settings.hold(control, subscriberLimit(await readInfo(control)));
    const connection = await context.remotes.connect(server.address);
    const side = new SideChannel(firstMarker, this.events === 'inline', {
      between: (items, window, marker) => this.reportBetween(items, window, marker),
      failed: (error) => this.fail(hasCode(error, 'server-unreachable') ? this.cut() : error),
    });
    this.connections.push(connection);
    await side.subscribe(connection).catch((error: unknown) => {
      connection.close();
      throw error;
    });
    this.side = side;
    if (this.events !== 'inline') return;
    context.report.warn(`server ${server.address} is slower while MONITOR shows what its scripts write`);
  }

  private scriptWrote({ key, database }: KeyEvent): void {
    const { wantedKeys } = this;
    if (wantedKeys.size === 0) return;
    const name = key.toString('latin1');
    if (!wantedKeys.has(name) && !wantedKeys.has(undefined)) return;
    if (wantedKeys.has(name)) this.monitoredKeys.set(name, database);
    if (this.monitoring !== 'off') return;
    this.monitoring = 'starting';
    this.startingMonitor = this.startMonitor().catch((error: unknown) => {
      if (!this.isOpen) return;
      this.context.report.warn(`${messageOf(error)}; a big key is copied again after each script that writes it`);
    });
  }

  private async startMonitor(): Promise<void> {
    const marker = this.nextMarker();
    await this.openSideChannel(marker);
    await this.barrierAt(marker);
    this.monitoring = 'on';
  }

  /** MONITOR ends when its keys have left the server, as they do after their wave. */
  private async reviewMonitor(): Promise<void> {
    const { control, monitoredKeys, server, reporter } = this;
    if (this.monitoring !== 'on' || needMonitor.has(server.runId) || this.wantedKeys.has(undefined)) return;
    for (const [name, database] of monitoredKeys) {
      // The record of settings is in database 0, so the connection must not stay in another.
      const [, exists] = await Promise.all([
        control.call(['SELECT', database]),
        control.call(['EXISTS', Buffer.from(name, 'latin1')]),
        control.call(['SELECT', 0]),
      ]);
      if (exists === 1) return;
      monitoredKeys.delete(name);
    }
    // The counts take over from a moment up to which MONITOR's lines have been read.
    const ownScripts = scriptsSentTo(server.address);
    const calls = await readCommandCounts(control);
    await this.publish();
    if (monitoredKeys.size > 0) return;
    reporter.silent.startFrom(calls, ownScripts);
    const { side } = this;
    [this.side, this.monitoring] = [undefined, 'off'];
    side?.end(
      (item) => reporter.add(item),
      (marker) => this.passMarker(marker),
    );
  }

  private recordCounts(now: CommandCounts): CommandCounts {
    const before = this.calls;
    this.calls = now;
    // A script can hide a flush from replicas too.
    if (hasFlushed(before, now)) this.listener.flushed();
    if (wereReset(before, now)) this.reporter.silent.startFrom(() => 0, scriptsSentTo(this.server.address));
    return now;
  }

  private requireSilentCommandsSeen(calls: CommandCounts): void {
    const unseen = this.events === 'inline' && this.monitoring !== 'on' && this.reporter.silent.findUnseen(calls);
    if (!unseen) return;
    needMonitor.add(this.server.runId);
    throw this.broken(`a script may have run ${unseen}, which only MONITOR shows`);
  }

  private async requireNotifications(): Promise<void> {
    const value = (await readSettings(this.control, [NOTIFICATIONS])).get(NOTIFICATIONS) ?? '';
    if (withFeedFlags(this.server, value) !== value) throw notificationsOff(this.server.address);
  }

  /** From Redis 7 on, a master that becomes a replica keeps its own replicas. */
  private async requireMaster(): Promise<void> {
    const server = await readInfo(this.control, 'replication');
    if (!server.isMaster) throw this.broken('it is not a master');
    if (!server.fields.has(GOOD_REPLICAS)) return;
    // A master counts a feed as a replica, and would go on taking writes that no real one gets.
    const needed = Number((await readSettings(this.control, [MIN_REPLICAS])).get(MIN_REPLICAS));
    if (Number(server.fields.get(GOOD_REPLICAS)) - countFeeds(server) >= needed) return;
    throw this.broken(`it has fewer replicas than ${MIN_REPLICAS}, and would count this feed as one`);
  }

  private requireProgress(): void {
    const { timeoutMs } = this.context.remotes;
    if (this.onFailure.size === 0 || performance.now() - this.lastProgressAt < timeoutMs) return;
    throw this.broken(`its stream is more than ${formatDuration(timeoutMs)} behind`);
  }

  /** Waits for something to come in the stream. */
  private until(expect: (done: () => void) => void): Promise<void> {
    if (this.failure !== undefined) return Promise.reject(this.failure);
    if (this.onFailure.size === 0) this.lastProgressAt = performance.now();
    return new Promise((resolve, reject) => {
      this.onFailure.add(reject);
      expect(() => {
        this.onFailure.delete(reject);
        resolve();
      });
    });
  }

  /** Runs a task at intervals, but never twice at once. The feed fails with it. */
  private every(milliseconds: number, task: () => unknown): void {
    let isRunning = false;
    const run = async (): Promise<void> => {
      if (isRunning) return;
      isRunning = true;
      await task();
      isRunning = false;
    };
    this.timers.push(setInterval(() => void run().catch((error: unknown) => this.fail(error)), milliseconds).unref());
  }

  /** The first failure is the one that every later call gets. */
  private fail(error: unknown): void {
    this.failure ??= error as Error;
    for (const timer of this.timers.splice(0)) clearInterval(timer);
    for (const reject of this.onFailure) reject(this.failure);
    this.onFailure.clear();
    for (const connection of this.connections.splice(0)) connection.close();
    this.closing = this.restoreSettings(this.closing);
  }

  private async restoreSettings(earlier: Promise<void> | undefined): Promise<void> {
    await Promise.all([earlier, this.startingMonitor]);
    for (const connection of this.connections.splice(0)) connection.close();
    await this.settings.release().catch((error: unknown) => this.context.report.warn(settingsLeft(error)));
  }

  private cut(): CodisError {
    const hint = 'if it has not restarted or failed over, raise its client-output-buffer-limit; then try again';
    return this.broken('the connection was closed').withHint(hint);
  }

  private broken(cause: string): CodisError {
    const message = `cannot follow the writes of server ${this.server.address}: ${cause}`;
    return failed('feed-broken', message, { hint: 'codis-admin check' });
  }
}

function feedRefused(message: string): CodisError {
  return failed('feed-refused', message, {
    hint: `it must allow COMMAND, ${NEEDED_COMMANDS.join(', ')}; for an ACL user, add +psync +replconf +config +@pubsub &*`,
  });
}
