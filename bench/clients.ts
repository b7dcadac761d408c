/** Measures what clients of a proxy wait while a move runs. */
import type { Proxy } from '../test/support/index.js';
import { type Data, keyOf, valueOf } from './data.js';

const CONNECTIONS = 16;
const INTERVAL_MS = 1;
const SET_SCRIPT = "return redis.call('SET', KEYS[1], ARGV[1])";

export interface Waits {
  readonly p99Ms: number;
  readonly longestMs: number;
}

/** GETs and SETs at a fixed rate whether or not earlier ones have returned, so that a stall is not under-counted. */
export async function withClients(
  proxy: Proxy,
  data: Data & { readonly scripts?: boolean },
  work: () => Promise<unknown>,
): Promise<Waits> {
  const clients = Array.from({ length: CONNECTIONS }, () => proxy.connect());
  await Promise.all(clients.map((client) => client.get(keyOf(0))));
  const requests: Promise<number>[] = [];
  const set = (client: (typeof clients)[number], key: string, value: string | Buffer): Promise<unknown> =>
    data.scripts ? client.eval(SET_SCRIPT, 1, key, value) : client.set(key, value);
  const timer = setInterval(() => {
    const turn = requests.length;
    const [client, index] = [clients[turn % CONNECTIONS]!, (turn * 104_729) % data.keys];
    const since = performance.now();
    const reply = turn % 3 === 0 ? set(client, keyOf(index), valueOf(index, data)) : client.get(keyOf(index));
    const wait = reply.then(() => performance.now() - since);
    // Should the work fail, it is that failure that matters.
    wait.catch(() => undefined);
    requests.push(wait);
  }, INTERVAL_MS);
  try {
    await work();
  } finally {
    clearInterval(timer);
  }
  const waits = (await Promise.all(requests)).sort((a, b) => a - b);
  return { p99Ms: waits[Math.floor(waits.length * 0.99)] ?? 0, longestMs: waits.at(-1) ?? 0 };
}

/** SETs over all the keys at a fixed rate during `work`. Each stores the value that the key has. */
export async function withWriter(
  proxy: Proxy,
  data: Data,
  perSecond: number,
  work: () => Promise<unknown>,
): Promise<void> {
  const [client, since] = [proxy.connect(), performance.now()];
  const batches: Promise<unknown>[] = [];
  let written = 0;
  const timer = setInterval(() => {
    const replies: Promise<unknown>[] = [];
    for (; written < ((performance.now() - since) * perSecond) / 1000; written++) {
      const index = (written * 104_729) % data.keys;
      replies.push(client.set(keyOf(index), valueOf(index, data)));
    }
    batches.push(Promise.all(replies).then(() => undefined));
  }, 5);
  await work().finally(() => clearInterval(timer));
  await Promise.all(batches);
}
