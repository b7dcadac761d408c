/** The benchmark's keys: the same for every contender. */
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { connect } from 'node:net';
import { slotOfKey } from '../src/model/slots.js';
import type { Server } from '../test/support/index.js';

export interface Data {
  readonly keys: number;
  readonly valueBytes: number;
  /** Of each ten keys, one expires, and four are a hash, a list, a set and a sorted set of ten members. */
  readonly isMixed?: boolean;
}

/** Slots 0 to 511 move. */
export const MOVING_SLOTS = 512;
const CHUNK_BYTES = 1 << 20;
/** Fixed noise, so that values do not compress. */
const NOISE = createHash('shake256', { outputLength: 1 << 20 })
  .update('codis-admin')
  .digest('base64');

export const keyOf = (index: number): string => `key:${index}`;

export function valueOf(index: number, { valueBytes }: Data): string {
  const start = (index * 7919) % (NOISE.length - valueBytes);
  return NOISE.slice(start, start + valueBytes);
}

export const isMoving = (key: string): boolean => slotOfKey(Buffer.from(key)) < MOVING_SLOTS;

export function countMoving(data: Data): number {
  let count = 0;
  for (let index = 0; index < data.keys; index++) if (isMoving(keyOf(index))) count++;
  return count;
}

const MEMBERS = 10;
const DAY_SECONDS = '86400';

/** The command that makes the key. */
function commandOf(index: number, data: Data): string[] {
  const [key, value, size] = [keyOf(index), valueOf(index, data), data.valueBytes / MEMBERS];
  const members = (): string[] => Array.from({ length: MEMBERS }, (_, n) => value.slice(n * size, (n + 1) * size));
  const numbered = (): string[] => members().flatMap((member, n) => [`${n}`, member]);
  const others = [
    () => ['HMSET', key, ...numbered()],
    () => ['RPUSH', key, ...members()],
    () => ['SADD', key, ...members()],
    () => ['ZADD', key, ...numbered()],
    () => ['SETEX', key, DAY_SECONDS, value],
  ];
  return (data.isMixed ? others[index % 10]?.() : undefined) ?? ['SET', key, value];
}

export const isString = (index: number, data: Data): boolean => commandOf(index, data)[0]!.startsWith('SET');

/** Over a bare socket, since a client library would take longer than the moves. */
export async function load(
  server: Server,
  data: Data,
  isOwn: (key: string, index: number) => boolean = () => true,
): Promise<void> {
  const socket = connect(server.port, '127.0.0.1').resume();
  let chunk = '';
  for (let index = 0; index < data.keys; index++) {
    if (!isOwn(keyOf(index), index)) continue;
    const words = commandOf(index, data);
    chunk += `*${words.length}\r\n`;
    for (const word of words) chunk += `$${word.length}\r\n${word}\r\n`;
    if (chunk.length < CHUNK_BYTES) continue;
    if (!socket.write(chunk)) await once(socket, 'drain');
    chunk = '';
  }
  socket.write(`${chunk}QUIT\r\n`);
  await once(socket, 'close');
}

/** Throws unless the target has `moved` keys and the source the rest, and a sample of the strings has its values. */
export async function verify(source: Server, target: Server, data: Data, moved: number): Promise<void> {
  const counts = [await source.client().dbsize(), await target.client().dbsize()];
  if (counts[0] !== data.keys - moved || counts[1] !== moved) {
    throw new Error(`expected ${data.keys - moved} and ${moved} keys, found ${counts.join(' and ')}`);
  }
  for (let index = 0; index < data.keys; index += Math.ceil(data.keys / 200) + 1) {
    if (!isString(index, data)) continue;
    // A Redis Cluster node refuses a key that it does not own.
    const values = await Promise.all(
      [source, target].map((server) =>
        server
          .client()
          .get(keyOf(index))
          .catch(() => null),
      ),
    );
    if (!values.includes(valueOf(index, data))) throw new Error(`${keyOf(index)} lost its value`);
  }
}
