/** The master of a group that slots are copied to, for the length of one pass. */
import { isReplyError } from '../../clients/redis.js';
import type { Argument, RedisConnection, Reply } from '../../clients/redis.js';
import { roomOf } from '../../clients/room.js';
import type { Room } from '../../clients/room.js';
import { readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { permitDuplicateDeletion } from '../../deletion/duplicates.js';
import { permitDeletion } from '../../deletion/guard.js';
import type { DeletionPermit } from '../../deletion/guard.js';
import { failed } from '../../model/errors.js';
import { slotOfKey } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import { requireGroup } from '../../model/topology.js';
import { refuseFailovers } from '../../routing/failovers.js';
import { GroupReplicas } from '../../routing/replicas.js';
import type { WriteContext } from '../../routing/write-context.js';
import { startFlushCounter } from '../../transfer/feeds/flush-counter.js';
import { serverFlushed } from '../../transfer/feeds/server-feed.js';
import type { Destination, DirectRoute, KeyCommand, MemberType } from '../../transfer/redis/destination.js';
import { readTraits } from '../../transfer/redis/server-traits.js';
import type { ServerTraits } from '../../transfer/redis/server-traits.js';
import { hintWhenFull, mayEvict, MemoryGuard } from '../memory-guard.js';
import { confirmIsMaster } from './ends.js';
import type { Ends } from './ends.js';
import { isReturnTrip, switchedSlots, unswitchedSlots } from './journal.js';
import { issueReceipt } from './receipt.js';
import type { Receipt } from './receipt.js';

interface Parts {
  readonly info: ServerInfo;
  readonly traits: ServerTraits;
  readonly permit: DeletionPermit;
  readonly replicas: GroupReplicas;
  readonly receipt: Receipt;
  readonly wasFlushed: () => Promise<boolean>;
}

export class Target implements Destination {
  readonly name: string;
  readonly connection: RedisConnection;
  readonly slots: readonly number[];
  readonly mayEvict: boolean;
  readonly memory: MemoryGuard;
  readonly direct: DirectRoute;
  readonly replicas: GroupReplicas;
  readonly receipt: Receipt;
  /** While slots are locked, room is not asked for batch by batch: it was seen just before, and is again after. */
  skipMemoryCheck = false;
  private bytesAwaitingRoom = 0;

  private constructor(
    private readonly context: WriteContext,
    readonly ends: Ends,
    private readonly parts: Parts,
  ) {
    const { target, move } = ends;
    [this.name, this.connection, this.slots] = [`server ${target.address}`, target, move.slots];
    [this.replicas, this.receipt] = [parts.replicas, parts.receipt];
    this.mayEvict = mayEvict(context.pacing, parts.info);
    this.memory = new MemoryGuard(target, parts.info, context, isReturnTrip(context.writer.topology, move));
    this.direct = {
      call: (database, command) => this.write(database, command),
    };
  }

  static async open(context: WriteContext, ends: Ends, isOwnCopy?: (key: Buffer) => boolean): Promise<Target> {
    const { target } = ends;
    const move = { ...ends.move, slots: unswitchedSlots(context.writer.topology, ends.move) };
    const group = requireGroup(context.writer.topology, move.target);
    const info = readInfo(target);
    const opening = [
      info,
      readTraits(target),
      permitDeletion(context, { server: target, slots: move.slots, grounds: 'copies', isOwnCopy }),
      info.then((known) => GroupReplicas.open(context, target, group, known)),
      startFlushCounter(target),
      issueReceipt(context, target, move).catch(async (error: unknown) => rethrowIfFull(await info, error)),
    ] as const;
    await allEnded<unknown>(opening);
    const [known, traits, permit, replicas, wasFlushed, receipt] = await Promise.all(opening);
    return new Target(context, ends, { info: known, traits, permit, replicas, receipt, wasFlushed });
  }

  send(database: number, commands: readonly KeyCommand[], timeoutMs?: number): Promise<Reply[]> {
    return allEnded(commands.map((command) => this.write(database, command, timeoutMs)));
  }

  async deleteKeys(database: number, keys: readonly Buffer[]): Promise<void> {
    const { context, ends } = this;
    const slots = switchedSlots(context.writer.topology, { ...ends.move, slots: [...new Set(keys.map(slotOfKey))] });
    if (!slots.some((slot) => this.slots.includes(slot))) return this.parts.permit.deleteKeys(database, keys);
    // A client has deleted them on the source while the lock was broken, and the slots are locked again.
    const permit = await permitDuplicateDeletion(context, { server: ends.target, keeper: ends.source, slots });
    await permit.repeatDeletion(database, keys);
  }

  deleteMembers(database: number, key: Buffer, type: MemberType, members: readonly Buffer[]): Promise<void> {
    return this.parts.permit.deleteMembers(database, key, type, members);
  }

  get room(): Room {
    return roomOf(this.connection);
  }

  traitsFor(): ServerTraits {
    return this.parts.traits;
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

  /** A slot must never switch to a server that has lost keys, has stopped being its group's master, or is about to. */
  async confirmIntact(): Promise<void> {
    const { context, connection, ends } = this;
    await allEnded<unknown>([
      refuseFailovers(context.remotes, context.writer.topology, [ends.move.target]),
      confirmIsMaster(connection).then((info) => this.replicas.requireAttached(info)),
      this.explainLosses(),
    ]);
  }

  /** Throws if the server itself shows that it has lost keys. True if it has evicted some, and that is allowed. */
  async explainLosses(): Promise<boolean> {
    const { connection, parts } = this;
    const [wasFlushed, { evictedKeys }] = await Promise.all([
      parts.wasFlushed(),
      readInfo(connection, 'stats'),
      this.memory.confirmNoEviction(),
    ]);
    if (wasFlushed) throw serverFlushed(connection.address);
    return evictedKeys > parts.info.evictedKeys;
  }

  async markReceived(slots: readonly number[]): Promise<void> {
    const isThere = await this.receipt.markReceived(slots).catch((error) => rethrowIfFull(this.parts.info, error));
    // A cache can evict the receipt like any other key.
    if (!isThere && !(await this.explainLosses())) throw serverFlushed(this.connection.address);
  }

  private write(database: number, command: readonly Argument[], timeoutMs?: number): Promise<Reply> {
    return this.connection.callIn(database, command, timeoutMs).catch((error) => rethrowIfFull(this.parts.info, error));
  }
}

function rethrowIfFull(target: ServerInfo, error: unknown): never {
  if (!isReplyError(error, /\bOOM\b/)) throw error;
  throw failed('target-full', `server ${target.address} is full, and takes no more keys`, {
    hint: hintWhenFull(target),
  });
}
