/** Where a copy puts its keys: one server, or a cluster of them. */
import type { Argument, Reply } from '../../clients/redis.js';
import type { Room } from '../../clients/room.js';
import type { PackedStrings } from './packed-strings.js';
import type { ServerTraits } from './server-traits.js';

/** A command that names one key, which `keyOf` finds. It may be a read. */
export type KeyCommand =
  | readonly [name: string, key: Buffer, ...rest: Argument[]]
  | readonly [name: 'XGROUP' | 'XINFO', subcommand: string, key: Buffer, ...rest: Argument[]];

/** Any other word before the key is text or a number. */
export function keyOf(command: KeyCommand): Buffer {
  return typeof command[1] === 'object' ? command[1] : (command.find((word) => typeof word === 'object') as Buffer);
}

export type MemberType = 'hash' | 'set' | 'zset';

export interface Destination {
  /** What errors call it. */
  readonly name: string;

  /**
   * Pipelines the commands, and gives their replies in order. Those that name the same key run in order. Several calls
   * may be under way at once. An error reply fails the call, with code `redis-error`.
   */
  send(database: number, commands: readonly KeyCommand[], timeoutMs?: number): Promise<Reply[]>;

  /** Deletes copies whose originals are gone or about to be copied again. A key may not exist. */
  deleteKeys(database: number, keys: readonly Buffer[]): Promise<void>;
  deleteMembers(database: number, key: Buffer, type: MemberType, members: readonly Buffer[]): Promise<void>;

  /** The clock and the limits of the server that takes this key. Asked only for keys that expire or are large. */
  traitsFor(key: Buffer): ServerTraits;

  /** Called before a batch is stored. Throws if there is no room for it. */
  admit?(bytes: number): Promise<void>;

  /** That of a single server, so that no command or reply is larger than it has room for. */
  readonly room?: Room;
  /** A faster way than `send` for a first copy of strings that never expire, where there is no `direct`. */
  readonly storeStrings?: (database: number, strings: PackedStrings) => Promise<void>;

  /** It is a cache that is allowed to drop keys, so one that it lacks is no error. */
  readonly mayEvict?: boolean;

  /** Present when the destination is a single stock server, which allows faster ways than `send`. */
  readonly direct?: DirectRoute;
}

export interface DirectRoute {
  /** Sends any command. It is pipelined behind earlier calls of `send`. */
  call(database: number, command: readonly Argument[]): Promise<Reply>;
}
