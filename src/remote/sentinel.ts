import { formatAddress } from '../model/address.js';
import { asFields, asList, asNumber, asText } from './redis.js';
import type { RedisConnection } from './redis.js';

export interface WatchedMaster {
  readonly group: number;
  /** Sentinel's spelling: an IP address. */
  readonly address: string;
  /** Grows with each failover. */
  readonly epoch: number;
  readonly flags: readonly string[];
}

/** The masters of one product, which Codis names `<product>-<group>`. */
export async function readWatchedMasters(sentinel: RedisConnection, product: string): Promise<WatchedMaster[]> {
  const masters = asList(await sentinel.call(['SENTINEL', 'masters'])).map(asFields);
  return masters.flatMap((fields) => {
    const [, name, group] = /^(.*)-(\d+)$/.exec(asText(fields.get('name'))) ?? [];
    if (name !== product) return [];
    return {
      group: Number(group),
      address: formatAddress({ host: asText(fields.get('ip')), port: asNumber(fields.get('port')) }),
      epoch: asNumber(fields.get('config-epoch')),
      flags: asText(fields.get('flags')).split(','),
    };
  });
}
