/** Holds slots locked on the proxies up to a call to the dashboard, which has no way to wait under a lock itself. */
import { describeSlots } from '../model/change.js';
import { failed, messageOf } from '../model/errors.js';
import { allEnded } from '../model/stop.js';
import type { Topology } from '../model/topology.js';
import { readTopology, routerFor } from './context.js';
import type { DashboardContext } from './context.js';
import { confirmRoutes } from './routes.js';

interface LockedWork {
  /** Runs once no request on the slots is in flight. */
  prepare(): Promise<void>;
  /** Must have the dashboard push these slots, which ends the lock. */
  call(): Promise<unknown>;
}

/** Any push of the dashboard's ends our lock, and nothing of its own locks again. So what is locked now has been throughout. */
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
    // Found dead here, the dashboard has changed nothing, and the old routes are still right.
    await confirmLocked(context, await readTopology(context), slots);
  } catch (error) {
    // Someone else may have changed them, though.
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
