/** What a URL can lead to, and what the operator is told when that is not a target. */
import { beforeAll, describe, expect, it } from 'vitest';
import { readPage } from '../docs/markdown.js';
import {
  type Cluster,
  hasValkey,
  loadMixedKeys,
  reservePort,
  type Server,
  type ServerKind,
  snapshot,
  startRedis,
  startRelay,
  startSentinel,
  startServer,
  succeeded,
  waitFor,
} from '../support/index.js';
import { loadFirstDatabase, PATIENT, startProduct } from './support.js';
import { makeCertificates, MANAGED_USER, managedUrl } from './targets.js';

let cluster: Cluster;

beforeAll(async () => {
  cluster = await startProduct({ servers: 'redis' });
  await loadFirstDatabase(cluster, 100);
});

async function problems(url: string, ...flags: string[]): Promise<any[]> {
  const { json } = await cluster.cli('cutover', 'check', url, '--json', ...flags);
  return json.findings.filter(({ severity }: any) => severity === 'problem');
}

const saying = (code: string, message: string | RegExp, hint: string | RegExp) => [
  expect.objectContaining({ code, message: expect.stringMatching(message), hint: expect.stringMatching(hint) }),
];

async function startLoneCluster(kind: ServerKind, ...args: string[]): Promise<Server> {
  const clustered = ['--cluster-enabled', 'yes', '--cluster-port', `${await reservePort()}`];
  const node = await startServer(kind, { args: [...clustered, ...args] });
  await node.client().call('CLUSTER', 'ADDSLOTSRANGE', 0, 16383);
  await waitFor(async () => String(await node.client().cluster('INFO')).includes('cluster_state:ok'));
  return node;
}

describe('a check names the cause when the URL leads to', () => {
  it('a Sentinel', async () => {
    const [sentinel, master] = await Promise.all([startSentinel(), startRedis()]);
    await sentinel.client().call('SENTINEL', 'monitor', 'new', '127.0.0.1', master.port, 2);
    expect(await problems(sentinel.address)).toEqual(saying('target-is-sentinel', 'is a Sentinel', master.address));
  });

  it('a proxy', async () => {
    const { proxyAddress } = cluster.proxies[0]!;
    expect(await problems(proxyAddress)).toEqual(saying('target-is-proxy', 'is a proxy', 'zookeeper://'));
  });

  it('a node that announces an address which is out of reach', async () => {
    const hidden = await reservePort();
    const node = await startLoneCluster('redis', '--cluster-announce-port', `${hidden}`);
    expect(await problems(node.address)).toEqual(
      saying('server-unreachable', `${node.address} announces a master at 127.0.0.1:${hidden}`, 'NAT'),
    );
  });

  it('a user without INFO', async () => {
    const target = await startRedis({ args: [...MANAGED_USER, '-info'] });
    const found = await problems(managedUrl(target.address));
    expect(found).toEqual(saying('command-missing', 'may not run INFO', /\+info/));
    expect(found[0].hint).not.toContain('--user');
  });

  it('a server that wants no password, one, or another', async () => {
    const [open, closed] = await Promise.all([startRedis(), startRedis({ password: 'secret' })]);
    const hint = 'CODIS_CUTOVER_AUTH';
    expect(await problems(`redis://:x@${open.address}`)).toEqual(saying('auth-failed', 'wants no password', hint));
    expect(await problems(closed.address)).toEqual(saying('auth-failed', 'wants a password', hint));
    expect(await problems(`redis://:x@${closed.address}`)).toEqual(saying('auth-failed', 'wants another', hint));
  });
});

it('a node whose endpoint is unknown is dialled at its IP, and never at the host that was asked', async () => {
  const node = await startLoneCluster('redis', '--cluster-preferred-endpoint-type', 'hostname');
  await node.client().config('SET', 'cluster-announce-ip', '127.0.0.1');
  expect(await node.client().cluster('SLOTS')).toMatchObject([[0, 16383, expect.arrayContaining(['?'])]]);
  expect(await problems(node.address)).toEqual([]);

  const relay = await startRelay(node.address, ({ text }) => Buffer.from(text.replace('\nip\r', '\nxx\r'), 'latin1'));
  expect(await problems(relay.address)).toEqual(
    saying('server-unreachable', 'does not say where', 'cluster-announce-hostname'),
  );
});

it('--tls-server-name verifies a certificate that lacks the address', async () => {
  const [{ cert, key }, port] = [makeCertificates('DNS:cache.test'), await reservePort()];
  const tls = `--tls-port ${port} --tls-cert-file ${cert} --tls-key-file ${key} --tls-auth-clients no`;
  await startRedis({ args: tls.split(' ') });
  const check = (...flags: string[]) => problems(`rediss://127.0.0.1:${port}`, '--tls-ca', cert, ...flags);
  const refusal = saying('server-unreachable', 'altnames', '--tls-server-name');
  expect(await check()).toEqual(refusal);
  expect(await check('--tls-server-name', 'other.test')).toEqual(refusal);
  expect(await check('--tls-server-name', 'cache.test')).toEqual([]);
});

it('the rights that the manual lists are enough for a cluster', async () => {
  const [, rights = ''] = /`(~\* [^`]+)`/.exec(readPage('docs/runbooks/cutover.md').prose) ?? [];
  const user = [...MANAGED_USER.slice(0, 4), ...rights.split(/\s+/)];
  const [product, target] = await Promise.all([startProduct(), startLoneCluster('redis', ...user)]);
  await loadFirstDatabase(product, 300);
  const result = await product.cli('cutover', 'run', managedUrl(target.address), '--switch', ...PATIENT);
  expect(succeeded(result).stderr).not.toContain('allows no');
  expect(await snapshot([target])).toEqual(await snapshot(product));
});

it.skipIf(!hasValkey)('a Valkey cluster with several databases takes each under its number', async () => {
  const [product, target, small] = await Promise.all([
    startProduct(),
    startLoneCluster('valkey', '--cluster-databases', '16', ...MANAGED_USER),
    startLoneCluster('valkey', '--cluster-databases', '4', ...MANAGED_USER),
  ]);
  await loadMixedKeys(product.proxies[0]!, 300);
  const refusal = await product.cli('cutover', 'run', managedUrl(small.address), '--json');
  expect([refusal.code, refusal.json.error.message]).toEqual([3, expect.stringContaining('database 15')]);

  succeeded(await product.cli('cutover', 'run', managedUrl(target.address), '--switch', ...PATIENT));
  expect(await snapshot([target])).toEqual(await snapshot(product));
  succeeded(await product.cli('cutover', 'verify', managedUrl(target.address)));
});
