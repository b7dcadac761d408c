/** Clearing strays can take an hour, and a promotion cannot wait that long. So the lock is held a turn at a time. */
import { isDeepStrictEqual } from 'node:util';
import { existing } from '../../edit/cluster.js';
import type { Cluster } from '../../edit/cluster.js';
import { takeLock } from '../../edit/lock/take.js';
import { failed } from '../../model/errors.js';
import { pause } from '../../model/stop.js';
import type { Topology } from '../../model/topology.js';
import type { Writer } from '../../zk-store/store.js';

const TURN_MS = 5000;
/** Longer than a waiting command sleeps between its tries. */
const GAP_MS = 300;

export class LockInTurns implements Pick<Writer, 'topology' | 'confirmLock'> {
  private takenAt = performance.now();

  private constructor(
    private readonly cluster: Cluster,
    private writer: Writer,
  ) {}

  static async take(cluster: Cluster, product: string): Promise<LockInTurns> {
    const writer = await takeLock(cluster, cluster.requireStore(), product);
    if (!writer.exists) await writer.release().then(() => existing(undefined, product));
    return new LockInTurns(cluster, writer);
  }

  get topology(): Topology {
    return this.writer.topology;
  }

  confirmLock(): Promise<void> {
    return this.writer.confirmLock();
  }

  /** Only between pages. Says whether it let go, and fails if that changed which keys are strays, or whose. */
  async giveWay(): Promise<boolean> {
    if (performance.now() - this.takenAt < TURN_MS) return false;
    const { cluster, topology: before } = this;
    await this.writer.release();
    await pause(GAP_MS, cluster.signal);
    this.writer = await takeLock(cluster, cluster.requireStore(), before.product);
    this.takenAt = performance.now();
    const basisOf = ({ slots, groups, journal, corrupt }: Topology): unknown[] => [slots, groups, journal, corrupt];
    if (isDeepStrictEqual(basisOf(before), basisOf(this.topology))) return true;
    throw failed('metadata-changed', 'another command has changed the groups or the slots', {
      hint: 'run the command again',
    });
  }

  release(): Promise<void> {
    return this.writer.release();
  }
}
