import type { AdminApi } from '../clients/codis-api.js';
import type { Context } from '../clients/context.js';
import { readDashboardState } from '../clients/dashboard.js';
import type { Change, Handlers } from '../model/change.js';
import { failed } from '../model/errors.js';
import type { MoveTotals } from '../model/progress.js';
import type { Pacing } from '../model/settings.js';
import type { Topology } from '../model/topology.js';
import { Router } from '../routing/router.js';
import type { Meter } from '../run/meter.js';

/** `settings.migration.method` is the dashboard's own. */
export interface DashboardContext extends Context {
  readonly api: AdminApi;
  readonly pacing: Pacing;
  readonly meter: Meter;
  /** `move stop` has asked for the end, which unlike a signal stops the dashboard too. */
  readonly wasToldToStop: () => boolean;
  /** A line in the original's syntax may have been given none, and can then only read. */
  readonly lacksPassword?: boolean;
}

/**
 * A step carries out one checked change. The dashboard refuses what is already done, and others may use it at the
 * same time, so a step looks before it calls.
 */
export type Steps<Kind extends Change['kind']> = Handlers<DashboardContext, Kind, Promise<MoveTotals | void>>;

export async function readTopology({ api, remotes }: DashboardContext): Promise<Topology> {
  return (await remotes.retrying(() => readDashboardState(api))).topology;
}

/**
 * Has the dashboard change its metadata, unless `isDone` already, and gives the metadata as it is read back. A call
 * that failed may have been applied, so it is sent again only after another look.
 */
export async function editMetadata(
  context: DashboardContext,
  isDone: (topology: Topology) => boolean,
  call: () => Promise<unknown>,
): Promise<Topology> {
  await context.remotes.retrying(async () => {
    if (!isDone((await readDashboardState(context.api)).topology)) await call();
  });
  return confirmMetadata(context, isDone);
}

export async function confirmMetadata(
  context: DashboardContext,
  isDone: (topology: Topology) => boolean,
): Promise<Topology> {
  const topology = await readTopology(context);
  if (isDone(topology)) return topology;
  const message = `dashboard ${context.api.peer.address} accepted the change, but its metadata does not show it`;
  throw failed('metadata-changed', message, { hint: 'see who else is using it, then run the command again' });
}

/** For what the API lacks: holding slots locked, and reading routes back. It pushes what the dashboard itself would. */
export function routerFor(context: DashboardContext, topology: Topology): Router {
  return new Router(context, { topology, confirmLock: () => Promise.resolve() });
}
