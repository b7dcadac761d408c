/** Which node of the target serves which hash slot. */
import { isReplyError, RedisConnection } from '../clients/redis.js';
import { asFields, asList, asNumber, asText } from '../clients/resp.js';
import type { Reply } from '../clients/resp.js';
import { formatAddress, parseAddress } from '../model/address.js';
import { failed } from '../model/errors.js';
import { SLOT_COUNT } from '../model/slots.js';
import { HASH_SLOT_COUNT } from './hash-slots.js';
import type { TargetAccess } from './node.js';
import { formatTargetUrl } from './url.js';

/** What a node gives for one that is to be known by its hostname, and has none. */
const UNKNOWN_HOST = '?';

export interface SlotMap {
  /** The master of each hash slot; undefined where none serves it. */
  readonly owners: (string | undefined)[];
  /** By master, those that have not failed. */
  readonly replicas: ReadonlyMap<string, readonly string[]>;
}

export function singleServerMap(address: string): SlotMap {
  return { owners: new Array<string>(HASH_SLOT_COUNT).fill(address), replicas: new Map([[address, []]]) };
}

/** A Codis product's slots stand for hash slots. Its replicas are left to INFO, since the metadata lists dead ones too. */
export async function readProductMap({ url, readGroups }: TargetAccess): Promise<SlotMap> {
  const groups = await readGroups?.();
  if (groups === undefined) {
    throw failed('target-changed', `slots are moving on ${formatTargetUrl(url)}`, {
      hint: 'run the command again when that move has ended',
    });
  }
  const owners = new Array<string | undefined>(SLOT_COUNT).fill(undefined);
  for (const { master, slots } of groups) for (const slot of slots) owners[slot] = master;
  return { owners, replicas: new Map(groups.map(({ master }) => [master, []])) };
}

export async function readSlotMap(connection: RedisConnection): Promise<SlotMap> {
  const owners = new Array<string | undefined>(HASH_SLOT_COUNT).fill(undefined);
  const replicas = new Map<string, string[]>();
  const addressOf = (node: Reply): string => {
    const [endpoint, port, , others] = asList(node);
    const host =
      asText(endpoint) === UNKNOWN_HOST ? asText(asFields(others).get('ip')) || UNKNOWN_HOST : asText(endpoint);
    return announcedAddress(host, asNumber(port), connection.address);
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
  if (host === UNKNOWN_HOST) {
    throw failed('server-unreachable', `${askedAddress} does not say where the node with port ${port} is`, {
      hint: 'set cluster-announce-hostname on every node, or cluster-preferred-endpoint-type to ip',
    });
  }
  return formatAddress({ host: host === '' ? parseAddress(askedAddress).host : host, port });
}
