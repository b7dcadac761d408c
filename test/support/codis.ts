/** codis-proxy and codis-dashboard. */
import { createHash } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { stringify } from 'smol-toml';
import type { CoordinatorSettings, ForwardMethod } from '../../src/model/settings.js';
import { tempDir } from './cleanup.js';
import { type Daemon, startDaemon } from './daemon.js';
import { HOST, reservePort } from './ports.js';
import { codisCommand } from './programs.js';
import { type RedisEndpoint, redisEndpoint } from './servers.js';
import { httpCall } from './wire.js';

type TomlSettings = Record<string, string | number | boolean>;

export interface ProxyOptions {
  readonly product: string;
  /** `product_auth`: the servers' password. */
  readonly auth?: string;
  /** `session_auth`: the clients' password. */
  readonly sessionAuth?: string;
  readonly datacenter?: string;
  /** The ZooKeeper in which it advertises itself once it is online. */
  readonly jodis?: { readonly address: string; readonly compatible?: boolean };
  /** Of its admin address, for a relay that must know it first. Default: a free one. */
  readonly adminPort?: number;
  /** More keys of proxy.toml. */
  readonly config?: TomlSettings;
  /** More of its command line, such as `--dashboard=ADDR`. The stand-in ignores them. */
  readonly flags?: readonly string[];
}

/** A slot in a proxy's table. The proxy omits what is false or empty. */
export interface ProxyRoute {
  readonly id: number;
  readonly locked?: boolean;
  readonly backend_addr?: string;
  readonly backend_addr_group_id?: number;
  readonly migrate_from?: string;
  readonly migrate_from_group_id?: number;
  /** 1 is semi-async. */
  readonly forward_method?: number;
  readonly replica_groups?: string[][];
}

/** `address` is the admin address; `client` and `connect` go to the proxy address. */
export interface Proxy extends Daemon, RedisEndpoint {
  readonly adminAddress: string;
  readonly proxyAddress: string;
  readonly token: string;
  readonly xauth: string;
  routes(): Promise<ProxyRoute[]>;
  model(): Promise<any>;
  stats(): Promise<any>;
  /** `PUT /api/proxy/VERB/XAUTH`, behind the CLI's back: `put('fillslots', routes)`, `put('start')`. */
  put(verb: string, body?: unknown): Promise<void>;
}

export interface DashboardOptions {
  readonly coordinator: CoordinatorSettings;
  readonly product: string;
  readonly auth?: string;
  readonly method?: ForwardMethod;
  /** More keys of dashboard.toml. */
  readonly config?: TomlSettings;
}

/** `stop` releases the product's lock; `kill` leaves it behind. */
export interface Dashboard extends Daemon {
  readonly configFile: string;
  readonly xauth: string;
}

/** The defaults would take a quarter of a gigabyte for each proxy. */
const LIGHT_PROXY = {
  proxy_heap_placeholder: '0',
  proxy_max_offheap_size: '0',
  backend_recv_bufsize: '16kb',
  backend_send_bufsize: '16kb',
  backend_max_pipeline: 1024,
  session_recv_bufsize: '16kb',
  session_send_bufsize: '16kb',
};

function xauthOf(...parts: string[]): string {
  const seed = `Codis-XAuth${parts.map((part) => `-[${part}]`).join('')}`;
  return createHash('sha256').update(seed).digest('hex').slice(0, 32);
}

async function callApi(method: string, address: string, path: string, body?: unknown): Promise<any> {
  const answer = await httpCall(method, address, path, body);
  if (answer.status !== 200) throw new Error(`${method} ${path} gave ${answer.status}: ${answer.text}`);
  return answer.json;
}

async function launch(
  name: 'codis-proxy' | 'codis-dashboard',
  settings: TomlSettings,
  isReady: (address: string) => Promise<boolean>,
  flags: readonly string[] = [],
  adminPort?: number,
): Promise<Daemon & { configFile: string }> {
  const port = adminPort ?? (await reservePort());
  const address = `${HOST}:${port}`;
  const dir = tempDir();
  const configFile = join(dir, `${name}.toml`);
  writeFileSync(configFile, stringify({ admin_addr: address, ...settings }));
  const command = [...codisCommand(name), `--config=${configFile}`, '--ncpu=1', '--log-level=WARN', ...flags];
  return Object.assign(await startDaemon({ command, port, dir, isReady: () => isReady(address) }), { configFile });
}

/** It starts offline and with no routes, as it does after a restart. */
export async function startProxy(options: ProxyOptions): Promise<Proxy> {
  const { product, auth = '', sessionAuth = '', datacenter = '', jodis, config, flags } = options;
  const proxyAddress = `${HOST}:${await reservePort()}`;
  const settings = {
    ...LIGHT_PROXY,
    product_name: product,
    product_auth: auth,
    session_auth: sessionAuth,
    proxy_addr: proxyAddress,
    proxy_datacenter: datacenter,
    ...(jodis && { jodis_name: 'zookeeper', jodis_addr: jodis.address, jodis_compatible: jodis.compatible ?? false }),
    ...config,
  };
  const daemon = await launch(
    'codis-proxy',
    settings,
    (address) => callApi('GET', address, '/proxy/model'),
    flags,
    options.adminPort,
  );
  const get = (page: string): Promise<any> => callApi('GET', daemon.address, `/proxy/${page}`);
  const { token } = await get('model');
  const xauth = xauthOf(product, auth, token);
  return Object.assign(daemon, redisEndpoint(proxyAddress, sessionAuth), {
    adminAddress: daemon.address,
    proxyAddress,
    token,
    xauth,
    routes: () => get('slots'),
    model: () => get('model'),
    stats: () => get('stats'),
    put: (verb: string, body?: unknown) => callApi('PUT', daemon.address, `/api/proxy/${verb}/${xauth}`, body),
  });
}

/** Resolves once it holds the product's lock and answers. */
export async function startDashboard(options: DashboardOptions): Promise<Dashboard> {
  const { coordinator, product, auth = '', method = 'semi-async', config } = options;
  const settings = {
    coordinator_name: coordinator.kind,
    coordinator_addr: coordinator.address,
    coordinator_auth: coordinator.kind === 'filesystem' ? '' : (coordinator.auth ?? ''),
    product_name: product,
    product_auth: auth,
    migration_method: method,
    ...config,
  };
  const daemon = await launch('codis-dashboard', settings, (address) => callApi('GET', address, '/topom/stats'));
  return Object.assign(daemon, { xauth: xauthOf(product) });
}
