import type { Topology } from './topology.js';

/** A product's metadata, apart from its name. */
export interface Dump extends Pick<Topology, 'slots' | 'groups' | 'proxies' | 'sentinels' | 'journal'> {
  /** The text of the nodes that a fork keeps beside Codis's, by path below the product. */
  readonly siblings: Readonly<Record<string, string>>;
}

/** The children of a product that are not siblings. */
export const KNOWN_NODES: readonly string[] = [
  'slots',
  'group',
  'proxy',
  'sentinel',
  'topom',
  'codis-admin',
  'codis-admin-lock',
];

export function withDump(topology: Topology, { slots, groups, proxies, sentinels, journal }: Dump): Topology {
  return { ...topology, slots, groups, proxies, sentinels, journal };
}
