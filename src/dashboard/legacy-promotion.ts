/**
 * The original's `--promote-server` takes the path of `server promote`. Failover scripts rely on two things that this
 * lacks: it replaces a dead master without `--force`, and it needs no password for that.
 */
import { setTimeout } from 'node:timers/promises';
import { RedisConnection } from '../clients/redis.js';
import { afterChanges, editCluster } from '../edit/edit.js';
import { planPromotion } from '../edit/promotion.js';
import type { ChangeOf } from '../model/change.js';
import { CodisError, failed, hasCode, messageOf, refused } from '../model/errors.js';
import { shellWord } from '../model/shell.js';
import { findServer, requireGroup, requireMaster, slotsInvolving } from '../model/topology.js';
import type { Proxy, Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { infoIfAlive } from '../replication/links.js';
import { sentinelsOf, unwatchForPromotion } from '../replication/sentinels.js';
import { refuseFailovers } from '../routing/failovers.js';
import { readTopology } from './context.js';
import type { DashboardContext } from './context.js';
import { isKnownEmpty } from './legacy-checks.js';
import { confirmRoutes } from './routes.js';
import { confirmWatches, sentinelSteps, updateSentinels } from './sentinel.js';
import { recordMaster } from './switchover.js';

type Promotion = Omit<ChangeOf<'promote-server'>, 'kind'>;

/** How long a failover waits for a sign that the master lives. */
const SIGN_OF_LIFE_MS = 2000;

export async function promoteAsOriginal(
  cluster: Cluster,
  context: DashboardContext,
  request: Promotion,
): Promise<void> {
  const { group, server } = request;
  const topology = await readTopology(context);
  refuseAsOriginal(topology, request);
  const master = requireMaster(topology, group);
  // The server is already the master if the dashboard has all but finished promoting it.
  const isMasterDead = server !== master && (await isDead(cluster, context, topology, request));
  const force = request.force || isMasterDead;
  if (context.lacksPassword) {
    if (!isMasterDead && server !== master) await refuseLiveWrites(context, topology, request);
    else if (isMasterDead)
      context.report.warn(`${master} is unreachable: writes that had not reached ${server} are lost`);
    await promoteByDashboard(context, topology, { ...request, force });
  } else {
    await editCluster(cluster, {
      urgent: true,
      dryRun: false,
      plan: (now) => planPromotion(cluster, now, server, force),
    });
  }
  if (!isMasterDead || request.force) return;
  // A sentinel that is down does not hold up a failover, but could undo it, and nobody has said that it stays down.
  await confirmWatches(context, await readTopology(context), { ifUnreachable: 'fail', reconfigure: false }).catch(
    (error: unknown) => {
      throw afterChanges(error, `${server} is now the master of group ${group}`);
    },
  );
}

function refuseAsOriginal(topology: Topology, { group, server }: Promotion): void {
  const { promoting } = requireGroup(topology, group);
  const found = findServer(topology, server);
  if (found?.group.id !== group) throw refused('server-missing', `group ${group} has no server ${server}`);
  if (found.index > 0 || promoting.state !== undefined) return;
  throw refused('server-in-use', `${server} is the master of group ${group} already`, {
    hint: `to finish a promotion that failed: codis-admin server promote ${shellWord(server)}`,
  });
}

/** A master that only this host cannot reach is still taking writes, so all who could know are asked. */
async function isDead(
  cluster: Cluster,
  context: DashboardContext,
  topology: Topology,
  { group, server }: Promotion,
): Promise<boolean> {
  const master = requireMaster(topology, group);
  const answer = await infoIfAlive(cluster, master).catch((error: unknown) => {
    if (!hasCode(error, 'auth-failed')) throw error;
    return error;
  });
  if (answer !== undefined) return false;
  const signs = await Promise.all([
    infoByDashboard(context, master).then((info) => info && 'answers the dashboard'),
    ...topology.proxies.map(
      async (proxy) => (await answersProxy(context, proxy, master)) && `answers proxy ${proxy.proxy_addr}`,
    ),
    isReceiving(context, server).then((is) => is && `is sending writes to ${server}`),
  ]);
  const sign = signs.find(Boolean);
  if (!sign) return true;
  throw refused(
    'master-unreachable',
    `${master} ${sign}, but does not answer this host, so its writes cannot be kept`,
    {
      hint: 'stop it, or run the command where the servers and proxies can be reached',
    },
  );
}

function infoByDashboard({ api }: DashboardContext, server: string): Promise<Record<string, string> | undefined> {
  return api.serverInfo(server).catch((error: unknown) => {
    if (!hasCode(error, 'dashboard-error')) throw error;
    return undefined;
  });
}

/** A proxy passes `PING ADDR` on to that server. Many have no password for clients, or the product's. */
async function answersProxy({ settings }: DashboardContext, proxy: Proxy, server: string): Promise<boolean> {
  const open = (auth: string): Promise<RedisConnection> =>
    RedisConnection.open(proxy.proxy_addr, { auth, timeoutMs: Math.min(settings.timeoutMs, SIGN_OF_LIFE_MS) });
  try {
    const connection = await open('').catch((error: unknown) => {
      if (!hasCode(error, 'auth-failed')) throw error;
      return open(settings.auth);
    });
    return (await connection.text(['PING', server]).finally(() => connection.close())) === 'PONG';
  } catch (error) {
    if (!(error instanceof CodisError)) throw error;
    return false;
  }
}

/** The link to a hung master stays up until `repl-timeout`, so only an offset that advances is a sign. */
async function isReceiving(context: DashboardContext, replica: string): Promise<boolean> {
  const before = await infoByDashboard(context, replica);
  if (before?.master_link_status !== 'up') return false;
  await setTimeout(SIGN_OF_LIFE_MS);
  const after = await infoByDashboard(context, replica);
  return after?.master_link_status === 'up' && after.slave_repl_offset !== before.slave_repl_offset;
}

/** Without the password no slot can be locked, so the old master must have nothing to lose. */
async function refuseLiveWrites({ api }: DashboardContext, topology: Topology, request: Promotion): Promise<void> {
  const { group, server } = request;
  const master = requireMaster(topology, group);
  const isServed = topology.proxies.length > 0 && slotsInvolving(topology, group).length > 0;
  if (!isServed && (await isKnownEmpty(api, master))) return;
  const message = `${master} is alive, and without the product's password its writes cannot be held until ${server} has them`;
  throw refused('auth-failed', message, { hint: 'pass product_auth with --auth or CODIS_AUTH' });
}

/** Sentinels take no password, a proxy shows its routes without one, and the dashboard logs in to the servers. */
async function promoteByDashboard(context: DashboardContext, topology: Topology, request: Promotion): Promise<void> {
  const { api, remotes, report } = context;
  const { group, server, force } = request;
  const roleOf = async (): Promise<string | undefined> => (await remotes.retrying(() => api.serverInfo(server))).role;
  // The dashboard would promote a dead server too.
  await roleOf();
  await refuseFailovers(remotes, topology, [group]);
  try {
    await unwatchForPromotion(context, topology, { kind: 'promote-server', ...request });
    await recordMaster(context, group, server);
  } catch (error) {
    // A dashboard that heard from the sentinels in mid-promotion would promote the wrong server.
    const now = await readTopology(context);
    if (sentinelsOf(now).length === 0 || requireGroup(now, group).promoting.state !== undefined) throw error;
    await sentinelSteps['resync-sentinels'](context, { kind: 'resync-sentinels' }).catch((cause: unknown) =>
      report.warn(`group ${group} may be unwatched: ${messageOf(cause)}`),
    );
    throw error;
  }
  try {
    if ((await roleOf()) !== 'master') {
      throw failed('not-a-master', `the dashboard has not detached ${server}, so it refuses writes`, {
        hint: `with --auth or CODIS_AUTH: codis-admin server promote ${shellWord(server)}`,
      });
    }
    const now = await readTopology(context);
    await confirmRoutes(context, now, slotsInvolving(now, group));
    await updateSentinels(context, force ? 'warn' : 'fail');
  } catch (error) {
    throw afterChanges(error, `${server} is now the recorded master of group ${group}`);
  }
}
