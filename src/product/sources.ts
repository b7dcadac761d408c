/** Where a whole product is read or written: the master of each group that owns slots. */
import { isDeepStrictEqual } from 'node:util';
import type { Remotes } from '../clients/remotes.js';
import { readInfo } from '../clients/server-info.js';
import type { ServerInfo } from '../clients/server-info.js';
import { describeSlots } from '../model/change.js';
import { refuseIfCutOver } from '../model/cutover.js';
import { failed, refused } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { unfinishedSlots } from '../model/moves.js';
import { counted, sum } from '../model/quantities.js';
import { sortedSlots } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import { requireMaster, slotsOwnedBy, UNASSIGNED } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { readFailoverState, withFailovers } from '../routing/failovers.js';
import { countFlushes } from '../transfer/feeds/command-stats.js';
import { Cluster } from './cluster.js';

export interface SourceGroup {
  readonly group: number;
  readonly master: string;
  readonly slots: readonly number[];
  /** The master's, as it was when the sources were read. */
  readonly info: ServerInfo;
  /** It changes with whatever can take the master's keys all at once: a restart, a replacement, a flush. */
  readonly dataGeneration: string;
}

export const EMPTIED_HINT =
  'restore the keys on Codis first; if they are meant to be gone, cutover run --allow-emptied deletes their copies too';

/** Fails unless each group that owns slots has a master that answers, and that nobody is replacing. */
export async function readSources(remotes: Remotes, recorded: Topology): Promise<SourceGroup[]> {
  const [corrupt] = recorded.corrupt;
  if (corrupt !== undefined) {
    throw refused('corrupt-node', `${corrupt.path} is corrupt: ${corrupt.reason}`, { hint: 'codis-admin check' });
  }
  const { failovers, undecided } = await readFailoverState(remotes, recorded);
  const topology = withFailovers(recorded, failovers);
  const owners = [...new Set(topology.slots.map(({ group_id }) => group_id))].filter((id) => id !== UNASSIGNED);
  const readSource = async (group: number): Promise<SourceGroup> => {
    const hint = 'codis-admin check';
    if (undecided.has(group) || topology.groups.some(({ id, promoting }) => id === group && promoting.state)) {
      throw failed('failover-in-progress', `the master of group ${group} is being replaced`, { hint });
    }
    return readMaster(remotes, { group, master: requireMaster(topology, group), slots: slotsOwnedBy(topology, group) });
  };
  return allEnded(owners.sort((a, b) => a - b).map(readSource));
}

export async function readMaster(
  remotes: Remotes,
  { group, master, slots }: Pick<SourceGroup, 'group' | 'master' | 'slots'>,
): Promise<SourceGroup> {
  const server = await remotes.server(master);
  // Flushes are counted before and after the keys, so a flush in between gives a generation of its own.
  const [before, info, after] = await Promise.all([countFlushes(server), readInfo(server), countFlushes(server)]);
  if (!info.isMaster)
    throw failed('not-a-master', `${master}, the master of group ${group}, is a replica`, {
      hint: 'codis-admin check',
    });
  // Its count of keys is not final.
  if (info.fields.get('loading') === '1') {
    throw failed('server-unreachable', `${master} is still loading its data`, { hint: 'try again when it has' });
  }
  return { group, master, slots, info, dataGeneration: `${info.runId}/${before}/${after}` };
}

/** For a product that serves its own keys. Undefined while slots move, since their owners may not have all their keys. */
export async function readSettledSources(cluster: Cluster): Promise<SourceGroup[] | undefined> {
  const topology = await cluster.read();
  refuseIfCutOver(topology, 'copy keys');
  return unfinishedMoveError(topology) === undefined ? readSources(cluster.remotes, topology) : undefined;
}

/** Fails unless the same servers, never restarted, serve the same slots. */
export function confirmSameSources(before: readonly SourceGroup[], now: readonly SourceGroup[]): void {
  const isSame = (a: SourceGroup, b: SourceGroup): boolean =>
    a.master === b.master && a.info.runId === b.info.runId && isDeepStrictEqual(a.slots, b.slots);
  const changed =
    now.find((source) => !before.some((other) => isSame(source, other))) ??
    before.find((source) => !now.some((other) => isSame(source, other)));
  if (changed === undefined) return;
  throw failed(
    'sources-changed',
    `the slots or the master of group ${changed.group} (${changed.master}) have changed`,
    {
      hint: 'run the command again',
    },
  );
}

/** While a slot moves, its owner may not have all of its keys. Undefined if none does. */
export function unfinishedMoveError(topology: Topology): CodisError | undefined {
  const slots = unfinishedSlots(topology).map(({ slot }) => slot);
  if (slots.length === 0) return undefined;
  return refused('move-unfinished', `the move of ${describeSlots(slots)} is unfinished`, {
    hint: 'wait for it, or finish it: codis-admin slot-migrate --resume',
  });
}

/** To mirror a master that came back empty, or a slot that has no owner, would delete the copies of their keys. */
export function refuseEmptiedSources(before: readonly SourceGroup[], now: readonly SourceGroup[]): void {
  const owned = new Set(now.flatMap(({ slots }) => slots));
  const dropped = sortedSlots(before.flatMap(({ slots }) => slots).filter((slot) => !owned.has(slot)));
  if (dropped.length > 0) {
    throw failed('source-emptied', `no group owns ${describeSlots(dropped)} now; the copies are kept`, {
      hint: EMPTIED_HINT,
    });
  }
  const keysOf = ({ info }: SourceGroup): number => sum(info.keyspace.values());
  for (const source of now) {
    const earlier = before.find(
      ({ master, slots }) => master === source.master || isDeepStrictEqual(slots, source.slots),
    );
    if (
      earlier === undefined ||
      earlier.dataGeneration === source.dataGeneration ||
      keysOf(source) >= keysOf(earlier) / 2
    )
      continue;
    const event = earlier.master === source.master ? 'was restarted or flushed' : `has replaced ${earlier.master}`;
    const message = `${source.master} ${event}, and has ${counted(keysOf(source), 'key')} of its ${counted(keysOf(earlier), 'key')}`;
    throw failed('source-emptied', `${message}; the copies are kept`, {
      hint: EMPTIED_HINT,
    });
  }
}
