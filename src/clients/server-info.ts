/** What a server reports of itself: INFO, its flavour, which versions it can replicate, and its clients. */
import { formatAddress } from '../model/address.js';
import { sum } from '../model/quantities.js';
import { isReplyError } from './redis.js';
import type { RedisConnection } from './redis.js';

/** `codis` has the slot commands; `stock` is Redis or Valkey without them. */
export type Flavour = 'codis' | 'stock' | 'pika';

/** A replica, as its master lists it. */
export interface AttachedReplica {
  readonly address: string;
  /** False during its first sync. */
  readonly online: boolean;
  /** How much of the replication stream it has acknowledged. */
  readonly offset: number;
}

export interface ServerInfo {
  readonly address: string;
  readonly runId: string;
  /** `redis_version`, which Valkey keeps at the Redis version that it is compatible with. */
  readonly version: string;
  readonly isMaster: boolean;
  /** A replica's master, spelled as the replica reports it; undefined on a master. */
  readonly masterAddress: string | undefined;
  /** Without those on port 0, which only read the stream: a write feed, or `redis-cli --replica`. */
  readonly replicas: readonly AttachedReplica[];
  readonly onlineReplicas: number;
  readonly usedMemory: number;
  /** 0 for no limit. */
  readonly maxMemory: number;
  readonly evictedKeys: number;
  /** Keys by database; only those that have any. */
  readonly keyspace: ReadonlyMap<number, number>;
  /** Every field of the reply. */
  readonly fields: ReadonlyMap<string, string>;
}

/** With a section, only that section's properties mean anything. */
export async function readInfo(connection: RedisConnection, section?: string): Promise<ServerInfo> {
  const text = await connection.text(section === undefined ? ['INFO'] : ['INFO', section]);
  const fields = new Map(
    [...text.matchAll(/^(\w[^:\r\n]*):(.*)$/gm)].map(([, name = '', value = '']) => [name, value]),
  );
  const number = (name: string): number => Number(fields.get(name) ?? 0);
  const masterHost = fields.get('master_host');
  const replicas = [...text.matchAll(/^slave\d+:ip=(.*),port=([1-9]\d*),state=(\w+),offset=(\d+)/gm)].map(
    ([, host = '', port, state, offset]) => ({
      address: formatAddress({ host, port: Number(port) }),
      online: state === 'online',
      offset: Number(offset),
    }),
  );
  return {
    address: connection.address,
    runId: fields.get('run_id') ?? '',
    version: fields.get('redis_version') ?? fields.get('pika_version') ?? '',
    isMaster: fields.get('role') === 'master',
    masterAddress: masterHost ? formatAddress({ host: masterHost, port: number('master_port') }) : undefined,
    replicas,
    onlineReplicas: replicas.filter(({ online }) => online).length,
    usedMemory: number('used_memory'),
    maxMemory: number('maxmemory'),
    evictedKeys: number('evicted_keys'),
    keyspace: new Map([...text.matchAll(/^db(\d+):keys=(\d+)/gm)].map(([, db, keys]) => [Number(db), Number(keys)])),
    fields,
  };
}

/** How often the server has run these commands, by their lower-case names. It needs the `commandstats` section. */
export function callsOf({ fields }: ServerInfo, ...commands: string[]): number {
  return sum(commands.map((name) => Number(/^calls=(\d+)/.exec(fields.get(`cmdstat_${name}`) ?? '')?.[1] ?? 0)));
}

/** How far the server is below `maxmemory`, by its own count, which leaves out the buffers of replicas and the AOF. */
export function bytesBelowLimit({ maxMemory, usedMemory, fields }: ServerInfo): number {
  return maxMemory === 0 ? Infinity : maxMemory - usedMemory + Number(fields.get('mem_not_counted_for_evict') ?? 0);
}

export async function readDatabases(connection: RedisConnection): Promise<number[]> {
  return [...(await readInfo(connection, 'keyspace')).keyspace.keys()];
}

export async function readFlavour(connection: RedisConnection, info: ServerInfo): Promise<Flavour> {
  if (info.fields.has('pika_version')) return 'pika';
  try {
    await connection.call(['SLOTSINFO', 0, 1]);
    return 'codis';
  } catch (error) {
    if (isReplyError(error, /unknown command/i)) return 'stock';
    // The server looks a command up before it refuses it for its state, so the command exists.
    if (isReplyError(error, /^(LOADING|MASTERDOWN)/)) return 'codis';
    throw error;
  }
}

/** Valkey began as this version of Redis, and kept its dump format until Valkey 9. */
const VALKEY_FORK_VERSION = rank('7.2');
const VALKEY_FORMAT_VERSION = rank('9.0');

/**
 * Whether `replica` can replicate `master`: a newer server may write an encoding or a command that an older one lacks.
 * Ask first, since a replica empties itself before it finds that it cannot read the master's dump.
 */
export function canLoad(replica: ServerInfo, master: ServerInfo): boolean {
  const [replicaValkey, masterValkey] = [valkeyVersion(replica), valkeyVersion(master)];
  if (masterValkey === undefined)
    return (replicaValkey ? VALKEY_FORK_VERSION : rank(replica.version)) >= rank(master.version);
  if (replicaValkey !== undefined) return rank(replicaValkey) >= rank(masterValkey);
  return rank(masterValkey) < VALKEY_FORMAT_VERSION && rank(replica.version) >= VALKEY_FORK_VERSION;
}

export function describeVersion(server: ServerInfo): string {
  const valkey = valkeyVersion(server);
  return valkey === undefined ? `Redis ${server.version}` : `Valkey ${valkey}`;
}

export function describeCannotLoad(replica: ServerInfo, master: ServerInfo): string {
  const named = (server: ServerInfo): string => `${server.address} (${describeVersion(server)})`;
  return `${named(replica)} cannot load the data of ${named(master)}`;
}

function valkeyVersion({ fields }: ServerInfo): string | undefined {
  return fields.get('valkey_version');
}

/** Patch releases change no format. */
export function rank(version: string): number {
  const [major = 0, minor = 0] = version.split('.').map(Number);
  return major * 1000 + minor;
}

/** A connection's fields in `CLIENT LIST`. */
export type ListedClient = ReadonlyMap<string, string>;

export async function listClients(connection: RedisConnection): Promise<ListedClient[]> {
  return (await connection.text(['CLIENT', 'LIST']))
    .split('\n')
    .map((line) => new Map([...line.matchAll(/([\w-]+)=(\S*)/g)].map(([, name = '', value = '']) => [name, value])));
}

/** The caller's own connection is spared. */
export async function killClients(connection: RedisConnection, clients: readonly ListedClient[]): Promise<void> {
  await Promise.all(clients.map((client) => connection.call(['CLIENT', 'KILL', 'ID', client.get('id') ?? ''])));
}
