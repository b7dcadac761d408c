/** The copies of all groups on one target. It replaces whichever can no longer be trusted. */
import pLimit from 'p-limit';
import type { LimitFunction } from 'p-limit';
import { pingsOf } from '../../live/latency-governor.js';
import type { Ping } from '../../live/latency-governor.js';
import { describeSlots } from '../../model/change.js';
import { sum } from '../../model/quantities.js';
import type { Pacing } from '../../model/settings.js';
import { allEnded } from '../../model/stop.js';
import type { Ends } from '../compare/sides.js';
import { Databases } from '../databases.js';
import { sameSource } from '../sources.js';
import type { Source } from '../sources.js';
import { TargetDestination } from '../target/destination.js';
import { markFollowed } from '../target/eras.js';
import type { LostClaims } from '../target/lost-claims.js';
import type { TargetAccess } from '../target/node.js';
import { Target } from '../target/target.js';
import { TargetWatch } from '../target/watch.js';
import { SourceCopy } from './source-copy.js';
import type { CopyContext } from './source-copy.js';

export interface MirrorOptions {
  readonly access: TargetAccess;
  readonly database: number | undefined;
  readonly pacing: Pacing;
  readonly isFirstCopy: boolean;
  readonly lostClaims: LostClaims;
  /** The target's nodes as last seen, in case the one in the URL is down. */
  readonly knownNodes: readonly string[];
  changed(): void;
}

/** For the names of written keys. */
const LOG_BYTES = { ofAllGroups: 48 * 1024 * 1024, least: 4 * 1024 * 1024 };

/** It lasts as long as the target keeps all that it acknowledged. After a failover there, open another. */
export class Mirror implements Ends {
  readonly destination: TargetDestination;
  readonly watch: TargetWatch;
  copies: readonly SourceCopy[] = [];
  /** While set, copies that are held stay held: the target may have become the truth. */
  isSealed = false;
  private hasBegun = false;
  private readonly inTurn: LimitFunction;

  private constructor(
    private readonly context: CopyContext,
    private readonly options: MirrorOptions,
    readonly target: Target,
    readonly databases: Databases,
  ) {
    const mayEvict = options.pacing.allowEviction === true;
    this.destination = new TargetDestination(target, databases, mayEvict, options.lostClaims, options.isFirstCopy);
    this.watch = new TargetWatch(target, mayEvict);
    this.inTurn = pLimit(options.pacing.parallel ?? Infinity);
  }

  static async open(context: CopyContext, options: MirrorOptions): Promise<Mirror> {
    const target = await Target.open({ ...options.access, takesOver: true }, options.knownNodes);
    return new Mirror(context, options, target, new Databases(options.database, target.isCluster));
  }

  get sources(): Source[] {
    return this.copies.map(({ source }) => source);
  }

  get isCopied(): boolean {
    return this.copies.every(({ isCopied, failure }) => isCopied && failure === undefined);
  }

  get behind(): { keys: number; ms: number } {
    const each = this.copies.map(({ behind }) => behind);
    return { keys: sum(each.map(({ keys }) => keys)), ms: Math.max(0, ...each.map(({ ms }) => ms)) };
  }

  /** Starts a copy for each source that has no sound one. Says whether anything changed. */
  async follow(sources: readonly Source[]): Promise<boolean> {
    const { context, destination, inTurn, options } = this;
    const isSound = (copy: SourceCopy): boolean =>
      !copy.failure && sources.some((each) => sameSource(each, copy.source));
    if (this.hasBegun && this.isCopied) destination.expectNew = false;
    // First, since an old copy and a new one could write different states of one key.
    const hasEnded = await this.stop((copy) => !isSound(copy));
    const fresh = sources.filter((source) => !this.copies.some((copy) => sameSource(source, copy.source)));
    if (fresh.length === 0) return hasEnded;
    for (const source of this.hasBegun ? fresh : []) {
      context.report.note(`copying ${describeSlots(source.slots)} again, from ${source.master}`, 'always');
    }
    for (const database of this.databases.inUse(
      fresh.map(({ info }) => info),
      [],
    )) {
      await this.watch.mark(destination.ledgerOf(database));
    }
    await markFollowed({ sources: fresh, target: this.target, databases: this.databases });
    const logBytes = Math.max(LOG_BYTES.least, LOG_BYTES.ofAllGroups / sources.length);
    const start = (source: Source): SourceCopy =>
      new SourceCopy(context, source, { destination, logBytes, inTurn, changed: () => options.changed() });
    [this.copies, this.hasBegun] = [[...this.copies, ...fresh.map(start)], true];
    const left = this.copies.filter(({ isCopied }) => !isCopied).map(({ source }) => source);
    context.meter.enter('copy');
    context.meter.expect(
      sum(left.map(({ slots }) => slots.length)),
      this.databases.countKeys(left.map(({ info }) => info)),
    );
    return true;
  }

  /** Says whether there were any such copies. */
  async stop(isChosen: (copy: SourceCopy) => boolean): Promise<boolean> {
    const chosen = this.copies.filter(isChosen);
    this.copies = this.copies.filter((copy) => !chosen.includes(copy));
    await allEnded(chosen.map((copy) => copy.stop()));
    return chosen.length > 0;
  }

  /** For `--max-latency`: the masters of both sides. */
  async pings(): Promise<Map<string, Ping>> {
    const pings = pingsOf(
      this.context.remotes,
      this.sources.map(({ master }) => master),
    );
    for (const node of await this.target.masters().catch(() => [])) pings.set(node.address, () => node.ping());
    return pings;
  }

  /** Runs `job` while nothing else writes to the target. It starts with little left to copy. One call at a time. */
  async whileHeld<T>(job: () => Promise<T>): Promise<T> {
    const catchUp = async (copy: SourceCopy): Promise<void> => {
      await copy.hold();
      await copy.use((follower) => follower.barrier().then(() => follower.catchUp()));
    };
    try {
      await allEnded(this.copies.map(catchUp));
      return await job();
    } finally {
      if (!this.isSealed) for (const copy of this.copies) copy.resume();
    }
  }

  /** For a switch that turned out not to be stored. */
  unseal(): void {
    if (this.isSealed) for (const copy of this.copies) copy.resume();
    this.isSealed = false;
  }

  async close(): Promise<void> {
    await Promise.allSettled(this.copies.map((copy) => copy.stop()));
    this.target.close();
  }
}
