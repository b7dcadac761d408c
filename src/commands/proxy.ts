import { describeMissingProxy, planProxyAdd, planProxyRemove, planProxyResync, proxyState } from '../edit/proxy.js';
import { readTraffic } from '../inspect/traffic.js';
import { normalizeAddress, normalizeProxyName } from '../model/address.js';
import { parseDuration } from '../model/quantities.js';
import { table } from '../terminal/screen.js';
import type { Result } from '../terminal/terminal.js';
import { trafficView } from '../terminal/traffic.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';

interface ForceOption {
  readonly force?: boolean;
}

const FORCE_PUSH = 'even if the proxies or the keys contradict the metadata, so that keys go out of view';

export function define(proxy: CliCommand): void {
  proxy.description('Proxies learn routes only from pushes, so every one must be registered.').example('proxy list');
  proxy
    .command('add')
    .description('Register a proxy and bring it online. Also brings a restarted proxy back.')
    .argument('<admin-addr>', "the proxy's admin HOST:PORT", normalizeAddress)
    .option('--force', FORCE_PUSH)
    .example('proxy add proxy1.example:11080')
    .handle(add);
  proxy.command('list').description('List the registered proxies and their state.').example('proxy list').handle(list);
  defineStats(proxy);
  proxy
    .command('resync')
    .description('Push all routes to the proxies, end any lock that they hold, and bring them online.')
    .argument('[proxy]', 'its address, token or id; every proxy by default', normalizeProxyName)
    .option('--force', FORCE_PUSH)
    .example('proxy resync')
    .handle(resync);
  proxy
    .command('remove')
    .description('Shut a proxy down and forget it. Left running, it would keep stale routes.')
    .argument('<proxy>', 'its address, token or id', normalizeProxyName)
    .option('--force', 'even if it cannot be reached; make sure first that it is stopped')
    .example('proxy remove proxy1.example:11080 --yes')
    .handle(remove);
}

async function add(session: Session, { force }: ForceOption, address: string): Promise<Result> {
  const cluster = await session.cluster();
  return session.edit({
    urgent: true,
    unchanged: `proxy ${address} is registered and online`,
    plan: (topology) => planProxyAdd(cluster, topology, address, force),
  });
}

async function list(session: Session): Promise<Result> {
  const cluster = await session.cluster();
  const proxies = await Promise.all(
    (await cluster.read()).proxies.map(async (proxy) => ({
      id: proxy.id,
      token: proxy.token,
      adminAddress: proxy.admin_addr,
      proxyAddress: proxy.proxy_addr,
      datacenter: proxy.datacenter,
      state: await proxyState(cluster, proxy),
    })),
  );
  const rows = proxies.map((each) => [each.id, each.adminAddress, each.proxyAddress, each.state, each.token]);
  return { json: { proxies }, text: (screen) => table(screen, ['ID', 'ADMIN', 'SERVES', 'STATE', 'TOKEN'], rows) };
}

async function resync(session: Session, { force }: ForceOption, name?: string): Promise<Result> {
  const cluster = await session.cluster();
  return session.edit({
    urgent: true,
    unchanged: 'no proxy is registered',
    plan: (topology) => planProxyResync(cluster, topology, name, force),
  });
}

async function remove(session: Session, { force = false }: ForceOption, name: string): Promise<Result> {
  const cluster = await session.cluster();
  return session.edit({
    urgent: true,
    ask: true,
    unchanged: describeMissingProxy(name),
    plan: (topology) => planProxyRemove(cluster, topology, name, force),
  });
}

function defineStats(proxy: CliCommand): void {
  proxy
    .command('stats')
    .description('Show calls, failures and mean latency, by proxy and by command.')
    .argument('[proxy]', 'its address, token or id; every proxy by default', normalizeProxyName)
    .option(
      '--duration <duration>',
      "count only what happens in this time, not since each proxy's start",
      parseDuration,
    )
    .example('proxy stats', 'proxy stats --duration 10s')
    .handle(stats);
}

async function stats(session: Session, { duration }: { duration?: number }, proxy?: string): Promise<Result> {
  const report = await readTraffic(await session.cluster(), { proxy, durationMs: duration });
  return { json: { ...report }, text: (screen) => trafficView(screen, report) };
}
