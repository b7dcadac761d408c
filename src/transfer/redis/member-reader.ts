/** Reads hashes, sets and sorted sets a few members at a time, on a server of any version. */
import { asList, asNumber, isReplyError } from '../../clients/redis.js';
import type { Reply } from '../../clients/redis.js';
import type { MemberType } from './destination.js';
import { PageReader } from './page-reader.js';
import type { Call } from './page-reader.js';
import { PageSize } from './page-size.js';

export type { Call };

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
  hash: { length: 'HLEN', scan: 'HSCAN', lookUp: 'HGET' },
  set: { length: 'SCARD', scan: 'SSCAN', lookUp: 'SISMEMBER' },
  zset: { length: 'ZCARD', scan: 'ZSCAN', lookUp: 'ZSCORE' },
} as const;

export const SCAN_START = '0';
const NO_VALUE = Buffer.alloc(0);

export function isMemberType(type: string): type is MemberType {
  return Object.hasOwn(COMMANDS, type);
}

export class MemberReader extends PageReader {
  private hasFieldTtls = true;

  async length({ key, type }: Collection): Promise<number> {
    return asNumber(await this.call([COMMANDS[type].length, key]));
  }

  /** The cursor is `SCAN_START` again after the last page. A member can come twice. */
  async scan({ key, type }: Collection, from: string, size: PageSize): Promise<{ cursor: string; members: Member[] }> {
    const { cursor, elements } = await this.read({ command: COMMANDS[type].scan, key, from }, size);
    const words = elements as Buffer[];
    const members: Member[] = [];
    for (let at = 0; at < words.length; at += type === 'set' ? 1 : 2) {
      members.push({ name: words[at] as Buffer, value: type === 'set' ? NO_VALUE : words[at + 1] });
    }
    return { cursor, members };
  }

  /** The named members in order, a page at a time. */
  async *pagesOf({ key, type }: Collection, names: readonly Buffer[], size = new PageSize()): AsyncGenerator<Member[]> {
    const valueOf = (reply: Reply): Buffer | undefined => {
      if (type === 'set') return asNumber(reply) === 1 ? NO_VALUE : undefined;
      return Buffer.isBuffer(reply) ? reply : undefined;
    };
    for (let left = names; left.length > 0;) {
      const replies = await this.lookUp(COMMANDS[type].lookUp, key, left, size);
      yield replies.map((reply, at) => ({ name: left[at] as Buffer, value: valueOf(reply) }));
      left = left.slice(replies.length);
    }
  }

  /** For each member, -1 if it never expires and -2 if it is gone. Only fields expire, from Redis 7.4 and Valkey 9. */
  async expiries(
    { key, type }: Collection,
    members: readonly Member[],
    command: 'HPTTL' | 'HPEXPIRETIME',
  ): Promise<number[]> {
    let replies: Reply[] = [];
    try {
      if (type === 'hash' && members.length > 0 && this.hasFieldTtls) {
        replies = asList(await this.call([command, key, 'FIELDS', members.length, ...members.map(({ name }) => name)]));
      }
    } catch (error) {
      if (!isReplyError(error, /unknown command/i)) throw error;
      this.hasFieldTtls = false;
    }
    return members.map((_, index) => asNumber(replies[index] ?? -1));
  }
}
