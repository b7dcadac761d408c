/** The one Redis client, for servers, proxies, sentinels and clusters. No other file uses ioredis's client. */
import type { ConnectionOptions } from 'node:tls';
import type { Command, Redis } from 'ioredis';
import { parseAddress } from '../model/address.js';
import { CodisError, failed, hasCode, messageOf, refused } from '../model/errors.js';
import { formatDuration } from '../model/quantities.js';
import { BulkReader } from './bulk.js';
import type { BulkReply, BulkRequest } from './bulk.js';
import { socketCause } from './http.js';
import { requirePackage } from './require.js';
import { asText, encodeCommand, replyReader } from './resp.js';
import type { Argument, Reply } from './resp.js';

export interface Login {
  /** Empty for none. */
  readonly auth: string;
  readonly user?: string;
}

export interface RedisOptions extends Login {
  readonly timeoutMs: number;
  /** Integer replies come as decimal text, which keeps the digits of a TTL near 2^63. */
  readonly exactIntegers?: boolean;
  readonly tls?: ConnectionOptions;
  /** What errors call the peer. */
  readonly role?: 'server' | 'sentinel';
  /** For a server outside the product, whose user is not the one of `--user`. */
  readonly aclHint?: string;
}

/** Below the shortest idle timeout that a server can be given, which is one second. */
const KEEP_ALIVE_MS = 400;
/** A command with this many arguments is encoded by `encodeCommand`, which is faster than ioredis. */
const LONG_COMMAND = 32;
const ACL_HINT = "the server's ACL forbids it; name a user that has +@all ~* &* with --user or CODIS_USER";

const scriptCounters = new Map<string, Int32Array>();

/**
 * One connection, which never reconnects: a command sent twice can corrupt data, and a migration must notice a restart.
 * A reply that is an error fails with code `redis-error`. Anything else fails with `server-unreachable` and ends the
 * connection; the command may still have run.
 */
export class RedisConnection {
  private failure: CodisError | undefined;
  private database = 0;
  /** The highest database that the server has let us select. */
  private highestDatabase = 0;
  private readonly waiting = new Set<(error: CodisError) => void>();
  private readonly keepAlive: NodeJS.Timeout;
  private pinging = false;
  private bulk: BulkReader | undefined;
  /** The deadlines of the calls in bulk. */
  private readonly bulkDeadlines = new Set<NodeJS.Timeout>();

  private constructor(
    readonly address: string,
    private readonly client: Redis,
    private readonly commandClass: typeof Command,
    private readonly options: RedisOptions,
  ) {
    // The cause of a failure is only in this event.
    client.on('error', (error) => this.end(socketCause(error)));
    client.on('end', () => this.end('the connection was closed'));
    this.keepAlive = setInterval(() => this.pingIfIdle(), KEEP_ALIVE_MS).unref();
  }

  /** `onCreated` gets the connection before it has logged in, so that one to a frozen server can be closed too. */
  static async open(
    address: string,
    options: RedisOptions,
    onCreated?: (connection: RedisConnection) => void,
  ): Promise<RedisConnection> {
    const { Command, Redis } = loadRedisClient();
    const client = new Redis({
      ...parseAddress(address),
      tls: options.tls,
      stringNumbers: options.exactIntegers,
      family: 0,
      protocol: 2,
      lazyConnect: true,
      retryStrategy: null,
      connectTimeout: options.timeoutMs,
      autoResendUnfulfilledCommands: false,
      enableOfflineQueue: false,
      enableReadyCheck: false,
      disableClientInfo: true,
      disconnectTimeout: 0,
    });
    const connection = new RedisConnection(address, client, Command, options);
    onCreated?.(connection);
    await connection.logIn().catch((error: unknown) => {
      connection.close();
      throw error;
    });
    return connection;
  }

  get isOpen(): boolean {
    return this.failure === undefined;
  }

  get timeoutMs(): number {
    return this.options.timeoutMs;
  }

  /** Calls made without waiting are pipelined, in order. */
  call(args: readonly Argument[], timeoutMs = this.options.timeoutMs): Promise<Reply> {
    const name = String(args[0]);
    if (name.startsWith('EVAL')) Atomics.add(scriptCounterOf(this.address), 0, 1);
    return this.withDeadline(name, timeoutMs, () => {
      this.corkForThisTurn();
      if (args.length < LONG_COMMAND) return this.client.callBuffer(name, args.slice(1)) as Promise<Reply>;
      const command = Object.assign(new this.commandClass(name), { toWritable: () => encodeCommand(args) });
      return this.client.sendCommand(command) as Promise<Reply>;
    });
  }

  async text(args: readonly Argument[], timeoutMs?: number): Promise<string> {
    return asText(await this.call(args, timeoutMs));
  }

  /** Only for a connection that is not shared. */
  async select(database: number): Promise<void> {
    if (database === this.database) return;
    // Set before the reply comes, for the calls that are pipelined behind this one.
    const before = this.database;
    this.database = database;
    await this.call(['SELECT', database]).catch((error: unknown) => {
      if (this.database === database) this.database = before;
      throw error;
    });
    this.highestDatabase = Math.max(this.highestDatabase, database);
  }

  /**
   * Selects and calls in one round trip, in order with other calls. The first use of a higher database waits for its
   * SELECT, since a call behind a refused one would run in the wrong database.
   */
  async callIn(database: number, args: readonly Argument[], timeoutMs?: number): Promise<Reply> {
    if (database > this.highestDatabase) {
      await Promise.all([this.call(['SELECT', database]), this.call(['SELECT', this.database])]);
      this.highestDatabase = Math.max(this.highestDatabase, database);
    }
    if (database === this.database) return this.call(args, timeoutMs);
    return (await Promise.all([this.select(database), this.call(args, timeoutMs)]))[1];
  }

  /** One call in database 0, in one round trip, whichever database is selected. */
  async callInFirstDatabase(args: readonly Argument[]): Promise<Reply> {
    const { database } = this;
    if (database === 0) return this.call(args);
    const [, reply] = await Promise.all([this.call(['SELECT', 0]), this.call(args), this.call(['SELECT', database])]);
    return reply;
  }

  /** The payload of a tracking notice is an array of keys, or null for a flush; only this event hands it over whole. */
  onMessage(listener: (payload: Reply) => void): void {
    this.client.on('messageBuffer', (_channel: Buffer, payload: Reply) => listener(payload));
  }

  /** The same notices as pushes of RESP3, which need no channel. ioredis drops those, so they are decoded beside it. */
  async onInvalidation(listener: (payload: Reply) => void): Promise<void> {
    // Straight after a reply, so that the decoder starts between two frames.
    await this.call(['PING']);
    const read = replyReader((reply) => {
      if (Array.isArray(reply) && asText(reply[0]) === 'invalidate') listener(reply[1] ?? null);
    });
    this.client.stream.prependListener('data', read);
    await this.call(['HELLO', 3]);
  }

  /**
   * Sends a command whose reply never ends, and hands over its raw bytes. The connection takes no call after it. Fails
   * when the connection ends, or when nothing comes in time.
   */
  async stream(command: string, listener: (chunk: Buffer) => void): Promise<never> {
    // The last call, behind any PING of the keep-alive, so that no reply is still due.
    clearInterval(this.keepAlive);
    await this.call(['ECHO', '']);
    const socket = this.client.stream.removeAllListeners('data').on('data', listener);
    socket.write(`${command}\r\n`);
    await this.withDeadline(
      command,
      this.options.timeoutMs,
      () => new Promise((resolve) => socket.once('data', resolve)),
    );
    return new Promise((_, reject) => (this.failure ? reject(this.failure) : this.waiting.add(reject)));
  }

  /** From here on the connection takes only `callInBulk`, which reads the replies itself, and sends no keep-alive. */
  async startBulk(): Promise<void> {
    // The last call, behind any PING of the keep-alive, so that no reply is still due.
    clearInterval(this.keepAlive);
    await this.call(['PING']);
    const bulk = (this.bulk = new BulkReader((cause) => this.end(cause)));
    this.client.stream.removeAllListeners('data').on('data', (chunk: Buffer) => bulk.read(chunk));
  }

  /** An error reply is returned as a value. The list may be empty if all replies were as expected. */
  callInBulk(request: BulkRequest, timeoutMs = this.options.timeoutMs): Promise<BulkReply[]> {
    const send = async (): Promise<BulkReply[]> => {
      if (request.size === 0) return [];
      const answers = (this.bulk as BulkReader).expect(request);
      this.client.stream.write(request.frames);
      return answers;
    };
    return this.withDeadline('commands in bulk', timeoutMs, send, this.bulkDeadlines);
  }

  /** Sends a command that has no reply, on a connection that streams. */
  send(command: string): void {
    if (this.isOpen) this.client.stream.write(`${command}\r\n`);
  }

  close(): void {
    this.end('the connection was closed');
  }

  /** ioredis writes each command by itself, and a system call for each costs both ends more than most commands do. */
  private corkForThisTurn(): void {
    const { stream } = this.client;
    if (stream.writableCorked > 0) return;
    stream.cork();
    queueMicrotask(() => stream.uncork());
  }

  private async logIn(): Promise<void> {
    await this.withDeadline('connect', this.options.timeoutMs, () => this.client.connect());
    // Connecting succeeds even against a frozen server, or one that wants a password.
    await this.authenticate().catch((error: unknown) => {
      if (!isReplyError(error, /password|NOAUTH|WRONGPASS/i)) {
        // A server that is loading refuses PING, yet answers INFO.
        if (isReplyError(error, /LOADING|MASTERDOWN|MISCONF/)) return;
        throw error;
      }
      const { auth, user } = this.options;
      // The user is not named, since a password may have been given in its place.
      const whose = user === undefined ? '' : ' for the user given';
      const cause = auth === '' ? `wants a password${whose}` : `does not accept the product's password${whose}`;
      const need =
        user === undefined
          ? 'every server must have product_auth as its requirepass'
          : 'every stock server must have the user of --user, switched on, with product_auth as its password';
      throw refused('auth-failed', `${this.name} ${cause}`, {
        hint: `${need}; pass it with --auth or CODIS_AUTH`,
        cause: (error as Error).cause,
      });
    });
  }

  private async authenticate(): Promise<void> {
    const { auth, user } = this.options;
    if (user !== undefined) {
      try {
        return void (await this.call(['AUTH', user, auth]));
      } catch (error) {
        // A codis-server has no users, and one product can have servers of both kinds.
        if (!isReplyError(error, /wrong number of arguments/)) throw error;
      }
    }
    await this.call(auth === '' ? ['PING'] : ['AUTH', auth]);
  }

  private get name(): string {
    return `${this.options.role ?? 'server'} ${this.address}`;
  }

  /** When a call ends, the other deadlines in its `queue` restart: waiting behind it does not count as a timeout. */
  private withDeadline<T>(
    command: string,
    timeoutMs: number,
    send: () => Promise<T>,
    queue?: Set<NodeJS.Timeout>,
  ): Promise<T> {
    if (this.failure !== undefined) return Promise.reject(this.failure);
    return new Promise<T>((resolve, reject) => {
      const deadline = setTimeout(() => this.end(`no answer in ${formatDuration(timeoutMs)}`), timeoutMs);
      queue?.add(deadline);
      const forget = (): void => {
        clearTimeout(deadline);
        queue?.delete(deadline);
        queue?.forEach((later) => later.refresh());
        this.waiting.delete(fail);
      };
      const fail = (error: CodisError): void => {
        forget();
        reject(error);
      };
      this.waiting.add(fail);
      send().then(
        (reply) => {
          forget();
          resolve(reply);
        },
        (error: unknown) => {
          if (!(error instanceof Error) || error.name !== 'ReplyError') return this.end(socketCause(error));
          // An unknown command is echoed with its arguments, which can hold the password.
          const reply = error.message.replace(/,? with args beginning with.*/s, '');
          const hint = reply.startsWith('NOPERM') ? (this.options.aclHint ?? ACL_HINT) : undefined;
          fail(failed('redis-error', `${this.name} refused ${command}: ${reply}`, { cause: reply, hint }));
        },
      );
    });
  }

  /** Has no deadline of its own: the server may be busy with a big key, and the next real call has one. */
  private pingIfIdle(): void {
    if (this.waiting.size > 0 || this.pinging) return;
    this.pinging = true;
    const done = (): void => void (this.pinging = false);
    this.client.ping().then(done, done);
  }

  private end(cause: string): void {
    if (this.failure !== undefined) return;
    const role = this.options.role ?? 'server';
    this.failure = failed(`${role}-unreachable`, `${this.name} is unreachable: ${cause}`, {
      hint: 'codis-admin status',
    });
    clearInterval(this.keepAlive);
    for (const fail of this.waiting) fail(this.failure);
    this.client.disconnect();
  }
}

/** How many scripts this process has sent to a server. The server's own count includes those of applications. */
export function scriptsSentTo(address: string): number {
  return Atomics.load(scriptCounterOf(address), 0);
}

/** It is in shared memory, so that a worker thread can count with it too. */
export function scriptCounterOf(address: string): Int32Array {
  const counter = scriptCounters.get(address) ?? new Int32Array(new SharedArrayBuffer(Int32Array.BYTES_PER_ELEMENT));
  scriptCounters.set(address, counter);
  return counter;
}

export function shareScriptCounter(address: string, counter: Int32Array): void {
  scriptCounters.set(address, counter);
}

/** Loading ioredis blocks the event loop, so do it before any short deadline starts to run. */
export function loadRedisClient(): typeof import('ioredis') {
  return requirePackage('ioredis') as typeof import('ioredis');
}

/** Whether the server answered with an error, and one that matches. */
export function isReplyError(error: unknown, pattern = /(?:)/): boolean {
  return hasCode(error, 'redis-error') && pattern.test(messageOf(error.cause));
}
