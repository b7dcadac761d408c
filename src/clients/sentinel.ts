/** The SENTINEL commands that read and change which masters a sentinel monitors. */
import { formatAddress, parseAddress } from '../model/address.js';
import { messageOf } from '../model/errors.js';
import type { SentinelSettings } from '../model/settings.js';
import { isReplyError } from './redis.js';
import type { RedisConnection } from './redis.js';
import { asFields, asList, asNumber, asText } from './resp.js';

export interface WatchedMaster {
  readonly group: number;
  /** The master's address as Sentinel reports it, with an IP and never a host name. */
  readonly address: string;
  /** Grows with each failover. */
  readonly epoch: number;
  readonly flags: readonly string[];
  /** `choosing` while `address` is the master being replaced; `chosen` once it is the successor. */
  readonly failover?: 'choosing' | 'chosen';
}

/** The masters of one product, which Codis names `<product>-<group>`. */
export async function readWatchedMasters(sentinel: RedisConnection, product: string): Promise<WatchedMaster[]> {
  const masters = asList(await sentinel.call(['SENTINEL', 'masters'])).map(asFields);
  const watched = masters.flatMap((fields): WatchedMaster | [] => {
    const [, name, group] = /^(.*)-(\d+)$/.exec(asText(fields.get('name'))) ?? [];
    if (name !== product) return [];
    return {
      group: Number(group),
      address: formatAddress({ host: asText(fields.get('ip')), port: asNumber(fields.get('port')) }),
      epoch: asNumber(fields.get('config-epoch')),
      flags: asText(fields.get('flags')).split(','),
    };
  });
  return Promise.all(watched.map((master) => withSuccessor(sentinel, product, master)));
}

/** Until a failover ends, `SENTINEL masters` gives the old address with the new epoch. Only this call does not. */
async function withSuccessor(
  sentinel: RedisConnection,
  product: string,
  master: WatchedMaster,
): Promise<WatchedMaster> {
  if (!master.flags.includes('failover_in_progress')) return master;
  const name = nameOf({ product, group: master.group });
  const [host, port] = asList(await sentinel.call(['SENTINEL', 'get-master-addr-by-name', name]));
  const address = host ? formatAddress({ host: asText(host), port: asNumber(port) }) : master.address;
  return { ...master, address, failover: address === master.address ? 'choosing' : 'chosen' };
}

export interface MasterName {
  readonly product: string;
  readonly group: number;
}

export interface WatchOptions {
  /** The master's password; empty for none. */
  readonly auth: string;
  /** The master's ACL user; absent for the default user. */
  readonly user?: string;
  readonly settings: SentinelSettings;
}

/** `master` must be an IP address. Gives what `configureWatch` does. */
export async function startWatch(
  sentinel: RedisConnection,
  watch: MasterName,
  master: string,
  options: WatchOptions,
): Promise<string[]> {
  const { host, port } = parseAddress(master);
  // Pipelined, so that the sentinel has the password before it first connects.
  const [, declined] = await Promise.all([
    sentinel.call(['SENTINEL', 'monitor', nameOf(watch), host, port, options.settings.quorum]),
    configureWatch(sentinel, watch, options),
  ]);
  return declined;
}

/**
 * As in Codis, a setting that is zero or empty is left as the sentinel has it. A watch works without its scripts and
 * user, and not every sentinel takes them, so this gives a line for each one that was declined.
 */
export async function configureWatch(
  sentinel: RedisConnection,
  watch: MasterName,
  { auth, user, settings }: WatchOptions,
): Promise<string[]> {
  const given = (values: object): [string, string | number][] =>
    (Object.entries(values) as [string, string | number][]).filter(([, value]) => value);
  const set = (values: readonly (string | number)[]): Promise<unknown> =>
    sentinel.call(['SENTINEL', 'set', nameOf(watch), ...values]);
  const required = given({
    'auth-pass': auth,
    quorum: settings.quorum,
    'parallel-syncs': settings.parallelSyncs,
    'down-after-milliseconds': settings.downAfterMs,
    'failover-timeout': settings.failoverTimeoutMs,
  });
  const optional = given({
    'auth-user': user,
    'notification-script': settings.notificationScript,
    'client-reconfig-script': settings.clientReconfigScript,
  });
  const trySet = ([name, value]: [string, string | number]): Promise<string[]> =>
    set([name, value]).then(
      () => [],
      (error: unknown) => {
        if (!isReplyError(error)) throw error;
        const cause = messageOf(error).includes('deny-scripts-reconfig')
          ? 'it has deny-scripts-reconfig yes; set that to no, or name the script in its own config file'
          : messageOf((error as Error).cause);
        return [`sentinel ${sentinel.address} watches without ${name}: ${cause}`];
      },
    );
  const [declined] = await Promise.all([Promise.all(optional.map(trySet)), set(required.flat())]);
  return declined.flat();
}

/** The servers that a sentinel will keep attached to the master, as IP addresses. */
export async function readKnownReplicas(sentinel: RedisConnection, watch: MasterName): Promise<string[]> {
  const replicas = asList(await sentinel.call(['SENTINEL', 'slaves', nameOf(watch)])).map(asFields);
  return replicas.map((fields) =>
    formatAddress({ host: asText(fields.get('ip')), port: asNumber(fields.get('port')) }),
  );
}

export async function endWatch(sentinel: RedisConnection, watch: MasterName): Promise<void> {
  await sentinel.call(['SENTINEL', 'remove', nameOf(watch)]);
}

/** Makes the sentinel forget and rediscover the master's replicas and other sentinels. It never forgets by itself. */
export async function resetWatch(sentinel: RedisConnection, watch: MasterName): Promise<void> {
  await sentinel.call(['SENTINEL', 'reset', nameOf(watch)]);
}

function nameOf({ product, group }: MasterName): string {
  return `${product}-${group}`;
}
