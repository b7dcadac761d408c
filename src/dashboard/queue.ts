/** The dashboard's queue of slots: adding and cancelling, waiting for it, and finding why it is stalled. */
import type { AdminApi } from '../clients/codis-api.js';
import { readDashboardState } from '../clients/dashboard.js';
import type { DashboardState } from '../clients/dashboard.js';
import { describeSlots } from '../model/change.js';
import { failed, hasCode, messageOf } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { groupByPair, unfinishedSlots } from '../model/moves.js';
import type { SlotMove } from '../model/moves.js';
import { formatDuration } from '../model/quantities.js';
import { shellWord } from '../model/shell.js';
import { slotRuns } from '../model/slots.js';
import { pause } from '../model/stop.js';
import { slotOf } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { hasArrived, idsOf, isQueued } from '../plan/dashboard-waves.js';
import { readTopology } from './context.js';
import type { DashboardContext } from './context.js';

const POLL_MS = 200;
/** An idle dashboard looks at its queue once a second. */
const IDLE_MS = 2000;
/** After a failure a dashboard sleeps for six seconds, so by this time it has retried. */
const RETRIED_MS = 8000;

export async function enqueue(context: DashboardContext, wave: readonly SlotMove[]): Promise<void> {
  const topology = await readTopology(context);
  const fresh = wave.filter((move) => !isQueued(topology, move) && !hasArrived(topology, move));
  // Nothing keeps others from using the dashboard, and a slot that has another owner now was never checked.
  refuseChangedByOthers(fresh.filter(({ slot, source }) => slotOf(topology, slot).group_id !== source));
  for (const { target, slots } of groupByPair(fresh)) {
    for (const [from, to] of slotRuns(slots))
      await context.api.withLongTimeout.put('slots/action/create-range', [from, to, target]);
  }
}

/** From the head of the queue, since cancelling a slot is quicker than moving one. */
export async function cancelPending(context: DashboardContext, slots: readonly SlotMove[]): Promise<void> {
  const topology = await readTopology(context);
  const pending = slots
    .map(({ slot }) => slotOf(topology, slot))
    .filter(({ action }) => action.state === 'pending')
    .sort((a, b) => (a.action.index ?? 0) - (b.action.index ?? 0));
  for (const { id } of pending) {
    await context.api.put('slots/action/remove', [id]).catch(async (error: unknown) => {
      // It is no failure if the dashboard has just started the slot.
      if (!hasCode(error, 'dashboard-error')) throw error;
      if (slotOf(await readTopology(context), id).action.state === 'pending') throw error;
    });
  }
}

export function refuseChangedByOthers(slots: readonly SlotMove[]): void {
  if (slots.length === 0) return;
  throw failed('metadata-changed', `someone else cancelled or redirected the move of ${describeSlots(idsOf(slots))}`);
}

export function slotActionsCommand(address: string, turn: 'on' | 'off'): string {
  return `codis-admin --dashboard=${shellWord(address)} --slot-action --disabled=${Number(turn === 'off')}`;
}

export async function setSlotActions(api: AdminApi, turn: 'on' | 'off'): Promise<void> {
  await api.put('slots/action/disabled', [turn === 'off']);
}

/** Disables the dashboard's slot actions, and returns once no batch of keys is in flight. */
export async function pauseDashboard({ api, signal }: DashboardContext): Promise<void> {
  await setSlotActions(api, 'off');
  while ((await readDashboardState(api)).mover.executor > 0) await pause(POLL_MS / 4, signal);
}

/** Returns once none of the slots is queued or moving. `onPoll` gets the metadata of each poll. */
export async function waitForSlots(
  context: DashboardContext,
  known: Topology,
  slots: readonly number[],
  onPoll: (topology: Topology) => Promise<void>,
): Promise<Topology> {
  let last = { progress: '', at: Date.now() };
  for (;;) {
    const state = await pollState(context, known);
    const { topology, mover } = state;
    // `onPoll` may wait out a pause, which does not count as a stall.
    const polledAt = Date.now();
    await onPoll(topology);
    last.at += Date.now() - polledAt;
    const left = slots.filter((slot) => slotOf(topology, slot).action.state !== undefined);
    if (left.length === 0) return topology;
    // Progress is measured on the whole queue, since someone else's slots may be ahead of ours.
    const progress = JSON.stringify([
      unfinishedSlots(topology),
      mover.progress.status.startsWith('[OK]') && mover.progress,
    ]);
    if (progress !== last.progress) last = { progress, at: Date.now() };
    const cause = await findStallCause(context, state, left, Date.now() - last.at);
    if (cause !== undefined) throw cause;
    await pause(POLL_MS, context.signal);
  }
}

/** A dashboard does not answer while it waits for a frozen proxy, so the proxies are checked before it is blamed. */
async function pollState(context: DashboardContext, known: Topology): Promise<DashboardState> {
  try {
    return await readDashboardState(context.api);
  } catch (error) {
    if (!hasCode(error, 'dashboard-unreachable')) throw error;
    const dead = await findDeadProxy(context, known);
    if (dead !== undefined) throw failed('move-stuck', `${error.message}, and ${dead.cause}`, { hint: dead.hint });
    throw failed(error.code, error.message, { hint: 'restart it; or, to go on without it: codis-admin lock remove' });
  }
}

async function findStallCause(
  context: DashboardContext,
  { topology, mover }: DashboardState,
  left: readonly number[],
  stalledMs: number,
): Promise<CodisError | undefined> {
  if (stalledMs < IDLE_MS) return undefined;
  const { address } = context.api.peer;
  const stuck = (cause: string, hint: string): CodisError =>
    failed('move-stuck', `dashboard ${address} cannot move ${describeSlots(left)}: ${cause}`, { hint });
  if (mover.disabled) return stuck('its slot actions are disabled', slotActionsCommand(address, 'on'));
  // A big key takes long, and the dashboard has its own deadline for it.
  if (mover.executor > 0) return undefined;
  const dead = await findDeadProxy(context, topology);
  if (dead !== undefined) return stuck(dead.cause, dead.hint);
  if (stalledMs < RETRIED_MS) return undefined;
  const promoting = topology.groups.find((group) => group.promoting.state !== undefined);
  if (promoting) return stuck(`group ${promoting.id} is in the middle of a promotion`, 'codis-admin check');
  if (mover.progress.status.startsWith('[ERROR]')) {
    return stuck(`it reports ${mover.progress.status}`, 'codis-admin check');
  }
  if (stalledMs < RETRIED_MS + context.settings.migration.timeoutMs) return undefined;
  return stuck(`nothing has happened for ${formatDuration(stalledMs)}`, "read the dashboard's log");
}

async function findDeadProxy(
  { remotes }: DashboardContext,
  { proxies }: Topology,
): Promise<{ cause: string; hint: string } | undefined> {
  const failures = await Promise.all(
    proxies.map((proxy) =>
      remotes
        .proxy(proxy)
        .stats()
        .then(
          () => undefined,
          (error: unknown) => ({
            cause: messageOf(error),
            hint: `bring it back; or, if it is gone for good: codis-admin proxy remove ${shellWord(proxy.admin_addr)} --force`,
          }),
        ),
    ),
  );
  return failures.find((failure) => failure !== undefined);
}
