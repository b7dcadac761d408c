import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { stringify } from 'smol-toml';
import { slotsOwnedBy } from '../../src/model/topology.js';
import { type Cluster, type Server, tempDir } from '../support/index.js';

export const HALVES = { 1: '0-511', 2: '512-1023' };

export function fileOf(content: string | object): string {
  const path = join(tempDir(), 'cluster.toml');
  writeFileSync(path, typeof content === 'string' ? content : stringify(content));
  return path;
}

/** Groups 1 to N, with one server each. */
export const groupsOf = (servers: readonly Server[]) =>
  servers.map(({ address }, index) => ({ id: index + 1, servers: [address] }));

export async function slotCounts(cluster: Cluster): Promise<number[]> {
  const topology = await cluster.topology();
  return topology.groups.map(({ id }) => slotsOwnedBy(topology, id).length);
}
