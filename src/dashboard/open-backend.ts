/** Picks the backend of a product. The dashboard's is loaded only when one runs. */
import { directBackend } from '../edit/direct-backend.js';
import type { Backend } from '../product/backend.js';
import type { Cluster } from '../product/cluster.js';

export async function openBackend(cluster: Cluster, dashboard: string | undefined): Promise<Backend> {
  if (dashboard === undefined) return directBackend(cluster, cluster.requireStore(), cluster.requireProduct());
  const { dashboardBackend } = await import('./backend.js');
  return dashboardBackend(cluster, dashboard, cluster.store);
}
