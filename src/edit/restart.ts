/**
 * A rolling restart. A server is restarted only while it is a replica that no proxy routes to and no server copies, so
 * whatever it comes back with reaches nobody. A master first hands over, by an ordinary promotion.
 */
import { findProgram, runProgram } from '../clients/program.js';
import type { Program } from '../clients/program.js';
import { canLoad } from '../clients/server-info.js';
import type { ServerInfo } from '../clients/server-info.js';
import { checkMaster } from '../migrate/check-master.js';
import { checkProxies } from '../migrate/check-proxies.js';
import { parseAddress, sameAddress } from '../model/address.js';
import { describeSlots } from '../model/change.js';
import type { Change, ChangeOf } from '../model/change.js';
import { CodisError, failed, refused } from '../model/errors.js';
import { unfinishedSlots } from '../model/moves.js';
import { counted, formatBytes, formatDuration } from '../model/quantities.js';
import type { RestartingServer } from '../model/restart.js';
import { command } from '../model/shell.js';
import { pause } from '../model/stop.js';
import { findServer, requireGroup, requireMaster } from '../model/topology.js';
import type { Group, Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { follows, infoIfAlive, isLinked, isLoading, numberField, syncHint, waitForSync } from '../replication/links.js';
import { divergenceOf, receivesWrites } from '../replication/promotion.js';
import { refuseFixedRole, replicate } from '../replication/role.js';
import { planSentinelResync } from '../replication/sentinels.js';
import { holdConfigFile, readConfig, releaseConfigFile } from '../replication/server-config.js';
import { refuseFailovers } from '../routing/failovers.js';
import type { ServerStepContext, ServerSteps } from './context.js';
import { RestartLog } from './restart-log.js';
import { selectServers } from './server-selection.js';
import type { ServerSelection } from './server-selection.js';

export interface RestartRequest {
  readonly selection: ServerSelection;
  /** The operator's program, and its environment. */
  readonly exec: string;
  readonly env: Program['env'];
  /** For the program, and then for the server to come back. */
  readonly timeoutMs?: number;
  /** Also restart the servers that an unfinished run has done. */
  readonly fromStart: boolean;
}

/** How many times `--timeout` these may take unless the operator says: five minutes, and one. */
const PROGRAM_TIMEOUTS = 60;
const RETURN_TIMEOUTS = 12;
const POLL_MS = 100;

export class RollingRestart implements ServerSteps {
  /** The servers that an unfinished run has restarted. */
  skipped: string[] = [];
  private readonly log: RestartLog;
  private readonly deferred = new Set<Change>();

  private constructor(
    private readonly cluster: Cluster,
    private readonly request: RestartRequest,
    private readonly program: Program,
  ) {
    this.log = new RestartLog(cluster);
  }

  static async open(cluster: Cluster, request: RestartRequest): Promise<RollingRestart> {
    const { exec, env, timeoutMs = cluster.settings.timeoutMs * PROGRAM_TIMEOUTS } = request;
    return new RollingRestart(cluster, request, { path: await findProgram(exec, env), env, timeoutMs });
  }

  async plan(topology: Topology): Promise<Change[]> {
    const { cluster, request, log } = this;
    const selected = (await selectServers(cluster, topology, request.selection)).map(({ address }) => address);
    const pending = await log.open(request.selection, selected, request.fromStart);
    this.skipped = selected.filter((server) => !pending.includes(server));
    if (this.skipped.length > 0) {
      const done = `${counted(this.skipped.length, 'server')} of ${selected.length}`;
      cluster.report.note(
        `going on from an earlier run, which restarted ${done}; to restart all again, add --from-start`,
      );
    }
    const groups = topology.groups.filter(({ servers }) => servers.some(({ server }) => pending.includes(server)));
    const changes: Change[] = [];
    for (const group of groups) changes.push(...(await this.planGroup(topology, group, pending)));
    await checkProxies(cluster, topology);
    // A promotion rewrites the config files of its group, which would undo the edits that the restart is to load.
    for (const server of pending) holdConfigFile(cluster.remotes, server);
    // A run that died in a promotion may have left a group unwatched. The next promotion mends that, if there is one.
    const isPromoting = changes.some(({ kind }) => kind === 'promote-server');
    return [...(isPromoting || !log.isRerun ? [] : await planSentinelResync(cluster, topology)), ...changes];
  }

  isCheckedLater(change: Change): boolean {
    return this.deferred.has(change);
  }

  async execute(context: ServerStepContext, change: Change): Promise<void> {
    if (change.kind !== 'restart-server') return;
    const { cluster, log } = this;
    const { group, server } = change;
    const setReads = (enabled: boolean): Promise<void> =>
      context.execute({ kind: 'set-replica-reads', group, server, enabled });
    const topology = await context.read();
    const restarting = await this.checkReplica(topology, group, server);
    await log.begin(restarting);
    try {
      if (restarting.replicaReads) await setReads(false);
      const runId = (await infoIfAlive(cluster, server))?.runId ?? restarting.runId;
      if (runId === restarting.runId) await this.restart(context, change);
      await this.awaitNewProcess(server, restarting.runId);
      releaseConfigFile(cluster.remotes, server);
      await this.attach(context, change, restarting.masterRunId);
      if (restarting.replicaReads) await setReads(true);
      await log.finish(server);
    } catch (error) {
      if (!(error instanceof CodisError)) throw error;
      const reads = restarting.replicaReads ? ', and it takes no replica reads until then' : '';
      const message = `${error.message}; the restart of replica ${server} is unfinished${reads}`;
      throw new CodisError(error.kind === 'interrupted' ? error.kind : 'failed', error.code, message, {
        hint: error.hint ?? 'mend the cause and run the command again, which goes on from this server',
        cause: error,
      });
    }
    cluster.report.note(`${server} is back and in sync`);
  }

  /** Replicas go first, so that one promotion is enough, and it is to a server that has been restarted. */
  private async planGroup(topology: Topology, group: Group, pending: readonly string[]): Promise<Change[]> {
    const { cluster, log } = this;
    const { id } = group;
    const restart = (server: string): Change => ({
      ...{ kind: 'restart-server', group: id, server },
      program: this.program.path,
    });
    const promote = (server: string): Change => ({ kind: 'promote-server', group: id, server, force: false });
    refuseMoves(topology, id);
    const elected = await findUnfinishedPromotion(cluster, group);
    const master = elected ?? requireMaster(topology, id);
    const replicas = group.servers.map(({ server }) => server).filter((server) => server !== master);
    const due = replicas.filter((server) => pending.includes(server));
    const first = elected === undefined ? await this.planRepairs(topology, group) : [promote(elected)];
    // Until the group is whole again, the checks of the later changes would only find what is about to be mended.
    const isWhole = first.length === 0 && !replicas.some((server) => log.find(server));
    if (first.length === 0) for (const server of due) await this.checkReplica(topology, id, server);
    const rest = due.toSorted((a, b) => Number(!log.find(a)) - Number(!log.find(b))).map(restart);
    if (pending.includes(master))
      rest.push(promote(await this.chooseSuccessor(group, master, replicas)), restart(master));
    if (!isWhole) for (const change of rest) this.deferred.add(change);
    return [...first, ...rest];
  }

  /** What a promotion leaves undone if it is stopped after the new master has begun to serve. */
  private async planRepairs(topology: Topology, { id, servers, out_of_sync }: Group): Promise<Change[]> {
    const { cluster, log } = this;
    await refuseFailovers(cluster.remotes, topology, [id]);
    const master = await checkMaster(cluster, topology, id);
    const changes: Change[] = [];
    for (const { server, action } of servers.slice(1)) {
      const info = log.find(server) ? undefined : await infoIfAlive(cluster, server);
      if (info === undefined || !canLoad(info, master)) continue;
      const isSyncing = action.state === 'syncing' || info.fields.get('master_sync_in_progress') === '1';
      const upstream = await findUpstream(cluster, info, servers);
      // The earlier run may have attached it only a moment ago.
      const isConnecting = log.isRerun && upstream === master.address && !(await receivesWrites(cluster, info, master));
      if (isSyncing || isConnecting || (upstream !== undefined && upstream !== master.address))
        changes.push({ kind: 'sync-server', group: id, server, wait: true, force: false });
    }
    return out_of_sync ? [...changes, { kind: 'resync-group', group: id }] : changes;
  }

  /** Prefers a replica that is in sync, that Sentinel may promote too, and that is in the master's datacenter. */
  private async chooseSuccessor({ id, servers }: Group, master: string, replicas: readonly string[]): Promise<string> {
    const datacenterOf = (address: string): string | undefined =>
      servers.find(({ server }) => server === address)?.datacenter;
    const masterInfo = await infoIfAlive(this.cluster, master);
    const ranked = await Promise.all(
      replicas.map(async (server) => {
        const info = await infoIfAlive(this.cluster, server);
        const isFit = info !== undefined && isLinked(info) && !divergenceOf(info, masterInfo ?? info);
        const merits = [
          isFit,
          info?.fields.get('slave_priority') !== '0',
          datacenterOf(server) === datacenterOf(master),
        ];
        return { server, rank: merits.reduce((rank, merit) => 2 * rank + Number(merit), 0) };
      }),
    );
    const [best] = ranked.sort((a, b) => b.rank - a.rank);
    if (best !== undefined) return best.server;
    throw refused('no-replica', `${master}, the master of group ${id}, has no replica to serve while it restarts`, {
      hint: command`server add ADDR --group ${id}`,
    });
  }

  /** Refuses unless the group can do without the replica, and the master has all its keys. */
  private async checkReplica(topology: Topology, group: number, server: string): Promise<RestartingServer> {
    const { cluster, log } = this;
    const member = findServer(topology, server)?.member;
    await refuseFailovers(cluster.remotes, topology, [group]);
    const master = await checkMaster(cluster, topology, group);
    await refuseNeeded(cluster, requireGroup(topology, group), server, master);
    const begun = log.find(server);
    const replicaReads = member?.replica_group === true || begun?.replicaReads === true;
    const at = new Date().toISOString();
    // An earlier run has left it down, or back in any state.
    if (begun?.masterRunId === master.runId) {
      const runId = log.isRerun ? begun.runId : (await infoIfAlive(cluster, server))?.runId;
      return { ...begun, at, replicaReads, runId: runId ?? begun.runId };
    }
    const info = await cluster.remotes.info(server);
    // In an upgrade, the master that this run has replaced cannot follow its successor until it has restarted too.
    const awaitsUpgrade = log.isUnderWay && !canLoad(info, master);
    if (!awaitsUpgrade && !(await receivesWrites(cluster, info, master))) {
      const message = `${server} is not in sync with ${master.address}, so a restart could lose keys that only it has`;
      throw refused('replica-not-synced', message, { hint: syncHint(info) });
    }
    await refuseFixedRole(cluster, server);
    return { server, at, runId: info.runId, masterRunId: master.runId, replicaReads };
  }

  private async restart(context: ServerStepContext, change: ChangeOf<'restart-server'>): Promise<void> {
    const { cluster, program } = this;
    const { group, server } = change;
    // The last look, since a sentinel, or another user of a dashboard, may have made it the master meanwhile.
    const topology = await context.read();
    await refuseFailovers(cluster.remotes, topology, [group]);
    await refuseRouted(cluster, topology, server);
    cluster.report.note(`restarting ${server}`);
    const { host, port } = parseAddress(server);
    const env = { ...program.env, CODIS_SERVER_HOST: host, CODIS_SERVER_PORT: `${port}` };
    await runProgram(cluster, { ...program, env });
  }

  /** A server that is loading its data is waited for as long as that advances. */
  private async awaitNewProcess(server: string, oldRunId: string): Promise<void> {
    const { cluster } = this;
    const returnTimeoutMs = this.request.timeoutMs ?? cluster.settings.timeoutMs * RETURN_TIMEOUTS;
    let [advancedAt, loaded] = [performance.now(), -1];
    for (; ; await pause(POLL_MS, cluster.signal)) {
      const info = await infoIfAlive(cluster, server);
      const isNew = info !== undefined && info.runId !== oldRunId;
      if (isNew && !isLoading(info)) return;
      const bytes = isNew ? numberField(info, 'loading_loaded_bytes') : -1;
      if (bytes > loaded) [advancedAt, loaded] = [performance.now(), bytes];
      cluster.report.note(`waiting for ${server} to ${isNew ? 'load its data' : 'come back'}`);
      if (performance.now() - advancedAt < returnTimeoutMs) continue;
      const state = isNew ? 'has loaded no more data' : info ? 'has kept its run_id' : 'has not answered';
      throw failed('restart-stalled', `${server} ${state} for ${formatDuration(returnTimeoutMs)}`, {
        hint: "see that the program restarts the server at CODIS_SERVER_HOST and CODIS_SERVER_PORT, and read the server's log; then run the command again",
      });
    }
  }

  /** It may have come back as a master, or following any server, and with any data. */
  private async attach(
    context: ServerStepContext,
    { group, server }: ChangeOf<'restart-server'>,
    masterRunId: string,
  ): Promise<void> {
    const { cluster } = this;
    const topology = await context.read();
    const master = await checkMaster(cluster, topology, group);
    if (master.runId !== masterRunId) {
      const message = `the master of group ${group} has restarted or been replaced meanwhile, and may lack keys`;
      throw failed('not-a-master', message, { hint: 'codis-admin check' });
    }
    // A sentinel that attaches it first cuts our connection.
    const readInfo = (): Promise<ServerInfo> => cluster.remotes.retrying(() => cluster.remotes.info(server));
    const { evictedKeys } = await readInfo();
    const request = { group, server, mayErase: true, afresh: evictedKeys > 0 };
    await cluster.remotes.retrying(() => replicate(cluster, topology, request));
    await waitForSync(cluster, server, master.address);
    requireRoom(await readInfo(), master, evictedKeys);
  }
}

/** A Redis 3.2 replica evicts by its own limit, and its offset does not show it. */
function requireRoom(replica: ServerInfo, master: ServerInfo, evictedBefore: number): void {
  const { address, maxMemory, usedMemory, evictedKeys } = replica;
  const isSmaller = maxMemory > 0 && maxMemory < (master.maxMemory || Infinity);
  if (!isSmaller || (evictedKeys === evictedBefore && usedMemory <= maxMemory)) return;
  const message = `${address} has come back with a maxmemory of ${formatBytes(maxMemory)}, too little for its master's keys`;
  throw failed('replica-too-small', message, {
    hint: `${command`server config set maxmemory SIZE --server ${address} --rewrite`}; then run the command again`,
  });
}

/** A move identifies its servers by their run ids, and takes a restart for a loss. */
function refuseMoves(topology: Topology, group: number): void {
  const moving = unfinishedSlots(topology).filter(({ source, target }) => source === group || target === group);
  if (moving.length === 0) return;
  const slots = describeSlots(moving.map(({ slot }) => slot));
  throw refused('move-unfinished', `group ${group} is in the middle of moving ${slots}`, {
    hint: 'codis-admin slot-migrate --resume',
  });
}

/** The server whose promotion was cut short. Beside a dashboard, only the old master's role may show it. */
async function findUnfinishedPromotion(cluster: Cluster, { promoting, servers }: Group): Promise<string | undefined> {
  if (promoting.state !== undefined) return servers[promoting.index ?? 0]?.server;
  const recorded = servers[0] && (await infoIfAlive(cluster, servers[0].server));
  return recorded && findUpstream(cluster, recorded, servers);
}

/** The member of the group that a server replicates. */
async function findUpstream(
  cluster: Cluster,
  info: ServerInfo,
  members: Group['servers'],
): Promise<string | undefined> {
  for (const { server } of members) if (await follows(cluster, info, server)) return server;
  return undefined;
}

/** Refuses a replica that another server copies, or without which its master would refuse writes. */
async function refuseNeeded(
  cluster: Cluster,
  { id, servers }: Group,
  server: string,
  master: ServerInfo,
): Promise<void> {
  if (server === master.address)
    throw refused('not-a-replica', `${server} has become the master of group ${id}`, { hint: 'run the command again' });
  let others = 0;
  for (const { server: other } of servers.slice(1).filter((member) => member.server !== server)) {
    const info = await infoIfAlive(cluster, other);
    if (info === undefined) continue;
    if (await follows(cluster, info, server)) {
      throw refused('server-in-use', `${other} replicates ${server}, and would copy whatever that comes back with`, {
        hint: 'codis-admin check',
      });
    }
    if (isLinked(info)) others++;
  }
  const needed = Number(await readConfig(cluster.remotes, master.address, 'min-slaves-to-write'));
  if (!(needed > others)) return;
  const message = `${master.address} has min-slaves-to-write ${needed}, so it would refuse writes while ${server} is down`;
  throw refused('replica-unwritable', message, {
    hint: `until the restart is done: ${command`server config set min-slaves-to-write 0 --group ${id}`}`,
  });
}

async function refuseRouted(cluster: Cluster, topology: Topology, server: string): Promise<void> {
  for (const { proxy, stats, routes } of await checkProxies(cluster, topology)) {
    const routed = routes.filter(({ backend_addr, migrate_from, replica_groups = [] }) =>
      [backend_addr, migrate_from, ...replica_groups.flat()].some((address) => sameAddress(address ?? '', server)),
    );
    if (!stats.online || routed.length === 0) continue;
    const slots = describeSlots(routed.map(({ id }) => id));
    throw refused('server-in-use', `proxy ${proxy.admin_addr} still routes ${slots} to ${server}`, {
      hint: 'codis-admin check',
    });
  }
}
