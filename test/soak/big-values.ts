/** A client that keeps adding to big values of each type, and removing from them, and remembers what it was told. */
import { setTimeout as sleep } from 'node:timers/promises';
import type { Redis } from 'ioredis';
import { onCleanup, type RedisEndpoint } from '../support/index.js';

interface BigKind {
  add(client: Redis, key: string, members: number[]): Promise<unknown>;
  /** Gives the member that went. */
  remove?(client: Redis, key: string, member: number): Promise<number>;
  read(client: Redis, key: string): Promise<(string | number)[]>;
}

/** Wide enough that a string of them is big. */
const CELL_BYTES = 400;
const cell = (member: number) => `${member}`.padEnd(CELL_BYTES);

const KINDS: Record<string, BigKind> = {
  hash: {
    add: (client, key, members) =>
      client.hmset(
        key,
        members.flatMap((member) => [member, 'v']),
      ),
    remove: (client, key, member) => client.hdel(key, `${member}`).then(() => member),
    read: (client, key) => client.hkeys(key),
  },
  set: {
    add: (client, key, members) => client.sadd(key, members),
    remove: (client, key, member) => client.srem(key, member).then(() => member),
    read: (client, key) => client.smembers(key),
  },
  zset: {
    add: (client, key, members) => client.zadd(key, ...members.flatMap((member) => [member, member])),
    remove: (client, key, member) => client.zremrangebyscore(key, member, member).then(() => member),
    read: (client, key) => client.zrange(key, 0, -1),
  },
  list: {
    add: (client, key, members) => client.rpush(key, ...members),
    remove: (client, key) => client.lpop(key).then(Number),
    read: (client, key) => client.lrange(key, 0, -1),
  },
  string: {
    add: (client, key, members) => client.setrange(key, members[0] * CELL_BYTES, members.map(cell).join('')),
    read: async (client, key) => (await client.get(key))?.match(/\d+/g) ?? [],
  },
  stream: {
    add: (client, key, members) => Promise.all(members.map((member) => client.xadd(key, '*', 'm', member))),
    read: async (client, key) => (await client.xrange(key, '-', '+')).map(([, [, member]]) => member),
  },
};

const FIRST_MEMBERS = 6000;

export class BigValues {
  private readonly values: { key: string; kind: BigKind; present: Set<number>; absent: Set<number>; doubts: number }[];
  private writing: Promise<void> | undefined;
  private isStopped = false;

  /** All the keys have this hash tag. */
  constructor(
    private readonly proxy: RedisEndpoint,
    tag: string,
    hasStreams: boolean,
  ) {
    this.values = Object.entries(KINDS)
      .filter(([name]) => hasStreams || name !== 'stream')
      .map(([name, kind]) => ({ key: `{${tag}}:big:${name}`, kind, present: new Set(), absent: new Set(), doubts: 0 }));
    onCleanup(() => (this.isStopped = true));
  }

  async start(): Promise<void> {
    const members = [...Array(FIRST_MEMBERS).keys()];
    for (const value of this.values) {
      await value.kind.add(this.proxy.client(), value.key, members);
      value.present = new Set(members);
    }
    this.writing = this.write();
  }

  async pause(): Promise<void> {
    this.isStopped = true;
    await this.writing;
  }

  /** Gives what contradicts an acknowledged write. */
  async stop(): Promise<string[]> {
    await this.pause();
    const wrong: string[] = [];
    for (const { key, kind, present, absent, doubts } of this.values) {
      const members = (await kind.read(this.proxy.connect(), key)).map(Number);
      const found = new Set(members);
      const lost = [...present].filter((member) => !found.has(member));
      const back = [...absent].filter((member) => found.has(member));
      // A removal that failed may have been applied.
      if (lost.length > doubts) wrong.push(`${key} has lost ${lost.slice(0, 5)}`);
      if (back.length > 0) wrong.push(`${key} has ${back.slice(0, 5)} back`);
      if (found.size < members.length) wrong.push(`${key} has a member twice`);
    }
    return wrong;
  }

  private async write(): Promise<void> {
    let client = this.proxy.connect();
    for (let turn = 0; !this.isStopped; turn++, await sleep(10)) {
      for (const value of this.values) {
        if (client.status === 'end') client = this.proxy.connect();
        const added = FIRST_MEMBERS + turn;
        await value.kind.add(client, value.key, [added]).then(
          () => value.present.add(added),
          () => {},
        );
        await value.kind.remove?.(client, value.key, turn).then(
          (member) => (value.present.delete(member), value.absent.add(member)),
          () => value.doubts++,
        );
      }
    }
  }
}
