/** `cutover undo`: reopens Codis on the data that it had at the switch. It touches no key on either side. */
import type { Remotes } from '../clients/remotes.js';
import type { ServerInfo } from '../clients/server-info.js';
import { isReopened, withFormerOwners, withoutCutover } from '../model/cutover.js';
import type { UndoPlan } from '../model/cutover.js';
import { CodisError, hasCode, refused } from '../model/errors.js';
import { sum } from '../model/quantities.js';
import { ALL_SLOTS } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import { requireMaster, slotsOwnedBy, withJournal } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { existing } from '../product/cluster.js';
import type { Cluster } from '../product/cluster.js';
import { withHistory } from '../product/history.js';
import { readSources } from '../product/sources.js';
import { readResponsiveTables } from '../routing/proxy-tables.js';
import type { Router } from '../routing/router.js';
import { refuseProblems } from '../sync/findings.js';
import type { Writer } from '../zk-store/store.js';
import { checkDashboard } from './check/switch.js';
import { recordsOf } from './records.js';
import { withProductLock, withRouter } from './routes.js';

export interface UndoOptions {
  readonly dryRun: boolean;
  /** It throws to decline. */
  readonly confirm: (plan: UndoPlan) => Promise<void>;
}

/** Undefined if the product is not cut over. */
export async function undoCutover(cluster: Cluster, { dryRun, confirm }: UndoOptions): Promise<UndoPlan | undefined> {
  const topology = await cluster.requireStore().load(cluster.requireProduct());
  if (topology?.journal.cutover === undefined) return forgetRetirement(cluster, topology, { dryRun, confirm });
  refuseProblems(await checkDashboard(cluster, topology.product));
  if (dryRun) return planUndo(cluster, topology);
  return withProductLock(cluster, async (writer) => {
    const plan = await planUndo(cluster, writer.topology);
    if (plan === undefined) return undefined;
    await confirm(plan);
    await withHistory(cluster, [`undo the cutover to ${plan.target}`], () =>
      withRouter(cluster, writer, (router) => reopen(cluster, writer, router)).catch((error: unknown) => {
        if (!(error instanceof CodisError)) throw error;
        const hint = hasCode(error, 'proxy-unconfirmed') ? `${error.hint}; then ` : '';
        throw new CodisError('failed', error.code, error.message, {
          hint: `${hint}run the command again`,
          cause: error,
        });
      }),
    );
    return plan;
  });
}

async function forgetRetirement(
  cluster: Cluster,
  topology: Topology | undefined,
  { dryRun, confirm }: UndoOptions,
): Promise<UndoPlan | undefined> {
  const records = recordsOf(cluster);
  const retirement = await records.readRetirement();
  if (retirement === undefined) return void existing(topology, records.product);
  const plan = { target: retirement.target, switchedAt: retirement.switchedAt, groups: [] };
  if (dryRun) return plan;
  await confirm(plan);
  await withHistory(cluster, [`forget the cutover to ${plan.target}`], () => records.writeRetirement(undefined));
  return plan;
}

async function planUndo({ remotes }: Cluster, topology: Topology): Promise<UndoPlan | undefined> {
  const { cutover } = topology.journal;
  if (cutover === undefined) return undefined;
  try {
    const groups = await readGroups(remotes, topology);
    await allEnded(topology.proxies.map((proxy) => remotes.proxy(proxy).stats()));
    return { target: cutover.target, switchedAt: cutover.switched_at, groups };
  } catch (error) {
    if (!(error instanceof CodisError)) throw error;
    throw refused(error.code, `Codis cannot be reopened: ${error.message}`, {
      hint: error.hint ?? 'codis-admin check',
    });
  }
}

/** A product that is open already may have a master down, since no promotion is allowed before the undo. */
async function readGroups(remotes: Remotes, topology: Topology): Promise<UndoPlan['groups']> {
  const former = withoutCutover(topology);
  const keysOf = (info: ServerInfo): number => sum(info.keyspace.values());
  if (!isReopened(topology, await readResponsiveTables(remotes, topology))) {
    return (await readSources(remotes, former)).map(({ group, master, info }) => ({
      group,
      master,
      keys: keysOf(info),
    }));
  }
  const owners = former.groups.filter(({ id }) => slotsOwnedBy(former, id).length > 0);
  return Promise.all(
    owners.map(async ({ id }) => {
      const master = requireMaster(former, id);
      return { group: id, master, keys: await remotes.info(master).then(keysOf, () => null) };
    }),
  );
}

/** Until `undone` is stored, every route is still the switch's. The record goes last, so that a rerun finds it. */
async function reopen(cluster: Cluster, writer: Writer, router: Router): Promise<void> {
  const { cutover } = writer.topology.journal;
  if (cutover === undefined) return;
  const markUndone = (): Promise<void> =>
    writer.update((topology) => withJournal(topology, { cutover: { ...cutover, undone: true } }));
  const isOpen = isReopened(writer.topology, await readResponsiveTables(cluster.remotes, writer.topology));
  await writer.update((topology) => withFormerOwners(topology, cutover));
  // Stored before the lock, which would erase the routes that show Codis to have the newer data. After a kill, the
  // switch could otherwise still be finished.
  if (isOpen) await markUndone();
  // Locked, so that no proxy writes to Codis while another still writes to the target.
  await router.whileLocked(ALL_SLOTS, markUndone);
  await router.verify(ALL_SLOTS);
  await writer.update((topology) => ({ ...topology, groups: withoutCutover(topology).groups }));
  await recordsOf(cluster).writeRetirement(undefined);
  await writer.update(withoutCutover);
}
