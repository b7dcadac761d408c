import { normalizeAddress } from '../model/address.js';
import { CodisError, usage } from '../model/errors.js';
import { LONGEST_DURATION_MS, parseDuration, parseWholeNumber } from '../model/quantities.js';
import type { CoordinatorSettings, Settings } from '../model/settings.js';
import { parseProductName } from '../model/topology.js';
import type { DashboardConfig } from '../plan/formats/dashboard-config.js';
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
  readonly user?: string;
  readonly reason?: string;
  readonly config?: string;
  readonly dryRun?: boolean;
  readonly yes?: boolean;
  readonly timeout?: string;
  readonly lockTimeout?: string;
}

const COORDINATORS = ['zookeeper', 'etcd', 'filesystem'] as const;
const MAX_THREADS = 256;
const ENDPOINTS = [...COORDINATORS, 'dashboard'] as const;

/** A flag beats the environment, which beats the config file. */
export async function resolveSettings(options: GlobalOptions, env: Io['env']): Promise<Settings> {
  // As in --zookeeper "$UNSET": falling back to the environment could edit another cluster.
  const empty = [...ENDPOINTS, 'product' as const, 'config' as const].find((name) => options[name]?.trim() === '');
  if (empty !== undefined) throw usage('usage', `the value of --${empty} is empty`);
  const variables = readVariables(env);
  const configPath = options.config ?? variables.config;
  const file = configPath === undefined ? {} : await readConfig(configPath);
  const product = options.product ?? variables.product ?? file.product;
  const timeoutMs = parseSetting('--timeout', parseDuration, options.timeout ?? '5s');
  if (timeoutMs === 0) throw usage('bad-duration', '--timeout must be at least 1ms');
  const { migration, sentinel } = file;
  return {
    ...chooseEndpoint(options, variables, file),
    product:
      product === undefined
        ? undefined
        : parseSetting(options.product ? '--product' : 'CODIS_PRODUCT', parseProductName, product),
    auth: options.auth ?? variables.auth ?? file.auth ?? '',
    user: options.user?.trim() || variables.user?.trim() || undefined,
    reason: options.reason,
    threads: env.CODIS_THREADS ? parseWholeNumber(env.CODIS_THREADS, 'CODIS_THREADS', 0, MAX_THREADS) : undefined,
    timeoutMs,
    // Longer than the coordinator session of a run that was killed on another host, so that its lock expires first.
    lockTimeoutMs: parseSetting('--lock-timeout', parseDuration, options.lockTimeout ?? '15s'),
    migration: {
      method: migration?.method ?? 'semi-async',
      asyncMaxBulks: migration?.asyncMaxBulks ?? 200,
      asyncMaxBytes: migration?.asyncMaxBytes ?? 32 * 1024 ** 2,
      asyncNumKeys: migration?.asyncNumKeys ?? 500,
      timeoutMs: migration?.timeoutMs ?? Math.min(6 * timeoutMs, LONGEST_DURATION_MS),
    },
    sentinel: {
      quorum: sentinel?.quorum ?? 2,
      parallelSyncs: sentinel?.parallelSyncs ?? 1,
      downAfterMs: sentinel?.downAfterMs ?? 30_000,
      failoverTimeoutMs: sentinel?.failoverTimeoutMs ?? 300_000,
      notificationScript: sentinel?.notificationScript ?? '',
      clientReconfigScript: sentinel?.clientReconfigScript ?? '',
    },
  };
}

/** Whether flags point this run elsewhere than the shell's variables may point the next one. */
export function overridesShell(options: GlobalOptions, env: Io['env']): boolean {
  const namesProduct = (level: GlobalOptions): boolean =>
    [...ENDPOINTS, 'product' as const, 'config' as const].some((name) => level[name] !== undefined);
  return namesProduct(options) && namesProduct(readVariables(env));
}

/** An empty variable counts as unset. */
function readVariables(env: Io['env']): GlobalOptions {
  const variable = (name: string): string | undefined => env[`CODIS_${name}`] || undefined;
  return {
    zookeeper: variable('ZOOKEEPER'),
    zookeeperAuth: variable('ZOOKEEPER_AUTH'),
    etcd: variable('ETCD'),
    etcdAuth: variable('ETCD_AUTH'),
    filesystem: variable('FILESYSTEM'),
    dashboard: variable('DASHBOARD'),
    product: variable('PRODUCT'),
    auth: variable('AUTH'),
    user: variable('USER'),
    config: variable('CONFIG'),
  };
}

async function readConfig(path: string): Promise<DashboardConfig> {
  const { readTomlFile } = await import('./input-file.js');
  const { parseDashboardConfig } = await import('../plan/formats/dashboard-config.js');
  return parseDashboardConfig(await readTomlFile(path), path);
}

/** The first level that names a coordinator or a dashboard decides both: a lower one may mean another cluster. */
function chooseEndpoint(
  flags: GlobalOptions,
  variables: GlobalOptions,
  file: DashboardConfig,
): Pick<Settings, 'coordinator' | 'dashboard'> {
  const namesEndpoint = (level: GlobalOptions): boolean => ENDPOINTS.some((name) => level[name] !== undefined);
  const level = [flags, variables].find(namesEndpoint) ?? endpointInFile(file);
  const kinds = COORDINATORS.filter((kind) => level[kind] !== undefined);
  if (kinds.length > 1) {
    const names = kinds.map((kind) => (level === flags ? `--${kind}` : `CODIS_${kind.toUpperCase()}`));
    throw usage('two-coordinators', `${names.join(' and ')} each name a coordinator`, { hint: 'keep one of them' });
  }
  const [kind] = kinds;
  const dashboard =
    level.dashboard === undefined
      ? undefined
      : parseSetting(level === flags ? '--dashboard' : 'CODIS_DASHBOARD', normalizeAddress, level.dashboard);
  if (kind === undefined) return { dashboard };
  const address = level[kind] ?? '';
  if (kind === 'filesystem') return { dashboard, coordinator: { kind, address } };
  const inFile = kindInFile(file) === kind ? file.coordinatorAuth : undefined;
  const auth = flags[`${kind}Auth`] ?? variables[`${kind}Auth`] ?? inFile;
  return { dashboard, coordinator: { kind, address, auth: auth || undefined } };
}

function endpointInFile(file: DashboardConfig): GlobalOptions {
  const { coordinatorName, coordinatorAddress } = file;
  if (coordinatorName === undefined && coordinatorAddress === undefined) return {};
  const kind = kindInFile(file);
  if (kind === undefined) {
    const found = coordinatorName === undefined ? 'missing' : `"${coordinatorName}"`;
    throw usage('bad-config', `coordinator_name in the config file is ${found}: use zookeeper, etcd or filesystem`);
  }
  if (coordinatorAddress === undefined) throw usage('bad-config', 'the config file has no coordinator_addr');
  return { [kind]: coordinatorAddress };
}

function kindInFile({ coordinatorName = '' }: DashboardConfig): CoordinatorSettings['kind'] | undefined {
  const name = coordinatorName.trim().toLowerCase();
  // Codis takes the two short names too.
  const spelled = name === 'zk' ? 'zookeeper' : name === 'fs' ? 'filesystem' : name;
  return COORDINATORS.find((kind) => kind === spelled);
}

/** An error may not quote the value, so this adds the name of the flag or variable. */
function parseSetting<T>(name: string, parse: (text: string) => T, text: string): T {
  try {
    return parse(text);
  } catch (error) {
    if (!(error instanceof CodisError)) throw error;
    throw usage(error.code, `${name}: ${error.message}`, { hint: error.hint ?? 'codis-admin --help' });
  }
}
