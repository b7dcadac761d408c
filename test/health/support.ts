import type { Topology } from '../../src/model/topology.js';
import { openStore } from '../../src/zk-store/index.js';
import type { Writer } from '../../src/zk-store/store.js';
import { type CliResult, type Cluster, type Proxy, type Server, waitFor } from '../support/index.js';

/** Holds the product's lock, as a live run of the tool does. */
export async function whileLocked<T>(cluster: Cluster, work: (writer: Writer) => Promise<T>): Promise<T> {
  const store = openStore(cluster.coordinator, 30_000);
  const writer = await waitFor(() => store.tryLock(cluster.product));
  try {
    return await work(writer);
  } finally {
    await writer.release();
    await store.close();
  }
}

/** Edits the metadata and tells no proxy, as a run that died would have. */
export function editBehindTheProxies(cluster: Cluster, edit: (topology: Topology) => Topology): Promise<void> {
  return whileLocked(cluster, (writer) => writer.update(edit));
}

export function misroute(proxy: Proxy, slot: number, to: Server, extra = {}): Promise<void> {
  return proxy.put('fillslots', [{ id: slot, backend_addr: to.address, ...extra }]);
}

export function codes({ json }: CliResult, severity = 'problem'): string[] {
  return json.findings.filter((finding: any) => finding.severity === severity).map((finding: any) => finding.code);
}

export function kinds({ json }: CliResult): string[] {
  return json.changes.map((change: any) => change.kind);
}
