/** The bytes of one master's replication stream, each once and in order, across broken connections. */
import { EventEmitter, once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { failed, hasCode } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { formatDuration } from '../../model/quantities.js';
import type { RedisConnection } from '../../remote/redis.js';
import type { Remotes } from '../../remote/remotes.js';
import { readInfo } from '../../remote/server-info.js';
import type { ServerInfo } from '../../remote/server-info.js';
import { backlogReaches, masterOffset } from './backlog.js';
import { requestStream } from './replica-handshake.js';

/** Below the shortest `repl-timeout`, which is one second. */
const ACKNOWLEDGE_MS = 400;
const RETRY_MS = 100;

export class ReplicationStream {
  /** The offset of the last byte handed on. */
  private offset = 0;
  private hasBegun = false;
  private failure: Error | undefined;
  /** Gives the connection for questions. It never reconnects, so its answers come from the process that streams. */
  private attached: Promise<RedisConnection>;
  private connections: RedisConnection[] = [];
  /** Emits `change` when the offset grows or the stream fails. */
  private readonly events = new EventEmitter().setMaxListeners(0);
  /** Settles when the stream fails or is closed. */
  readonly ended: Promise<unknown> = once(this.events, 'end');

  /** `start` is the whole INFO of a master that has a backlog. If `onBytes` throws, the stream fails. */
  private constructor(
    private readonly remotes: Remotes,
    private readonly start: ServerInfo,
    private readonly onBytes: (bytes: Buffer) => void,
  ) {
    this.attached = this.attach();
  }

  static async open(remotes: Remotes, start: ServerInfo, onBytes: (bytes: Buffer) => void): Promise<ReplicationStream> {
    const stream = new ReplicationStream(remotes, start, onBytes);
    await stream.attached;
    return stream;
  }

  private get isOpen(): boolean {
    return this.failure === undefined;
  }

  /** Returns once everything that the master had written at the time of the call has been handed on. */
  async catchUp(): Promise<void> {
    const ask = async (): Promise<ServerInfo> => readInfo(await this.attached, 'replication');
    const asked = this.attached;
    const info = await ask().catch((error: unknown) => {
      if (this.failure !== undefined || !hasCode(error, 'server-unreachable')) throw this.fail(error);
      this.resume(asked);
      return ask();
    });
    this.requireSameHistory(info);
    const { timeoutMs } = this.remotes;
    while (this.isOpen && this.offset < masterOffset(info)) {
      await once(this.events, 'change', { signal: AbortSignal.timeout(timeoutMs) }).catch(() =>
        this.fail(this.broken(`sent none of its writes for ${formatDuration(timeoutMs)}`)),
      );
    }
    if (this.failure !== undefined) throw this.failure;
  }

  close(): void {
    this.fail(this.broken('is no longer followed'));
  }

  private async attach(retryUntil = 0): Promise<RedisConnection> {
    try {
      return await this.join();
    } catch (error) {
      this.disconnect();
      if (!this.isOpen || !hasCode(error, 'server-unreachable') || Date.now() > retryUntil) throw this.fail(error);
      await sleep(RETRY_MS);
      return this.attach(retryUntil);
    }
  }

  private async join(): Promise<RedisConnection> {
    const [control, replica] = [await this.connect(), await this.connect()];
    const info = await readInfo(control);
    if (info.runId !== this.start.runId) throw this.broken('has restarted');
    this.requireSameHistory(info);
    // As late as can be, since a busy master soon overruns its backlog.
    if (!this.hasBegun) this.offset = masterOffset(info);
    // Checked first, since a master that cannot continue forks for a full sync.
    if (!backlogReaches(info, this.offset)) throw this.outrun();
    const position = `${replicationId(info) ?? info.runId} ${this.offset + 1}`;
    const { answer, ended } = await requestStream(replica, position, (bytes) => replica.isOpen && this.receive(bytes));
    if ((await answer) !== 'continue') throw this.outrun();
    this.hasBegun = true;

    // A master drops a silent replica. Offset 0 keeps the feed from counting towards a client's WAIT.
    const timer = setInterval(() => replica.send('REPLCONF ACK 0'), ACKNOWLEDGE_MS).unref();
    const attachment = this.attached;
    ended.catch(() => {
      clearInterval(timer);
      this.resume(attachment);
    });
    return control;
  }

  private async connect(): Promise<RedisConnection> {
    const connection = await this.remotes.connect(this.start.address);
    this.connections.push(connection);
    if (this.failure !== undefined) throw this.failure;
    return connection;
  }

  /** Starts at once, since the backlog is short. Does nothing if the broken attachment has been replaced already. */
  private resume(broken: Promise<RedisConnection>): void {
    if (!this.isOpen || this.attached !== broken) return;
    this.disconnect();
    this.attached = this.attach(Date.now() + this.remotes.timeoutMs);
    this.attached.catch(() => undefined);
  }

  private receive(bytes: Buffer): void {
    try {
      this.onBytes(bytes);
      this.offset += bytes.length;
      this.events.emit('change');
    } catch (error) {
      this.fail(error);
    }
  }

  private requireSameHistory(info: ServerInfo): void {
    if (info.isMaster && replicationId(info) === replicationId(this.start)) return;
    throw this.fail(this.broken(info.isMaster ? 'has begun a new replication history' : 'is not a master'));
  }

  /** Gives the first failure, which is the one that every later call gets. */
  private fail(error: unknown): Error {
    this.failure ??= error as Error;
    this.disconnect();
    this.events.emit('change');
    this.events.emit('end');
    return this.failure;
  }

  private disconnect(): void {
    for (const connection of this.connections.splice(0)) connection.close();
  }

  private outrun(): CodisError {
    const hint = 'raise its repl-backlog-size and its client-output-buffer-limit for replicas, then try again';
    return this.broken('no longer has the writes that it had yet to send').withHint(hint);
  }

  private broken(cause: string): CodisError {
    const message = `cannot follow the writes of server ${this.start.address}: it ${cause}`;
    return failed('feed-broken', message, { hint: 'codis-admin check' });
  }
}

/** Redis 3.2 has none, and goes by its run id. */
function replicationId(info: ServerInfo): string | undefined {
  return info.fields.get('master_replid');
}
