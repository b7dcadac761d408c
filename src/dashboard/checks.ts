/** What a dashboard cannot do, or cannot do safely. These run after the checks that every change gets. */
import { pathSegment } from '../clients/codis-api.js';
import { readDashboardState } from '../clients/dashboard.js';
import { refuseStaleJournal } from '../migrate/check-proxies.js';
import { harmOfSemiAsync } from '../migrate/slotsmgrt/method.js';
import { describeSlots } from '../model/change.js';
import type { Change, ChangeOf, Handlers } from '../model/change.js';
import { CodisError, refused, usage } from '../model/errors.js';
import { slotsOfMoves, unfinishedSlots } from '../model/moves.js';
import type { SlotMove } from '../model/moves.js';
import { counted } from '../model/quantities.js';
import type { Pacing } from '../model/settings.js';
import { shellWord } from '../model/shell.js';
import { allEnded } from '../model/stop.js';
import { findServer, masterOf, requireGroup, requireMaster, slotOf, UNASSIGNED } from '../model/topology.js';
import type { Move, Topology } from '../model/topology.js';
import { fitsOneWave, isQueued, slotBySlot } from '../plan/dashboard-waves.js';
import { refuseFailovers } from '../routing/failovers.js';
import { readPromptTables } from '../routing/proxy-tables.js';
import type { DashboardContext } from './context.js';
import { onlyCopies, partByJournal, partMoves } from './movers.js';
import { slotActionsCommand } from './queue.js';

interface CheckContext extends DashboardContext {
  /** As the plan's earlier changes will leave it. */
  readonly topology: Topology;
  /** The coordinator can be reached. */
  readonly hasJournal: boolean;
}

const WITHOUT_DASHBOARD = 'stop the dashboard, and run the command on its coordinator';

const CHECKS: Partial<Handlers<CheckContext>> = {
  'remove-product'({ api }, { product }) {
    const message = `product ${product} is locked by the dashboard at ${api.peer.address}`;
    throw new CodisError('locked', 'locked', message, { hint: WITHOUT_DASHBOARD });
  },

  async 'add-server'({ remotes, topology }, { server, datacenter }) {
    if (datacenter !== '') pathSegment(datacenter);
    const known = findServer(topology, server);
    if (known !== undefined && known.member.datacenter !== datacenter) {
      throw refused('dashboard-cannot', `a dashboard cannot change the datacenter of ${server}`, {
        hint: `remove the server and add it again; or ${WITHOUT_DASHBOARD}`,
      });
    }
    if (known !== undefined || (await remotes.inspect(server)).flavour !== 'stock') return;
    throw refused('dashboard-cannot', `${server} has no slot commands, so a dashboard would not add it`, {
      hint: WITHOUT_DASHBOARD,
    });
  },

  async 'promote-server'({ api, topology }, { group, server, force }) {
    const { promoting, servers } = requireGroup(topology, group);
    const chosen = servers[promoting.index ?? 0]?.server;
    if (promoting.state !== undefined && chosen !== undefined && chosen !== server) {
      throw refused('promotion-unfinished', `a dashboard cannot turn back from promoting ${chosen}`, {
        hint: `codis-admin server promote ${shellWord(chosen)}; or ${WITHOUT_DASHBOARD}`,
      });
    }
    // Its own pushes would end our lock, and it refuses to promote while any key is on its way.
    const { topology: now, mover } = await readDashboardState(api);
    const queued = unfinishedSlots(now).map(({ slot }) => slot);
    if (force || mover.disabled || queued.length === 0) return;
    throw refused('move-unfinished', `dashboard ${api.peer.address} is moving ${describeSlots(queued)}`, {
      hint: `wait with codis-admin slot-migrate --resume, or hold it: ${slotActionsCommand(api.peer.address, 'off')}`,
    });
  },

  // A dashboard pushes the master that it has recorded.
  'add-proxy': refuseAnyFailover,
  'resync-proxy': refuseAnyFailover,
  'resync-group': ({ remotes, topology }, { group }) => refuseFailovers(remotes, topology, [group]),
  'set-replica-reads': ({ remotes, topology }, { group }) => refuseFailovers(remotes, topology, [group]),

  async 'move-slots'(context, change) {
    const { copied, byDashboard: moves } = await partMoves(context, context.topology, change.moves);
    await checkCopies(context, copied);
    if (moves.length === 0) return;
    const queued = slotBySlot(moves).filter((move) => isQueued(context.topology, move));
    // What is queued moves whatever we say, and must not keep a copy from its pace.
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
    const { copied, byDashboard } = partByJournal(context.topology, moves);
    if (copied.length > 0) await refuseStaleCopies(context);
    else checkPacing(context);
    const slots = slotsOfMoves(byDashboard);
    if (slots.some((slot) => slotOf(context.topology, slot).action.state !== 'pending')) {
      await refuseDisabledActions(context);
    }
  },
};

export async function checkDashboardCan<Kind extends Change['kind']>(
  context: CheckContext,
  change: ChangeOf<Kind> & { kind: Kind },
): Promise<void> {
  await CHECKS[change.kind]?.(context, change);
}

function refuseAnyFailover({ remotes, topology }: CheckContext): Promise<void> {
  const groups = topology.groups.map(({ id }) => id);
  return refuseFailovers(remotes, topology, groups);
}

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

/** Slots that are queued already move whatever we say, so for them alone a refusal would help nobody. */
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
  const harm = harmOfSemiAsync(proxies, sources);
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
  const { copied: begun } = partByJournal(topology, moves);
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
  refuseStaleJournal(onlyCopies(topology), await readPromptTables(remotes, topology));
}
