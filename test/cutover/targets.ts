/** What a cutover goes to: a real Redis or Valkey Cluster that, like a managed one, has no CONFIG, DEBUG or PSYNC. */
import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { Cluster as ClusterClient } from 'ioredis';
import {
  onCleanup,
  reservePort,
  type Server,
  type Snapshot,
  snapshot,
  startServer,
  tempDir,
  waitFor,
} from '../support/index.js';

export interface TargetOptions {
  readonly kind?: 'redis' | 'valkey';
  /** For each master. Default: 1. */
  readonly replicas?: number;
  /** Adds a TLS port to each node, and makes the cluster announce that one. */
  readonly certificates?: Certificates;
}

export interface TargetCluster {
  /** Logs in as a user who lacks what managed services withhold. */
  readonly url: string;
  /** The three first masters, then their replicas. */
  readonly nodes: Server[];
  masters(): Promise<Server[]>;
  /** Follows redirections. */
  client(): ClusterClient;
  flush(): Promise<void>;
}

export interface Certificates {
  readonly cert: string;
  readonly key: string;
}

export const TARGET_PASSWORD = 'tar/get@pass';
export const MANAGED_USER = [
  '--user',
  'mover',
  'on',
  `>${TARGET_PASSWORD}`,
  '~*',
  '+@all',
  '-config',
  '-debug',
  '-psync',
  '-sync',
];
export const managedUrl = (address: string, scheme = 'redis'): string =>
  `${scheme}://mover:${encodeURIComponent(TARGET_PASSWORD)}@${address}`;

const RANGES = [
  [0, 5460],
  [5461, 10922],
  [10923, 16383],
] as const;

/** Self-signed, for both ends. */
export function makeCertificates(name = 'IP:127.0.0.1'): Certificates {
  const folder = tempDir();
  const [cert, key] = [join(folder, 'cert.pem'), join(folder, 'key.pem')];
  const request = 'req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=target';
  const names = ['-addext', `subjectAltName=${name}`];
  execFileSync('openssl', [...request.split(' '), ...names, '-keyout', key, '-out', cert], { stdio: 'ignore' });
  return { cert, key };
}

export const nodeId = async (node: Server): Promise<string> => String(await node.client().cluster('MYID'));
export const isMaster = async (node: Server): Promise<boolean> => (await node.client().role())[0] === 'master';

export async function startTargetCluster(options: TargetOptions = {}): Promise<TargetCluster> {
  const { kind = 'redis', replicas = 1, certificates } = options;
  const started = await Promise.all(
    Array.from({ length: RANGES.length * (1 + replicas) }, async () => {
      const [bus, tlsPort] = [await reservePort(), await reservePort()];
      const tls = certificates
        ? `--tls-port ${tlsPort} --tls-cluster yes --tls-replication yes --tls-cert-file ${certificates.cert} ` +
          `--tls-key-file ${certificates.key} --tls-ca-cert-file ${certificates.cert}`
        : '';
      const args = `--cluster-enabled yes --cluster-port ${bus} --cluster-allow-replica-migration no ${tls}`;
      return { bus, tlsPort, node: await startServer(kind, { args: [...args.trim().split(' '), ...MANAGED_USER] }) };
    }),
  );
  const nodes = started.map(({ node }) => node);
  for (const [index, [first, last]] of RANGES.entries()) {
    await nodes[index]!.client().call('CLUSTER', 'SET-CONFIG-EPOCH', index + 1);
    await nodes[index]!.client().call('CLUSTER', 'ADDSLOTSRANGE', first, last);
  }
  // Every pair meets, since gossip takes seconds.
  for (const [index, { node, bus, tlsPort }] of started.entries()) {
    for (const other of nodes.slice(0, index))
      await other.client().call('CLUSTER', 'MEET', '127.0.0.1', certificates ? tlsPort : node.port, bus);
  }
  for (const [index, replica] of nodes.slice(RANGES.length).entries()) {
    const master = await nodeId(nodes[index % RANGES.length]!);
    await waitFor(() => replica.client().call('CLUSTER', 'REPLICATE', master));
  }
  for (const node of nodes) {
    await waitFor(async () => String(await node.client().cluster('INFO')).includes('cluster_state:ok'));
    await waitFor(async () => !(await node.client().info('replication')).includes('master_link_status:down'));
  }

  async function masters(): Promise<Server[]> {
    const live = nodes.filter(({ running }) => running);
    const roles = await Promise.all(live.map(isMaster));
    return live.filter((_, index) => roles[index]);
  }

  let client: ClusterClient | undefined;
  onCleanup(() => client?.disconnect());
  return {
    url: certificates ? managedUrl(`127.0.0.1:${started[0]!.tlsPort}`, 'rediss') : managedUrl(nodes[0]!.address),
    nodes,
    masters,
    client: () =>
      (client ??= new ClusterClient(nodes.map(({ port }) => ({ host: '127.0.0.1', port }))).on('error', () => {})),
    flush: async () => void (await Promise.all((await masters()).map((master) => master.client().flushall()))),
  };
}

/** But for the keys of `startTraffic`. The cutover's own keys are in it, while there are any. */
export async function targetSnapshot(target: TargetCluster): Promise<Snapshot> {
  return snapshot(await target.masters());
}

/** What `target` holds of users' keys, as Codis would show it. */
export async function copiedKeys(target: TargetCluster): Promise<Snapshot> {
  return new Map([...(await targetSnapshot(target))].filter(([entry]) => !entry.includes('/codis-admin:')));
}
