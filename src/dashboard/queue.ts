/** Follows the dashboard's queue of slots, and says why it stands still. */
import type { AdminApi } from '../clients/codis-api.js';
import { readDashboardState } from '../clients/dashboard.js';
import type { DashboardState } from '../clients/dashboard.js';
import { describeSlots } from '../model/change.js';
import { failed, hasCode, messageOf } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { unfinishedSlots } from '../model/moves.js';
import { formatDuration } from '../model/quantities.js';
import { shellWord } from '../model/shell.js';
import { pause } from '../model/stop.js';
import { slotOf } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import type { DashboardContext } from './context.js';

const POLL_MS = 200;
/** An idle dashboard looks at its queue once a second. */
const IDLE_MS = 2000;
/** After a failure it rests for six seconds, so by now it has tried again. */
const RETRIED_MS = 8000;

export function slotActionsCommand(address: string, turn: 'on' | 'off'): string {
  return `codis-admin --dashboard=${shellWord(address)} --slot-action --disabled=${Number(turn === 'off')}`;
}

export async function setSlotActions(api: AdminApi, turn: 'on' | 'off'): Promise<void> {
  await api.put('slots/action/disabled', [turn === 'off']);
}

/** Returns once no batch of keys is on its way. The dashboard then stands still until its actions are on again. */
export async function holdDashboard({ api, signal }: DashboardContext): Promise<void> {
  await setSlotActions(api, 'off');
  while ((await readDashboardState(api)).mover.executor > 0) await pause(POLL_MS / 4, signal);
}

/** Returns once none of the slots is queued or moving. `onLook` is given the metadata of each look. */
export async function waitForSlots(
  context: DashboardContext,
  known: Topology,
  slots: readonly number[],
  onLook: (topology: Topology) => Promise<void>,
): Promise<Topology> {
  let last = { signs: '', at: Date.now() };
  for (;;) {
    const state = await look(context, known);
    const { topology, mover } = state;
    // `onLook` may wait out a pause, which is not the dashboard standing still.
    const lookedAt = Date.now();
    await onLook(topology);
    last.at += Date.now() - lookedAt;
    const left = slots.filter((slot) => slotOf(topology, slot).action.state !== undefined);
    if (left.length === 0) return topology;
    // Of the whole queue, since someone else's slots may be ahead of ours.
    const signs = JSON.stringify([
      unfinishedSlots(topology),
      mover.progress.status.startsWith('[OK]') && mover.progress,
    ]);
    if (signs !== last.signs) last = { signs, at: Date.now() };
    const obstacle = await findObstacle(context, state, left, Date.now() - last.at);
    if (obstacle !== undefined) throw obstacle;
    await pause(POLL_MS, context.signal);
  }
}

/** A dashboard shows no state while it waits for a frozen proxy, so its silence may not be its own fault. */
async function look(context: DashboardContext, known: Topology): Promise<DashboardState> {
  try {
    return await readDashboardState(context.api);
  } catch (error) {
    if (!hasCode(error, 'dashboard-unreachable')) throw error;
    const dead = await findDeadProxy(context, known);
    if (dead !== undefined) throw failed('move-stuck', `${error.message}, and ${dead.cause}`, { hint: dead.hint });
    throw failed(error.code, error.message, { hint: 'restart it; or, to go on without it: codis-admin lock remove' });
  }
}

async function findObstacle(
  context: DashboardContext,
  { topology, mover }: DashboardState,
  left: readonly number[],
  stillMs: number,
): Promise<CodisError | undefined> {
  if (stillMs < IDLE_MS) return undefined;
  const { address } = context.api.peer;
  const stuck = (cause: string, hint: string): CodisError =>
    failed('move-stuck', `dashboard ${address} cannot move ${describeSlots(left)}: ${cause}`, { hint });
  if (mover.disabled) return stuck('its slot actions are disabled', slotActionsCommand(address, 'on'));
  // A big key takes long, and the dashboard has its own deadline for it.
  if (mover.executor > 0) return undefined;
  const dead = await findDeadProxy(context, topology);
  if (dead !== undefined) return stuck(dead.cause, dead.hint);
  if (stillMs < RETRIED_MS) return undefined;
  const promoting = topology.groups.find((group) => group.promoting.state !== undefined);
  if (promoting) return stuck(`group ${promoting.id} is in the middle of a promotion`, 'codis-admin check');
  if (mover.progress.status.startsWith('[ERROR]')) {
    return stuck(`it reports ${mover.progress.status}`, 'codis-admin check');
  }
  if (stillMs < RETRIED_MS + context.settings.migration.timeoutMs) return undefined;
  return stuck(`nothing has happened for ${formatDuration(stillMs)}`, "read the dashboard's log");
}

async function findDeadProxy(
  { remotes }: DashboardContext,
  { proxies }: Topology,
): Promise<{ cause: string; hint: string } | undefined> {
  const troubles = await Promise.all(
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
  return troubles.find((trouble) => trouble !== undefined);
}
