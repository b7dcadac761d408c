/** One big value among the moving keys, which a client writes all through the move. */
import type { Redis } from 'ioredis';
import type { Proxy, Server } from '../test/support/index.js';
import { isMoving, valueOf } from './data.js';

export interface BigKey {
  readonly type: keyof typeof TYPES;
  /** Of a string, its pieces of `memberBytes`. */
  readonly members: number;
  readonly memberBytes?: number;
  /** Nothing writes it. */
  readonly isIdle?: boolean;
}

type Line = [string, ...(string | number)[]];

interface Type {
  /** Adds these members. */
  load(members: string[]): Line[];
  /** The writes of one turn, and by how much they make the value longer. */
  write(turn: number, length: number): Line[];
  readonly growth: number;
  readonly count: string;
}

const WRITE_INTERVAL_MS = 2;
const LOAD_MEMBERS = 5000;
const NAME = Array.from({ length: 20 }, (_, index) => `big:${index}`).find(isMoving)!;
const LOAD_BYTES = 1 << 20;

const TYPES = {
  hash: {
    load: (members) => [['HMSET', ...members.flatMap((member) => [member.slice(0, 20), member])]],
    write: (turn) => [['HSET', `new:${turn}`, 1]],
    growth: 1,
    count: 'HLEN',
  },
  set: {
    load: (members) => [['SADD', ...members]],
    write: (turn) => [['SADD', `new:${turn}`]],
    growth: 1,
    count: 'SCARD',
  },
  zset: {
    load: (members) => [['ZADD', ...members.flatMap((member) => [1, member])]],
    write: (turn) => [['ZADD', 1, `new:${turn}`]],
    growth: 1,
    count: 'ZCARD',
  },
  list: {
    load: (members) => [['RPUSH', ...members]],
    write: (turn) => [['LPUSH', `new:${turn}`], ['RPOP']],
    growth: 0,
    count: 'LLEN',
  },
  string: {
    load: (members) => [['APPEND', members.join('')]],
    write: (turn, length) => [['SETBIT', (turn * 15_485_863) % (8 * length), turn % 2]],
    growth: 0,
    count: 'STRLEN',
  },
  stream: {
    load: (members) => members.map((member): Line => ['XADD', '*', 'field', member]),
    write: (turn) => [['XADD', '*', 'field', `new:${turn}`]],
    growth: 1,
    count: 'XLEN',
  },
} satisfies Record<string, Type>;

function run(client: Redis, lines: Line[]): Promise<unknown> {
  return Promise.all(lines.map(([name, ...words]) => client.call(name, NAME, ...words)));
}

export async function loadBigKey(server: Server, { type, members, memberBytes = 0 }: BigKey): Promise<void> {
  const atOnce = Math.min(LOAD_MEMBERS, Math.ceil(LOAD_BYTES / memberBytes));
  const filling = valueOf(0, { keys: 1, valueBytes: memberBytes });
  for (let first = 0; first < members; first += atOnce) {
    const length = Math.min(atOnce, members - first);
    const some = Array.from({ length }, (_, n) => `member:${first + n}:`.padEnd(memberBytes, filling));
    await run(server.client(), (TYPES[type] as Type).load(some));
  }
}

/** Writes every 2 ms during `work`, checks the value's length, and deletes the key. Gives the longest wait. */
export async function withBigKeyWriter(proxy: Proxy, big: BigKey, work: () => Promise<unknown>): Promise<number> {
  const client = proxy.connect();
  const { write, growth, count }: Type = TYPES[big.type];
  const length = Number(await client.call(count, NAME));
  const waits: Promise<number>[] = [];
  const timer = setInterval(() => {
    const since = performance.now();
    if (!big.isIdle) waits.push(run(client, write(waits.length, length)).then(() => performance.now() - since));
  }, WRITE_INTERVAL_MS);
  await work().finally(() => clearInterval(timer));
  const longestMs = (await Promise.all(waits)).reduce((longest, wait) => Math.max(longest, wait), 0);
  const [found, expected] = [await client.call(count, NAME), length + growth * waits.length];
  if (found !== expected) throw new Error(`${NAME} has ${found} of ${expected}`);
  await client.del(NAME);
  return longestMs;
}
