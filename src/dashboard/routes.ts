/** Gets the routes of a dashboard's metadata onto the proxies: through the dashboard, and directly where it fails. */
import { failed, hasCode, messageOf } from '../model/errors.js';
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
  const failure = await failureOf(context, () => context.api.put('group/resync', [group]));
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
    context.remotes.retrying(() => routerFor(context, known).verify(slotsAtRest(known, slots), proxies));
  try {
    await verify(topology);
  } catch (error) {
    if (!hasCode(error, 'proxy-stale')) throw error;
    context.report.detail(`${error.message}; pushing directly`);
    // Read before and after, since the dashboard goes on working.
    const now = await readTopology(context);
    await context.remotes.retrying(() => routerFor(context, { ...now, proxies }).push(slotsAtRest(now, slots)));
    await verify(await readTopology(context));
  }
}

/** Sends a call that only pushes, and so can be repeated. Gives the dashboard's error, if it never got through. */
export function failureOf({ remotes }: DashboardContext, call: () => Promise<unknown>): Promise<string | undefined> {
  return remotes.retrying(call).then(
    () => undefined,
    (error: unknown) => {
      if (!hasCode(error, 'dashboard-error')) throw error;
      return messageOf(error);
    },
  );
}

/** A slot that the dashboard is moving can change its route between two looks, so only the others can be verified. */
export function slotsAtRest(topology: Topology, slots: readonly number[]): number[] {
  return slots.filter((slot) => slotOf(topology, slot).action.state === undefined);
}
