/** The JSON documents of the Codis dashboard's API, built from a poll of the cluster. */
import { randomBytes } from 'node:crypto';
import { createRequire } from 'node:module';
import { type } from 'node:os';
import { SERVE_OWNER } from '../clients/dashboard.js';
import type { RedisConnection } from '../clients/redis.js';
import type { Remotes, Server } from '../clients/remotes.js';
import { asFields, asList, asText } from '../clients/resp.js';
import type { Reply } from '../clients/resp.js';
import { readInfo } from '../clients/server-info.js';
import { unfinishedSlots } from '../model/moves.js';
import type { Observed, Observation } from '../model/observation.js';
import { routeFor } from '../model/routes.js';
import type { Route } from '../model/routes.js';
import type { Settings } from '../model/settings.js';
import { ALL_SLOTS } from '../model/slots.js';
import { withSlots } from '../model/topology.js';
import type { Slot, Topology } from '../model/topology.js';
import type { PollResult } from './status-cache.js';

export interface DashboardModel {
  readonly token: string;
  readonly start_time: string;
  readonly admin_addr: string;
  readonly product_name: string;
  readonly pid: number;
  readonly pwd: string;
  readonly sys: string;
  readonly owner: string;
}

export function modelDocument(product: string, address: string): DashboardModel {
  return {
    token: randomBytes(16).toString('hex'),
    start_time: new Date().toISOString().replace('T', ' ').replace('Z', ' +0000 UTC'),
    admin_addr: address,
    product_name: product,
    pid: process.pid,
    pwd: '',
    sys: type(),
    owner: SERVE_OWNER,
  };
}

/** A dashboard shows its `coordinator_auth` here. This never does. */
export function overviewDocument(settings: Settings, model: DashboardModel, stats: object): object {
  const { version } = createRequire(import.meta.url)('codis-admin/package.json') as { version: string };
  const config = {
    coordinator_name: settings.coordinator?.kind ?? 'dashboard',
    coordinator_addr: settings.coordinator?.address ?? settings.dashboard,
    admin_addr: model.admin_addr,
    product_name: model.product_name,
    migration_method: settings.migration.method,
  };
  return { version: `codis-admin ${version}`, compile: `node ${process.version}`, config, model, stats };
}

export function statsDocument({ seen, servers, proxies }: PollResult, sentinels: SentinelReports): object {
  const { recorded, topology } = seen;
  const unixtime = Math.floor(seen.at.getTime() / 1000);
  const entry = (answer: Observed<object>, found: object | undefined): object =>
    answer.state === 'up' ? { ...found, unixtime } : { error: remoteError(answer.error), unixtime };
  const serverEntries = [...seen.servers].map(([address, answer]) => {
    const server = servers.get(address);
    return [address, entry(answer, server && { stats: infoDocument(server) })] as const;
  });
  const proxyEntries = seen.proxies.map((answer) => {
    const { token } = answer.proxy;
    return [token, entry(answer, { stats: proxies.get(token) })] as const;
  });
  // With no entry, codis-fe shows a sentinel as pending.
  const sentinelEntries = seen.sentinels
    .filter(({ address, state }) => state !== 'up' || sentinels.has(address))
    .map((answer) => [answer.address, entry(answer, sentinels.get(answer.address))] as const);
  const isWatched = (id: number): boolean => seen.sentinels.some((each) => each.state === 'up' && each.masters.has(id));
  const masters = topology.groups.filter(({ id }) => isWatched(id)).map(({ id, servers }) => [id, servers[0]?.server]);
  return {
    closed: false,
    slots: slotsWithCopies(recorded),
    group: { models: recorded.groups, stats: Object.fromEntries(serverEntries) },
    proxy: { models: recorded.proxies, stats: Object.fromEntries(proxyEntries) },
    slot_action: { interval: 0, disabled: false, progress: { status: '' }, executor: 0 },
    sentinels: {
      model: recorded.sentinels,
      stats: Object.fromEntries(sentinelEntries),
      masters: Object.fromEntries(masters) as object,
    },
  };
}

export function routesDocument({ seen: { topology } }: PollResult): Route[] {
  return ALL_SLOTS.map((id) => routeFor(topology, id, { admin_addr: '', datacenter: '' }));
}

export function infoDocument({ fields, masterAddress, maxMemory }: Server): object {
  return { ...Object.fromEntries(fields), master_addr: masterAddress, maxmemory: String(maxMemory) };
}

export function remoteError(cause: string): object {
  return { Cause: cause, Stack: null };
}

/** A slot that is being copied between stock servers has no action of its own. Its route is that of a pending one. */
function slotsWithCopies(topology: Topology): readonly Slot[] {
  const copying = unfinishedSlots(topology).filter(({ state }) => state === 'copying');
  const targets = new Map(copying.map(({ slot, target }) => [slot, target]));
  const asPending = (slot: Slot): Slot => ({ ...slot, action: { state: 'pending', target_id: targets.get(slot.id) } });
  return withSlots(topology, targets.keys(), asPending).slots;
}

type Fields = Readonly<Record<string, string>>;

/** What a dashboard shows of a sentinel, beyond what an observation asks it. */
export interface SentinelReport {
  /** The sentinel's INFO. */
  readonly stats: Fields;
  /** By the name of the watch. */
  readonly sentinel: Readonly<Record<string, { readonly master: Fields; readonly slaves: readonly Fields[] }>>;
}

/** By address; only those that answered. */
export type SentinelReports = ReadonlyMap<string, SentinelReport>;

export async function readSentinelReports(remotes: Remotes, seen: Observation): Promise<SentinelReports> {
  const asking = seen.sentinels.flatMap((answer) => {
    if (answer.state !== 'up') return [];
    const names = [...answer.masters.keys()].map((group) => `${seen.recorded.product}-${group}`);
    const report = remotes.sentinel(answer.address).then((sentinel) => readReport(sentinel, names));
    return report.then((found) => [answer.address, found] as const);
  });
  const answers = await Promise.allSettled(asking);
  return new Map(answers.flatMap((answer) => (answer.status === 'fulfilled' ? [answer.value] : [])));
}

async function readReport(sentinel: RedisConnection, names: readonly string[]): Promise<SentinelReport> {
  const watches = names.map(async (name) => {
    const [master, slaves] = await Promise.all(
      ['master', 'slaves'].map((verb) => sentinel.call(['SENTINEL', verb, name])),
    );
    return [name, { master: toFields(master), slaves: asList(slaves).map(toFields) }] as const;
  });
  const [{ fields }, entries] = await Promise.all([readInfo(sentinel), Promise.all(watches)]);
  return { stats: Object.fromEntries(fields), sentinel: Object.fromEntries(entries) };
}

function toFields(reply: Reply | undefined): Fields {
  return Object.fromEntries([...asFields(reply)].map(([name, value]) => [name, asText(value)]));
}
