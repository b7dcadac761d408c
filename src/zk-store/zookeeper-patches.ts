/**
 * Every run-time patch of node-zookeeper-client, and every use of its private parts. package.json pins the package to
 * one exact version for their sake, and zookeeper-patches.unit.test.ts fails if those parts change.
 */
import type { Socket } from 'node:net';
import type * as ZooKeeper from 'node-zookeeper-client';
import { requirePackage } from '../clients/require.js';
import type { Address } from '../model/address.js';

export const zookeeper = requirePackage('node-zookeeper-client') as typeof ZooKeeper;

/** The private parts of the package's ConnectionManager that are patched or read here. */
interface ConnectionManager {
  servers: Address[];
  socket?: Socket;
  pendingBuffer: Buffer | null;
  connectTimeoutHandler: NodeJS.Timeout | null;
  connect(): void;
  onSocketData(data: Buffer): void;
  onSocketError(error: Error): void;
}

export interface ConnectionEvents {
  /** The socket closes next. */
  onSocketError(error: Error): void;
  onMalformedReply(): void;
  /** The connection has dropped, and the package would now have reconnected. */
  onDropped(): void;
}

// The package throws, from a socket handler, on any error code that is newer than it is. That would end the process.
Object.assign(zookeeper.Exception, {
  create: (code: number) => Object.assign(new Error(`error ${code}`), { code, getCode: () => code }),
});

/** A client for one connection to one host. */
export class PatchedConnection {
  readonly client: ZooKeeper.Client;
  private readonly manager: ConnectionManager;

  constructor(
    host: Address,
    sessionTimeoutMs: number,
    private readonly events: ConnectionEvents,
  ) {
    // A retry can apply a write twice.
    this.client = zookeeper.createClient('unused', { sessionTimeout: sessionTimeoutMs, retries: 0 });
    const manager = (this.client as unknown as { connectionManager: ConnectionManager }).connectionManager;
    this.manager = manager;

    // The package misparses host lists, such as one with an IPv6 address, so it got a dummy and now gets the real host.
    manager.servers = [host];

    // The package discards socket errors, and with them the cause of a lost connection.
    manager.onSocketError = (error) => events.onSocketError(error);

    // The package throws, from a socket handler, on bytes that it cannot parse. That would end the process.
    const receive = manager.onSocketData.bind(manager);
    manager.onSocketData = (data) => {
      try {
        receive(data.length > 0 ? data : this.takeUnread());
      } catch {
        events.onMalformedReply();
      }
    };
  }

  /** Connects once. The package would reconnect, then send queued writes late and misread a reply that was cut short. */
  connect(): void {
    this.manager.connect();
    this.manager.connect = () => this.events.onDropped();
  }

  /** The package writes each request by itself. Corked, a tick's requests (1024 slot reads) go out in a few writes. */
  corkForThisTick(): void {
    const { socket } = this.manager;
    if (socket === undefined || socket.writableCorked > 0) return;
    socket.cork();
    process.nextTick(() => socket.uncork());
  }

  /** The package's `close` waits for the server, so with a frozen one its socket and timer keep the process alive. */
  destroy(): void {
    clearTimeout(this.manager.connectTimeoutHandler ?? undefined);
    this.manager.socket?.destroy();
  }

  /** After each reply the package calls `onSocketData` with no data, and would copy all the unread replies each time. */
  private takeUnread(): Buffer {
    const unread = this.manager.pendingBuffer ?? Buffer.alloc(0);
    this.manager.pendingBuffer = null;
    return unread;
  }
}

/** Sets the version that the operation added last must match. Given 0 as an argument, the package sends "any version". */
export function setLastVersion(transaction: ZooKeeper.Transaction, version: number): void {
  const { ops } = transaction as unknown as { ops: { version?: number }[] };
  Object.assign(ops.at(-1) ?? {}, { version });
}
