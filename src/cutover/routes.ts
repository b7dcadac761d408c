/** Work on the routes and the metadata, under the product's lock. Each step can finish from wherever a kill left it. */
import { recover } from '../edit/direct-editor.js';
import { withoutCutover, withSlotsCutOver } from '../model/cutover.js';
import type { ErrorCode } from '../model/error-codes.js';
import { failed, hasCode, messageOf } from '../model/errors.js';
import { ALL_SLOTS } from '../model/slots.js';
import { cutoverOf, withJournal } from '../model/topology.js';
import type { Cutover, Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { takeLock } from '../product/lock.js';
import { Router } from '../routing/router.js';
import { refuseProblems } from '../sync/findings.js';
import type { Writer } from '../zk-store/store.js';
import { checkDashboard } from './check/switch.js';
import { recordsOf } from './records.js';

/** A minute by default, far longer than an election. */
const RECOVERY_TIMEOUTS = 12;
const MAX_RECOVERIES = 10;

export async function takeProductLock(cluster: Cluster): Promise<Writer> {
  const product = cluster.requireProduct();
  refuseProblems(await checkDashboard(cluster, product));
  return takeLock(cluster, cluster.requireStore(), product);
}

export async function withProductLock<T>(cluster: Cluster, work: (writer: Writer) => Promise<T>): Promise<T> {
  const writer = await takeProductLock(cluster);
  try {
    return await work(writer);
  } finally {
    await writer.release();
  }
}

/**
 * Runs the step again after a lost coordinator: a proxy's lock never expires, so to give up could leave an outage.
 * `lost` is a loss that has happened already.
 */
export async function withRouter<T>(
  cluster: Cluster,
  writer: Writer,
  step: (router: Router) => Promise<T>,
  lost?: Error,
): Promise<T> {
  for (let recoveries = 0; ; recoveries++) {
    try {
      if (lost !== undefined && recoveries === 0) throw lost;
      // A new one each time: while the lock was not ours, someone else may have pushed.
      return await step(new Router(cluster, writer));
    } catch (error) {
      if (!hasCode(error, 'coordinator-lost') || recoveries === MAX_RECOVERIES) throw error;
      cluster.report.warn(`${error.message}; reconnecting`);
      await recover(writer, cluster.settings.timeoutMs * RECOVERY_TIMEOUTS);
    }
  }
}

/** Takes the product's lock for one step of `withRouter`. */
export function withLockAndRouter(
  cluster: Cluster,
  step: (writer: Writer, router: Router) => Promise<void>,
): Promise<void> {
  return withProductLock(cluster, (writer) => withRouter(cluster, writer, (router) => step(writer, router)));
}

/** Everything after the point of no return. The clients come first; the slots' records matter only to a dashboard. */
export async function finishSwitch(
  cluster: Cluster,
  writer: Writer,
  router: Router,
  hasPushed: boolean,
): Promise<void> {
  const cutover = cutoverOf(writer.topology);
  if (cutover === undefined)
    throw failed('metadata-changed', 'the switch was undone meanwhile', { hint: 'codis-admin status' });
  try {
    try {
      if (!hasPushed) await router.push(ALL_SLOTS);
    } finally {
      await writer.update((topology) => withSlotsCutOver(topology, cutover));
      const groups = withoutCutover(writer.topology).groups;
      const servers = groups.flatMap((group) => group.servers.map(({ server }) => server));
      await recordsOf(cluster).writeRetirement({ target: cutover.target, switchedAt: cutover.switched_at, servers });
      await writer.update((topology) => withJournal(topology, { cutover: { ...cutover, unfinished: undefined } }));
    }
    await router.verify(ALL_SLOTS);
  } catch (error) {
    if (hasCode(error, 'coordinator-lost')) throw error;
    throw failed('switch-unfinished', `the target has the data, but the switch is unfinished: ${messageOf(error)}`, {
      hint: 'start or remove any proxy that is down, then: codis-admin cutover switch',
      cause: error,
    });
  }
}

/** The target has passed its check after the commit, or a loss was accepted. Only then may the ledger go. */
export function storeConfirmed(cluster: Cluster, writer: Writer, { switched_at }: Cutover): Promise<void> {
  return withRouter(cluster, writer, async () => {
    // It may have been undone while the coordinator was lost.
    const cutover = cutoverOf(writer.topology);
    if (cutover?.switched_at !== switched_at || cutover.unconfirmed === undefined) return;
    await writer.update((topology) => withJournal(topology, { cutover: { ...cutover, unconfirmed: undefined } }));
  });
}

/** Unlocks the proxies if a run was killed during a switch. Says whether they were locked. */
export async function unlockProxies(cluster: Cluster, topology: Topology): Promise<boolean> {
  const tables = await Promise.allSettled(topology.proxies.map((proxy) => cluster.remotes.proxy(proxy).routes()));
  if (!tables.some((table) => table.status === 'fulfilled' && table.value.every(({ locked }) => locked))) return false;
  await withLockAndRouter(cluster, (_, router) => router.push(ALL_SLOTS).then(() => router.verify(ALL_SLOTS)));
  cluster.report.note('freed the proxies, which an earlier run had left locked');
  return true;
}

/** What the check of both sides after the commit can find. */
export const LOSS_CODES: readonly ErrorCode[] = ['late-write', 'target-changed', 'target-replaced', 'target-evicts'];

/** A loss that was found after the point of no return. It is reported until someone accepts it. */
export interface Loss {
  readonly code: ErrorCode;
  readonly message: string;
}

export function lossError({ code, message }: Loss): Error {
  return failed(code, `the cutover has switched, but ${message}`, {
    hint: "Codis's servers still have their keys; once the target is put right: codis-admin cutover run URL --accept-loss",
  });
}
