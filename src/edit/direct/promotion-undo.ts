/** Cancels a promotion that has not reached `finished`, so that the old master serves again. */
import { CodisError, failed, hasCode, messageOf } from '../../model/errors.js';
import { requireMaster } from '../../model/topology.js';
import { findFailovers } from '../../routing/failovers.js';
import type { WriteContext } from '../../routing/write-context.js';
import { pushIfOwed, storeGroup } from './replicas.js';
import { updateSentinels } from './sentinel.js';

/** A run can die before it has stopped the sentinels. To stop them now would erase the only record of their choice. */
export async function yieldToFailover(context: WriteContext, group: number): Promise<void> {
  const elected = (await findFailovers(context.remotes, context.writer.topology)).get(group);
  if (elected === undefined) return;
  await goBack(context, group);
  const message = `Sentinel has made ${elected} the master of group ${group}, so the promotion is cancelled`;
  throw failed('failover-unrecorded', message, { hint: 'codis-admin check --fix' });
}

/** The state goes first, since the routes of `prepared` are locked. */
export async function goBack(context: WriteContext, group: number): Promise<void> {
  await storeGroup(context, group, (record) => ({ ...record, promoting: {}, out_of_sync: true }));
  try {
    await pushIfOwed(context, group);
  } catch (error) {
    // A dead proxy must not leave the group unwatched.
    if (!hasCode(error, 'coordinator-lost')) await updateSentinels(context).catch(() => undefined);
    throw error;
  }
  await updateSentinels(context);
}

/** Goes back, and gives the error to throw. */
export async function undo(context: WriteContext, group: number, cause: unknown): Promise<unknown> {
  const master = requireMaster(context.writer.topology, group);
  const code = cause instanceof CodisError ? cause.code : 'promotion-failed';
  const message = `${messageOf(cause)}; ${master} is still the master of group ${group}`;
  try {
    await goBack(context, group);
  } catch (error) {
    if (hasCode(error, 'coordinator-lost')) return error;
    return failed(code, `${message}, but a proxy may hold its slots locked`, {
      hint: 'codis-admin proxy resync',
      cause,
    });
  }
  return failed(code, message, { hint: cause instanceof CodisError ? cause.hint : undefined, cause });
}
