import { findFailovers, refuseFailovers } from '../../live/failovers.js';
import { checkMaster } from '../../migrate/preflight/masters.js';
import { checkProxies, refuseUnregisteredProxies } from '../../migrate/preflight/proxies.js';
import { describeSlots } from '../../model/change.js';
import type { ChangeOf } from '../../model/change.js';
import { refused } from '../../model/errors.js';
import { unfinishedSlots } from '../../model/moves.js';
import { counted, formatBytes } from '../../model/quantities.js';
import { shellWord } from '../../model/shell.js';
import { requireGroup, requireMaster } from '../../model/topology.js';
import type { ServerInfo } from '../../remote/server-info.js';
import { receivesWrites } from '../replication/catch-up.js';
import { canLoad, describeCannotLoad } from '../../remote/compatibility.js';
import {
  follows,
  hasSkippedWrites,
  infoIfAlive,
  isLoading,
  keyCount,
  numberField,
  readConfig,
} from '../replication/links.js';
import type { CheckContext, Checks } from './context.js';
import { refuseUnreachableSentinels } from './sentinel.js';
import { groupAtRest } from './server.js';

type Promotion = ChangeOf<'promote-server'>;

export const promotionChecks: Checks<'promote-server' | 'adopt-master'> = {
  async 'promote-server'(context, change) {
    const { cluster, topology } = context;
    const { group, server, force } = change;
    const { promoting, servers } = requireGroup(topology, group);
    const master = requireMaster(topology, group);
    // Slots may be locked, and only the step can free them: it checks for itself, and goes back if it must.
    if (promoting.state !== undefined && [master, servers[promoting.index ?? 0]?.server].includes(server)) return;
    if (!force) groupAtRest(context, group);
    await refuseFailovers(cluster.remotes, topology, [group]);
    if (server === master) return void (await checkMaster(cluster, topology, group));

    const candidate = await cluster.remotes.info(server);
    const old = await infoIfAlive(cluster, master);
    if (old === undefined) await checkTakeover(context, change, candidate);
    else await checkSwitchover(context, candidate, old, force);
    await checkProxies(cluster, topology);
    if (force) return;
    refuseUnregisteredProxies(topology, (await cluster.store?.readJodis(topology.product)) ?? []);
    refuseStartedMoves(context, group);
    await refuseUnwritable(context, candidate);
    await refuseUnreachableSentinels(context, 'would later undo the promotion');
  },

  async 'adopt-master'(context, { group, server }) {
    const { cluster, topology } = context;
    groupAtRest(context, group);
    const recorded = requireMaster(topology, group);
    // Recorded even if it has died since: until then, no other server can take its place.
    const candidate = await infoIfAlive(cluster, server);
    if (candidate?.isMaster === false) {
      const message = `${server} is a replica of ${candidate.masterAddress}, not a master`;
      throw refused('not-a-master', message, { hint: 'codis-admin check' });
    }
    await checkProxies(cluster, topology);
    if (server === recorded || (await findFailovers(cluster.remotes, topology)).get(group) === server) return;
    const old = await infoIfAlive(cluster, recorded);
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

async function checkSwitchover(
  { cluster }: CheckContext,
  candidate: ServerInfo,
  master: ServerInfo,
  force: boolean,
): Promise<void> {
  const { address } = candidate;
  // The roles were swapped by hand, and only the metadata and the routes are behind.
  if (candidate.isMaster && (await follows(cluster, master, address))) return;
  const hint = `codis-admin server sync ${shellWord(address)}`;
  if (!(await receivesWrites(cluster, candidate, master))) {
    const message = `${address} is not replicating ${master.address}, so promoting it would lose writes`;
    if (canLoad(candidate, master)) throw refused('replica-not-synced', message, { hint });
    throw refused('replica-not-synced', `${describeCannotLoad(candidate, master)}, so promoting it would lose writes`, {
      hint: `to give them up, stop ${master.address} and add --force`,
    });
  }
  if (hasSkippedWrites(candidate)) {
    const message = `${address} could not run some commands of ${master.address}, as happens when slots move in`;
    if (!force) throw refused('replica-diverged', message, { hint });
    cluster.report.warn(`${message}; what they wrote is lost`);
  }
}

/** With the master gone, nobody can say what the replica has missed. */
async function checkTakeover(context: CheckContext, change: Promotion, candidate: ServerInfo): Promise<void> {
  const { cluster, topology } = context;
  const { group, server, force } = change;
  const master = requireMaster(topology, group);
  if (isLoading(candidate)) {
    throw refused('server-loading', `server ${server} is still loading its data`, { hint: 'run the command again' });
  }
  const silence = numberField(candidate, 'master_link_down_since_seconds');
  const lost = !(await follows(cluster, candidate, master))
    ? `${server} is not its replica, so every write that it lacks`
    : `every write that had not reached ${server}${silence > 0 ? ` when its link fell, ${silence}s ago,` : ''}`;
  const holding = `${server} holds ${counted(keyCount(candidate), 'key')}`;
  const message = `${master}, the master of group ${group}, is unreachable: ${lost} may be lost; ${holding}`;
  if (force) return cluster.report.warn(message);
  throw refused('master-unreachable', message, {
    hint: `make sure that it stays stopped, then: codis-admin server promote ${shellWord(server)} --force`,
  });
}

/** A transfer between two servers is not held up by the proxies' lock, and could still write to the old master. */
function refuseStartedMoves({ topology }: CheckContext, group: number): void {
  const slots = unfinishedSlots(topology)
    .filter(({ source, target, state }) => state !== 'pending' && (source === group || target === group))
    .map(({ slot }) => slot);
  if (slots.length === 0) return;
  throw refused('move-unfinished', `group ${group} is in the middle of moving ${describeSlots(slots)}`, {
    hint: 'codis-admin slot-migrate --resume; if the move cannot finish on this master, add --force',
  });
}

/** Two limits that a server ignores while it is a replica. */
async function refuseUnwritable({ cluster }: CheckContext, candidate: ServerInfo): Promise<void> {
  const { address, maxMemory, usedMemory } = candidate;
  if (maxMemory > 0 && usedMemory > maxMemory) {
    const sizes = `uses ${formatBytes(usedMemory)} with a maxmemory of ${formatBytes(maxMemory)}`;
    throw refused('replica-too-small', `${address} ${sizes}, so as a master it would evict keys or refuse writes`, {
      hint: 'raise its maxmemory, or add --force',
    });
  }
  if (candidate.isMaster || !(Number(await readConfig(cluster, address, 'min-slaves-to-write')) > 0)) return;
  throw refused('replica-unwritable', `${address} has min-slaves-to-write, so it would refuse writes at first`, {
    hint: 'set that to 0 until the promotion is done, or add --force',
  });
}
