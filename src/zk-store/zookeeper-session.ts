/** One ZooKeeper session. The only file that imports node-zookeeper-client, and the home of every workaround for it. */
import type { Socket } from 'node:net';
import zookeeper from 'node-zookeeper-client';
import { socketCause } from '../clients/http.js';
import { formatAddress } from '../model/address.js';
import type { Address } from '../model/address.js';
import { failed } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { formatBytes, formatDuration, sum } from '../model/quantities.js';
import { accessDenied, coordinatorLost, LOCK_LIFETIME_MS } from './client.js';
import type { StoredNode } from './client.js';

export type Operation =
  | {
      readonly type: 'create';
      readonly path: string;
      readonly data: Buffer;
      readonly as: 'directory' | 'leaf' | 'lock';
    }
  | { readonly type: 'set'; readonly path: string; readonly data: Buffer; readonly version: number }
  | { readonly type: 'remove' | 'check'; readonly path: string; readonly version: number };

/** Why a transaction was not applied. */
export interface Conflict {
  readonly operation: Operation;
  readonly reason: 'missing' | 'exists' | 'version' | 'not-empty';
}

export interface ZooKeeperOptions {
  /** Empty for none. */
  readonly chroot: string;
  readonly auth: string | undefined;
  readonly timeoutMs: number;
}

/** The private parts of the client that the workarounds need. The package's version is pinned for their sake. */
interface ConnectionManager {
  servers: Address[];
  socket?: Socket;
  pendingBuffer: Buffer | null;
  connectTimeoutHandler: NodeJS.Timeout | null;
  connect(): void;
  onSocketData(data: Buffer): void;
  onSocketError(error: Error): void;
}

type Reply<T> = (error: unknown, value: T) => void;

const { ACL, CreateMode, Exception, Id, Permission } = zookeeper;
const CONFLICTS = new Map<number, Conflict['reason']>([
  [Exception.NO_NODE, 'missing'],
  [Exception.NODE_EXISTS, 'exists'],
  [Exception.BAD_VERSION, 'version'],
  [Exception.NOT_EMPTY, 'not-empty'],
]);
const SESSION_MOVED = -118;
const AUTH_REQUIRED = -124;
const QUOTA_EXCEEDED = -125;
const LOSSES = [Exception.CONNECTION_LOSS, Exception.OPERATION_TIMEOUT, Exception.SESSION_EXPIRED, SESSION_MOVED];
const DENIALS = [Exception.NO_AUTH, Exception.AUTH_FAILED, AUTH_REQUIRED];
/** Past this the server drops the connection, which would pass for an outage. */
const MAX_REQUEST_BYTES = 0xfffff;
const OPERATION_OVERHEAD_BYTES = 64;
const CLOSE_DEADLINE_MS = 1000;

// The package throws, from a socket handler, on any error code that is newer than it is.
Object.assign(Exception, {
  create: (code: number) => Object.assign(new Error(`error ${code}`), { code, getCode: () => code }),
});

function codeOf(error: unknown): number | undefined {
  return (error as { code?: number } | null | undefined)?.code;
}

/** After each reply the package calls itself with no data, and would copy all the replies behind it every time. */
function takeUnread(manager: ConnectionManager): Buffer {
  const unread = manager.pendingBuffer ?? Buffer.alloc(0);
  manager.pendingBuffer = null;
  return unread;
}

/** The requests of one tick, such as the reads of 1024 slots, then go out in a few writes. */
function corkForThisTick(socket: Socket | undefined): void {
  if (socket === undefined || socket.writableCorked > 0) return;
  socket.cork();
  process.nextTick(() => socket.uncork());
}

/** Ends for good at its first disconnection or missed deadline. */
export class ZooKeeperSession {
  private readonly client: zookeeper.Client;
  private readonly manager: ConnectionManager;
  private readonly pending = new Set<(error: CodisError) => void>();
  private endedBy: CodisError | undefined;
  private socketError: string | undefined;

  constructor(
    private readonly host: Address,
    private readonly options: ZooKeeperOptions,
  ) {
    // A retry can apply a write twice. The package misreads host lists, so it gets a dummy and then the real host.
    this.client = zookeeper.createClient('unused', { sessionTimeout: LOCK_LIFETIME_MS, retries: 0 });
    const manager = (this.client as unknown as { connectionManager: ConnectionManager }).connectionManager;
    this.manager = manager;
    manager.servers = [host];
    manager.onSocketError = (error) => (this.socketError = socketCause(error));
    const receive = manager.onSocketData.bind(manager);
    manager.onSocketData = (data) => {
      try {
        receive(data.length > 0 ? data : takeUnread(manager));
      } catch {
        this.lose('the reply is not from a ZooKeeper server');
      }
    };
    this.client.on('disconnected', () => this.lose());
    this.client.on('expired', () => this.lose('the session expired'));
    if (options.auth !== undefined) this.client.addAuthInfo('digest', Buffer.from(options.auth));
  }

  get ended(): boolean {
    return this.endedBy !== undefined;
  }

  /** Must resolve before any request, which would otherwise overtake the credentials. */
  async connect(timeoutMs: number): Promise<void> {
    await this.call<void>(timeoutMs, (reply) => {
      this.client.once('connected', () => reply(null));
      this.manager.connect();
      // Left alone, the package reconnects, sends queued writes late and misreads a reply that was cut short.
      this.manager.connect = () => this.lose();
    });
  }

  async children(path: string): Promise<string[] | undefined> {
    return this.fetch(path, (fullPath, reply) => this.client.getChildren(fullPath, reply));
  }

  async read(path: string): Promise<StoredNode | undefined> {
    return this.fetch(path, (fullPath, reply) =>
      this.client.getData(fullPath, (error, data?: Buffer, stat?: zookeeper.Stat) =>
        reply(error, { data: data ?? Buffer.alloc(0), version: stat?.version ?? 0 }),
      ),
    );
  }

  /** Applies all the operations or none. A version of -1 matches any. */
  async transact(operations: readonly Operation[]): Promise<Conflict | undefined> {
    const transaction = this.build(operations);
    const { error, value: results } = await this.call<{ err?: number }[] | undefined>(this.options.timeoutMs, (reply) =>
      transaction.commit(reply),
    );
    const code = codeOf(error);
    if (code === undefined) return undefined;
    const operation = operations[results?.findIndex(({ err }) => err === code) ?? 0];
    const reason = CONFLICTS.get(code);
    if (reason === undefined || operation === undefined) throw this.explain(code, operation?.path ?? '/');
    return { operation, reason };
  }

  /** Creates, empty, whichever of a directory and its parents are missing, the chroot included. */
  async makeDirectory(path: string): Promise<void> {
    if ((await this.read(path)) !== undefined) return;
    let partial = '';
    for (const name of `${this.options.chroot}${path}`.split('/').slice(1)) {
      const directory = (partial += `/${name}`);
      const found = await this.call<unknown>(this.options.timeoutMs, (reply) => this.client.exists(directory, reply));
      if (found.value) continue;
      const { error } = await this.call<string>(this.options.timeoutMs, (reply) =>
        this.client.create(directory, Buffer.alloc(0), this.acl('directory'), reply),
      );
      const code = codeOf(error);
      if (code !== undefined && !CONFLICTS.has(code)) throw this.explain(code, directory);
    }
  }

  async close(): Promise<void> {
    // The call ends with the socket: at the server's goodbye, or at the deadline if the server is frozen.
    await this.call(Math.min(this.options.timeoutMs, CLOSE_DEADLINE_MS), () => this.client.close()).catch(() => {});
  }

  private build(operations: readonly Operation[]): zookeeper.Transaction {
    const transaction = this.client.transaction();
    const queued = (transaction as unknown as { ops: { version?: number }[] }).ops;
    const sizes = operations.map((operation) => {
      const path = this.options.chroot + operation.path;
      if (operation.type === 'create') {
        const mode = operation.as === 'lock' ? CreateMode.EPHEMERAL : CreateMode.PERSISTENT;
        transaction.create(path, operation.data, this.acl(operation.as), mode);
      } else {
        if (operation.type === 'set') transaction.setData(path, operation.data);
        else transaction[operation.type](path);
        // Passed as an argument, version 0 would be sent as "any version".
        Object.assign(queued.at(-1) ?? {}, { version: operation.version });
      }
      return Buffer.byteLength(path) + ('data' in operation ? operation.data.length : 0) + OPERATION_OVERHEAD_BYTES;
    });
    if (sum(sizes) > MAX_REQUEST_BYTES) {
      const message = `the change takes ${formatBytes(sum(sizes))}, and a ZooKeeper transaction holds 1 MB`;
      throw failed('change-too-large', message, { hint: 'make the change in smaller steps' });
    }
    return transaction;
  }

  /** The ACLs that Codis sets. Children do not inherit them. */
  private acl(kind: 'directory' | 'leaf' | 'lock'): zookeeper.ACL[] {
    const rights = kind === 'directory' ? Permission.ALL : Permission.READ | Permission.WRITE | Permission.ADMIN;
    return [new ACL(rights, this.options.auth === undefined ? new Id('world', 'anyone') : new Id('auth', ''))];
  }

  private async fetch<T>(path: string, send: (fullPath: string, reply: Reply<T>) => void): Promise<T | undefined> {
    const { timeoutMs, chroot } = this.options;
    const { error, value } = await this.call<T>(timeoutMs, (reply) => send(chroot + path, reply));
    const code = codeOf(error);
    if (code === Exception.NO_NODE) return undefined;
    if (code !== undefined) throw this.explain(code, path);
    return value;
  }

  /** The package has no deadlines: a dead or frozen server gives neither an event nor a callback. */
  private call<T>(timeoutMs: number, send: (reply: Reply<T>) => void): Promise<{ error: unknown; value: T }> {
    return new Promise((resolve, reject) => {
      if (this.endedBy !== undefined) return reject(this.endedBy);
      const deadline = setTimeout(() => this.lose(`no answer in ${formatDuration(timeoutMs)}`), timeoutMs);
      const abandon = (error: CodisError): void => {
        clearTimeout(deadline);
        reject(error);
      };
      this.pending.add(abandon);
      corkForThisTick(this.manager.socket);
      send((error, value) => {
        clearTimeout(deadline);
        this.pending.delete(abandon);
        resolve({ error, value });
      });
    });
  }

  private explain(code: number, path: string): CodisError {
    if (LOSSES.includes(code)) return this.lose();
    if (DENIALS.includes(code)) return accessDenied('zookeeper', path, this.options.auth !== undefined);
    const cause = code === QUOTA_EXCEEDED ? 'its quota is used up' : `error ${code}`;
    return failed('coordinator-refused', `ZooKeeper refused a request for ${path}: ${cause}`, {
      hint: "see the ZooKeeper server's log, then run the command again",
    });
  }

  private lose(cause = this.socketError ?? 'the connection closed'): CodisError {
    const error = (this.endedBy ??= coordinatorLost(`ZooKeeper at ${formatAddress(this.host)}`, cause));
    clearTimeout(this.manager.connectTimeoutHandler ?? undefined);
    this.manager.socket?.destroy();
    for (const abandon of this.pending) abandon(error);
    this.pending.clear();
    return error;
  }
}
