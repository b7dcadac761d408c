/** Everything that is looked at before a move, so that an unsafe one is refused with nothing changed. */
import { slotsOfMoves, unfinishedSlots } from '../../model/moves.js';
import { allEnded } from '../../model/stop.js';
import { slotOf, UNASSIGNED } from '../../model/topology.js';
import type { Move, Topology } from '../../model/topology.js';
import type { Server } from '../../remote/remotes.js';
import type { JodisEntry } from '../../zk-store/store.js';
import type { Context } from '../../live/context.js';
import { refuseFailovers } from '../../live/failovers.js';
import { checkMaster } from './masters.js';
import { checkPair } from './pair.js';
import type { Pair } from '../mover.js';
import type { Pacing } from '../../model/settings.js';
import { probeTransfer } from './trial-transfer.js';
import { checkProxies, refuseStrayRoutes, refuseUnregisteredProxies } from './proxies.js';
import { refuseOldKeys, refuseTooLittleMemory } from './target.js';

export interface MoveCheck {
  readonly moves: readonly Move[];
  /** The metadata as the plan's earlier changes will leave it, and as it is now. */
  readonly topology: Topology;
  readonly actual: Topology;
  readonly advertised: readonly JodisEntry[];
  readonly pacing: Pacing;
  readonly viaDashboard: boolean;
}

export async function checkMove(context: Context, check: MoveCheck): Promise<void> {
  const { moves, topology, actual } = check;
  const groups = [...new Set(moves.flatMap(({ source, target }) => [source, target]))].filter(
    (id) => id !== UNASSIGNED,
  );
  await refuseFailovers(context.remotes, topology, groups);
  const proxyCheck = checkProxies(context, topology);
  const masterChecks = groups.map(async (id) => [id, await checkMaster(context, topology, id)] as const);
  await allEnded<unknown>([...masterChecks, proxyCheck]);
  const masters = new Map<number, Server>(await Promise.all(masterChecks));
  refuseUnregisteredProxies(topology, check.advertised);

  // A slot that has started is on both servers, and one that an earlier change alters is checked when that is done.
  const started = new Set(unfinishedSlots(actual).flatMap(({ slot, state }) => (state === 'pending' ? [] : slot)));
  const isFresh = (slot: number): boolean => !started.has(slot) && slotOf(actual, slot) === slotOf(topology, slot);
  refuseStrayRoutes(topology, await proxyCheck, slotsOfMoves(moves).filter(isFresh));

  const pairs = moves.flatMap((move): Pair[] => {
    const [source, target] = [masters.get(move.source), masters.get(move.target)];
    return source && target ? [{ move, source, target }] : [];
  });
  const { settings, remotes, report, signal } = context;
  await allEnded(pairs.map((pair) => checkPair({ settings, remotes, report, signal, ...check }, pair)));
  const freshPairs = pairs.map((pair) => ({ ...pair, move: { ...pair.move, slots: pair.move.slots.filter(isFresh) } }));
  const forEachTarget = (look: (target: Server, incoming: Pair[]) => Promise<void>): Promise<unknown> =>
    allEnded(
      [...masters].map(([id, target]) =>
        look(
          target,
          freshPairs.filter(({ move }) => move.target === id),
        ),
      ),
    );
  await forEachTarget((target, incoming) => refuseTooLittleMemory(context, target, incoming));
  await allEnded(pairs.map((pair) => probeTransfer(context, pair)));
  await forEachTarget((target, incoming) =>
    refuseOldKeys(context, target, slotsOfMoves(incoming.map(({ move }) => move))),
  );
}
