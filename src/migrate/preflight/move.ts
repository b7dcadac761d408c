/** Everything that is looked at before a move, so that an unsafe one is refused with nothing changed. */
import type { Context } from '../../clients/context.js';
import type { Server } from '../../clients/remotes.js';
import { hasCode } from '../../model/errors.js';
import { slotsOfMoves, unfinishedSlots } from '../../model/moves.js';
import type { Pacing } from '../../model/settings.js';
import { allEnded } from '../../model/stop.js';
import { slotOf, UNASSIGNED } from '../../model/topology.js';
import type { Move, Topology } from '../../model/topology.js';
import { refuseFailovers } from '../../routing/failovers.js';
import type { JodisEntry } from '../../zk-store/store.js';
import type { Pair } from '../mover.js';
import { NO_RETURN_HINT } from './abort.js';
import { checkMaster } from './masters.js';
import { checkPair } from './pair.js';
import { checkProxies, refuseStrayRoutes, refuseUnregisteredProxies, warnOfCachedScripts } from './proxies.js';
import { refuseStaleJournal } from './stale-journal.js';
import { refuseOldKeys, refuseTooLittleMemory } from './target.js';
import { tryTransfers } from './trial-transfer.js';

const NO_RETURN_CODES = [
  'dump-incompatible',
  'database-missing',
  'mixed-servers',
  'target-full',
  'transfer-impossible',
];

export interface MoveCheck {
  readonly moves: readonly Move[];
  /** The metadata as the plan's earlier changes will leave it, and as it is now. */
  readonly topology: Topology;
  readonly actual: Topology;
  readonly advertised: readonly JodisEntry[];
  readonly pacing: Pacing;
  readonly viaDashboard: boolean;
  /** Whether the stored metadata is no longer `actual`, as when a dry run looks at another run's move. */
  isOutdated(): Promise<boolean>;
}

export async function checkMove(context: Context, check: MoveCheck): Promise<void> {
  await checkServersAndProxies(context, check).catch((error: unknown) => {
    // A return trip is part of every later move, so its refusal would otherwise stop them all for good.
    const isReturning = unfinishedSlots(check.actual).some(({ returnTrip }) => returnTrip);
    if (!isReturning || !hasCode(error, ...NO_RETURN_CODES)) throw error;
    throw error.withHint([error.hint, NO_RETURN_HINT].filter((part) => part).join('; '));
  });
}

async function checkServersAndProxies(context: Context, check: MoveCheck): Promise<void> {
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
  const tables = await proxyCheck;
  try {
    refuseStrayRoutes(topology, tables, slotsOfMoves(moves).filter(isFresh));
    if (!check.viaDashboard) refuseStaleJournal(actual, tables);
  } catch (error) {
    if (!(await check.isOutdated())) throw error;
  }
  warnOfCachedScripts(context, tables);

  const pairs = moves.flatMap((move): Pair[] => {
    const [source, target] = [masters.get(move.source), masters.get(move.target)];
    return source && target ? [{ move, source, target }] : [];
  });
  const { settings, remotes, report, signal } = context;
  const parts = await allEnded(pairs.map((pair) => checkPair({ settings, remotes, report, signal, ...check }, pair)));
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
  await forEachTarget((target, incoming) => refuseTooLittleMemory(context, check.pacing, target, incoming));
  await tryTransfers(context, parts.flat());
  await forEachTarget((target, incoming) =>
    refuseOldKeys(context, target, slotsOfMoves(incoming.map(({ move }) => move))),
  );
}
