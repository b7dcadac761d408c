import type { CoordinatorSettings } from '../../src/model/settings.js';
import type { Topology } from '../../src/model/topology.js';
import { openStore } from '../../src/zk-store/index.js';
import { type CliArgs, type CliProcess, type CliResult, runInProcess, spawnCli, succeeded } from './cli.js';
import { type Proxy, type ProxyOptions, startProxy } from './codis.js';
import { type CoordinatorKind, coordinatorEnv, coordinatorOf, uniqueName } from './coordinators.js';
import { type Server, type ServerKind, startServer } from './servers.js';

export interface ClusterOptions {
  /** Default: a name of its own. */
  readonly product?: string;
  /** Default: codis. */
  readonly servers?: ServerKind;
  /** Groups 1 to N get one server each. Default: 2. */
  readonly groups?: number;
  /** Default: 1. */
  readonly proxies?: number;
  /** `product_auth`, and so every server's password. */
  readonly auth?: string;
  /** A kind (default: zookeeper), or a coordinator of your own: `{ kind: 'zookeeper', address: relay.address }`. */
  readonly coordinator?: CoordinatorKind | CoordinatorSettings;
  /** Slots by group, such as `{ 1: '0-511', 2: '512-1023' }`, or `{}` for none. Default: all to group 1. */
  readonly assign?: Readonly<Record<number, string>>;
  readonly serverArgs?: readonly string[];
  readonly proxyOptions?: Partial<ProxyOptions>;
}

export interface Cluster {
  /** Points the CLI at this product. */
  readonly env: Record<string, string>;
  readonly product: string;
  readonly auth: string;
  readonly coordinator: CoordinatorSettings;
  /** `servers[0]` is in group 1, and so on. Push any that you add, so that `stop` and the key checks know them. */
  readonly servers: Server[];
  readonly proxies: Proxy[];
  /** Runs a command in this process. */
  cli(...args: CliArgs): Promise<CliResult>;
  /** Starts a command as a child process, to signal or kill. */
  spawn(...args: CliArgs): CliProcess;
  /** The metadata as it is stored now. */
  topology(): Promise<Topology>;
  stop(): Promise<void>;
}

const STORE_TIMEOUT_MS = 30_000;

function times<T>(count: number, start: () => Promise<T>): Promise<T[]> {
  return Promise.all(Array.from({ length: count }, start));
}

/** Starts servers and proxies, and builds a product of them with the CLI. */
export async function startCluster(options: ClusterOptions = {}): Promise<Cluster> {
  const { servers: kind = 'codis', auth = '', coordinator: wanted = 'zookeeper', assign = { 1: '0-1023' } } = options;
  const product = options.product ?? uniqueName();
  const [coordinator, servers, proxies] = await Promise.all([
    typeof wanted === 'string' ? coordinatorOf(wanted) : wanted,
    times(options.groups ?? 2, () => startServer(kind, { password: auth, args: options.serverArgs })),
    times(options.proxies ?? 1, () => startProxy({ product, auth, ...options.proxyOptions })),
  ]);
  const env = { ...coordinatorEnv(coordinator), CODIS_PRODUCT: product, ...(auth === '' ? {} : { CODIS_AUTH: auth }) };
  const cli = (...args: CliArgs): Promise<CliResult> => runInProcess(args, { env });

  const commands = [
    ['product', 'create', product],
    ...(servers.length > 0 ? [['group', 'add', ...servers.map((_, index) => index + 1)]] : []),
    ...servers.map(({ address }, index) => ['server', 'add', address, '--group', index + 1]),
    ...(servers.length > 0 ? Object.entries(assign) : []).map(([id, slots]) => [
      'slot-init',
      '--slots',
      slots,
      '--group',
      id,
    ]),
    ...proxies.map(({ adminAddress }) => ['proxy', 'add', adminAddress]),
  ];
  for (const command of commands) succeeded(await cli(...command));

  return {
    env,
    product,
    auth,
    coordinator,
    servers,
    proxies,
    cli,
    spawn: (...args) => spawnCli(args, { env }),
    topology: () => loadTopology(coordinator, product),
    stop: async () => void (await Promise.all([...proxies, ...servers].map((daemon) => daemon.kill()))),
  };
}

export async function loadTopology(coordinator: CoordinatorSettings, product: string): Promise<Topology> {
  const store = openStore(coordinator, STORE_TIMEOUT_MS);
  try {
    const topology = await store.load(product);
    if (topology === undefined) throw new Error(`product ${product} does not exist`);
    return topology;
  } finally {
    await store.close();
  }
}
