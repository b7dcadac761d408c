/** The copies of all groups on one target. It replaces whichever can no longer be trusted. */
import pLimit from 'p-limit';
import type { LimitFunction } from 'p-limit';
import { describeSlots } from '../../model/change.js';
import { failed } from '../../model/errors.js';
import { counted, sum } from '../../model/quantities.js';
import type { Pacing } from '../../model/settings.js';
import { allEnded } from '../../model/stop.js';
import type { Ends } from '../compare/sides.js';
import { Databases } from '../databases.js';
import { sameSource } from '../sources.js';
import type { Source } from '../sources.js';
import { TargetDestination } from '../target/destination.js';
import type { TargetAccess } from '../target/node.js';
import { Target } from '../target/target.js';
import { TargetWatch } from '../target/watch.js';
import { SourceCopy } from './source-copy.js';
import type { CopyContext } from './source-copy.js';

export interface MirrorOptions {
  readonly access: TargetAccess;
  readonly database: number | undefined;
  readonly pacing: Pacing;
  readonly isTargetEmpty: boolean;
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
  private readonly inTurn: LimitFunction;

  private constructor(
    private readonly context: CopyContext,
    private readonly options: MirrorOptions,
    readonly target: Target,
    readonly databases: Databases,
  ) {
    this.destination = new TargetDestination(target, databases, options.isTargetEmpty);
    this.watch = new TargetWatch(target, options.pacing.allowEviction === true);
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

  /** Starts a copy for each source that has no sound one. Says whether it started any. */
  async follow(sources: readonly Source[]): Promise<boolean> {
    const { context, destination, inTurn, options } = this;
    const isSound = (copy: SourceCopy): boolean => !copy.failure && sources.some((each) => sameSource(each, copy.source));
    const [kept, ended] = [this.copies.filter(isSound), this.copies.filter((copy) => !isSound(copy))];
    const fresh = sources.filter((source) => !kept.some((copy) => sameSource(source, copy.source)));
    if (this.copies.some(({ isCopied }) => isCopied) && this.isCopied) destination.wasEmpty = false;
    if (ended.length + fresh.length === 0) return false;
    // First, since an old copy and a new one could write different states of one key.
    await allEnded(ended.map((copy) => copy.stop()));
    for (const source of ended.length > 0 ? fresh : []) {
      context.report.note(`copying ${describeSlots(source.slots)} again, from ${source.master}`);
    }
    for (const database of this.databases.inUse(fresh.map(({ info }) => info), [])) {
      await this.watch.mark(destination.ledgerOf(database));
    }
    const logBytes = Math.max(LOG_BYTES.least, LOG_BYTES.ofAllGroups / sources.length);
    const start = (source: Source): SourceCopy =>
      new SourceCopy(context, source, { destination, logBytes, inTurn, changed: () => options.changed() });
    this.copies = [...kept, ...fresh.map(start)];
    const left = this.copies.filter(({ isCopied }) => !isCopied).map(({ source }) => source);
    context.meter.enter('copy');
    context.meter.expect(sum(left.map(({ slots }) => slots.length)), this.databases.countKeys(left.map(({ info }) => info)));
    return true;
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

/** To mirror a server that came back empty would delete the only copy of its keys. */
export function refuseEmptiedSources(before: readonly Source[], now: readonly Source[]): void {
  const keysOf = ({ info }: Source): number => sum(info.keyspace.values());
  for (const source of now) {
    const earlier = before.find(({ master }) => master === source.master);
    if (earlier === undefined || earlier.info.runId === source.info.runId || keysOf(source) >= keysOf(earlier) / 2) continue;
    const message = `${source.master} has restarted with ${counted(keysOf(source), 'key')} of its ${counted(keysOf(earlier), 'key')}`;
    throw failed('source-emptied', `${message}; the target still has the copies`, {
      hint: 'restore that server first: running the command again deletes the copies of the keys that it lacks',
    });
  }
}
