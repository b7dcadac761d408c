import { parseDuration } from '../model/quantities.js';
import type { Settings } from '../model/settings.js';
import { parseProductName } from '../model/topology.js';
import type { Io, OutputOptions } from '../terminal/terminal.js';

/** The options of every command, as typed. */
export interface GlobalOptions extends OutputOptions {
  readonly zookeeper?: string;
  readonly zookeeperAuth?: string;
  readonly etcd?: string;
  readonly etcdAuth?: string;
  readonly filesystem?: string;
  readonly dashboard?: string;
  readonly product?: string;
  readonly auth?: string;
  readonly config?: string;
  readonly dryRun?: boolean;
  readonly yes?: boolean;
  readonly timeout?: string;
  readonly lockTimeout?: string;
}

export function resolveSettings(options: GlobalOptions, env: Io['env']): Promise<Settings> {
  const zookeeper = options.zookeeper || env.CODIS_ZOOKEEPER;
  const etcd = options.etcd || env.CODIS_ETCD;
  const filesystem = options.filesystem || env.CODIS_FILESYSTEM;
  const product = options.product || env.CODIS_PRODUCT;
  const timeoutMs = parseDuration(options.timeout ?? '5s');
  return Promise.resolve({
    coordinator: zookeeper
      ? { kind: 'zookeeper', address: zookeeper, auth: options.zookeeperAuth || env.CODIS_ZOOKEEPER_AUTH }
      : etcd
        ? { kind: 'etcd', address: etcd, auth: options.etcdAuth || env.CODIS_ETCD_AUTH }
        : filesystem
          ? { kind: 'filesystem', address: filesystem }
          : undefined,
    dashboard: options.dashboard || env.CODIS_DASHBOARD || undefined,
    product: product ? parseProductName(product) : undefined,
    auth: options.auth ?? env.CODIS_AUTH ?? '',
    timeoutMs,
    // Longer than the session of a run that was killed on another host.
    lockTimeoutMs: parseDuration(options.lockTimeout ?? '15s'),
    migration: {
      method: 'semi-async',
      asyncMaxBulks: 200,
      asyncMaxBytes: 32 * 1024 ** 2,
      asyncNumKeys: 500,
      timeoutMs: 6 * timeoutMs,
    },
    sentinel: {
      quorum: 2,
      parallelSyncs: 1,
      downAfterMs: 30_000,
      failoverTimeoutMs: 300_000,
      notificationScript: '',
      clientReconfigScript: '',
    },
  });
}
