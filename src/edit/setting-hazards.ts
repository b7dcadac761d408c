/** The values of CONFIG SET that would evict keys, or cut the proxies or the replicas off. */
import type { ServerInfo } from '../clients/server-info.js';
import { isLoopback, parseAddress } from '../model/address.js';
import { counted, formatBytes } from '../model/quantities.js';
import { bufferLimits, oldestName, settingNumber } from '../model/server-settings.js';
import { numberField } from '../replication/links.js';
import { freeMemoryOf } from '../transfer/feeds/settings.js';

export interface SettingChange {
  readonly server: ServerInfo;
  /** All of the server's settings as they are now. */
  readonly config: ReadonlyMap<string, string>;
  readonly value: string;
  readonly before: string;
  /** The product's password. */
  readonly auth: string;
  /** The other servers that get the value. */
  readonly others: readonly string[];
}

/** Gives what the value would do to the server, if that is harm. */
type Hazard = (change: SettingChange) => string | false;

/** Client buffers come and go, so a server that is this full can reach its limit at any moment. */
const FULL = 0.95;
/** The default `backend_ping_period`, after which a proxy uses an idle connection again. */
const PROXY_PING_SECONDS = 5;
/** A smaller limit on a connection's buffer is reached by one large value. */
const MIN_BUFFER_BYTES = 1024 * 1024;

const isFull = ({ usedMemory }: ServerInfo, limit: number): boolean => limit > 0 && usedMemory >= FULL * limit;
const isTinyLimit = (bytes: number): boolean => bytes > 0 && bytes < MIN_BUFFER_BYTES;
const numberOf = (config: SettingChange['config'], name: string): number => Number(config.get(name));

/** Which keys a policy may evict: none, those with a TTL, or all. */
function reachOf(policy: string): number {
  return ['volatile', 'allkeys'].findIndex((kind) => policy.toLowerCase().startsWith(kind));
}

const movesListener: Hazard = () => 'the proxies and replicas could no longer connect to it';
const changesReplicaLogin: Hazard = () => 'it could no longer log in to its master';
const misleadsSentinels: Hazard = () => 'its master and the sentinels would look for it at another address';
const sharesFiles: Hazard = ({ server, others }) => {
  const neighbour = others.find((other) => parseAddress(other).host === parseAddress(server.address).host);
  return neighbour !== undefined && `it and ${neighbour} could overwrite each other's snapshot`;
};

/** By the oldest name of the setting. */
const HAZARDS: Readonly<Record<string, Hazard>> = {
  maxmemory({ server, value }) {
    const limit = settingNumber(value);
    const isLower = server.maxMemory === 0 || limit < server.maxMemory;
    return (
      isLower &&
      isFull(server, limit) &&
      `it uses ${formatBytes(server.usedMemory)}, and would evict keys or refuse writes`
    );
  },
  'maxmemory-policy': ({ server, value, before }) =>
    isFull(server, server.maxMemory) && reachOf(value) > reachOf(before) && 'it is full, and would evict keys at once',
  'slave-ignore-maxmemory': ({ server, value }) =>
    isFull(server, server.maxMemory) && /^no$/i.test(value) && 'it is full, and would evict keys that its master has',
  'repl-backlog-size': ({ server, value, before }) =>
    settingNumber(value) - Number(before) > freeMemoryOf(server) &&
    `it has only ${formatBytes(freeMemoryOf(server))} free, and would evict keys or refuse writes`,

  requirepass: ({ value, auth }) =>
    value !== auth &&
    "the proxies, replicas and sentinels log in with the product's password, and would be turned away",
  masterauth: (change) => change.value !== change.auth && changesReplicaLogin(change),
  masteruser: changesReplicaLogin,
  'tls-replication': changesReplicaLogin,
  port: movesListener,
  bind: movesListener,
  'protected-mode': (change) =>
    /^yes$/i.test(change.value) && change.auth === '' && !isLoopback(change.server.address) && movesListener(change),
  'slave-announce-ip': misleadsSentinels,
  'slave-announce-port': misleadsSentinels,
  maxclients({ server, value }) {
    const clients = numberField(server, 'connected_clients') + numberField(server, 'connected_slaves');
    return settingNumber(value) <= clients && `it has ${counted(clients, 'connection')}, and would take no new one`;
  },
  timeout({ value }) {
    const seconds = settingNumber(value);
    return seconds > 0 && seconds <= PROXY_PING_SECONDS && "it would close the proxies' idle connections";
  },
  'repl-timeout': ({ config, value }) =>
    settingNumber(value) <= numberOf(config, 'repl-ping-slave-period') &&
    'replication would time out between two pings of the master',
  'repl-ping-slave-period': ({ config, value }) =>
    settingNumber(value) >= numberOf(config, 'repl-timeout') && 'replication would time out between two pings',
  'min-slaves-to-write': ({ server, value }) =>
    server.isMaster &&
    settingNumber(value) > server.onlineReplicas &&
    `it has ${counted(server.onlineReplicas, 'replica')}, and would refuse every write`,
  'client-output-buffer-limit': ({ value }) =>
    [...bufferLimits(value)].some(([kind, { hard, soft }]) => kind !== 'pubsub' && [hard, soft].some(isTinyLimit)) &&
    'one large value would cut a proxy or a replica off',
  'maxmemory-clients': ({ value }) => isTinyLimit(settingNumber(value)) && 'one large value would cut a proxy off',

  'slave-read-only': ({ value }) =>
    /^no$/i.test(value) && 'as a replica it would acknowledge writes that its next sync erases',
  dir: sharesFiles,
  dbfilename: sharesFiles,
};

export function hazardOf(name: string, change: SettingChange): string | undefined {
  const key = oldestName(name);
  return (Object.hasOwn(HAZARDS, key) && HAZARDS[key]?.(change)) || undefined;
}
