/** The masters of a move's target groups, as the sink of its transfer. */
import { readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { permitDeletion, permitDuplicateDeletion } from '../../deletion/guard.js';
import type { DeletionPermit } from '../../deletion/guard.js';
import { hasCode } from '../../model/errors.js';
import { SLOT_COUNT, slotOfKey } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import { requireGroup } from '../../model/topology.js';
import { refuseFailovers } from '../../routing/failovers.js';
import { GroupReplicas } from '../../routing/replicas.js';
import type { WriteContext } from '../../routing/write-context.js';
import { startFlushCounter } from '../../transfer/feeds/command-stats.js';
import { ServerFeed, serverFlushed } from '../../transfer/feeds/server-feed.js';
import type {
  CopyResult,
  Difference,
  Feed,
  KeyWrite,
  Page,
  Pass,
  ScannedPage,
  Sink,
} from '../../transfer/interfaces.js';
import { Copier, mergeResults } from '../../transfer/redis/copier.js';
import type { MemberType } from '../../transfer/redis/page-reader.js';
import { ServerKeyspace } from '../../transfer/redis/server-keyspace.js';
import type { ServerSource } from '../../transfer/redis/server-source.js';
import { readTraits } from '../../transfer/redis/server-traits.js';
import type { ServerTraits } from '../../transfer/redis/server-traits.js';
import { confirmIsMaster } from '../connections.js';
import type { MoveConnections } from '../connections.js';
import { mayEvict, MemoryGuard } from '../memory-guard.js';
import type { StrayCopies } from './cross-slot.js';
import { MasterDestination, rethrowIfFull } from './destination.js';
import { isReturnTrip, switchedSlots, unswitchedSlots } from './journal.js';
import { issueReceipt } from './receipt.js';
import type { Receipt } from './receipt.js';
import type { MoveThreads } from './threads.js';
import type { WaveCache } from './wave-cache.js';

interface SinkTarget {
  readonly target: TargetMaster;
  readonly keyspace: ServerKeyspace;
  copier?: Copier;
}

export class GroupSink implements Sink<ServerSource> {
  readonly name: string;
  private readonly members: readonly SinkTarget[];
  private readonly bySlot = new Array<SinkTarget | undefined>(SLOT_COUNT).fill(undefined);

  /** With `strays` there is one target. */
  constructor(
    private readonly context: WriteContext,
    targets: readonly TargetMaster[],
    private readonly strays?: StrayCopies,
    private readonly cache?: WaveCache,
    private readonly threads?: MoveThreads,
  ) {
    this.name = targets.map(({ connection }) => connection.address).join(' or ');
    this.members = targets.map((target) => ({ target, keyspace: new ServerKeyspace(target.connection) }));
    for (const member of this.members) {
      for (const slot of [...member.target.slots, ...(strays?.slots ?? [])]) this.bySlot[slot] = member;
    }
  }

  /** The targets that these slots go to. */
  targetsOf(slots: readonly number[]): TargetMaster[] {
    return this.membersOf(slots).map(({ target }) => target);
  }

  /**
   * It leaves out a slot that has as many keys as on the source, unless that is outdated: there a key that has yet to
   * be copied can make up for one whose deletion was missed.
   */
  async *scan(slots: readonly number[], _?: () => number, outdated: readonly number[] = []): AsyncGenerator<Page> {
    const { strays } = this;
    const unserved = new Set(strays?.unservedSlots(this.context));
    for (const member of this.membersOf(slots)) {
      const own = slots.filter((slot) => this.bySlot[slot] === member && (!strays?.has(slot) || unserved.has(slot)));
      const uneven = (await this.cache?.unevenSlots(member.keyspace, own)) ?? own;
      const unsure = own.filter((slot) => uneven.includes(slot) || outdated.includes(slot));
      if (unsure.length > 0) yield* member.keyspace.scan(unsure);
    }
  }

  /** Each stray is claimed as it is copied, which only this thread can do. */
  pass(source: ServerSource, pass: Pass): AsyncIterable<ScannedPage> | undefined {
    return this.strays === undefined ? this.threads?.pass(source, pass) : undefined;
  }

  copiesAmong(page: Page): Promise<readonly Buffer[]> {
    return Promise.resolve().then(
      () => this.strays?.copiesAmong(this.context, `server ${this.name}`, page) ?? page.keys,
    );
  }

  async copy(source: ServerSource, page: Page, mayExist: boolean): Promise<CopyResult> {
    // A dashboard that has begun to move a slot lets clients write its keys on the target.
    await this.context.writer.confirmSlots?.([...new Set(page.keys.map(slotOfKey))]);
    const results = await this.onEach(source, page, (member, share) =>
      (member.copier ??= new Copier(source, member.target, (keys, pack) => this.cache?.addPack(keys, pack))).copy(
        share,
        mayExist,
      ),
    );
    return mergeResults(results);
  }

  async compare(source: ServerSource, page: Page): Promise<Difference[]> {
    const results = await this.onEach(source, page, async ({ keyspace, target }, share) => {
      const keys = (await this.cache?.compare(target.connection, share)) ?? share.keys;
      const found = keys.length === 0 ? [] : await source.compareWith(keyspace, { ...share, keys });
      const hasEvicted =
        target.mayEvict && found.some(({ kind }) => kind === 'missing') && (await target.checkForLostKeys());
      return found.map((each): Difference =>
        hasEvicted && each.kind === 'missing' ? { ...each, kind: 'evicted' } : each,
      );
    });
    return results.flat();
  }

  async remove(page: Page): Promise<void> {
    await allEnded(this.shares(page).map(([{ target }, { database, keys }]) => target.deleteKeys(database, keys)));
  }

  /** Undefined unless every target can be watched. */
  async watch(slots: readonly number[], onWrite: (write: KeyWrite) => void): Promise<Feed | undefined> {
    const starting = this.membersOf(slots).map((member) => {
      const report = (write: KeyWrite): void => {
        const isOurs = this.bySlot[slotOfKey(write.key)] === member && !this.strays?.isForeign(write.key);
        if (isOurs) onWrite(write);
      };
      return ServerFeed.start(this.context, member.target.connection.address, report, { role: 'sink' });
    });
    const close = async (): Promise<void> => {
      await Promise.allSettled(starting.map(async (feed) => (await feed).close()));
    };
    try {
      const feeds = await allEnded(starting);
      return { barrier: async () => void (await allEnded(feeds.map((feed) => feed.barrier()))), close };
    } catch (error) {
      await close();
      if (!hasCode(error, 'feed-refused')) throw error;
      this.context.report.detail(`${error.message}; a copy that someone changes after it was compared will go unseen`);
      return undefined;
    }
  }

  async awaitReplicas(slots: readonly number[], waitMs: number): Promise<boolean> {
    return !(await allEnded(this.targetsOf(slots).map(({ replicas }) => replicas.caughtUp(waitMs)))).includes(false);
  }

  async confirmIntact(slots: readonly number[]): Promise<void> {
    await allEnded(this.targetsOf(slots).map((target) => target.confirmIntact()));
  }

  private async onEach<T>(
    source: ServerSource,
    page: Page,
    work: (member: SinkTarget, share: Page) => Promise<T>,
  ): Promise<T[]> {
    const [first] = this.members as [SinkTarget];
    const claimed = (await this.strays?.claim(this.context, source.keyspace, first.keyspace, page)) ?? page;
    return allEnded(this.shares(claimed).map(([member, share]) => work(member, share)));
  }

  private shares(page: Page): [SinkTarget, Page][] {
    if (page.keys.length === 0) return [];
    if (this.members.length === 1) return [[this.members[0] as SinkTarget, page]];
    const keys = new Map(this.members.map((member) => [member, [] as Buffer[]]));
    for (const key of page.keys) keys.get(this.bySlot[slotOfKey(key)] as SinkTarget)?.push(key);
    return [...keys].flatMap(([member, own]) =>
      own.length === 0 ? [] : [[member, { ...page, keys: own }] as [SinkTarget, Page]],
    );
  }

  private membersOf(slots: readonly number[]): SinkTarget[] {
    return this.members.filter((member) => slots.some((slot) => this.bySlot[slot] === member));
  }
}

interface TargetState {
  readonly info: ServerInfo;
  readonly traits: ServerTraits;
  readonly permit: DeletionPermit;
  readonly replicas: GroupReplicas;
  readonly receipt: Receipt;
  readonly wasFlushed: () => Promise<boolean>;
}

/** The master of a group that slots are copied to, for the length of one pass. */
export class TargetMaster extends MasterDestination {
  readonly slots: readonly number[];
  readonly mayEvict: boolean;
  readonly replicas: GroupReplicas;
  readonly receipt: Receipt;

  private constructor(
    private readonly context: WriteContext,
    readonly connections: MoveConnections,
    private readonly state: TargetState,
  ) {
    const { target, move } = connections;
    super(target, new MemoryGuard(target, state.info, context, isReturnTrip(context.writer.topology, move)), state);
    this.slots = move.slots;
    [this.replicas, this.receipt] = [state.replicas, state.receipt];
    this.mayEvict = mayEvict(context.pacing, state.info);
  }

  static async open(
    context: WriteContext,
    connections: MoveConnections,
    isOwnCopy?: (key: Buffer) => boolean,
  ): Promise<TargetMaster> {
    const { target } = connections;
    const move = { ...connections.move, slots: unswitchedSlots(context.writer.topology, connections.move) };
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
    return new TargetMaster(context, connections, { info: known, traits, permit, replicas, receipt, wasFlushed });
  }

  async deleteKeys(database: number, keys: readonly Buffer[]): Promise<void> {
    const { context, connections } = this;
    const slots = switchedSlots(context.writer.topology, {
      ...connections.move,
      slots: [...new Set(keys.map(slotOfKey))],
    });
    if (!slots.some((slot) => this.slots.includes(slot))) return this.state.permit.deleteKeys(database, keys);
    // A client has deleted them on the source while the lock was broken, and the slots are locked again.
    const permit = await permitDuplicateDeletion(context, {
      server: connections.target,
      keeper: connections.source,
      slots,
    });
    await permit.repeatDeletion(database, keys);
  }

  deleteMembers(database: number, key: Buffer, type: MemberType, members: readonly Buffer[]): Promise<void> {
    return this.state.permit.deleteMembers(database, key, type, members);
  }

  /** A slot must never switch to a server that has lost keys, has stopped being its group's master, or is about to. */
  async confirmIntact(): Promise<void> {
    const { context, connection, connections } = this;
    await allEnded<unknown>([
      refuseFailovers(context.remotes, context.writer.topology, [connections.move.target]),
      confirmIsMaster(connection).then((info) => this.replicas.requireAttached(info)),
      this.checkForLostKeys(),
    ]);
  }

  /** Throws if the server itself shows that it has lost keys. True if it has evicted some, and that is allowed. */
  async checkForLostKeys(): Promise<boolean> {
    const { connection, state } = this;
    const [wasFlushed, { evictedKeys }] = await Promise.all([
      state.wasFlushed(),
      readInfo(connection, 'stats'),
      this.memory.confirmNoEviction(),
    ]);
    if (wasFlushed) throw serverFlushed(connection.address);
    return evictedKeys > state.info.evictedKeys;
  }

  async markReceived(slots: readonly number[]): Promise<void> {
    const isThere = await this.receipt.markReceived(slots).catch((error) => rethrowIfFull(this.state.info, error));
    // A cache can evict the receipt like any other key.
    if (!isThere && !(await this.checkForLostKeys())) throw serverFlushed(this.connection.address);
  }
}
