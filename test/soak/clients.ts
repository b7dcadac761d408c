/** Clients of every data type that remember what they were told. Each key counts: 0 is absent, and a write adds 1. */
import { setTimeout as sleep } from 'node:timers/promises';
import type { Redis } from 'ioredis';
import { slotOfKey } from '../../src/model/slots.js';
import { allEnded } from '../../src/model/stop.js';
import { onCleanup, type RedisEndpoint, seededRandom, waitFor } from '../support/index.js';

type Command = (string | number)[];

interface Kind {
  /** Commands that take the count from `n` to `n + 1`. */
  add(key: string, n: number): Command[];
  read(key: string): Command;
  /** The last reply of `add` is the new count. */
  readonly replies?: boolean;
}

const get = (key: string): Command => ['GET', key];
const untagged = (key: string) => key.replace(/[{}]/g, '');
const score = (key: string): Command => ['ZSCORE', key, 'm'];

const KINDS = {
  string: { add: (key) => [['INCR', key]], read: get, replies: true },
  hash: { add: (key) => [['HINCRBY', key, 'f', 1]], read: (key) => ['HGET', key, 'f'], replies: true },
  list: { add: (key) => [['RPUSH', key, 'x']], read: (key) => ['LLEN', key], replies: true },
  set: { add: (key, n) => [['SADD', key, n]], read: (key) => ['SCARD', key] },
  zset: { add: (key) => [['ZINCRBY', key, 1, 'm']], read: score, replies: true },
  stream: { add: (key) => [['XADD', key, '*', 'f', 'v']], read: (key) => ['XLEN', key] },
  // Its first key does not exist, so a proxy that looks only at that one sends it to the wrong server.
  script: {
    add: (key) => [['EVAL', "return redis.call('INCR', KEYS[2])", 2, `${key}:absent`, key]],
    read: get,
    replies: true,
  },
  // Its first key is of another slot, so it lives on whichever group has that one.
  untagged: {
    add: (key) => [['EVAL', "return redis.call('INCR', KEYS[2])", 2, untagged(key), key]],
    read: (key) => ['EVAL', "return redis.call('GET', KEYS[2])", 2, untagged(key), key],
    replies: true,
  },
  union: {
    add: (key) => [
      ['ZADD', `${key}:one`, 1, 'm'],
      ['ZUNIONSTORE', key, 2, `${key}:one`, key],
    ],
    read: score,
  },
} satisfies Record<string, Kind>;

export type KindName = keyof typeof KINDS;

const ODD_DEADLINES = ['9223372036854775807', '9223372036854775000', '9007199254740993', '4102444800001'];
const DATABASES = [0, 3];
const CLIENTS = 4;

export interface Counter {
  readonly key: string;
  readonly db: number;
  readonly kind: Kind;
  readonly deadline: string | undefined;
  /** One count, unless a write failed and may or may not have been applied. */
  possible: number[];
  /** Its deadline was acknowledged. */
  expires: boolean;
}

const call = (client: Redis, [name, ...args]: Command) => client.call(`${name}`, ...args);

export function readCounts(server: RedisEndpoint, counters: readonly Counter[]): Promise<number[]> {
  return Promise.all(counters.map(({ key, db, kind }) => call(server.client(db), kind.read(key)).then(Number)));
}

export class Clients {
  readonly counters: Counter[] = [];
  /** Replies that contradict an earlier one. */
  readonly wrong: string[] = [];
  /** SLOTSMGRT loses a key whose expiry is set near 2^63 just before it travels: guarantees.md names this case. */
  setsDeadlinesOnlyWhilePaused = false;
  replies = 0;
  errors = 0;
  private running: Promise<unknown> | undefined;
  private pausing = false;
  private readonly random: (below: number) => number;

  constructor(
    private readonly proxies: readonly RedisEndpoint[],
    options: { slots: readonly number[]; kinds: readonly KindName[]; keys: number; seed: number },
  ) {
    const { slots, kinds, keys, seed } = options;
    this.random = seededRandom(seed);
    for (let n = 0; this.counters.length < keys; n++) {
      if (!slots.includes(slotOfKey(Buffer.from(`${n}`)))) continue;
      const name = kinds[this.random(kinds.length)];
      const deadline = ODD_DEADLINES[this.random(8 * ODD_DEADLINES.length)];
      const db = DATABASES[this.random(DATABASES.length)];
      this.counters.push({ key: `{${n}}:${name}`, db, kind: KINDS[name], deadline, possible: [0], expires: false });
    }
    onCleanup(() => (this.pausing = true));
  }

  /** While paused: writes each key that is absent, so that there is always something to move. */
  async refill(): Promise<void> {
    const absent = this.counters.filter(({ possible }) => possible.join() === '0');
    const added = await Promise.allSettled(absent.map((each) => this.add(each, this.proxies[0].client(each.db))));
    this.errors += added.filter(({ status }) => status === 'rejected').length;
  }

  start(): void {
    if (this.running !== undefined) return;
    this.pausing = false;
    this.running = Promise.all(Array.from({ length: CLIENTS }, (_, id) => this.runClient(id)));
  }

  /** Resolves once no request is in flight. */
  async pause(): Promise<void> {
    this.pausing = true;
    await this.running;
    this.running = undefined;
  }

  /** While paused: reads every key, and each deadline, through each proxy. */
  async verify(): Promise<void> {
    // A proxy fails its first requests on a connection that a failover has closed.
    await waitFor(() => this.readAll().then(() => true));
  }

  private async readAll(): Promise<void> {
    for (const proxy of this.proxies) {
      await allEnded(
        this.counters.map(async (counter) => {
          await this.read(counter, proxy.client(counter.db));
          if (counter.expires && Number(await proxy.client(counter.db).pttl(counter.key)) < 0) {
            this.wrong.push(`${counter.key} has lost its deadline of ${counter.deadline}`);
          }
        }),
      );
    }
  }

  /** After a fault that destroyed data by itself: takes what is served as the truth. */
  async accept(): Promise<void> {
    for (const [index, count] of (await readCounts(this.proxies[0], this.counters)).entries()) {
      Object.assign(this.counters[index], { possible: [count], expires: false });
    }
  }

  private async runClient(id: number): Promise<void> {
    const own = this.counters.filter((_, index) => index % CLIENTS === id);
    const connections = new Map<string, Redis>();
    while (!this.pausing) {
      const [counter, via, choice] = [own[this.random(own.length)], this.random(this.proxies.length), this.random(10)];
      const name = `${via}/${counter.db}`;
      if ((connections.get(name)?.status ?? 'end') === 'end')
        connections.set(name, this.proxies[via].connect(counter.db));
      const client = connections.get(name)!;
      try {
        if (choice < 2 || counter.possible.length > 1) await this.read(counter, client);
        else if (choice < 3) await this.remove(counter, client);
        else if (choice < 4) await client.set(`${counter.key}:brief`, 'v', 'PX', 1 + this.random(30));
        else await this.add(counter, client);
      } catch {
        this.errors++;
        await sleep(20);
      }
      await sleep(5);
    }
    for (const connection of connections.values()) connection.disconnect();
  }

  private async read(counter: Counter, client: Redis): Promise<void> {
    this.hear(counter, 'a read', Number(await call(client, counter.kind.read(counter.key))), counter.possible);
  }

  private async add(counter: Counter, client: Redis): Promise<void> {
    const [n] = counter.possible;
    counter.possible = [n, n + 1];
    let reply: unknown;
    for (const command of counter.kind.add(counter.key, n)) reply = await call(client, command);
    // A store drops the deadline.
    counter.expires = false;
    this.hear(counter, 'a write', counter.kind.replies ? Number(reply) : n + 1, [n + 1]);
    if (this.setsDeadlinesOnlyWhilePaused && this.running !== undefined) return;
    if (counter.deadline !== undefined) counter.expires = (await client.pexpireat(counter.key, counter.deadline)) === 1;
  }

  private async remove(counter: Counter, client: Redis): Promise<void> {
    const [n] = counter.possible;
    Object.assign(counter, { possible: [n, 0], expires: false });
    const deleted = await client.del(counter.key, `${counter.key}:absent`);
    if (deleted !== Math.min(n, 1)) this.wrong.push(`DEL of ${counter.key}, at ${n}, gave ${deleted}`);
    this.hear(counter, 'DEL', 0, [0]);
  }

  private hear(counter: Counter, what: string, count: number, expected: readonly number[]): void {
    if (!expected.includes(count)) {
      this.wrong.push(
        `${what} of ${counter.key} in database ${counter.db} gave ${count}, not ${expected.join(' or ')}`,
      );
    }
    counter.possible = [count];
    counter.expires &&= count > 0;
    this.replies++;
  }
}
