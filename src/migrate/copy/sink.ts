/** The masters of a move's target groups, as the sink of its transfer. */
import { hasCode } from '../../model/errors.js';
import { SLOT_COUNT, slotOfKey } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import type { WriteContext } from '../../routing/write-context.js';
import type { KeyWrite } from '../../transfer/feeds/feed.js';
import { ServerFeed } from '../../transfer/feeds/server-feed.js';
import type { CopyResult, Difference, Feed, Page, Sink } from '../../transfer/interfaces.js';
import { compareServers } from '../../transfer/redis/compare-servers.js';
import { Copier } from '../../transfer/redis/copier.js';
import { ServerKeyspace } from '../../transfer/redis/server-keyspace.js';
import type { ServerSource } from '../../transfer/redis/server-source.js';
import type { Strays } from './strays.js';
import type { Target } from './target.js';
import type { WaveCache } from './wave-cache.js';

interface Member {
  readonly target: Target;
  readonly keyspace: ServerKeyspace;
  copier?: Copier;
}

export class GroupSink implements Sink<ServerSource> {
  readonly name: string;
  private readonly members: readonly Member[];
  private readonly bySlot = new Array<Member | undefined>(SLOT_COUNT).fill(undefined);

  /** With `strays` there is one target. */
  constructor(
    private readonly context: WriteContext,
    targets: readonly Target[],
    private readonly strays?: Strays,
    private readonly cache?: WaveCache,
  ) {
    this.name = targets.map(({ connection }) => connection.address).join(' or ');
    this.members = targets.map((target) => ({ target, keyspace: new ServerKeyspace(target.connection) }));
    for (const member of this.members) {
      for (const slot of [...member.target.slots, ...(strays?.slots ?? [])]) this.bySlot[slot] = member;
    }
  }

  /** The targets that these slots go to. */
  targetsOf(slots: readonly number[]): Target[] {
    return this.membersOf(slots).map(({ target }) => target);
  }

  /** It may leave out a slot that is known to have no extra key. */
  async *scan(slots: readonly number[]): AsyncGenerator<Page> {
    const { strays } = this;
    for (const member of this.membersOf(slots)) {
      const own = slots.filter((slot) => this.bySlot[slot] === member && !strays?.has(slot));
      const unsure = (await this.cache?.unevenSlots(member.keyspace, own)) ?? own;
      if (unsure.length > 0) yield* member.keyspace.scan(unsure);
    }
    if (strays !== undefined && slots.some((slot) => strays.has(slot))) yield* strays.pages();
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
    return {
      copied: results.reduce((total, { copied }) => total + copied, 0),
      absent: results.flatMap(({ absent = [] }) => absent),
      big: results.flatMap(({ big = [] }) => big),
      rest: results.flatMap(({ rest = [] }) => rest),
    };
  }

  async compare(source: ServerSource, page: Page): Promise<Difference[]> {
    const results = await this.onEach(source, page, async ({ keyspace, target }, share) => {
      const keys = (await this.cache?.compare(target.connection, share)) ?? share.keys;
      const found = keys.length === 0 ? [] : await compareServers(source.keyspace, keyspace, { ...share, keys });
      const hasEvicted =
        target.mayEvict && found.some(({ kind }) => kind === 'missing') && (await target.explainLosses());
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
    work: (member: Member, share: Page) => Promise<T>,
  ): Promise<T[]> {
    const [first] = this.members as [Member];
    const claimed = (await this.strays?.claim(this.context, source.keyspace, first.keyspace, page)) ?? page;
    return allEnded(this.shares(claimed).map(([member, share]) => work(member, share)));
  }

  private shares(page: Page): [Member, Page][] {
    if (page.keys.length === 0) return [];
    if (this.members.length === 1) return [[this.members[0] as Member, page]];
    const keys = new Map(this.members.map((member) => [member, [] as Buffer[]]));
    for (const key of page.keys) keys.get(this.bySlot[slotOfKey(key)] as Member)?.push(key);
    return [...keys].flatMap(([member, own]) =>
      own.length === 0 ? [] : [[member, { ...page, keys: own }] as [Member, Page]],
    );
  }

  private membersOf(slots: readonly number[]): Member[] {
    return this.members.filter((member) => slots.some((slot) => this.bySlot[slot] === member));
  }
}
