import { formatAddress, parseAddress } from '../model/address.js';
import type { SentinelSettings } from '../model/settings.js';
import { asFields, asList, asNumber, asText } from './redis.js';
import type { RedisConnection } from './redis.js';

export interface WatchedMaster {
  readonly group: number;
  /** Sentinel's spelling: an IP address. */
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

export interface Watch {
  readonly product: string;
  readonly group: number;
}

export interface WatchOptions {
  /** The master's password; empty for none. */
  readonly auth: string;
  readonly settings: SentinelSettings;
}

/** `master` must be an IP address. */
export async function startWatch(
  sentinel: RedisConnection,
  watch: Watch,
  master: string,
  options: WatchOptions,
): Promise<void> {
  const { host, port } = parseAddress(master);
  // Pipelined, so that the sentinel has the password before it first connects.
  await Promise.all([
    sentinel.call(['SENTINEL', 'monitor', nameOf(watch), host, port, options.settings.quorum]),
    configureWatch(sentinel, watch, options),
  ]);
}

/** As in Codis, a setting that is zero or empty is left as the sentinel has it. */
export async function configureWatch(
  sentinel: RedisConnection,
  watch: Watch,
  { auth, settings }: WatchOptions,
): Promise<void> {
  const values = Object.entries({
    'auth-pass': auth,
    quorum: settings.quorum,
    'parallel-syncs': settings.parallelSyncs,
    'down-after-milliseconds': settings.downAfterMs,
    'failover-timeout': settings.failoverTimeoutMs,
    'notification-script': settings.notificationScript,
    'client-reconfig-script': settings.clientReconfigScript,
  });
  await sentinel.call(['SENTINEL', 'set', nameOf(watch), ...values.filter(([, value]) => value).flat()]);
}

export async function endWatch(sentinel: RedisConnection, watch: Watch): Promise<void> {
  await sentinel.call(['SENTINEL', 'remove', nameOf(watch)]);
}

/** Makes it forget the master's replicas and other sentinels, which it never does by itself, and find them anew. */
export async function resetWatch(sentinel: RedisConnection, watch: Watch): Promise<void> {
  await sentinel.call(['SENTINEL', 'reset', nameOf(watch)]);
}

function nameOf({ product, group }: Watch): string {
  return `${product}-${group}`;
}
