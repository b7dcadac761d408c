/** The routes and the metadata of an undo. Each step can finish from wherever a kill left it. */
import {
  isReopened,
  refuseIfReopened,
  withFormerOwners,
  withoutCutover,
  withSlotsCutOver,
} from '../../model/cutover.js';
import { CodisError, hasCode } from '../../model/errors.js';
import { ALL_SLOTS } from '../../model/slots.js';
import { cutoverOf, withJournal } from '../../model/topology.js';
import type { Cutover } from '../../model/topology.js';
import type { Cluster } from '../../product/cluster.js';
import { readResponsiveTables } from '../../routing/proxy-tables.js';
import type { Router } from '../../routing/router.js';
import type { Writer } from '../../zk-store/store.js';
import { recordsOf } from '../records.js';

/** Changes the cutover's record, if there still is one. */
export function updateCutover(writer: Pick<Writer, 'update'>, change: Partial<Cutover>): Promise<void> {
  return writer.update((topology) => {
    const { cutover } = topology.journal;
    return cutover === undefined ? topology : withJournal(topology, { cutover: { ...cutover, ...change } });
  });
}

/** While the slots' records name the old groups, a dashboard would reopen Codis from them. */
export async function closeSlots({ remotes }: Cluster, writer: Writer): Promise<void> {
  const cutover = cutoverOf(writer.topology);
  if (cutover === undefined) return;
  // The records are what shows that one has.
  refuseIfReopened(writer.topology, await readResponsiveTables(remotes, writer.topology));
  await writer.update((topology) => withSlotsCutOver(topology, cutover));
}

/** Codis's masters have passed their check after the commit. */
export function storeCodisConfirmed(writer: Writer): Promise<void> {
  return updateCutover(writer, {
    copy_back: { ...writer.topology.journal.cutover?.copy_back, unconfirmed: undefined },
  });
}

/** For an undo that copies nothing, or that was cut short. Until `undone` is stored, every route is the switch's. */
export async function reopen(cluster: Cluster, writer: Writer, router: Router): Promise<void> {
  const { cutover } = writer.topology.journal;
  if (cutover === undefined) return;
  const markUndone = (): Promise<void> => updateCutover(writer, { undone: true });
  const isOpen = isReopened(writer.topology, await readResponsiveTables(cluster.remotes, writer.topology));
  await writer.update((topology) => withFormerOwners(topology, cutover));
  // Stored before the lock, which would erase the routes that show Codis to have the newer data. After a kill, the
  // switch could otherwise still be finished.
  if (isOpen) await markUndone();
  // Locked, so that no proxy writes to Codis while another still writes to the target.
  await router.whileLocked(ALL_SLOTS, markUndone);
  await finishReopening(cluster, writer, router);
}

/** After the new routes were pushed. The cutover's record stays, so that a rerun finds it. */
export async function finishReopening(cluster: Cluster, writer: Writer, router: Router): Promise<void> {
  await router.verify(ALL_SLOTS);
  await writer.update((topology) => ({ ...topology, groups: withoutCutover(topology).groups }));
  await recordsOf(cluster).writeRetirement(undefined);
}

/** Codis is being reopened, so even a refusal is a failure. */
export function asUnfinished(error: unknown): unknown {
  if (!(error instanceof CodisError)) return error;
  const hint = hasCode(error, 'proxy-unconfirmed', 'dashboard-running') ? `${error.hint}; then ` : '';
  return new CodisError('failed', error.code, error.message, { hint: `${hint}run the command again`, cause: error });
}
