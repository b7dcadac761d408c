/** What the sentinels watch, and bringing that in line with the metadata. */
import { isIPv4 } from 'node:net';
import type { Context } from '../clients/context.js';
import { matchAddress, resolveAddress } from '../clients/resolve.js';
import { configureWatch, endWatch, readWatchedMasters, resetWatch, startWatch } from '../clients/sentinel.js';
import type { WatchedMaster, WatchOptions } from '../clients/sentinel.js';
import { parseAddress } from '../model/address.js';
import type { Change, ChangeOf } from '../model/change.js';
import { CodisError, failed, hasCode } from '../model/errors.js';
import { allEnded } from '../model/stop.js';
import type { Topology } from '../model/topology.js';
import { readFailoverState, withFailovers } from '../routing/failovers.js';

export { awaitFailoverEnd } from '../routing/failovers.js';

export interface SentinelView {
  readonly address: string;
  readonly state: 'ok' | 'out-of-sync' | 'unreachable';
  readonly masters: readonly WatchedMaster[];
}

/** What follows when a sentinel cannot be told of a change. */
export type IfUnreachable = 'warn' | 'fail';

export const UNREACHABLE_SENTINEL_HINT =
  'bring it back and run codis-admin sentinel resync, or: codis-admin sentinel remove ADDR --force';

export function sentinelsOf({ sentinels }: Topology): readonly string[] {
  return sentinels.servers ?? [];
}

export function findSentinel({ remotes }: Context, topology: Topology, address: string): Promise<string | undefined> {
  return matchAddress(address, sentinelsOf(topology), remotes.timeoutMs);
}

export async function observeSentinels(context: Context, topology: Topology): Promise<SentinelView[]> {
  const wanted = await planWatches(context, topology);
  return allEnded(
    sentinelsOf(topology).map(async (address): Promise<SentinelView> => {
      const masters = await watchedBy(context, address, topology.product).catch((error: unknown) => {
        if (!(error instanceof CodisError)) throw error;
      });
      if (masters === undefined) return { address, state: 'unreachable', masters: [] };
      const right = await Promise.all(masters.map((master) => isWanted(context, master, wanted)));
      return {
        address,
        state: right.every(Boolean) && masters.length === wanted.masters.size ? 'ok' : 'out-of-sync',
        masters,
      };
    }),
  );
}

/**
 * Plans a resync if an earlier run left one undone. While a sentinel is down, only if a reachable one is out of sync.
 */
export async function planSentinelResync(context: Context, topology: Topology): Promise<Change[]> {
  const states = (await observeSentinels(context, topology)).map(({ state }) => state);
  const unfinished = topology.sentinels.out_of_sync && !states.includes('unreachable');
  return unfinished || states.includes('out-of-sync') ? [{ kind: 'resync-sentinels' }] : [];
}

/** Plans the resync for a rerun of a removal, which is unfinished while a sentinel may still watch what was removed. */
export async function planRemovalResync(context: Context, topology: Topology, force: boolean): Promise<Change[]> {
  return topology.sentinels.out_of_sync && !force
    ? [{ kind: 'resync-sentinels' }]
    : planSentinelResync(context, topology);
}

export interface WatchPlan {
  /** The real masters, so that no resync undoes a failover. A group in a promotion is left to that promotion. */
  readonly masters: ReadonlyMap<number, string>;
  /** Groups whose watches stay as they are, since to end one would abandon its failover. */
  readonly failingOver: ReadonlySet<number>;
}

export async function planWatches({ remotes }: Context, recorded: Topology): Promise<WatchPlan> {
  const { failovers, underWay } = await readFailoverState(remotes, recorded);
  const masters = withFailovers(recorded, failovers).groups.flatMap(
    ({ id, servers: [master], promoting }): [number, string][] =>
      master && !promoting.state ? [[id, master.server]] : [],
  );
  return { masters: new Map(masters), failingOver: underWay };
}

/**
 * Makes one sentinel watch exactly the planned masters of a product. A watch that is right is kept, so none has a gap.
 * It keeps its settings too, unless `reconfigure`: a command with no config file must not undo the operator's.
 */
export async function watchMasters(
  context: Context,
  address: string,
  topology: Topology,
  plan: WatchPlan,
  reconfigure = false,
): Promise<void> {
  const { remotes, report } = context;
  const { product } = topology;
  // A watch that was started over a connection that was then cut may lack its password.
  const started = new Set<number>();
  await remotes.retrying(async () => {
    const sentinel = await remotes.sentinel(address);
    const kept = new Set(plan.failingOver);
    for (const watched of await readWatchedMasters(sentinel, product)) {
      const { group } = watched;
      if ((await isWanted(context, watched, plan)) || (await hasNewFailover(context, topology, plan, group)))
        kept.add(group);
      else await endWatch(sentinel, { product, group });
    }
    for (const [group, master] of plan.masters) {
      if (plan.failingOver.has(group) || (kept.has(group) && !reconfigure && !started.has(group))) continue;
      const [watch, options] = [{ product, group }, await watchOptions(context, master)];
      started.add(group);
      const declined = kept.has(group)
        ? await configureWatch(sentinel, watch, options)
        : await startWatch(sentinel, watch, await ipOf(context, master), options);
      for (const line of declined) report.warn(line);
    }
  });
}

/** A watch that differs from the plan may be the first to know of a failover that began after the plan was made. */
async function hasNewFailover(context: Context, topology: Topology, plan: WatchPlan, group: number): Promise<boolean> {
  if (!plan.masters.has(group)) return false;
  const now = await planWatches(context, topology);
  return now.failingOver.has(group) || now.masters.get(group) !== plan.masters.get(group);
}

/** A codis-server has no users, and refuses an AUTH that names one. */
async function watchOptions({ remotes, settings }: Context, master: string): Promise<WatchOptions> {
  const { auth, user, sentinel } = settings;
  const server = user === undefined ? undefined : await remotes.inspect(master).catch(() => undefined);
  return { auth, user: server?.flavour === 'codis' ? undefined : user, settings: sentinel };
}

/** Ends a sentinel's watch of one group, or of every group, and reads that back. */
export async function unwatch(context: Context, address: string, product: string, only?: number): Promise<void> {
  const { remotes } = context;
  const isMeant = ({ group }: WatchedMaster): boolean => group === (only ?? group);
  await remotes.retrying(async () => {
    const sentinel = await remotes.sentinel(address);
    for (const { group } of (await readWatchedMasters(sentinel, product)).filter(isMeant)) {
      await endWatch(sentinel, { product, group });
    }
  });
  const left = (await watchedBy(context, address, product)).find(isMeant);
  if (left === undefined) return;
  throw failed('sentinel-stale', `sentinel ${address} still watches group ${left.group}, after SENTINEL REMOVE`, {
    hint: 'make sure that nobody else is resyncing the sentinels, then run the command again',
  });
}

/** A sentinel that still watched would take the new master for a stray replica, and attach it to the old one. */
export async function unwatchForPromotion(
  context: Context,
  topology: Topology,
  { group, force }: ChangeOf<'promote-server'>,
): Promise<void> {
  const missed = await onEachSentinel(topology, (address) => unwatch(context, address, topology.product, group));
  for (const { code, message } of missed) {
    if (!force) throw failed(code, message, { hint: 'make sure that it stays stopped, and add --force' });
    context.report.warn(`${message}; clear its config file before it starts again, or it will undo the promotion`);
  }
}

/** Makes a sentinel forget the replicas and sentinels that have left one group, or every group. */
export async function resetWatches(context: Context, address: string, product: string, only?: number): Promise<void> {
  const { remotes } = context;
  for (const { group, flags } of await watchedBy(context, address, product)) {
    // A sentinel learns of replicas from the master, so a reset with the master down would leave it none to promote.
    const inTrouble = flags.includes('s_down') || flags.includes('failover_in_progress');
    if (group === (only ?? group) && !inTrouble) {
      await remotes.retrying(async () => resetWatch(await remotes.sentinel(address), { product, group }));
    }
  }
}

/** Acts on every sentinel that can be reached, and gives the errors of the others. */
export async function onEachSentinel(
  topology: Topology,
  act: (address: string) => Promise<unknown>,
): Promise<CodisError[]> {
  const missed: CodisError[] = [];
  await allEnded(
    sentinelsOf(topology).map((address) =>
      act(address).catch((error: unknown) => {
        if (!hasCode(error, 'sentinel-unreachable')) throw error;
        missed.push(error);
      }),
    ),
  );
  return missed;
}

export async function watchedBy({ remotes }: Context, address: string, product: string): Promise<WatchedMaster[]> {
  return remotes.retrying(async () => readWatchedMasters(await remotes.sentinel(address), product));
}

async function isWanted(context: Context, watched: WatchedMaster, plan: WatchPlan): Promise<boolean> {
  const wanted = plan.masters.get(watched.group);
  if (wanted !== undefined && plan.failingOver.has(watched.group)) return true;
  return wanted !== undefined && (await matchAddress(watched.address, [wanted], context.remotes.timeoutMs)) === wanted;
}

/** Sentinels take no host names. */
async function ipOf({ remotes }: Context, address: string): Promise<string> {
  const found = await resolveAddress(address, remotes.timeoutMs);
  const chosen = found.find((each) => isIPv4(parseAddress(each).host)) ?? found[0];
  if (chosen !== undefined) return chosen;
  throw failed('server-unreachable', `the name of server ${address} does not resolve`, {
    hint: 'once it does: codis-admin sentinel resync',
  });
}
