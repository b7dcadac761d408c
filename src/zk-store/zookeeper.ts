/**
 * ZooKeeper as a store client.
 *
 * A transaction can test a node's version but not its identity, and every new node has version 0. So creating a lock
 * also raises two versions: the lock's own, to 1, which distinguishes it from a dashboard's, and its parent's, which
 * distinguishes it from the lock of any other run. Writes and removals test both.
 */
import { posix } from 'node:path';
import type * as ZooKeeper from 'node-zookeeper-client';
import { socketCause } from '../clients/http.js';
import { formatAddress } from '../model/address.js';
import type { Address } from '../model/address.js';
import { failed, messageOf } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { formatBytes, formatDuration, sum } from '../model/quantities.js';
import { accessDenied, coordinatorLost, LOCK_LIFETIME_MS, lockLost, metadataChanged } from './client.js';
import type { Client, HeldLock, StoredNode, Write } from './client.js';
import { PatchedConnection, setLastVersion, zookeeper } from './zookeeper-patches.js';

const ANY_VERSION = -1;
const OUR_LOCK_VERSION = 1;
const LOCK_ATTEMPTS = 5;
/** With several hosts, how long each gets in the first round, so that a silent one costs little. */
const FIRST_ROUND_MS = 1000;

export async function connectZooKeeper(hosts: readonly Address[], options: ZooKeeperOptions): Promise<Client> {
  const session = await firstSession(hosts, options);

  async function readChildren(path: string): Promise<Map<string, StoredNode>> {
    const names = (await session.children(path)) ?? [];
    const nodes = await Promise.all(names.map(async (name) => [name, await session.read(`${path}/${name}`)] as const));
    return new Map(nodes.filter((entry): entry is [string, StoredNode] => entry[1] !== undefined));
  }

  async function removeTree(path: string): Promise<void> {
    await Promise.all(((await session.children(path)) ?? []).map((name) => removeTree(`${path}/${name}`)));
    const conflict = await session.transact([{ type: 'remove', path, version: ANY_VERSION }]);
    if (conflict?.reason === 'not-empty') throw metadataChanged(path);
  }

  return {
    get ended() {
      return session.ended;
    },
    locksLapse: true,
    hasTransactions: true,
    needsFencing: false,
    list: (path) => session.children(path),
    read: (path) => session.read(path),
    readChildren,
    put: (path, data) => put(session, path, data),
    createLock: (path, data) => createLock(session, path, data),
    removeLock: (path, data) => removeLock(session, path, data),
    removeTree,
    removeEmptyDirectory: async (path) =>
      void (await session.transact([{ type: 'remove', path, version: ANY_VERSION }])),
    close: () => session.close(),
  };
}

async function firstSession(hosts: readonly Address[], options: ZooKeeperOptions): Promise<ZooKeeperSession> {
  const { timeoutMs } = options;
  const rounds = hosts.length > 1 && timeoutMs > FIRST_ROUND_MS ? [FIRST_ROUND_MS, timeoutMs] : [timeoutMs];
  const failures = new Map<Address, unknown>();
  for (const deadline of rounds) {
    for (const host of hosts) {
      const session = new ZooKeeperSession(host, options);
      try {
        await session.connect(deadline);
        return session;
      } catch (error) {
        failures.set(host, error);
      }
    }
  }
  throw failed('coordinator-lost', `cannot reach ${[...failures.values()].map(messageOf).join('; ')}`, {
    hint: 'check --zookeeper and that ZooKeeper is running, then run the command again',
  });
}

async function put(session: ZooKeeperSession, path: string, data: Buffer): Promise<void> {
  const overwrite: Operation = { type: 'set', path, data, version: ANY_VERSION };
  const create: Operation = { type: 'create', path, data, as: 'leaf' };
  // Sent together, and applied in order, so that either case takes one round trip.
  const conflicts = await Promise.all([session.transact([create]), session.transact([overwrite])]);
  if (conflicts.includes(undefined)) return;
  await session.makeDirectory(posix.dirname(path));
  if ((await session.transact([create])) !== undefined) await session.transact([overwrite]);
}

async function createLock(session: ZooKeeperSession, path: string, data: Buffer): Promise<HeldLock | undefined> {
  const directory = posix.dirname(path);
  // Another run may remove the empty directory, or lock and unlock, between these steps.
  for (let attempt = 0; attempt < LOCK_ATTEMPTS; attempt++) {
    await session.makeDirectory(directory);
    const parent = await session.read(directory);
    if (parent === undefined) continue;
    const conflict = await session.transact([
      { type: 'create', path, data, as: 'lock' },
      { type: 'set', path, data, version: 0 },
      { type: 'set', path: directory, ...parent },
    ]);
    if (conflict?.reason === 'exists') break;
    if (conflict === undefined) return heldLock(session, path, parent.version + 1);
  }
  return undefined;
}

async function removeLock(session: ZooKeeperSession, path: string, data: Buffer): Promise<boolean> {
  const directory = posix.dirname(path);
  // The parent first: a lock created after this read fails the check below.
  const parent = await session.read(directory);
  const lock = await session.read(path);
  if (parent === undefined || !lock?.data.equals(data)) return false;
  const conflict = await session.transact([
    { type: 'check', path: directory, version: parent.version },
    { type: 'remove', path, version: lock.version },
  ]);
  return conflict === undefined;
}

function heldLock(session: ZooKeeperSession, path: string, generation: number): HeldLock {
  const fence: Operation[] = [
    { type: 'check', path, version: OUR_LOCK_VERSION },
    { type: 'check', path: posix.dirname(path), version: generation },
  ];

  async function commit(stages: readonly (readonly Write[])[]): Promise<Map<string, StoredNode>> {
    const writes = stages.flat();
    const created = writes.filter(({ expected }) => expected === undefined);
    const missing: Operation[] = [];
    for (const directory of new Set(created.map((write) => posix.dirname(write.path)))) {
      if ((await session.read(directory)) !== undefined) continue;
      await session.makeDirectory(posix.dirname(directory));
      missing.push({ type: 'create', path: directory, data: Buffer.alloc(0), as: 'directory' });
    }
    const conflict = await session.transact([...fence, ...missing, ...writes.map(toOperation)]);
    if (conflict !== undefined) {
      throw fence.includes(conflict.operation) ? lockLost(path) : metadataChanged(conflict.operation.path);
    }
    const written = new Map<string, StoredNode>();
    for (const { path, data, expected } of writes) {
      if (data !== undefined) written.set(path, { data, version: expected === undefined ? 0 : expected.version + 1 });
    }
    return written;
  }

  // A transaction goes through the leader. A read could come from a follower that is cut off from it.
  return { commit, confirm: async () => void (await commit([])) };
}

function toOperation({ path, data, expected }: Write): Operation {
  if (data === undefined) return { type: 'remove', path, version: expected?.version ?? ANY_VERSION };
  if (expected === undefined) return { type: 'create', path, data, as: 'leaf' };
  return { type: 'set', path, data, version: expected.version };
}

type Operation =
  | {
      readonly type: 'create';
      readonly path: string;
      readonly data: Buffer;
      readonly as: 'directory' | 'leaf' | 'lock';
    }
  | { readonly type: 'set'; readonly path: string; readonly data: Buffer; readonly version: number }
  | { readonly type: 'remove' | 'check'; readonly path: string; readonly version: number };

/** Why a transaction was not applied. */
interface Conflict {
  readonly operation: Operation;
  readonly reason: 'missing' | 'exists' | 'version' | 'not-empty';
}

export interface ZooKeeperOptions {
  /** Empty for none. */
  readonly chroot: string;
  readonly auth: string | undefined;
  readonly timeoutMs: number;
}

type Callback<T> = (error: unknown, value: T) => void;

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
/** Past this the server drops the connection, which would look like an outage. */
const MAX_REQUEST_BYTES = 0xfffff;
const OPERATION_OVERHEAD_BYTES = 64;
const CLOSE_DEADLINE_MS = 1000;

function codeOf(error: unknown): number | undefined {
  return (error as { code?: number } | null | undefined)?.code;
}

/** One session, which ends for good at its first disconnection or missed deadline. */
class ZooKeeperSession {
  private readonly client: ZooKeeper.Client;
  private readonly connection: PatchedConnection;
  private readonly pending = new Set<(error: CodisError) => void>();
  private endedBy: CodisError | undefined;
  private socketError: string | undefined;

  constructor(
    private readonly host: Address,
    private readonly options: ZooKeeperOptions,
  ) {
    this.connection = new PatchedConnection(host, LOCK_LIFETIME_MS, {
      onSocketError: (error) => (this.socketError = socketCause(error)),
      onMalformedReply: () => this.lose('the reply is not from a ZooKeeper server'),
      onDropped: () => this.lose(),
    });
    this.client = this.connection.client;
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
      this.connection.connect();
    });
  }

  async children(path: string): Promise<string[] | undefined> {
    return this.fetch(path, (fullPath, reply) => this.client.getChildren(fullPath, reply));
  }

  async read(path: string): Promise<StoredNode | undefined> {
    return this.fetch(path, (fullPath, reply) =>
      this.client.getData(fullPath, (error, data?: Buffer, stat?: ZooKeeper.Stat) =>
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
    if (reason === undefined || operation === undefined) throw this.toError(code, operation?.path ?? '/');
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
      if (code !== undefined && !CONFLICTS.has(code)) throw this.toError(code, directory);
    }
  }

  async close(): Promise<void> {
    // The call ends with the socket: when the server closes it, or at the deadline if the server is frozen.
    await this.call(Math.min(this.options.timeoutMs, CLOSE_DEADLINE_MS), () => this.client.close()).catch(() => {});
  }

  private build(operations: readonly Operation[]): ZooKeeper.Transaction {
    const transaction = this.client.transaction();
    const sizes = operations.map((operation) => {
      const path = this.options.chroot + operation.path;
      if (operation.type === 'create') {
        const mode = operation.as === 'lock' ? CreateMode.EPHEMERAL : CreateMode.PERSISTENT;
        transaction.create(path, operation.data, this.acl(operation.as), mode);
      } else {
        if (operation.type === 'set') transaction.setData(path, operation.data);
        else transaction[operation.type](path);
        setLastVersion(transaction, operation.version);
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
  private acl(kind: 'directory' | 'leaf' | 'lock'): ZooKeeper.ACL[] {
    const rights = kind === 'directory' ? Permission.ALL : Permission.READ | Permission.WRITE | Permission.ADMIN;
    return [new ACL(rights, this.options.auth === undefined ? new Id('world', 'anyone') : new Id('auth', ''))];
  }

  private async fetch<T>(path: string, send: (fullPath: string, reply: Callback<T>) => void): Promise<T | undefined> {
    const { timeoutMs, chroot } = this.options;
    const { error, value } = await this.call<T>(timeoutMs, (reply) => send(chroot + path, reply));
    const code = codeOf(error);
    if (code === Exception.NO_NODE) return undefined;
    if (code !== undefined) throw this.toError(code, path);
    return value;
  }

  /** The package has no deadlines: a dead or frozen server gives neither an event nor a callback. */
  private call<T>(timeoutMs: number, send: (reply: Callback<T>) => void): Promise<{ error: unknown; value: T }> {
    return new Promise((resolve, reject) => {
      if (this.endedBy !== undefined) return reject(this.endedBy);
      const deadline = setTimeout(() => this.lose(`no answer in ${formatDuration(timeoutMs)}`), timeoutMs);
      const abandon = (error: CodisError): void => {
        clearTimeout(deadline);
        reject(error);
      };
      this.pending.add(abandon);
      this.connection.corkForThisTick();
      send((error, value) => {
        clearTimeout(deadline);
        this.pending.delete(abandon);
        resolve({ error, value });
      });
    });
  }

  private toError(code: number, path: string): CodisError {
    if (LOSSES.includes(code)) return this.lose();
    if (DENIALS.includes(code)) return accessDenied('zookeeper', path, this.options.auth !== undefined);
    const cause = code === QUOTA_EXCEEDED ? 'its quota is used up' : `error ${code}`;
    return failed('coordinator-refused', `ZooKeeper refused a request for ${path}: ${cause}`, {
      hint: "see the ZooKeeper server's log, then run the command again",
    });
  }

  private lose(cause = this.socketError ?? 'the connection closed'): CodisError {
    const error = (this.endedBy ??= coordinatorLost(`ZooKeeper at ${formatAddress(this.host)}`, cause));
    this.connection.destroy();
    for (const abandon of this.pending) abandon(error);
    this.pending.clear();
    return error;
  }
}
