/** What a seed draws before anything runs: the use of the engine, the servers, the load and the kinds of fault. */
import type { Random } from './scheduler.js';

export const USES = [
  ...['move by waves', 'move with one scan', 'move beside a dashboard'],
  ...['cutover', 'undo', 'import or export'],
] as const;

/** The other uses copy from several sources at once, and purge nothing. */
export const isMove = ({ use }: Plan): boolean => use.startsWith('move');

export const FAULTS = [
  ...['kill', 'freeze', 'pause', 'interrupt', 'late message', 'lost message', 'broken feed'],
  ...['source failover', 'source restart', 'source flush', 'source eviction'],
  ...['sink failover', 'sink restart', 'sink flush', 'sink eviction'],
  ...['foreign push', 'half a commit', 'write on the source', 'write on the sink', 'cross-slot script', 'burst'],
] as const;
export type Fault = (typeof FAULTS)[number];

/** These bring the rarest paths to life, so they are drawn more often. */
const FAVOURED: readonly Fault[] = ['foreign push', 'write on the source', 'write on the sink', 'cross-slot script'];

export interface Plan {
  readonly use: (typeof USES)[number];
  readonly slots: number;
  readonly namesPerSlot: number;
  readonly databases: readonly number[];
  readonly bigShare: number;
  readonly waveSlots: number;
  readonly pageKeys: number;
  readonly parallel: number;
  readonly dirtyBytes: number | undefined;
  readonly latencyMs: number;
  readonly feedLagMs: number;
  readonly replicaLagMs: number;
  /** Whether feeds begin with databases, parts and removals, as the replication stream has them. */
  readonly hasDetail: boolean;
  /** Whether a feed can change to that. */
  readonly canUpgradeFeed: boolean;
  readonly canWatchSink: boolean;
  /** A late write is a warning, as with --allow-cross-slot. */
  readonly allowsLateWrites: boolean;
  /** Client writes for each request of the tool, so that the load keeps pace with it. */
  readonly load: number;
  readonly faults: readonly Fault[];
  readonly mostFaults: number;
  /** The copy and the comparison go by turns, as in a worker thread. */
  readonly hasTurns?: boolean;
}

export function drawPlan(random: Random): Plan {
  const kinds = Array.from({ length: 1 + random.below(4) }, () => random.pick(random.chance(0.3) ? FAVOURED : FAULTS));
  return {
    use: random.pick(USES),
    slots: 2 + random.below(3),
    namesPerSlot: 2 + random.below(3),
    databases: random.pick([[0], [0], [0, 1], [0, 0, 0, 0, 1, 2]]),
    bigShare: random.pick([0, 0.05, 0.2]),
    waveSlots: 1 + random.below(3),
    pageKeys: random.pick([2, 5, 1000]),
    parallel: 1 + random.below(2),
    dirtyBytes: random.pick([undefined, undefined, 300, 600]),
    latencyMs: random.pick([0.5, 2, 8]),
    feedLagMs: random.pick([0, 3, 20]),
    replicaLagMs: random.pick([0, 5, 40]),
    hasDetail: random.chance(0.5),
    canUpgradeFeed: random.chance(0.9),
    canWatchSink: random.chance(0.8),
    allowsLateWrites: random.chance(0.3),
    load: random.pick([0.05, 0.2, 0.5]),
    faults: kinds,
    mostFaults: random.pick([0, 2, 4, 8, 12]),
  };
}
