/** Which node of the target serves which hash slot. */
import { asList, asNumber, asText, isReplyError } from '../../clients/redis.js';
import type { RedisConnection, Reply } from '../../clients/redis.js';
import { formatAddress, parseAddress } from '../../model/address.js';
import { HASH_SLOT_COUNT } from './hash-slots.js';

export interface SlotMap {
  /** The master of each hash slot; undefined where none serves it. */
  readonly owners: (string | undefined)[];
  /** By master, those that have not failed. */
  readonly replicas: ReadonlyMap<string, readonly string[]>;
}

export function singleServerMap(address: string): SlotMap {
  return { owners: new Array<string>(HASH_SLOT_COUNT).fill(address), replicas: new Map([[address, []]]) };
}

export async function readSlotMap(connection: RedisConnection): Promise<SlotMap> {
  const owners = new Array<string | undefined>(HASH_SLOT_COUNT).fill(undefined);
  const replicas = new Map<string, string[]>();
  const addressOf = (node: Reply): string => {
    const [host, port] = asList(node);
    return announcedAddress(asText(host), asNumber(port), connection.address);
  };
  for (const [first, last, ...nodes] of asList(await connection.call(['CLUSTER', 'SLOTS'])).map(asList)) {
    const [master = '', ...others] = nodes.map(addressOf);
    owners.fill(master, asNumber(first), asNumber(last) + 1);
    replicas.set(master, others);
  }
  return { owners, replicas };
}

/** The hash slots that this master is handing to another. Only it knows of them. */
export async function readMigratingSlots(connection: RedisConnection): Promise<number[]> {
  const nodes = await connection.text(['CLUSTER', 'NODES']).catch((error: unknown) => {
    if (isReplyError(error)) return '';
    throw error;
  });
  return [...nodes.matchAll(/\[(\d+)->-/g)].map(([, slot]) => Number(slot));
}

export interface Redirection {
  readonly kind: 'MOVED' | 'ASK';
  readonly address: string;
}

export function parseRedirection(message: string, askedAddress: string): Redirection | undefined {
  const [, kind, host = '', port] = /^(MOVED|ASK) \d+ (.*):(\d+)$/.exec(message) ?? [];
  if (kind !== 'MOVED' && kind !== 'ASK') return undefined;
  return { kind, address: announcedAddress(host, Number(port), askedAddress) };
}

/** A node that names no host means the one on which it was asked. */
function announcedAddress(host: string, port: number, askedAddress: string): string {
  return formatAddress({ host: host === '' || host === '?' ? parseAddress(askedAddress).host : host, port });
}
