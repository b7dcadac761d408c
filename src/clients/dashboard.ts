/** Reads the state of a product from its running dashboard. */
import { failed, messageOf, refused } from '../model/errors.js';
import { parseLongDuration } from '../model/quantities.js';
import { toGroup, toProxy, toSentinels, toSlot } from '../model/records.js';
import type { ForwardMethod, SentinelSettings } from '../model/settings.js';
import { SLOT_COUNT } from '../model/slots.js';
import { emptyTopology } from '../model/topology.js';
import type { Group, Proxy, Sentinels, Slot, Topology } from '../model/topology.js';
import { readOverview } from './codis-api.js';
import type { AdminApi } from './codis-api.js';

/** The `owner` in the model of `codis-admin serve`, which serves a dashboard's read API but is not a dashboard. */
export const SERVE_OWNER = 'codis-admin serve';

/** The dashboard's last poll of a server or a proxy, which is a second or two old. */
export interface PolledStats<Stats> {
  readonly stats?: Stats;
  readonly error?: unknown;
  readonly timeout?: boolean;
}

export interface DashboardStats {
  readonly slots: readonly Slot[];
  readonly group: {
    readonly models: readonly Group[];
    readonly stats: Readonly<Record<string, PolledStats<Readonly<Record<string, string>>>>>;
  };
  readonly proxy: { readonly models: readonly Proxy[]; readonly stats: Readonly<Record<string, PolledStats<object>>> };
  readonly slot_action: {
    readonly disabled: boolean;
    /** How many batches of keys are in flight. */
    readonly executor: number;
    /** The status of the last batch, which starts with `[ERROR]` if the batch failed. */
    readonly progress: { readonly status: string };
  };
  readonly sentinels: { readonly model?: Sentinels };
}

export interface DashboardState {
  /** The metadata without our journal, which a dashboard never reads. */
  readonly topology: Topology;
  readonly mover: DashboardStats['slot_action'];
}

export async function readDashboardState(api: AdminApi): Promise<DashboardState> {
  const stats = await api.get<DashboardStats>('stats');
  const { address } = api.peer;
  if (stats.slots?.length > 0 && stats.slots.length !== SLOT_COUNT) {
    const message = `dashboard ${address} has ${stats.slots.length} slots, and only ${SLOT_COUNT} are supported`;
    throw refused('unsupported-slot-count', message);
  }
  try {
    const topology: Topology = {
      ...emptyTopology(api.model.product_name),
      slots: stats.slots.map((slot) => toSlot(slot, 'slot')),
      groups: stats.group.models.map((group) => toGroup(group, 'group')),
      proxies: stats.proxy.models.map((proxy) => toProxy(proxy, 'proxy')),
      sentinels: toSentinels(stats.sentinels.model ?? {}, 'sentinels'),
    };
    return { topology, mover: stats.slot_action };
  } catch (error) {
    throw failed('dashboard-error', `dashboard ${address} gave metadata that cannot be read: ${messageOf(error)}`);
  }
}

/** The dashboard's `migration_method`, which only a restart can change. */
export async function readDashboardMethod(api: AdminApi): Promise<ForwardMethod> {
  const { config } = await readOverview<{ config?: { migration_method?: string } }>(api.peer);
  return config?.migration_method?.toLowerCase() === 'semi-async' ? 'semi-async' : 'sync';
}

interface SentinelConfig {
  readonly sentinel_quorum: number;
  readonly sentinel_parallel_syncs: number;
  readonly sentinel_down_after: string;
  readonly sentinel_failover_timeout: string;
  readonly sentinel_notification_script: string;
  readonly sentinel_client_reconfig_script: string;
}

/** What the dashboard gives the sentinels. Undefined from `codis-admin serve`, and from any other that does not say. */
export async function readDashboardSentinelSettings(api: AdminApi): Promise<SentinelSettings | undefined> {
  const { config } = await readOverview<{ config?: SentinelConfig }>(api.peer);
  if (config?.sentinel_quorum === undefined) return undefined;
  return {
    quorum: config.sentinel_quorum,
    parallelSyncs: config.sentinel_parallel_syncs,
    downAfterMs: parseLongDuration(config.sentinel_down_after),
    failoverTimeoutMs: parseLongDuration(config.sentinel_failover_timeout),
    notificationScript: config.sentinel_notification_script,
    clientReconfigScript: config.sentinel_client_reconfig_script,
  };
}
