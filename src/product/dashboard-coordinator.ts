/** Finds the coordinator behind a dashboard, so that a command that names only the dashboard has runs and a history. */
import { readOverview } from '../clients/codis-api.js';
import type { AdminApi } from '../clients/codis-api.js';
import type { CoordinatorSettings } from '../model/settings.js';
import { openStore } from '../zk-store/index.js';
import type { Store } from '../zk-store/store.js';

interface Overview {
  readonly config?: { readonly coordinator_name?: string; readonly coordinator_addr?: string };
}

const KINDS = new Map<string | undefined, CoordinatorSettings['kind']>([
  ['zk', 'zookeeper'],
  ['zookeeper', 'zookeeper'],
  ['etcd', 'etcd'],
  ['fs', 'filesystem'],
  ['filesystem', 'filesystem'],
]);
/** The coordinator may be behind a firewall, and the command works without it. */
const CONNECT_TIMEOUT_MS = 2000;

/** As the dashboard's config names it. */
export async function coordinatorOf(dashboard: AdminApi['peer']): Promise<CoordinatorSettings | undefined> {
  const { config } = await readOverview<Overview>(dashboard);
  const kind = KINDS.get(config?.coordinator_name);
  return kind && { kind, address: config?.coordinator_addr ?? '' };
}

/**
 * Never throws. The dashboard's token in the lock proves that the address names the same coordinator from this host.
 */
export async function openStoreOf(api: AdminApi, timeoutMs: number): Promise<Store | undefined> {
  let store: Store | undefined;
  try {
    const coordinator = await coordinatorOf(api.peer);
    if (coordinator === undefined) return undefined;
    store = openStore(coordinator, Math.min(timeoutMs, CONNECT_TIMEOUT_MS));
    if ((await store.readLock(api.model.product_name))?.token === api.model.token) return store;
  } catch {
    // The coordinator may need a password, which a dashboard does not reveal.
  }
  await store?.close();
  return undefined;
}
