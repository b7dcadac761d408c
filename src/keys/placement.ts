/** Which masters hold each slot, and which slots are moving, kept up to date while keys are scanned. */
import { groupsInScope, holdersOf } from '../inspect/survey.js';
import { describeSlots } from '../model/change.js';
import { refuseIfCutOver } from '../model/cutover.js';
import { refused } from '../model/errors.js';
import { queuedSlots, slotsOfMoves, unfinishedSlots } from '../model/moves.js';
import type { UnfinishedSlot } from '../model/moves.js';
import { routeFor, sameWrites } from '../model/routes.js';
import { isLive, isSlotMove } from '../model/run.js';
import type { RunRecord } from '../model/run.js';
import { ALL_SLOTS } from '../model/slots.js';
import { requireMaster } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { readFailoverState, withFailovers } from '../routing/failovers.js';
import { readResponsiveTables } from '../routing/proxy-tables.js';

export interface Placement {
  /** With the masters that the proxies use. */
  readonly topology: Topology;
  /** By slot, the masters whose keys clients see: two for a split slot, its source first. */
  readonly holders: readonly (readonly string[])[];
  /** The slots that a live run or a dashboard may lock, switch or drain at any moment. */
  readonly moving: ReadonlySet<number>;
  readonly unfinished: ReadonlyMap<number, UnfinishedSlot>;
  /** The groups for which Sentinel is choosing a master. */
  readonly failingOver: ReadonlySet<number>;
}

/** A move has a run record well before it switches a slot, and the records are quick to read. */
const RUNS_MAX_AGE_MS = 50;
/** After a longer wait, a whole move may have come and gone unseen. */
const LONGEST_GAP_MS = 500;
const METADATA_MAX_AGE_MS = { atRest: 3000, moving: 300 };

export class PlacementWatch {
  /** The slots whose holders have changed. The caller clears it. */
  readonly changed = new Set<number>();
  private known: Placement | undefined;
  private runIds = '';
  private runsReadAt = -Infinity;
  private metadataReadAt = -Infinity;
  private reading: Promise<Placement> | undefined;

  constructor(private readonly cluster: Cluster) {}

  /** As last read. */
  get masters(): string[] {
    return this.known ? mastersOf(this.known) : [];
  }

  /** Recent enough to write by. */
  async current(): Promise<Placement> {
    if (this.known !== undefined && performance.now() - this.runsReadAt < RUNS_MAX_AGE_MS) return this.known;
    return (this.reading ??= this.refresh().finally(() => (this.reading = undefined)));
  }

  /** Read after this call. */
  async fresh(): Promise<Placement> {
    await this.reading?.catch(() => undefined);
    this.runsReadAt = -Infinity;
    return this.current();
  }

  /** With old metadata, the keys that clients see would pass for strays. */
  async refuseStaleProxies({ topology }: Placement): Promise<void> {
    for (const { proxy, stats, routes } of await readResponsiveTables(this.cluster.remotes, topology)) {
      const differing = ALL_SLOTS.filter((id) => !sameWrites(routeFor(topology, id, proxy), routes[id] ?? { id }));
      if (!stats.online || differing.length === 0) continue;
      const { moving, unfinished } = await this.fresh();
      const stale = differing.filter((slot) => !moving.has(slot) && !unfinished.has(slot) && !this.changed.has(slot));
      if (stale.length === 0) continue;
      const message = `proxy ${proxy.admin_addr} and the metadata disagree on where the keys of ${describeSlots(stale)} are`;
      throw refused('proxy-stale', message, { hint: 'codis-admin check --deep' });
    }
  }

  private async refresh(): Promise<Placement> {
    const { known } = this;
    const runs = ((await (await this.cluster.records())?.readRuns()) ?? []).filter(
      (run) => isLive(run) && (isSlotMove(run) || run.kind === 'cutover'),
    );
    const [runIds, now] = [runs.map(({ id }) => id).join(), performance.now()];
    const maxAgeMs = METADATA_MAX_AGE_MS[known?.moving.size ? 'moving' : 'atRest'];
    const isRecent = now - this.runsReadAt < LONGEST_GAP_MS && now - this.metadataReadAt < maxAgeMs;
    if (known !== undefined && runIds === this.runIds && isRecent) {
      this.runsReadAt = now;
      return known;
    }
    const placement = await readPlacement(this.cluster, runs);
    for (const slot of known ? ALL_SLOTS : []) {
      if (known?.holders[slot]?.join() !== placement.holders[slot]?.join()) this.changed.add(slot);
    }
    [this.runIds, this.runsReadAt, this.metadataReadAt] = [runIds, performance.now(), performance.now()];
    return (this.known = placement);
  }
}

export function mastersOf({ topology }: Placement): string[] {
  return groupsInScope(topology, {}).map(({ group }) => requireMaster(topology, group.id));
}

/** For a deletion that needs WATCH, which a proxy lacks. A copy follows a deletion on its source, but SLOTSMGRT would take it for a loss. */
export function refuseSentSlots({ topology, moving, unfinished }: Placement): void {
  const copied = new Set(slotsOfMoves(topology.journal.copies));
  if ([...unfinished.keys()].every((slot) => copied.has(slot) || !moving.has(slot))) return;
  throw refused('move-unfinished', 'keys cannot be saved and deleted while servers send slots with SLOTSMGRT', {
    hint: 'run the command again when the move has ended',
  });
}

async function readPlacement(cluster: Cluster, runs: readonly RunRecord[]): Promise<Placement> {
  const recorded = await cluster.read();
  refuseIfCutOver(recorded, 'work on its keys');
  const [corrupt] = recorded.corrupt;
  if (corrupt !== undefined) {
    throw refused('corrupt-node', `${corrupt.path} is corrupt: ${corrupt.reason}`, { hint: 'codis-admin check' });
  }
  const { failovers, undecided } = await readFailoverState(cluster.remotes, recorded);
  const topology = withFailovers(recorded, failovers);
  const unfinished = new Map(unfinishedSlots(topology).map((move) => [move.slot, move]));
  const moving = new Set([
    ...runs.flatMap((run) => (isSlotMove(run) ? [...slotsOfMoves(run.moves), ...unfinished.keys()] : ALL_SLOTS)),
    ...((await cluster.backend()).via === 'dashboard' ? queuedSlots(topology) : []),
  ]);
  const holders = topology.slots.map((slot) => holdersOf(slot).map((group) => requireMaster(topology, group)));
  return { topology, holders, moving, unfinished, failingOver: undecided };
}
