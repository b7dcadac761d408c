/** Writes a move's copies to one master, within its memory. */
import { headroomOf } from '../../clients/headroom.js';
import type { Headroom } from '../../clients/headroom.js';
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import type { Argument, Reply } from '../../clients/resp.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { failed } from '../../model/errors.js';
import { allEnded } from '../../model/stop.js';
import type { Destination, DirectConnection, KeyCommand } from '../../transfer/redis/destination.js';
import type { MemberType } from '../../transfer/redis/page-reader.js';
import type { ServerTraits } from '../../transfer/redis/server-traits.js';
import { hintWhenFull } from '../memory-guard.js';
import type { MemoryGuard } from '../memory-guard.js';

export abstract class MasterDestination implements Destination {
  readonly name: string;
  readonly direct: DirectConnection = { call: (database, command) => this.write(database, command) };
  /** While slots are locked, memory is not checked for each batch. It is checked before the lock and after it. */
  skipMemoryCheck = false;
  private bytesAwaitingRoom = 0;

  constructor(
    readonly connection: RedisConnection,
    readonly memory: MemoryGuard,
    private readonly server: { readonly info: ServerInfo; readonly traits: ServerTraits },
  ) {
    this.name = `server ${connection.address}`;
  }

  abstract deleteKeys(database: number, keys: readonly Buffer[]): Promise<void>;
  abstract deleteMembers(database: number, key: Buffer, type: MemberType, members: readonly Buffer[]): Promise<void>;

  send(database: number, commands: readonly KeyCommand[], timeoutMs?: number): Promise<Reply[]> {
    return allEnded(commands.map((command) => this.write(database, command, timeoutMs)));
  }

  get room(): Headroom {
    return headroomOf(this.connection);
  }

  traitsFor(): ServerTraits {
    return this.server.traits;
  }

  async admit(bytes: number): Promise<void> {
    if (this.skipMemoryCheck) return;
    // The batches that are still waiting for their answer will be stored first.
    this.bytesAwaitingRoom += bytes;
    await Promise.all([
      this.memory.admit(this.bytesAwaitingRoom).finally(() => (this.bytesAwaitingRoom -= bytes)),
      this.room.refresh(),
    ]);
  }

  private write(database: number, command: readonly Argument[], timeoutMs?: number): Promise<Reply> {
    return this.connection
      .callIn(database, command, timeoutMs)
      .catch((error) => rethrowIfFull(this.server.info, error));
  }
}

export function rethrowIfFull(target: ServerInfo, error: unknown): never {
  if (!isReplyError(error, /\bOOM\b/)) throw error;
  throw failed('target-full', `server ${target.address} is full, and takes no more keys`, {
    hint: hintWhenFull(target),
  });
}
