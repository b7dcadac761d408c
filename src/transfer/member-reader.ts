/** Reads hashes, sets and sorted sets a few members at a time, on a server of any version. */
import { sum } from '../model/quantities.js';
import { asList, asNumber, asText, isReplyError } from '../remote/redis.js';
import type { Argument, Reply } from '../remote/redis.js';
import type { MemberType } from './destination.js';
import type { PageSize } from './page-size.js';

/** Sends a command to one database. Calls made without waiting are pipelined, in order. */
export type Call = (command: readonly Argument[]) => Promise<Reply>;

export interface Collection {
  readonly key: Buffer;
  readonly type: MemberType;
}

export interface Member {
  readonly name: Buffer;
  /** A field's value, a score as the server prints it, or empty in a set. Undefined if there is no such member. */
  readonly value: Buffer | undefined;
}

export const COMMANDS = {
  hash: { length: 'HLEN', scan: 'HSCAN', lookUpMany: 'HMGET', lookUpOne: 'HGET' },
  set: { length: 'SCARD', scan: 'SSCAN', lookUpMany: 'SMISMEMBER', lookUpOne: 'SISMEMBER' },
  zset: { length: 'ZCARD', scan: 'ZSCAN', lookUpMany: 'ZMSCORE', lookUpOne: 'ZSCORE' },
} as const;

export const SCAN_START = '0';
const NO_VALUE = Buffer.alloc(0);

export function isMemberType(type: string): type is MemberType {
  return Object.hasOwn(COMMANDS, type);
}

export class MemberReader {
  private readonly unknownCommands = new Set<string>();

  constructor(readonly call: Call) {}

  async length({ key, type }: Collection): Promise<number> {
    return asNumber(await this.call([COMMANDS[type].length, key]));
  }

  /** The cursor is `SCAN_START` again after the last page. A member can come twice. */
  async scan({ key, type }: Collection, from: string, size: PageSize): Promise<{ cursor: string; members: Member[] }> {
    const [cursor, page] = asList(await this.call([COMMANDS[type].scan, key, from, 'COUNT', size.count]));
    const words = asList(page) as Buffer[];
    const members: Member[] = [];
    for (let at = 0; at < words.length; at += type === 'set' ? 1 : 2) {
      members.push({ name: words[at] as Buffer, value: type === 'set' ? NO_VALUE : words[at + 1] });
    }
    size.adjust(members.length, bytesOf(members));
    return { cursor: asText(cursor), members };
  }

  async lookUp({ key, type }: Collection, names: readonly Buffer[]): Promise<Member[]> {
    if (names.length === 0) return [];
    const { lookUpMany, lookUpOne } = COMMANDS[type];
    const replies =
      (await this.callIfKnown(lookUpMany, [key, ...names])) ??
      (await Promise.all(names.map((name) => this.call([lookUpOne, key, name]))));
    return names.map((name, index) => {
      const reply = replies[index];
      if (type === 'set') return { name, value: asNumber(reply) === 1 ? NO_VALUE : undefined };
      return { name, value: Buffer.isBuffer(reply) ? reply : undefined };
    });
  }

  /** For each member, -1 if it never expires and -2 if it is gone. Only fields expire, from Redis 7.4 and Valkey 9. */
  async expiries(
    { key, type }: Collection,
    members: readonly Member[],
    command: 'HPTTL' | 'HPEXPIRETIME',
  ): Promise<number[]> {
    const mayExpire = type === 'hash' && members.length > 0 && !this.unknownCommands.has(command);
    const replies = mayExpire
      ? await this.callIfKnown(command, [key, 'FIELDS', members.length, ...members.map(({ name }) => name)])
      : undefined;
    return members.map((_, index) => asNumber(replies?.[index] ?? -1));
  }

  private async callIfKnown(name: string, args: readonly Argument[]): Promise<Reply[] | undefined> {
    if (this.unknownCommands.has(name)) return undefined;
    try {
      return asList(await this.call([name, ...args]));
    } catch (error) {
      if (!isReplyError(error, /unknown command/i)) throw error;
      this.unknownCommands.add(name);
      return undefined;
    }
  }
}

export function bytesOf(members: readonly Member[]): number {
  return sum(members.map(({ name, value }) => name.length + (value?.length ?? 0)));
}
