import { randomBytes } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import type { CoordinatorSettings } from '../../src/model/settings.js';
import { tempDir } from './cleanup.js';
import { type Daemon, startDaemon } from './daemon.js';
import { HOST, reservePort } from './ports.js';
import { ask, httpCall } from './wire.js';

export type CoordinatorKind = CoordinatorSettings['kind'];

const ZOOKEEPER_CLASSPATH = process.env.ZOOKEEPER_CLASSPATH || '/usr/share/java/zookeeper.jar';
const SMALL_JVM = ['-Xmx256m', '-Xss512k', '-XX:+UseSerialGC', '-XX:TieredStopAtLevel=1', '-XX:-UsePerfData'];

/**
 * A ZooKeeper of your own, to freeze or restart; its data survives a restart. It grants sessions of 0.4 to 60 s.
 * `config` adds lines to zoo.cfg, and `jvmArgs` system properties. With an `id`, it is a member of an ensemble.
 */
export async function startZooKeeper({
  config = [] as string[],
  jvmArgs = [] as string[],
  id = 0,
} = {}): Promise<Daemon> {
  const port = await reservePort();
  const dir = tempDir();
  const file = join(dir, 'zoo.cfg');
  const settings = [
    `dataDir=${dir}`,
    `clientPort=${port}`,
    `clientPortAddress=${HOST}`,
    'tickTime=200',
    'maxSessionTimeout=60000',
    'maxClientCnxns=0',
    'forceSync=no',
    'preAllocSize=1024',
    'admin.enableServer=false',
    ...(id === 0 ? ['4lw.commands.whitelist=*'] : ['initLimit=100', 'syncLimit=50']),
  ];
  writeFileSync(file, [...settings, ...config, ''].join('\n'));
  if (id > 0) writeFileSync(join(dir, 'myid'), `${id}`);
  const main = `org.apache.zookeeper.server.${id === 0 ? 'ZooKeeperServerMain' : 'quorum.QuorumPeerMain'}`;
  return startDaemon({
    command: [
      'java',
      ...SMALL_JVM,
      '-Dzookeeper.jmx.log4j.disable=true',
      ...jvmArgs,
      '-cp',
      ZOOKEEPER_CLASSPATH,
      main,
      file,
    ],
    port,
    dir,
    isReady: async () => (await ask(port, 'srvr')).startsWith('Zookeeper version'),
  });
}

let ownZooKeeper: Promise<Daemon> | undefined;

/** The address of the ZooKeeper that all test files share. Use a `uniqueName` in it, and never disturb it. */
export async function sharedZooKeeper(): Promise<string> {
  const lender = process.env.TEST_ZOOKEEPER_LENDER;
  if (lender === undefined) return (await (ownZooKeeper ??= startZooKeeper())).address;
  const answer = await httpCall('GET', lender, '/');
  if (answer.status !== 200) throw new Error(answer.text);
  return answer.text;
}

/** An etcd with the v2 API; its data survives a restart. */
export async function startEtcd({ args = [] as string[] } = {}): Promise<Daemon> {
  const port = await reservePort();
  const dir = tempDir();
  const clients = `http://${HOST}:${port}`;
  const peers = `http://${HOST}:${await reservePort()}`;
  const flags = {
    'data-dir': join(dir, 'data'),
    'enable-v2': true,
    'listen-client-urls': clients,
    'advertise-client-urls': clients,
    'listen-peer-urls': peers,
    'initial-advertise-peer-urls': peers,
    'initial-cluster': `default=${peers}`,
    'heartbeat-interval': 20,
    'election-timeout': 200,
  };
  return startDaemon({
    command: ['etcd', ...Object.entries(flags).map(([name, value]) => `--${name}=${value}`), ...args],
    port,
    dir,
    isReady: async () => (await httpCall('GET', `${HOST}:${port}`, '/v2/keys/?quorum=true')).status === 200,
  });
}

/** Three members, of which `coordinator` lists all. Resolves once all serve. */
export async function startEnsemble(
  kind: 'zookeeper' | 'etcd',
): Promise<{ members: Daemon[]; coordinator: CoordinatorSettings }> {
  const peer = async (): Promise<string> => `${HOST}:${await reservePort()}`;
  const peers = await Promise.all(
    [1, 2, 3].map(async (id) => ({ id, at: await peer(), election: await reservePort() })),
  );
  const config = peers.map(({ id, at, election }) => `server.${id}=${at}:${election}`);
  const cluster = peers.map(({ id, at }) => `m${id}=http://${at}`).join();
  const members = await Promise.all(
    peers.map(({ id, at }) => {
      if (kind === 'zookeeper') return startZooKeeper({ id, config });
      const urls = ['listen-peer-urls', 'initial-advertise-peer-urls'].map((flag) => `--${flag}=http://${at}`);
      const timing = ['--heartbeat-interval=100', '--election-timeout=1000'];
      return startEtcd({ args: [`--name=m${id}`, `--initial-cluster=${cluster}`, ...urls, ...timing] });
    }),
  );
  return { members, coordinator: { kind, address: members.map(({ address }) => address).join() } };
}

let ownEtcd: Promise<Daemon> | undefined;

/** The shared ZooKeeper, this test file's etcd, or a new directory. */
export async function coordinatorOf(kind: CoordinatorKind): Promise<CoordinatorSettings> {
  if (kind === 'filesystem') return { kind, address: tempDir() };
  if (kind === 'etcd') return { kind, address: (await (ownEtcd ??= startEtcd())).address };
  return { kind, address: await sharedZooKeeper() };
}

/** The variables that point the CLI at a coordinator. */
export function coordinatorEnv(coordinator: CoordinatorSettings): Record<string, string> {
  const name = `CODIS_${coordinator.kind.toUpperCase()}`;
  const auth = coordinator.kind === 'filesystem' ? undefined : coordinator.auth;
  return { [name]: coordinator.address, ...(auth === undefined ? {} : { [`${name}_AUTH`]: auth }) };
}

/** A product or chroot name that no other test uses. */
export function uniqueName(prefix = 'test'): string {
  return `${prefix}-${randomBytes(4).toString('hex')}`;
}
