/** The file in which `key delete --backup` saves keys before it deletes them. */
import { readDump } from '../inspect/dump.js';
import { dumpDocument } from '../plan/formats/dump-file.js';
import type { Cluster } from '../product/cluster.js';
import type { Header } from './file/format.js';
import { growingOutput } from './file/output.js';
import { BackupWriter } from './file/writer.js';

export async function readHeader(
  cluster: Cluster,
  kind: Header['kind'],
  match: readonly string[],
): Promise<Pick<Header, 'kind' | 'product' | 'match' | 'metadata'>> {
  const dump = await readDump(cluster);
  return { kind, product: (await cluster.backend()).product, match: [...match], metadata: { ...dumpDocument(dump) } };
}

/**
 * Add keys with `addKeys` or `saveBigKey`, and await `checkpoint` before they are deleted. A key may be added again,
 * and the last time counts. End with `finish`, or after a failure with `abandon`. It refuses a file that exists.
 */
export async function openDeletionBackup(
  cluster: Cluster,
  path: string,
  match: readonly string[],
): Promise<BackupWriter> {
  const header = await readHeader(cluster, 'deletion', match);
  return new BackupWriter(await growingOutput(path), header);
}
