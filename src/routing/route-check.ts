/**
 * Checks the routes against where the keys are, before a proxy is brought online. A restarted proxy has no table, so if
 * the metadata is old, as after a restore, only the keys can show it. With old routes a proxy would hide keys, and take
 * writes beside them.
 */
import { isDeepStrictEqual } from 'node:util';
import type { Context } from '../clients/context.js';
import type { Server } from '../clients/remotes.js';
import { matchAddress } from '../clients/resolve.js';
import { totalOver } from '../keyspace/census.js';
import { sampleSlots } from '../keyspace/slot-scan.js';
import { describeSlots } from '../model/change.js';
import { CodisError, failed, refused } from '../model/errors.js';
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
  /** Another way to judge a server that cannot be counted. It may throw to refuse. */
  readonly isKnownEmpty?: IsKnownEmpty;
  /** The metadata as it is by then. Slots may move while their keys are counted. */
  readAgain(): Topology | Promise<Topology>;
}

type IsKnownEmpty = (address: string, error: CodisError) => Promise<boolean>;

/** Why a server could not be counted, or undefined if its key counts prove nothing. */
type Count = KeysBySlot | CodisError | undefined;
/** By address. */
type KeyCounts = Map<string, Promise<Count>>;

interface Placement {
  readonly servers: Map<string, KeysBySlot>;
  /** The masters that could not be counted, not even on a replica. */
  readonly silent: Map<string, CodisError>;
}

interface Observations {
  readonly tables: Promise<ProxyTable[]>;
  readonly keyCounts: KeyCounts;
}

/** How many keys are sampled on a stock server for each slot that is routed to it. */
const SAMPLES_PER_SLOT = 64;
const MIN_SAMPLES = 1000;

const FORCE = 'codis-admin proxy add ADDR --force';
const HINT =
  'codis-admin config rebuild, with --server ADDR for each master that the metadata lacks; ' +
  `or, if the routes are right: ${FORCE}`;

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

  const groups = topology.groups.map((group) => group.servers.map(({ server }) => server));
  const placement = await countGroups(context, groups, table, known.keyCounts, check.isKnownEmpty);
  checkSilent(context, proxy.admin_addr, placement, check.force);
  if (findContradiction(routes, placement.servers, [...placement.silent.keys()]) === undefined) return;
  const now = await check.readAgain();
  const unchanged = routes.filter(({ id }) => isDeepStrictEqual(now.slots[id], recorded.slots[id]));
  refuseContradicted(context, proxy.admin_addr, unchanged, placement, check.force);
}

/** The same for a table that was filled by hand, where the only servers known are those that it names. */
export async function checkTableOf(context: Context, address: string, table: readonly Route[]): Promise<void> {
  const routes = table.filter(({ backend_addr, migrate_from }) => backend_addr && !migrate_from);
  const named = new Set(routes.flatMap(({ backend_addr }) => backend_addr ?? []));
  const groups = [...named].map((server) => [server]);
  const placement = await countGroups(context, groups, routes, new Map());
  checkSilent(context, address, placement);
  refuseContradicted(context, address, routes, placement);
}

/** A split slot is served from both ends, and one that has switched is still on its source until the purge. */
function settledSlots(topology: Topology, slots: readonly number[]): number[] {
  const switched = unfinishedSlots(topology).filter(({ state }) => state === 'finished');
  const purging = new Set(switched.map(({ slot }) => slot));
  return slots.filter((id) => !isSplit(slotOf(topology, id)) && !purging.has(id));
}

/** Each group is its servers, master first. */
async function countGroups(
  context: Context,
  groups: readonly (readonly string[])[],
  table: readonly Route[],
  keyCounts: KeyCounts,
  isKnownEmpty?: IsKnownEmpty,
): Promise<Placement> {
  const placement: Placement = { servers: new Map(), silent: new Map() };
  const countMember = async (address: string, index: number, members: readonly string[]): Promise<void> => {
    const slots = table.filter(({ backend_addr }) => backend_addr === address).length;
    const replicas = index === 0 ? members.slice(1) : [];
    if (!keyCounts.has(address)) keyCounts.set(address, countServer(context, address, slots, replicas, isKnownEmpty));
    const count = await keyCounts.get(address);
    if (!(count instanceof CodisError)) return void (count && placement.servers.set(address, count));
    if (index === 0) placement.silent.set(address, count);
  };
  await allEnded(groups.flatMap((members) => members.map(countMember)));
  throwIfStopped(context.signal);
  return placement;
}

/** A master that cannot be counted is counted on a replica of its own, if one answers. */
async function countServer(
  context: Context,
  address: string,
  slots: number,
  replicas: readonly string[],
  isKnownEmpty?: IsKnownEmpty,
): Promise<Count> {
  const { remotes } = context;
  const count = async (at: string, isWanted: (server: Server) => boolean | Promise<boolean>): Promise<Count> => {
    try {
      const server = await remotes.inspect(at);
      // Pika can report a full slot as empty.
      if (server.flavour === 'pika' || !(await isWanted(server))) return undefined;
      if (server.fields.get('loading') === '1')
        return failed('server-loading', `server ${at} is still loading its data`);
      return await sampleSlots(remotes, server, Math.max(MIN_SAMPLES, slots * SAMPLES_PER_SLOT));
    } catch (error) {
      if (!(error instanceof CodisError)) throw error;
      return error;
    }
  };
  // A replica has its master's keys.
  const own = await count(address, ({ isMaster }) => isMaster || slots > 0);
  if (!(own instanceof CodisError)) return own;
  if (await isKnownEmpty?.(address, own)) return undefined;
  const isCopy = async ({ masterAddress, keyspace }: Server): Promise<boolean> =>
    keyspace.size > 0 && !!masterAddress && !!(await matchAddress(masterAddress, [address], remotes.timeoutMs));
  const copies = await Promise.all(replicas.map((replica) => count(replica, isCopy)));
  return copies.find((copy) => copy !== undefined && !(copy instanceof CodisError)) ?? own;
}

/**
 * One dead group must not keep the clients of all the others waiting for a proxy, and the others' keys can still show
 * old routes. With no group counted, as in a cold start, nothing can.
 */
function checkSilent({ report }: Context, proxy: string, { servers, silent }: Placement, force = false): void {
  const [cause] = silent.values();
  if (cause !== undefined && silent.size > 1 && servers.size === 0 && !force) {
    const message = `the routes of proxy ${proxy} cannot be checked against the keys of any group: ${cause.message}`;
    throw refused('slots-unverified', message, {
      hint: `run the command again once the servers answer; or, if the routes are right: ${FORCE}`,
    });
  }
  for (const [address, { message }] of silent)
    report.warn(`the routes are not checked against the keys of ${address}: ${message}`);
}

function refuseContradicted(
  { report }: Context,
  proxy: string,
  routes: readonly Route[],
  placement: Placement,
  force = false,
): void {
  const found = findContradiction(routes, placement.servers, [...placement.silent.keys()]);
  if (found === undefined) return;
  const message = `proxy ${proxy} would route ${describe(found, placement)}`;
  if (force) return report.warn(`${message}; any keys elsewhere are hidden until: codis-admin key strays --return`);
  throw refused('metadata-stale', `${message}: the routes may be old, as after a restore`, { hint: HINT });
}

function describe({ owner, slots, holder }: Contradiction, { servers, silent }: Placement): string {
  const keysOn = (address: string): string => {
    const { seen = [], keys = [] } = servers.get(address) ?? {};
    const total = Math.round(totalOver(keys, slots));
    return `${total === totalOver(seen, slots) ? '' : 'about '}${counted(total, 'key')} of them`;
  };
  const own = silent.has(owner) ? 'cannot be counted,' : `has ${keysOn(owner)}`;
  const elsewhere = holder === undefined ? 'the other slots are in use' : `${holder} has ${keysOn(holder)}`;
  return `${describeSlots(slots)} to ${owner}, which ${own} while ${elsewhere}`;
}
