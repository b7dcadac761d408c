/** What must hold before a server is promoted, or a failover is recorded. */
import { canLoad, describeCannotLoad } from '../clients/server-info.js';
import type { ServerInfo } from '../clients/server-info.js';
import { runOf } from '../health/findings/moves.js';
import { checkMaster } from '../migrate/check-master.js';
import { refuseUnregisteredProxies } from '../migrate/check-proxies.js';
import { describeSlots } from '../model/change.js';
import type { ChangeOf } from '../model/change.js';
import { hasCode, refused } from '../model/errors.js';
import { groupByPair, slotsOfMoves, unfinishedSlots } from '../model/moves.js';
import { counted, formatBytes } from '../model/quantities.js';
import { shellWord } from '../model/shell.js';
import { allEnded } from '../model/stop.js';
import { requireGroup, requireMaster, slotsOwnedBy } from '../model/topology.js';
import { follows, infoIfAlive, isLoading, keyCount, numberField, syncHint } from '../replication/links.js';
import { divergenceOf, hasAllKeys, receivesWrites, waitingForBlockedProxies } from '../replication/promotion.js';
import { refuseFixedRole } from '../replication/role.js';
import { readConfig } from '../replication/server-config.js';
import { refuseFewerDatabases } from '../replication/sync-safety.js';
import { awaitFailoverEnd, findFailovers, refuseFailovers } from '../routing/failovers.js';
import { obeysMaxMemory } from '../routing/full-replica.js';
import type { CheckContext, Checks } from './context.js';
import { checkGroupPush, requireIdleGroup } from './group.js';
import { refuseUnreachableSentinels } from './sentinel.js';

type Promotion = ChangeOf<'promote-server'>;

export const promotionChecks: Checks<'promote-server' | 'adopt-master'> = {
  async 'promote-server'(context, change) {
    const { cluster, topology } = context;
    const { group, server, force } = change;
    const { promoting, servers } = requireGroup(topology, group);
    const master = requireMaster(topology, group);
    // A resumed promotion may have slots locked, and only the step can unlock them. It makes its own checks, and rolls
    // back if needed.
    if (promoting.state !== undefined && [master, servers[promoting.index ?? 0]?.server].includes(server)) return;
    if (!force) requireIdleGroup(context, group);
    await awaitFailoverEnd(cluster, topology, [group]);
    await refuseFailovers(cluster.remotes, topology, [group]);
    if (server === master) return void (await checkMaster(cluster, topology, group));

    const candidate = await cluster.remotes.info(server);
    const others = servers.map((member) => member.server).filter((other) => other !== server);
    // Together, so that several hung servers cost one timeout.
    const [old] = await Promise.all([infoIfAlive(cluster, master), checkOthers(context, change, candidate, others)]);
    if (old === undefined) await checkTakeover(context, change, candidate);
    else await checkSwitchover(context, candidate, old, force);
    if (!candidate.isMaster) await refuseFixedRole(cluster, server);
    const checkPush = (): Promise<void> => checkGroupPush(context, group, { replaced: [server, ...others], force });
    await (old === undefined ? waitingForBlockedProxies(cluster, master, checkPush) : checkPush());
    if (force) return;
    refuseUnregisteredProxies(topology, (await cluster.store?.readJodis(topology.product)) ?? []);
    await refuseInterruptedMoves(context, group);
    await refuseUnwritable(context, candidate);
    await refuseUnreachableSentinels(context, 'would later undo the promotion');
  },

  async 'adopt-master'(context, { group, server }) {
    const { cluster, topology } = context;
    requireIdleGroup(context, group);
    const recorded = requireMaster(topology, group);
    // The elected master is recorded even if it has died since: until then, no other server can replace it.
    const candidate = await infoIfAlive(cluster, server);
    if (candidate?.isMaster === false) {
      const message = `${server} is a replica of ${candidate.masterAddress}, not a master`;
      throw refused('not-a-master', message, { hint: 'codis-admin check' });
    }
    // A hung old master blocks a proxy that is switching to the master that Sentinel elected.
    const old = server === recorded ? candidate : await infoIfAlive(cluster, recorded).catch(() => undefined);
    const replaced = [server, ...requireGroup(topology, group).servers.map((member) => member.server)];
    const checkPush = (): Promise<void> => checkGroupPush(context, group, { replaced });
    await (old === undefined ? waitingForBlockedProxies(cluster, recorded, checkPush) : checkPush());
    if (server === recorded || (await findFailovers(cluster.remotes, topology)).get(group) === server) return;
    if (old !== undefined && (await follows(cluster, old, server))) return;
    throw refused(
      'no-failover',
      `neither a sentinel nor ${recorded} says that ${server} is the master of group ${group}`,
      {
        hint: `codis-admin server promote ${shellWord(server)}`,
      },
    );
  },
};

/**
 * The servers that are to follow the new master. One that is down is left behind, and with `--force` so is any
 * other.
 */
async function checkOthers(
  { cluster }: CheckContext,
  { force }: Promotion,
  candidate: ServerInfo,
  others: readonly string[],
): Promise<void> {
  const check = async (server: string): Promise<void> => {
    try {
      const info = await infoIfAlive(cluster, server);
      if (info === undefined) return;
      if (!canLoad(info, candidate)) {
        const loss = 'it will keep its old data and get no new writes';
        cluster.report.warn(`${describeCannotLoad(info, candidate)}, so it cannot follow the new master: ${loss}`);
      }
      await refuseFixedRole(cluster, server);
    } catch (error) {
      if (!hasCode(error, 'auth-failed', 'role-fixed')) throw error;
      if (force) return;
      const message = `${error.message}; it could not be attached to the new master`;
      throw refused(error.code, message, { hint: `${error.hint}; or leave it behind with --force` });
    }
  };
  await allEnded(others.map(check));
}

async function checkSwitchover(
  { cluster }: CheckContext,
  candidate: ServerInfo,
  master: ServerInfo,
  force: boolean,
): Promise<void> {
  const { address } = candidate;
  if (await follows(cluster, master, address)) {
    // The roles were swapped, and only the metadata and the routes are behind.
    if (candidate.isMaster) return;
    // A promotion beside a dashboard was killed between its two commands, so each follows the other.
    if ((await follows(cluster, candidate, master.address)) && hasAllKeys(candidate, master)) return;
  }
  if (!(await receivesWrites(cluster, candidate, master))) {
    const message = `${address} is not replicating ${master.address}, so promoting it would lose writes`;
    if (canLoad(candidate, master)) throw refused('replica-not-synced', message, { hint: syncHint(candidate) });
    throw refused('replica-not-synced', `${describeCannotLoad(candidate, master)}, so promoting it would lose writes`, {
      hint: `to give them up, stop ${master.address} and add --force`,
    });
  }
  await refuseFewerDatabases(cluster, candidate, master, 'all');
  const divergence = divergenceOf(candidate, master);
  if (divergence === undefined) return;
  if (!force) throw divergence;
  cluster.report.warn(`${divergence.message}; whatever it lacks is lost`);
}

/** With the master unreachable, there is no way to tell which writes the replica has missed. */
async function checkTakeover(context: CheckContext, change: Promotion, candidate: ServerInfo): Promise<void> {
  const { cluster, topology } = context;
  const { group, server, force } = change;
  const master = requireMaster(topology, group);
  if (isLoading(candidate)) {
    throw refused('server-loading', `server ${server} is still loading its data`, { hint: 'run the command again' });
  }
  const silence = numberField(candidate, 'master_link_down_since_seconds');
  const slots = slotsOwnedBy(topology, group);
  const data = slots.length === 0 ? 'its data' : `the data of ${describeSlots(slots)}`;
  const lost = (await follows(cluster, candidate, master))
    ? `every write that had not reached ${server}${silence > 0 ? ` when its link fell, ${silence}s ago,` : ''} may be lost`
    : `${server} is not its replica, so all that it lacks of ${data} may be lost`;
  const keys = `${server} holds ${counted(keyCount(candidate), 'key')}`;
  const message = `${master}, the master of group ${group}, is unreachable: ${lost}; ${keys}`;
  if (force) return cluster.report.warn(message);
  throw refused('master-unreachable', message, {
    hint: `make sure that it stays stopped, then: codis-admin server promote ${shellWord(server)} --force`,
  });
}

/**
 * The proxies' lock does not stop a server-to-server transfer, which could still write to the old master. Only a run
 * that died can have left one: a live run lends the lock, and a stopped run ends, with no transfer in flight.
 */
async function refuseInterruptedMoves({ cluster, topology }: CheckContext, group: number): Promise<void> {
  const started = unfinishedSlots(topology).filter(
    ({ source, target, state }) => state !== 'pending' && (source === group || target === group),
  );
  const runs = started.length === 0 ? [] : ((await (await cluster.records())?.readRuns()) ?? []);
  const slots = slotsOfMoves(
    groupByPair(started).filter((move) => {
      const run = runOf({ runs, recorded: topology }, move);
      // A dashboard goes on with its own slots whatever the run does.
      const isOurs = run?.kind === 'move' || move.slots.every((slot) => !topology.slots[slot]?.action.state);
      return run === undefined || !isOurs || run.state === 'interrupted';
    }),
  );
  if (slots.length === 0) return;
  throw refused('move-unfinished', `group ${group} is in the middle of moving ${describeSlots(slots)}`, {
    hint: 'codis-admin slot-migrate --resume; if the move cannot finish on this master, add --force',
  });
}

/** A replica ignores `maxmemory` and `min-slaves-to-write`, but would enforce them once promoted. */
async function refuseUnwritable({ cluster }: CheckContext, candidate: ServerInfo): Promise<void> {
  const { address, maxMemory, usedMemory } = candidate;
  // One that evicts already is at its limit, give or take a buffer. Whether it is a cache is checked elsewhere.
  const isEvicting = obeysMaxMemory(candidate) && candidate.evictedKeys > 0;
  if (maxMemory > 0 && usedMemory > maxMemory && !isEvicting) {
    const sizes = `uses ${formatBytes(usedMemory)} with a maxmemory of ${formatBytes(maxMemory)}`;
    throw refused('replica-too-small', `${address} ${sizes}, so as a master it would evict keys or refuse writes`, {
      hint: 'raise its maxmemory, or add --force',
    });
  }
  if (candidate.isMaster || !(Number(await readConfig(cluster.remotes, address, 'min-slaves-to-write')) > 0)) return;
  throw refused('replica-unwritable', `${address} has min-slaves-to-write, so it would refuse writes at first`, {
    hint: 'set that to 0 until the promotion is done, or add --force',
  });
}
