/** Asks servers and sentinels about themselves, and turns the replies into plain data. */
import type { Context } from '../clients/context.js';
import { BusyProxyError } from '../clients/proxy.js';
import { isReplyError } from '../clients/redis.js';
import type { Remotes, Server } from '../clients/remotes.js';
import { matchAddress } from '../clients/resolve.js';
import { asNumber } from '../clients/resp.js';
import { readWatchedMasters } from '../clients/sentinel.js';
import { canLoad } from '../clients/server-info.js';
import { receiptKey } from '../migrate/copy/receipt.js';
import { CodisError, hasCode, messageOf } from '../model/errors.js';
import { SETTINGS_KEY } from '../model/keys.js';
import type { Observed, SentinelFacts, ServerFacts, ObservationFailure } from '../model/observation.js';
import type { ServerCondition } from '../model/status.js';
import { findGroup, requireMaster } from '../model/topology.js';
import type { Group, Topology } from '../model/topology.js';
import { follows, hasRestartedSinceLinkFell, hasSkippedWrites, isLoading, keyCount } from '../replication/links.js';
import { findFailovers, withFailovers } from '../routing/failovers.js';
import { mayHaveDroppedWrites } from '../routing/full-replica.js';
import { readLeftSettings, readSettings } from '../transfer/feeds/settings.js';
import { CachingRemotes } from './caching-remotes.js';
import { conditionOf } from './findings/servers.js';
import { COMPARED_SETTINGS } from './findings/settings.js';

/** Turns a component's failure into an answer, since it is a finding and not an error of the command. */
export async function answerOf<Facts>(asking: Promise<Facts>): Promise<Observed<Facts>> {
  try {
    return { ...(await asking), state: 'up' };
  } catch (error) {
    if (error instanceof CodisError && error.kind === 'interrupted') throw error;
    const state = hasCode(error, 'auth-failed') ? 'wrong-password' : 'unreachable';
    return { state, error: messageOf(error), cause: causeOf(error) };
  }
}

function causeOf(error: unknown): ObservationFailure['cause'] {
  if (error instanceof BusyProxyError) return 'busy';
  return hasCode(error, 'server-unreachable', 'proxy-unreachable', 'sentinel-unreachable')
    ? 'no-connection'
    : undefined;
}

/** By address. The groups' masters are those that the sentinels have chosen. */
export async function askServers(
  remotes: Remotes,
  topology: Topology,
  withConfig = false,
): Promise<Map<string, Observed<ServerFacts>>> {
  const asking = topology.groups.flatMap((group) =>
    group.servers.map(
      async ({ server }) => [server, await answerOf(askServer(remotes, topology, group, server, withConfig))] as const,
    ),
  );
  return new Map(await Promise.all(asking));
}

async function askServer(
  remotes: Remotes,
  topology: Topology,
  group: Group,
  address: string,
  withConfig: boolean,
): Promise<ServerFacts> {
  const server = await remotes.inspect(address);
  const master = await remotes.inspect(group.servers[0]?.server ?? address).catch(() => server);
  const { flavour, runId, usedMemory, maxMemory, evictedKeys, fields } = server;
  const offset = fields.get(server.isMaster ? 'master_repl_offset' : 'slave_repl_offset');
  const syncing = fields.get('master_sync_in_progress') === '1';
  const link = fields.get('master_link_status') === 'up' ? 'up' : syncing ? 'syncing' : 'down';
  return {
    flavour,
    canLoadMaster: canLoad(server, master),
    skippedWrites: hasSkippedWrites(server),
    mayHaveDroppedWrites: mayHaveDroppedWrites(server, master),
    software: softwareOf(server),
    runId,
    loading: isLoading(server),
    keys: flavour === 'pika' ? null : keyCount(server) - (await countReceipts(remotes, topology, group, server)),
    usedMemory,
    maxMemory,
    opsPerSecond: Number(fields.get('instantaneous_ops_per_sec') ?? 0),
    evictedKeys,
    failedSave: failedSaveOf(server),
    config: withConfig ? await askConfig(remotes, server) : undefined,
    leftSettings: withConfig ? await askLeftSettings(remotes, server) : undefined,
    offset: offset === undefined ? null : Number(offset),
    upstream:
      server.masterAddress === undefined
        ? undefined
        : {
            master: await upstreamOf(remotes, group, server, master),
            link,
            ...(hasRestartedSinceLinkFell(server, master) && { hasRestarted: true }),
          },
  };
}

/** A move keeps a key of its own on each of its servers. A server that cannot say, as while it loads, has none. */
async function countReceipts(
  remotes: Remotes,
  { product, journal }: Topology,
  group: Group,
  server: Server,
): Promise<number> {
  const sources = new Set(journal.copies.filter(({ target }) => target === group.id).map(({ source }) => source));
  if (journal.copies.length === 0 || !server.keyspace.has(0)) return 0;
  const keys = [SETTINGS_KEY, ...[...sources].map((source) => receiptKey(product, { source }))];
  return (await remotes.server(server.address)).call(['EXISTS', ...keys]).then(asNumber, () => 0);
}

/** A replica's master, spelled as in the metadata if that is a member of its group. */
async function upstreamOf(remotes: Remotes, group: Group, replica: Server, master: Server): Promise<string> {
  const named = await toMemberAddress(remotes, group, replica.masterAddress ?? '');
  if (master === replica || group.servers.some(({ server }) => server === named)) return named;
  return (await follows({ remotes }, replica, master.address).catch(() => false)) ? master.address : named;
}

function failedSaveOf({ fields }: Server): ServerFacts['failedSave'] {
  const failed = (name: string): boolean => fields.get(`${name}_status`) === 'err';
  if (failed('rdb_last_bgsave')) return 'snapshot';
  return failed('aof_last_write') || failed('aof_last_bgrewrite') ? 'AOF' : undefined;
}

/** A server that cannot say, as while it loads, has none. */
async function askLeftSettings(remotes: Remotes, { address, runId }: Server): Promise<string[]> {
  return readLeftSettings(await remotes.server(address), runId).catch(() => []);
}

async function askConfig(remotes: Remotes, { address, flavour, fields }: Server): Promise<ServerFacts['config']> {
  if (flavour === 'pika') return undefined;
  const all = await readSettings(await remotes.server(address), ['*']).catch((error: unknown) => {
    if (!isReplyError(error)) throw error;
  });
  const [save, databases] = [all?.get('save'), all?.get('databases')];
  if (all === undefined || save === undefined || databases === undefined) return undefined;
  const { auth, user } = remotes.login;
  // A user for replication, or a default user beside ours, may have any password.
  const usesProductLogin = !all.get('masteruser') && user === undefined;
  return {
    persists: save !== '' || fields.get('aof_enabled') === '1',
    databases: Number(databases),
    values: Object.fromEntries([...all].filter(([name]) => COMPARED_SETTINGS.includes(name))),
    hasOtherMasterAuth: usesProductLogin && (all.get('masterauth') ?? auth) !== auth,
  };
}

export async function askSentinel(remotes: Remotes, topology: Topology, address: string): Promise<SentinelFacts> {
  const watched = await readWatchedMasters(await remotes.sentinel(address), topology.product);
  const masters = watched.map(
    async ({ group, address: master }) =>
      [group, await toMemberAddress(remotes, findGroup(topology, group), master)] as const,
  );
  return {
    masters: new Map(await Promise.all(masters)),
    failingOver: watched.some(({ flags }) => flags.includes('failover_in_progress')),
  };
}

async function toMemberAddress(remotes: Remotes, group: Group | undefined, address: string): Promise<string> {
  const members = group?.servers.map(({ server }) => server) ?? [];
  // An address that cannot be parsed matches no other spelling.
  return (await matchAddress(address, members, remotes.timeoutMs).catch(() => undefined)) ?? address;
}

function softwareOf({ flavour, version, fields }: Server): string {
  if (fields.has('valkey_version')) return `Valkey ${fields.get('valkey_version')}`;
  if (flavour === 'pika') return `Pika ${fields.get('pika_version')}`;
  return `${flavour === 'codis' ? 'codis-server' : 'Redis'} ${version}`;
}

/** A row of `server list`. */
interface ServerView {
  readonly address: string;
  readonly group: number;
  readonly role: 'master' | 'replica';
  /** `condition` in fewer words, which scripts match on. */
  readonly state: Exclude<ServerCondition, 'loading' | 'misdirected' | 'link-down'>;
  readonly condition: ServerCondition;
  readonly software: string | null;
  readonly keys: number | null;
  readonly datacenter: string;
  readonly replicaReads: boolean;
}

/** For `server list`, with the roles that the sentinels have given. It asks no proxy. */
export async function observeServers({ settings }: Context, recorded: Topology): Promise<ServerView[]> {
  const remotes = new CachingRemotes(settings, settings.timeoutMs);
  try {
    const topology = withFailovers(recorded, await findFailovers(remotes, recorded));
    const answers = await askServers(remotes, topology);
    return topology.groups.flatMap(({ id: group, servers }) =>
      servers.map(({ server: address, datacenter, replica_group: replicaReads }, index): ServerView => {
        const answer = answers.get(address);
        const condition = conditionOf(answer, address, requireMaster(topology, group));
        const { software = null, keys = null } = answer?.state === 'up' ? answer : {};
        const role = index === 0 ? 'master' : 'replica';
        return { address, group, role, datacenter, replicaReads, state: stateOf(condition), condition, software, keys };
      }),
    );
  } finally {
    remotes.close();
  }
}

function stateOf(condition: ServerCondition): ServerView['state'] {
  if (condition === 'loading') return 'ok';
  if (condition === 'misdirected') return 'detached';
  return condition === 'link-down' ? 'syncing' : condition;
}
