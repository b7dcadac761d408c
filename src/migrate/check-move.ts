/** The checks before a move, so that an unsafe one is refused with nothing changed. */
import type { Context } from '../clients/context.js';
import type { Server } from '../clients/remotes.js';
import { takeCensus, totalOver } from '../keyspace/census.js';
import { describeSlots } from '../model/change.js';
import type { ErrorCode } from '../model/error-codes.js';
import { hasCode, refused } from '../model/errors.js';
import { slotsOfMoves, unfinishedSlots } from '../model/moves.js';
import { counted, formatBytes, sum } from '../model/quantities.js';
import type { Pacing } from '../model/settings.js';
import { formatSlots } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import { slotOf, UNASSIGNED } from '../model/topology.js';
import type { Move, Topology } from '../model/topology.js';
import { refuseFailovers } from '../routing/failovers.js';
import type { JodisEntry } from '../zk-store/store.js';
import { NO_RETURN_HINT } from './abort.js';
import { checkMaster } from './check-master.js';
import { checkPair, sendProbeKeys } from './check-pair.js';
import {
  checkProxies,
  refuseStaleJournal,
  refuseStaleRoutes,
  refuseUnregisteredProxies,
  warnOfCachedScripts,
} from './check-proxies.js';
import { freeMemory, hintWhenFull, mayEvict } from './memory-guard.js';
import type { Pair } from './mover.js';

const NO_RETURN_CODES: readonly ErrorCode[] = [
  'dump-incompatible',
  'database-missing',
  'key-too-large',
  'key-unsupported',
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
  /** Whether the stored metadata has changed since `actual` was read, as when a dry run checks during a move. */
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
    refuseStaleRoutes(topology, tables, slotsOfMoves(moves).filter(isFresh));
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
  await sendProbeKeys(context, parts.flat());
  // A live dashboard may be sending the keys of a slot in its queue by now.
  const isAtRest = (slot: number): boolean => !check.viaDashboard || slotOf(actual, slot).action.state === undefined;
  await forEachTarget((target, incoming) =>
    refuseOldKeys(context, target, slotsOfMoves(incoming.map(({ move }) => move)).filter(isAtRest)),
  );
}

/** The target may have old keys of these slots, as after a restart from an old RDB. Deleted data would come back. */
async function refuseOldKeys(context: Context, target: Server, slots: readonly number[]): Promise<void> {
  if (slots.length === 0 || target.keyspace.size === 0) return;
  const { keys } = await takeCensus(context, target.address);
  const populated = slots.filter((slot) => keys[slot] !== 0);
  if (populated.length === 0) return;
  const holding = `${counted(totalOver(keys, populated), 'key')} of ${describeSlots(populated)}`;
  const strays = `codis-admin key strays --slots ${formatSlots(populated)}`;
  throw refused('target-has-keys', `${target.address} already holds ${holding}, so deleted data would come back`, {
    hint: `to see them: ${strays}; once you are sure that they are stale, to delete them for good: ${strays} --drop`,
  });
}

/** `pairs` are all that go to this target. */
async function refuseTooLittleMemory(
  context: Context,
  pacing: Pacing,
  target: Server,
  pairs: readonly Pair[],
): Promise<void> {
  if (mayEvict(pacing, target)) return;
  const incoming = pairs.filter(({ move }) => move.slots.length > 0);
  const free = freeMemory(target);
  // Sampling is needed only if the sources would not fit whole.
  if (sum(incoming.map(({ source }) => source.usedMemory)) <= free) return;
  const estimates = incoming.map(async ({ move, source }) =>
    totalOver((await takeCensus(context, source.address, { bytes: true, slots: move.slots })).bytes, move.slots),
  );
  const needed = sum(await allEnded(estimates));
  if (needed < free) return;
  const message = `${target.address} has room for ${formatBytes(free)}, and about ${formatBytes(needed)} would move to it`;
  throw refused('target-full', message, { hint: `move fewer slots, or ${hintWhenFull(target)}` });
}
