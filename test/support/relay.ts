/** Network faults, injected from outside the product. */
import { once } from 'node:events';
import { connect, createServer, type Socket } from 'node:net';
import { onCleanup } from './cleanup.js';
import { HOST, portOf, reservePort } from './ports.js';

export interface Chunk {
  readonly from: 'client' | 'server';
  readonly data: Buffer;
  /** The data as Latin-1, for matching. */
  readonly text: string;
  /** Counts connections from 0. */
  readonly connection: number;
}

/**
 * - `pass` (or nothing): deliver the chunk. A Buffer is delivered in its place.
 * - `cut`: drop the chunk and close both sides.
 * - `pass-then-cut`: deliver the chunk and close both sides, so that a request is applied but its reply is lost.
 * - `hold`: deliver nothing more in this direction of this connection until `release`.
 */
export type Verdict = 'pass' | 'cut' | 'pass-then-cut' | 'hold' | Buffer | undefined | void;

/** While a promise is pending, the chunk and those behind it wait. */
export type Interceptor = (chunk: Chunk) => Verdict | Promise<Verdict>;

export interface Relay {
  /** Give this to the product in place of the server's address. */
  readonly address: string;
  /** Replaces the callback; with none, everything passes. */
  intercept(interceptor?: Interceptor): void;
  /** Delivers what is held. */
  release(): void;
  /** Closes the open connections; new ones are accepted. */
  cutAll(): void;
  /** Closes the open connections and refuses new ones, until `restart`. */
  stop(): Promise<void>;
  restart(): Promise<void>;
}

export async function startRelay(target: string, interceptor?: Interceptor): Promise<Relay> {
  const port = await reservePort();
  const sockets = new Set<Socket>();
  const held: (() => void)[] = [];
  let connections = 0;

  function forward(source: Socket, sink: Socket, from: Chunk['from'], connection: number): void {
    async function deliver(data: Buffer): Promise<void> {
      if (!sink.writable) return;
      const verdict = await interceptor?.({ from, data, text: data.toString('latin1'), connection });
      if (verdict === 'hold') await new Promise<void>((resolve) => held.push(resolve));
      if (verdict === 'cut') {
        source.destroy();
        sink.destroy();
      } else if (verdict === 'pass-then-cut') {
        // The source stays open until the other end has acted, so that whoever notices the cut finds the effect.
        sink.removeAllListeners('data').once('data', () => source.destroy());
        sink.write(data);
        source.removeAllListeners('data');
        setTimeout(() => source.destroy(), from === 'client' ? 1000 : 0).unref();
      } else sink.write(Buffer.isBuffer(verdict) ? verdict : data);
    }

    let queue = Promise.resolve();
    sockets.add(source.setNoDelay());
    source.on(
      'data',
      (data: Buffer) => (queue = queue.then(() => (source.listenerCount('data') ? deliver(data) : undefined))),
    );
    source.on('error', () => {});
    source.on('close', () => {
      sockets.delete(source);
      void queue.then(() => sink.end());
    });
  }

  const server = createServer((client) => {
    const upstream = connect(portOf(target), HOST);
    const connection = connections++;
    forward(client, upstream, 'client', connection);
    forward(upstream, client, 'server', connection);
  });

  const cutAll = (): void => sockets.forEach((socket) => socket.destroy());
  async function stop(): Promise<void> {
    cutAll();
    if (server.listening) await once(server.close(), 'close');
  }
  async function restart(): Promise<void> {
    await stop();
    await once(server.listen(port, HOST), 'listening');
  }

  onCleanup(stop);
  await restart();
  return {
    address: `${HOST}:${port}`,
    intercept: (next) => void (interceptor = next),
    release: () => held.splice(0).forEach((resume) => resume()),
    cutAll,
    stop,
    restart,
  };
}
