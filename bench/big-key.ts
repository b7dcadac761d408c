/** One big collection among the moving keys, which a client writes all through the move. */
import type { Proxy, Server } from '../test/support/index.js';
import { isMoving } from './data.js';

export interface BigKey {
  readonly type: 'hash' | 'set' | 'zset';
  readonly members: number;
}

const WRITE_INTERVAL_MS = 2;
const LOAD_MEMBERS = 5000;
const NAME = Array.from({ length: 20 }, (_, index) => `big:${index}`).find(isMoving)!;
const COMMANDS = {
  hash: { add: 'HSET', count: 'HLEN', entry: (member: string) => [member, 1] },
  set: { add: 'SADD', count: 'SCARD', entry: (member: string) => [member] },
  zset: { add: 'ZADD', count: 'ZCARD', entry: (member: string) => [1, member] },
};

export async function loadBigKey(server: Server, { type, members }: BigKey): Promise<void> {
  const { add, entry } = COMMANDS[type];
  for (let first = 0; first < members; first += LOAD_MEMBERS) {
    const length = Math.min(LOAD_MEMBERS, members - first);
    await server.client().call(add, NAME, ...Array.from({ length }, (_, n) => entry(`member:${first + n}`)).flat());
  }
}

/** Adds a member every 2 ms during `work`, checks that all are there, and deletes the key. Gives the longest wait. */
export async function withBigKeyWriter(proxy: Proxy, big: BigKey, work: () => Promise<unknown>): Promise<number> {
  const [client, { add, count, entry }] = [proxy.connect(), COMMANDS[big.type]];
  const waits: Promise<number>[] = [];
  const timer = setInterval(() => {
    const since = performance.now();
    waits.push(client.call(add, NAME, ...entry(`new:${waits.length}`)).then(() => performance.now() - since));
  }, WRITE_INTERVAL_MS);
  await work().finally(() => clearInterval(timer));
  const longestMs = (await Promise.all(waits)).reduce((longest, wait) => Math.max(longest, wait), 0);
  const found = await client.call(count, NAME);
  if (found !== big.members + waits.length) throw new Error(`${NAME} has ${found} of ${big.members + waits.length}`);
  await client.del(NAME);
  return longestMs;
}
