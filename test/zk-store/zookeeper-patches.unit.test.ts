/** Fails if the private parts of node-zookeeper-client that the patches rely on change. It needs no ZooKeeper. */
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { type AddressInfo, createServer, type Socket } from 'node:net';
import { setTimeout } from 'node:timers/promises';
import zookeeper from 'node-zookeeper-client';
import { expect, onTestFinished, test, vi } from 'vitest';
import { PatchedConnection, setLastVersion } from '../../src/zk-store/zookeeper-patches.js';

const require = createRequire(import.meta.url);

const REVIEWED_SOURCES = {
  'lib/ConnectionManager.js': '51fbfd9f71e6ccfe',
  'lib/Exception.js': '53ac8f6db9a5dd3d',
  'lib/Transaction.js': '13e56e3958c8313d',
};

function frame(...integers: number[]): Buffer {
  const bytes = Buffer.alloc(4 * (integers.length + 1));
  [4 * integers.length, ...integers].forEach((value, index) => bytes.writeInt32BE(value, 4 * index));
  return bytes;
}

/** The protocol version, the timeout, a session id of 8 bytes, and a password of 16. */
const HANDSHAKE = frame(0, 10_000, 0, 1, 16, 0, 0, 0, 0);

/** Connects a client to a listener that answers only the handshake. */
async function connect() {
  const sockets: Socket[] = [];
  const server = createServer((socket) => {
    sockets.push(socket);
    socket.on('error', () => {}).once('data', () => socket.write(HANDSHAKE));
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const events = { onSocketError: vi.fn(), onMalformedReply: vi.fn(), onDropped: vi.fn() };
  const host = { host: '127.0.0.1', port: (server.address() as AddressInfo).port };
  const connection = new PatchedConnection(host, 10_000, events);
  onTestFinished(() => {
    connection.destroy();
    server.close();
  });
  connection.connect();
  await once(connection.client, 'connected');
  return { connection, events, sockets, peer: sockets[0] as Socket };
}

test.for(Object.entries(REVIEWED_SOURCES))('%s is the source that the patches were written for', ([file, digest]) => {
  const source = readFileSync(require.resolve(`node-zookeeper-client/${file}`));
  const advice = 'check each patch in src/zk-store/zookeeper-patches.ts against the new source, then update the digest';
  expect(createHash('sha256').update(source).digest('hex').slice(0, 16), advice).toBe(digest);
});

test('a transaction can require version 0', () => {
  const transaction = zookeeper.createClient('unused').transaction().check('/a', 0).remove('/b', 0);
  setLastVersion(transaction, 0);
  expect((transaction as any).ops).toMatchObject([{ version: -1 }, { version: 0 }]);
});

test('error codes that the package does not know reach their callbacks, from replies that came together', async () => {
  const { connection, events, peer } = await connect();
  const codes: number[] = [];
  let requestBytes = 0;
  for (const path of ['/a', '/b']) connection.client.getData(path, (error: any) => codes.push(error.code));
  peer.on('data', (chunk: Buffer) => (requestBytes += chunk.length));
  // Each has a length, an id, a type, a path with its length, and a flag.
  await expect.poll(() => requestBytes).toBe(2 * (4 + 4 + 4 + 6 + 1));

  // The request's id, a transaction id of 8 bytes, and the error code.
  peer.write(Buffer.concat([frame(0, 0, 0, -125), frame(1, 0, 0, -124)]));
  await expect.poll(() => codes).toEqual([-125, -124]);
  expect(events.onMalformedReply).not.toHaveBeenCalled();
});

test('a reply that cannot be parsed is reported, and not thrown', async () => {
  const { events, peer } = await connect();
  peer.write(frame(0));
  await expect.poll(() => events.onMalformedReply.mock.calls).toHaveLength(1);
});

test('a connection that is reset reports its cause, and is not opened again', async () => {
  const { events, sockets, peer } = await connect();
  peer.resetAndDestroy();
  await expect.poll(() => events.onDropped.mock.calls).toHaveLength(1);
  expect(events.onSocketError).toHaveBeenCalledWith(expect.objectContaining({ code: 'ECONNRESET' }));
  await setTimeout(50);
  expect(sockets).toHaveLength(1);
});

test('destroying a connection closes its socket without waiting for the server', async () => {
  const { connection, peer } = await connect();
  connection.destroy();
  await expect.poll(() => peer.destroyed).toBe(true);
});
