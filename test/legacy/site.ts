/** A dashboard with servers and proxies that it does not know yet. */
import {
  coordinatorOf,
  httpCall,
  loadTopology,
  startCodisServer,
  startDashboard,
  startProxy,
  startSentinel,
  uniqueName,
  waitFor,
} from '../support/index.js';
import type { Step } from './lines.js';
import { runOriginal } from './original.js';
import type { Recording } from './replay.js';
import { record } from './tap.js';

export type Site = Awaited<ReturnType<typeof startSite>>;

export async function startSite() {
  const [product, auth, coordinator] = [uniqueName(), 'test-password', await coordinatorOf('zookeeper')];
  const [dashboard, sentinel, servers, proxies] = await Promise.all([
    startDashboard({ coordinator, product, auth }),
    startSentinel(),
    Promise.all([1, 2, 3, 4].map(() => startCodisServer({ password: auth }))),
    Promise.all([1, 2, 3].map(() => startProxy({ product, auth }))),
  ]);
  const names: Record<string, string> = { product, auth, dashboard: dashboard.address, sentinel: sentinel.address };
  for (const [index, { address }] of servers.entries()) names[`server${index + 1}`] = address;
  for (const [index, { adminAddress, proxyAddress, token }] of proxies.entries()) {
    const n = index + 1;
    Object.assign(names, { [`proxy${n}`]: adminAddress, [`clients${n}`]: proxyAddress, [`token${n}`]: token });
  }
  const stats = async () => (await httpCall('GET', dashboard.address, '/topom/stats')).json;
  const args = (line: string) => line.split(' ').map((word) => word.replace(/\{(\w+)\}/, (_, name) => names[name]!));

  /** Takes out what two equal clusters do not share. */
  function neutral(text: string): string {
    const named = Object.entries(names).reduce((result, [name, value]) => result.replaceAll(value, name), text);
    return named.replace(/"(start_time|pid|pwd)": .*/g, '$1').replace(/"token": "[0-9a-f]{32}"/, 'token');
  }

  /** Waits until the dashboard has worked off its queues. */
  async function settle(): Promise<void> {
    await waitFor(async () => {
      const { slots, group, slot_action } = await stats();
      const syncs = group.models.flatMap(({ servers }: any) => servers.map(({ action }: any) => action.state));
      const moving = !slot_action.disabled && slots.some(({ action }: any) => action.state);
      return !moving && !syncs.includes('pending') && !syncs.includes('syncing');
    });
  }

  async function lookAgain(): Promise<void> {
    for (const server of servers) {
      await waitFor(async () => !(await server.client().info('replication')).includes('master_link_status:down'));
    }
    const now = Date.now() / 1000;
    await waitFor(async () => {
      const { group, proxy } = await stats();
      return Object.values<any>({ ...group.stats, ...proxy.stats }).every(({ unixtime }) => unixtime > now);
    });
    await waitFor(async () => Object.keys((await stats()).group.stats).length === servers.length);
  }

  /** Runs a line through the original. */
  async function recordOriginal({ line }: Step, edit?: (reply: string) => unknown): Promise<Recording> {
    const peer = line.startsWith('--proxy') ? 'proxy3' : 'dashboard';
    const tap = await record(names[peer]!, edit);
    const words = args(line.replace(`{${peer}}`, '<peer>')).map((word) => word.replace('<peer>', '{peer}'));
    const result = await runOriginal(words.map((word) => word.replace('{peer}', tap.address)));
    return { args: words, exchanges: tap.exchanges, ...result };
  }

  async function metadata(): Promise<string> {
    const topology = await loadTopology(coordinator, product).catch(() => undefined);
    return neutral(JSON.stringify({ ...topology, mover: (await stats()).slot_action.interval }, null, 1));
  }

  return { auth, dashboard, proxies, args, neutral, settle, lookAgain, recordOriginal, metadata };
}
