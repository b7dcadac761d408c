/** What the original's command lines need: the admin APIs as they are, and the checks that are added to them. */
import type { AdminApi } from '../clients/codis-api.js';
import type { Context } from '../clients/context.js';
import { readDashboardState, SERVE_OWNER } from '../clients/dashboard.js';
import { refuseStrandedKeys } from '../migrate/assign.js';
import type { Assignment } from '../migrate/assign.js';
import { describeSlots } from '../model/change.js';
import { CodisError, hasCode, refused } from '../model/errors.js';
import { servingGroup } from '../model/routes.js';
import type { Route } from '../model/routes.js';
import { masterOf, slotOf, UNASSIGNED } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { refuseFailovers } from '../routing/failovers.js';
import { checkRoutesOf, checkTableOf } from '../routing/route-check.js';

export { AdminApi, readOverview } from '../clients/codis-api.js';
export type { Segment } from '../clients/codis-api.js';
export type { DashboardStats, PolledStats } from '../clients/dashboard.js';

const FORCE_HINT = 'or add --force to assign the slots all the same';

export function isServe({ model }: AdminApi): boolean {
  return model.owner === SERVE_OWNER;
}

/** The original needs no password, so a server is asked only if the dashboard cannot tell that it is empty. */
export async function refuseStrandingAssignment(
  context: Context,
  api: AdminApi,
  assignment: Assignment,
): Promise<void> {
  const { topology } = await readDashboardState(api);
  // The dashboard refuses this one, in its own words.
  if (assignment.group !== UNASSIGNED && masterOf(topology, assignment.group) === undefined) return;
  const started = assignment.slots
    .map((id) => slotOf(topology, id))
    .filter((slot) => slot.group_id !== UNASSIGNED && servingGroup(slot) !== slot.group_id);
  if (started.length > 0) {
    throw refused('move-unfinished', `the move of ${describeSlots(started.map(({ id }) => id))} is unfinished`, {
      hint: `codis-admin slot-migrate --resume, ${FORCE_HINT}`,
    });
  }
  const empty = await Promise.all(topology.groups.map((group) => isKnownEmpty(api, group.servers[0]?.server)));
  const groups = topology.groups.filter((_, index) => !empty[index]);
  try {
    await refuseStrandedKeys(context, { ...topology, groups }, assignment);
  } catch (error) {
    if (hasCode(error, 'auth-failed')) {
      throw refused('slots-unverified', `these slots may have keys, and ${error.message}`, {
        hint: `pass product_auth with --auth or CODIS_AUTH, ${FORCE_HINT}`,
      });
    }
    if (!hasCode(error, 'slots-have-keys')) throw error;
    throw new CodisError(error.kind, error.code, error.message, { hint: `${error.hint}, ${FORCE_HINT}` });
  }
}

/** Before a dashboard brings a proxy online, which goes by its admin address or its token. */
export async function refuseOldRoutes(context: Context, api: AdminApi, name: string): Promise<void> {
  const readAgain = async (): Promise<Topology> => (await readDashboardState(api)).topology;
  const topology = await readAgain();
  const proxy = topology.proxies.find(({ token }) => token === name) ?? { admin_addr: name, datacenter: '' };
  // A dashboard pushes the master that it has recorded.
  await refuseFailovers(
    context.remotes,
    topology,
    topology.groups.map(({ id }) => id),
  );
  async function askDashboard(server: string, error: CodisError): Promise<boolean> {
    if (await isKnownEmpty(api, server)) return true;
    if (error.code !== 'auth-failed') return false;
    throw refused(
      'slots-unverified',
      `no proxy serves these routes yet, and they cannot be checked: ${error.message}`,
      {
        hint: 'pass product_auth with --auth or CODIS_AUTH, or add --force to bring the proxy online all the same',
      },
    );
  }
  await checkRoutesOf(context, proxy, { topology, readAgain, isKnownEmpty: askDashboard });
}

/** Checks the routes that an offline proxy still holds, before it is started with them. */
export async function refuseOldTable(context: Context, api: AdminApi): Promise<void> {
  if ((await api.get<{ online?: boolean }>('stats')).online) return;
  await checkTableOf(context, api.peer.address, await api.get<Route[]>('slots'));
}

export async function isKnownEmpty(api: AdminApi, server: string | undefined): Promise<boolean> {
  if (server === undefined) return true;
  const info = await api.serverInfo(server).catch(() => undefined);
  // Pika lists its keys otherwise, and a server that is loading has not counted its own yet.
  if (info === undefined || 'pika_version' in info || info.loading === '1') return false;
  return !Object.keys(info).some((name) => /^db\d+$/.test(name));
}
