/**
 * Checks the routes against where the keys are, before a proxy is brought online. A restarted proxy has no table, so if
 * the metadata is old, as after a restore, only the keys can show it. With old routes a proxy would hide keys, and take
 * writes beside them.
 */
import { isDeepStrictEqual } from 'node:util';
import type { Context } from '../clients/context.js';
import { totalOver } from '../keyspace/census.js';
import { sampleSlots } from '../keyspace/slot-scan.js';
import { describeSlots } from '../model/change.js';
import { CodisError, refused } from '../model/errors.js';
import { findContradiction } from '../model/key-placement.js';
import type { Contradiction, KeysBySlot } from '../model/key-placement.js';
import { unfinishedSlots } from '../model/moves.js';
import { counted } from '../model/quantities.js';
import { isSplit, routeFor } from '../model/routes.js';
import type { ProxyLocation, Route } from '../model/routes.js';
import { ALL_SLOTS } from '../model/slots.js';
import { allEnded, throwIfStopped } from '../model/stop.js';
import { slotOf } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { findFailovers, withFailovers } from './failovers.js';
import { readResponsiveTables } from './proxy-tables.js';
import type { ProxyTable } from './proxy-tables.js';

export interface RouteCheck {
  readonly topology: Topology;
  /** The slots to check; all by default. */
  readonly slots?: readonly number[];
  /** Warn instead of refusing. */
  readonly force?: boolean;
  /** Decides on a server that refuses the password, in place of a warning. It throws to refuse. */
  readonly ifAuthFails?: IfAuthFails;
  /** The metadata as it is by then. Slots may move while their keys are counted. */
  readAgain(): Topology | Promise<Topology>;
}

type IfAuthFails = (address: string, error: CodisError) => Promise<void>;

/** By address. Undefined for a server whose key counts prove nothing. */
type KeyCounts = Map<string, Promise<KeysBySlot | undefined>>;

interface Observations {
  readonly tables: Promise<ProxyTable[]>;
  readonly keyCounts: KeyCounts;
}

/** How many keys are sampled on a stock server for each slot that is routed to it. */
const SAMPLES_PER_SLOT = 64;
const MIN_SAMPLES = 1000;

const HINT =
  'codis-admin config rebuild, with --server ADDR for each master that the metadata lacks; ' +
  'or, if the routes are right: codis-admin proxy add ADDR --force';

/** An edit checks each change more than once, and may bring many proxies online. The cluster is asked once. */
const observations = new WeakMap<Topology['slots'], Observations>();

/** Refuses if the keys contradict a route that the proxy is about to serve, and that no proxy serves yet. */
export async function checkRoutesOf(context: Context, proxy: ProxyLocation, check: RouteCheck): Promise<void> {
  const { remotes } = context;
  const { topology: recorded, slots = ALL_SLOTS } = check;
  // After a cutover the old servers' keys are meant to be unreachable through the proxies.
  if (recorded.journal.cutover !== undefined) return;
  const known: Observations = observations.get(recorded.slots) ?? {
    tables: readResponsiveTables(remotes, recorded),
    keyCounts: new Map(),
  };
  observations.set(recorded.slots, known);
  const online = (await known.tables).filter(({ stats }) => stats.online);
  // Clients of a locked slot must not wait for a count. The run that locked it stored the newer route.
  const own = online.find((table) => table.proxy.admin_addr === proxy.admin_addr);
  const isNew = ({ id, backend_addr: to }: Route): boolean =>
    to !== undefined && !own?.routes[id]?.locked && !online.some(({ routes }) => routes[id]?.backend_addr === to);
  const settled = settledSlots(recorded, slots);
  if (!settled.some((id) => isNew(routeFor(recorded, id, proxy)))) return;
  const topology = withFailovers(recorded, await findFailovers(remotes, recorded));
  const table = ALL_SLOTS.map((id) => routeFor(topology, id, proxy));
  const routes = settled.flatMap((id) => table[id] ?? []).filter(isNew);
  if (routes.length === 0) return;

  const members = topology.groups.flatMap((group) => group.servers.map(({ server }) => server));
  const servers = await countServers(context, members, table, known.keyCounts, check.ifAuthFails);
  if (findContradiction(routes, servers) === undefined) return;
  const now = await check.readAgain();
  const unchanged = routes.filter(({ id }) => isDeepStrictEqual(now.slots[id], recorded.slots[id]));
  refuseContradicted(context, proxy.admin_addr, { routes: unchanged, servers, force: check.force });
}

/** The same for a table that was filled by hand, where the only servers known are those that it names. */
export async function checkTableOf(context: Context, address: string, table: readonly Route[]): Promise<void> {
  const routes = table.filter(({ backend_addr, migrate_from }) => backend_addr && !migrate_from);
  const named = new Set(routes.flatMap(({ backend_addr }) => backend_addr ?? []));
  refuseContradicted(context, address, { routes, servers: await countServers(context, [...named], routes, new Map()) });
}

/** A split slot is served from both ends, and one that has switched is still on its source until the purge. */
function settledSlots(topology: Topology, slots: readonly number[]): number[] {
  const switched = unfinishedSlots(topology).filter(({ state }) => state === 'finished');
  const purging = new Set(switched.map(({ slot }) => slot));
  return slots.filter((id) => !isSplit(slotOf(topology, id)) && !purging.has(id));
}

async function countServers(
  context: Context,
  addresses: readonly string[],
  table: readonly Route[],
  keyCounts: KeyCounts,
  ifAuthFails?: IfAuthFails,
): Promise<Map<string, KeysBySlot>> {
  const counts = addresses.map(async (address) => {
    const slots = table.filter(({ backend_addr }) => backend_addr === address).length;
    if (!keyCounts.has(address)) keyCounts.set(address, countServer(context, address, slots, ifAuthFails));
    const keys = await keyCounts.get(address);
    return keys === undefined ? [] : [[address, keys] as const];
  });
  const servers = new Map((await allEnded(counts)).flat());
  throwIfStopped(context.signal);
  return servers;
}

/** One dead server must not keep the clients of all the others waiting for a proxy. */
async function countServer(
  { remotes, report }: Context,
  address: string,
  slots: number,
  ifAuthFails?: IfAuthFails,
): Promise<KeysBySlot | undefined> {
  try {
    const server = await remotes.inspect(address);
    // A replica has its master's keys, Pika can report a full slot as empty, and a server that loads has only some.
    if ((!server.isMaster && slots === 0) || server.flavour === 'pika' || server.fields.get('loading') === '1') return;
    return await sampleSlots(remotes, server, Math.max(MIN_SAMPLES, slots * SAMPLES_PER_SLOT));
  } catch (error) {
    if (!(error instanceof CodisError)) throw error;
    if (ifAuthFails && error.code === 'auth-failed') await ifAuthFails(address, error);
    else if (slots > 0) report.warn(`the routes are not checked against the keys of ${address}: ${error.message}`);
    return undefined;
  }
}

function refuseContradicted(
  { report }: Context,
  proxy: string,
  { routes, servers, force }: { routes: readonly Route[]; servers: ReadonlyMap<string, KeysBySlot>; force?: boolean },
): void {
  const found = findContradiction(routes, servers);
  if (found === undefined) return;
  const message = `proxy ${proxy} would route ${describe(found, servers)}`;
  if (force) return report.warn(`${message}; any keys elsewhere are hidden until: codis-admin key strays --return`);
  throw refused('metadata-stale', `${message}: the routes may be old, as after a restore`, { hint: HINT });
}

function describe({ owner, slots, holder }: Contradiction, servers: ReadonlyMap<string, KeysBySlot>): string {
  const keysOn = (address: string): string => {
    const { seen = [], keys = [] } = servers.get(address) ?? {};
    const total = Math.round(totalOver(keys, slots));
    return `${total === totalOver(seen, slots) ? '' : 'about '}${counted(total, 'key')}`;
  };
  const elsewhere = holder === undefined ? 'its other slots are in use' : `${holder} has ${keysOn(holder)}`;
  return `${describeSlots(slots)} to ${owner}, which has ${keysOn(owner)} of them while ${elsewhere}`;
}
