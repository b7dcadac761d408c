/** Reads the metadata for `config dump`. */
import { isUtf8 } from 'node:buffer';
import { refused } from '../model/errors.js';
import type { Dump } from '../model/topology.js';
import { existing } from '../product/cluster.js';
import type { Cluster } from '../product/cluster.js';

/** From the coordinator where one is given, since a dashboard drops what it does not know. Takes no lock. */
export async function readDump(cluster: Cluster): Promise<Dump> {
  const { store } = cluster;
  if (store === undefined) return { ...(await cluster.read()), siblings: {} };
  const product = cluster.requireProduct();
  const topology = existing(await store.load(product), product);
  const [corrupt] = topology.corrupt;
  // A dump that lacked the node would pass for a complete backup.
  if (corrupt !== undefined) {
    throw refused('corrupt-node', `${corrupt.path} is corrupt: ${corrupt.reason}`, { hint: 'codis-admin check' });
  }
  const siblings: [string, string][] = [];
  for (const [path, data] of await store.readSiblings(product)) {
    if (isUtf8(data)) siblings.push([path, data.toString()]);
    else cluster.report.warn(`the node ${path} is not text, and is left out of the dump`);
  }
  return { ...topology, siblings: Object.fromEntries(siblings) };
}

/** The input of `config convert`. */
export async function readCodis2Dump(cluster: Cluster): Promise<object> {
  const product = cluster.requireProduct();
  const tree = await cluster.requireStore().loadCodis2(product);
  if (tree !== undefined) return tree;
  throw refused('product-missing', `there is no Codis 2 product ${product}`, { hint: 'check --product' });
}
