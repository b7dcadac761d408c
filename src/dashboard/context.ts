/** What a check and a step through a dashboard are given, and how they read and change its metadata. */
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

export const WITHOUT_DASHBOARD = 'stop the dashboard, and run the command on its coordinator';

/** `settings.migration.method` is the dashboard's own. */
export interface DashboardContext extends Context {
  readonly api: AdminApi;
  readonly pacing: Pacing;
  readonly meter: Meter;
  /** Whether `move stop` was requested. Unlike a signal, it also cancels the dashboard's queue. */
  readonly wasToldToStop: () => boolean;
  /** A command in the original's syntax may have no password, and can then only read from servers and proxies. */
  readonly lacksPassword?: boolean;
}

export interface CheckContext extends DashboardContext {
  /** The metadata as the plan's earlier changes will leave it. */
  readonly topology: Topology;
  /** The coordinator can be reached. */
  readonly hasJournal: boolean;
}

export type Checks<Kind extends Change['kind']> = Handlers<CheckContext, Kind>;

/**
 * A step applies one checked change. The dashboard refuses what is already done, and others may use it at the same
 * time, so a step reads the state before it calls.
 */
export type Steps<Kind extends Change['kind']> = Handlers<DashboardContext, Kind, Promise<MoveTotals | void>>;

export async function readTopology({ api, remotes }: DashboardContext): Promise<Topology> {
  return (await remotes.retrying(() => readDashboardState(api))).topology;
}

/**
 * Calls the dashboard unless `isDone` already holds, and returns the metadata as read back. A failed call may have
 * been applied, so the state is read again before each retry.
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

/**
 * A router for what the dashboard's API lacks: locking slots, and reading routes back.
 * It pushes the same routes as the dashboard would.
 */
export function routerFor(context: DashboardContext, topology: Topology): Router {
  return new Router(context, { topology, confirmLock: () => Promise.resolve() });
}
