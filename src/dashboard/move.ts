/** Moves slots beside a dashboard: the checks, the steps, and who moves which slots. */
import { readDashboardState } from '../clients/dashboard.js';
import type { Server } from '../clients/remotes.js';
import { refuseStaleJournal } from '../migrate/check-proxies.js';
import { chooseMovers } from '../migrate/choose-mover.js';
import { copyMover } from '../migrate/copy/mover.js';
import { whySemiAsyncIsUnsafe } from '../migrate/slotsmgrt/tuning.js';
import { describeSlots } from '../model/change.js';
import { failed, refused, usage } from '../model/errors.js';
import { groupByPair, slotsOfMoves } from '../model/moves.js';
import type { SlotMove } from '../model/moves.js';
import { addTotals } from '../model/progress.js';
import type { MoveTotals } from '../model/progress.js';
import { counted } from '../model/quantities.js';
import type { Pacing } from '../model/settings.js';
import { allEnded } from '../model/stop.js';
import { masterOf, requireMaster, slotOf, UNASSIGNED } from '../model/topology.js';
import type { Move, Topology } from '../model/topology.js';
import { fitsOneWave, isQueued, slotBySlot } from '../plan/dashboard-waves.js';
import { readResponsiveTables } from '../routing/proxy-tables.js';
import { readTopology } from './context.js';
import type { CheckContext, Checks, DashboardContext, Steps } from './context.js';
import { executeCopy, onlyCopies, reclaimCopies } from './copy.js';
import type { MoveChange } from './copy.js';
import type { JournalLock } from './journal-lock.js';
import { abortByDashboard, moveByDashboard } from './move-by-dashboard.js';
import { slotActionsCommand } from './queue.js';

/** State shared between a run's steps and its handler of requests from other commands. */
export interface MoveState {
  /** Undefined when the coordinator is out of reach. */
  readonly journal: JournalLock | undefined;
  isDashboardMoving: boolean;
  standByEvents: number;
}

export const moveChecks: Checks<'move-slots' | 'abort-moves'> = {
  async 'move-slots'(context, change) {
    const { copied, byDashboard: moves } = await partitionMoves(context, context.topology, change.moves);
    await checkCopies(context, copied);
    if (moves.length === 0) return;
    const queued = slotBySlot(moves).filter((move) => isQueued(context.topology, move));
    // Queued slots move regardless of our pace, so they must not stop a copy from being paced.
    const isPaced = copied.length === 0 || queued.length < slotsOfMoves(moves).length;
    if (isPaced) checkPacing(context);
    if (isPaced && !fitsOneWave(queued, context.pacing)) {
      const message = `the dashboard has ${counted(queued.length, 'slot')} queued, which it moves at its own pace`;
      throw usage('dashboard-cannot', message, {
        hint: 'leave out --batch, --pause and --parallel, or first: codis-admin slot-migrate --abort',
      });
    }
    await refuseDisabledActions(context);
    await checkMethod(context, moves);
  },

  async 'abort-moves'(context, { moves }) {
    const { copied, byDashboard } = partitionByJournal(context.topology, moves);
    if (copied.length > 0) await refuseStaleCopies(context);
    else checkPacing(context);
    const slots = slotsOfMoves(byDashboard);
    if (slots.some((slot) => slotOf(context.topology, slot).action.state !== 'pending')) {
      await refuseDisabledActions(context);
    }
  },
};

/** The dashboard sends the keys, so only the waves can be paced. */
export function refuseKeyLimits({ rate, maxLatencyMs }: Pacing): void {
  if (rate === undefined && maxLatencyMs === undefined) return;
  throw usage('dashboard-cannot', `a dashboard cannot keep to ${rate === undefined ? '--max-latency' : '--rate'}`, {
    hint: 'pace it with --batch and --pause; only a copy can be held to a rate',
  });
}

function checkPacing({ api, pacing, settings }: CheckContext): void {
  const { method = 'auto' } = pacing;
  refuseKeyLimits(pacing);
  if (method === 'auto' || method === 'copy' || method === settings.migration.method) return;
  const message = `dashboard ${api.peer.address} moves keys in ${settings.migration.method}, not ${method}`;
  throw usage('dashboard-cannot', message, {
    hint: 'change its migration_method and restart it, or leave out --method',
  });
}

async function refuseDisabledActions({ api }: CheckContext): Promise<void> {
  if (!(await readDashboardState(api)).mover.disabled) return;
  throw refused('actions-disabled', `dashboard ${api.peer.address} would move nothing: its slot actions are disabled`, {
    hint: slotActionsCommand(api.peer.address, 'on'),
  });
}

/**
 * Refuses semi-async unless it was asked for. Slots that are already queued move regardless, so they are not refused.
 */
async function checkMethod(context: CheckContext, moves: readonly Move[]): Promise<void> {
  const { api, pacing, remotes, report, settings, topology } = context;
  if (settings.migration.method === 'sync') return;
  const message = `dashboard ${api.peer.address} moves keys in semi-async`;
  const isSettled = (move: SlotMove): boolean => move.source === UNASSIGNED || isQueued(topology, move);
  if (pacing.method !== 'semi-async' && !slotBySlot(moves).every(isSettled)) {
    throw refused('unsafe-method', `${message}, which can lose writes of scripts and multi-key commands`, {
      hint: 'restart it with migration_method = "sync"; or, to accept that, add --method semi-async',
    });
  }
  const proxies = await allEnded(topology.proxies.map((proxy) => remotes.proxy(proxy).stats()));
  const sources = await allEnded(
    moves.flatMap(({ source }) => masterOf(topology, source) ?? []).map((address) => remotes.info(address)),
  );
  const harm = whySemiAsyncIsUnsafe(proxies, sources);
  if (harm !== undefined) report.warn(`${message}: ${harm}`);
}

async function checkCopies(context: CheckContext, moves: readonly Move[]): Promise<void> {
  const { api, pacing, remotes, settings, topology } = context;
  if (moves.length === 0) return;
  if (!context.hasJournal) {
    const message = `a copy needs the coordinator of dashboard ${api.peer.address} for its journal, and it is out of reach`;
    throw refused('no-coordinator', message, {
      hint:
        'give it with --zookeeper, --etcd or --filesystem, and its password if it has one; ' +
        `or have the dashboard move the keys, which can lose writes of scripts: --method ${settings.migration.method}`,
    });
  }
  const { copied: begun } = partitionByJournal(topology, moves);
  if (begun.length > 0) await refuseStaleCopies(context);
  if (pacing.method !== 'sync' && pacing.method !== 'semi-async') return;
  for (const { target, slots } of begun) {
    if ((await remotes.inspect(requireMaster(topology, target))).flavour !== 'codis') continue;
    const message = `the copy of ${describeSlots(slots)} to group ${target} is unfinished`;
    throw refused('move-unfinished', `${message}, and a dashboard that moved them would bring old copies to life`, {
      hint: 'codis-admin slot-migrate --resume --method copy, or --abort',
    });
  }
}

async function refuseStaleCopies({ remotes, topology }: CheckContext): Promise<void> {
  refuseStaleJournal(onlyCopies(topology), await readResponsiveTables(remotes, topology));
}

export function moveSteps(state: MoveState, checkAgain: () => Promise<void>): Steps<'move-slots' | 'abort-moves'> {
  const { journal } = state;
  const read = (context: DashboardContext): Promise<Topology> =>
    journal === undefined ? readTopology(context) : reclaimCopies(context, journal);

  /** The dashboard's part comes first, since it goes on with its queue whatever we do. */
  async function runBothParts(
    context: DashboardContext,
    dashboardsPart: (() => Promise<MoveTotals | void>) | undefined,
    copy: MoveChange,
  ): Promise<MoveTotals | void> {
    const hasCopies = copy.moves.length > 0;
    state.isDashboardMoving = dashboardsPart !== undefined;
    const first = dashboardsPart && (await context.meter.beforeOtherMoves(Number(hasCopies), dashboardsPart));
    state.isDashboardMoving = false;
    if (!hasCopies) return first;
    if (journal === undefined) throw failed('no-coordinator', 'a copy needs the coordinator for its journal');
    if (first) context.meter.restarted();
    const second = await executeCopy(context, journal, copy, { standByEvents: () => state.standByEvents, checkAgain });
    return second ? addTotals(first ?? undefined, second) : first;
  }

  return {
    async 'move-slots'(context, change) {
      const { copied, byDashboard } = await partitionMoves(context, await read(context), change.moves);
      const part = byDashboard.length > 0 ? () => moveByDashboard(context, byDashboard) : undefined;
      return runBothParts(context, part, { ...change, moves: copied });
    },

    async 'abort-moves'(context, change) {
      const { copied, byDashboard } = partitionByJournal(await read(context), change.moves);
      const part = byDashboard.length > 0 ? () => abortByDashboard(context, byDashboard) : undefined;
      return runBothParts(context, part, { ...change, moves: copied });
    },
  };
}

interface PartitionedMoves {
  readonly copied: Move[];
  readonly byDashboard: Move[];
}

async function partitionMoves(
  context: DashboardContext,
  topology: Topology,
  moves: readonly Move[],
): Promise<PartitionedMoves> {
  const inspect = (group: number): Promise<Server> => context.remotes.inspect(requireMaster(topology, group));
  const choosing = moves
    .filter(({ source }) => source !== UNASSIGNED)
    .map(async (move) => {
      const [source, target] = await Promise.all([inspect(move.source), inspect(move.target)]);
      return chooseMovers({ ...context, topology, viaDashboard: true }, { move, source, target });
    });
  const parts = (await allEnded(choosing)).flat();
  return partition(moves, slotsOfMoves(parts.filter(({ mover }) => mover === copyMover).map(({ move }) => move)));
}

/** Splits moves that have begun by whether the journal lists them as copies. It asks no server. */
function partitionByJournal({ journal }: Topology, moves: readonly Move[]): PartitionedMoves {
  return partition(moves, slotsOfMoves(journal.copies));
}

function partition(moves: readonly Move[], copiedSlots: readonly number[]): PartitionedMoves {
  const copied = new Set(copiedSlots);
  const select = (matches: (move: SlotMove) => boolean): Move[] => groupByPair(slotBySlot(moves).filter(matches));
  return { copied: select(({ slot }) => copied.has(slot)), byDashboard: select(({ slot }) => !copied.has(slot)) };
}
