/** Gets a dashboard's routes onto the proxies, directly where it fails, and locks slots around a call to it. */
import { describeSlots } from '../model/change.js';
import { failed, hasCode, messageOf } from '../model/errors.js';
import { allEnded } from '../model/stop.js';
import { slotOf, slotsInvolving } from '../model/topology.js';
import type { Proxy, Topology } from '../model/topology.js';
import { readTopology, routerFor } from './context.js';
import type { DashboardContext } from './context.js';

/** Only the dashboard can clear its `out_of_sync` mark. `ifMarkStays` says what follows when it could not. */
export async function resyncGroup(
  context: DashboardContext,
  group: number,
  ifMarkStays: 'warn' | 'fail' = 'warn',
): Promise<void> {
  const failure = await tryPush(context, () => context.api.put('group/resync', [group]));
  const topology = await readTopology(context);
  await confirmRoutes(context, topology, slotsInvolving(topology, group));
  if (failure === undefined) return;
  const message = `${failure}; the proxies have the routes of group ${group}, but it may show as out of sync`;
  const hint = `once the dashboard reaches every proxy: codis-admin group resync ${group}`;
  if (ifMarkStays === 'fail') throw failed('dashboard-error', message, { hint });
  context.report.warn(`${message}; ${hint}`);
}

/** Reads the routes back, and pushes them itself if a proxy has others, or is still locked. */
export async function confirmRoutes(
  context: DashboardContext,
  topology: Topology,
  slots: readonly number[],
  proxies: readonly Proxy[] = topology.proxies,
): Promise<void> {
  const verify = (known: Topology): Promise<void> =>
    context.remotes.retrying(() => routerFor(context, known).verify(idleSlots(known, slots), proxies));
  try {
    await verify(topology);
  } catch (error) {
    if (!hasCode(error, 'proxy-stale')) throw error;
    context.report.detail(`${error.message}; pushing directly`);
    // Read before and after, since the dashboard goes on working.
    const now = await readTopology(context);
    await context.remotes.retrying(() => routerFor(context, { ...now, proxies }).push(idleSlots(now, slots)));
    await verify(await readTopology(context));
  }
}

/** Sends a call that only pushes, and so can be retried. Returns the dashboard's error if it never succeeded. */
export function tryPush({ remotes }: DashboardContext, call: () => Promise<unknown>): Promise<string | undefined> {
  return remotes.retrying(call).then(
    () => undefined,
    (error: unknown) => {
      if (!hasCode(error, 'dashboard-error')) throw error;
      return messageOf(error);
    },
  );
}

/** A slot that the dashboard is moving can change its route between two looks, so only the others can be verified. */
export function idleSlots(topology: Topology, slots: readonly number[]): number[] {
  return slots.filter((slot) => slotOf(topology, slot).action.state === undefined);
}

interface LockedWork {
  /** Runs once no request on the slots is in flight. */
  prepare(): Promise<void>;
  /** Must have the dashboard push these slots, which ends the lock. */
  call(): Promise<unknown>;
}

/**
 * Any push by the dashboard unlocks our slots, and it never locks them again. So a slot locked now has been locked
 * throughout.
 */
export async function confirmLocked(
  { remotes }: DashboardContext,
  { proxies }: Topology,
  slots: readonly number[],
): Promise<void> {
  await allEnded(
    proxies.map(async (proxy) => {
      const routes = await remotes.retrying(() => remotes.proxy(proxy).routes());
      const open = slots.filter((slot) => routes[slot]?.backend_addr !== undefined && routes[slot].locked !== true);
      if (open.length === 0) return;
      throw failed('lock-broken', `someone else has unlocked ${describeSlots(open)} on proxy ${proxy.admin_addr}`, {
        hint: 'run the command again, and make no other change through the dashboard meanwhile',
      });
    }),
  );
}

export async function whileLocked(
  context: DashboardContext,
  topology: Topology,
  slots: readonly number[],
  work: LockedWork,
): Promise<void> {
  const router = routerFor(context, topology);
  await router.lock(slots);
  try {
    await work.prepare();
    // If the dashboard is found dead here, it has changed nothing, and the old routes are still right.
    await confirmLocked(context, await readTopology(context), slots);
  } catch (error) {
    // Read the routes again, since someone else may have changed them.
    await routerFor(context, await readTopology(context).catch(() => topology)).push(slots);
    throw error;
  }
  try {
    await work.call();
  } catch (error) {
    if (slots.length === 0) throw error;
    // The call may have been applied, in whole or in part. Only the dashboard knows which routes are right now.
    await readTopology(context)
      .then((now) => confirmRoutes(context, now, slots))
      .catch(() => {
        throw failed('proxy-unconfirmed', `${messageOf(error)}; proxies may hold ${describeSlots(slots)} locked`, {
          hint: 'once the dashboard and every proxy answer, run the command again, then codis-admin proxy resync',
          cause: error,
        });
      });
    throw error;
  }
}
