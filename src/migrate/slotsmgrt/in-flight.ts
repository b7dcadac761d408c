/**
 * Makes split slots safe after an async batch that failed, or that a dead run left behind. Two hazards pull apart:
 * - a key left on both servers comes back after a client's DEL, unless the routes are sync;
 * - sync routes beside a transfer still in flight can double a list.
 * So a transfer is waited out, or cancelled while its slots are locked, and only then are sync routes pushed. A request
 * that waited for the transfer stays in semi-async, so the copies of a cancelled one are deleted under that lock.
 */
import { setTimeout } from 'node:timers/promises';
import type { RedisConnection } from '../../clients/redis.js';
import { readDatabases, readInfo } from '../../clients/server-info.js';
import { permitDuplicateDeletion } from '../../deletion/guard.js';
import { CodisError, hasCode, messageOf } from '../../model/errors.js';
import { groupByPair, unfinishedSlots } from '../../model/moves.js';
import { isSplit } from '../../model/routes.js';
import { slotOfKey } from '../../model/slots.js';
import { requireMaster, slotOf, UNASSIGNED } from '../../model/topology.js';
import type { Move, Topology } from '../../model/topology.js';
import type { WriteContext } from '../../routing/write-context.js';
import { withMoverConnection } from '../connections.js';
import { endLateTransfers } from '../late-transfers.js';
import { Expiries } from './expiries.js';
import { isSourceReplaced, recordLossSinceReceipt } from './loss.js';
import { resolveDuplicates } from './replaced-source.js';
import { readTransfer, supportsAsync } from './send.js';
import { countSlotKeys } from './slot-keys.js';

const POLL_MS = 20;
const PROCESS_GONE = /ECONNREFUSED|ECONNRESET|connection was closed/;

export async function endTransfersAndUnlock(context: WriteContext, move: Move): Promise<void> {
  const sourceDeath = await endTransfers(context, move);
  if (sourceDeath === undefined) await resolveDuplicatesBeforeSync(context, move);
  await context.router.push(move.slots);
  if (sourceDeath !== undefined) throw sourceDeath;
}

/** On sync routes a request moves an old key of a replaced source over the target's. A failure is left to the move. */
async function resolveDuplicatesBeforeSync(context: WriteContext, move: Move): Promise<void> {
  const { remotes, writer, report } = context;
  if (!move.slots.some((id) => slotOf(writer.topology, id).action.receipt !== undefined)) return;
  try {
    await remotes.withConnection(requireMaster(writer.topology, move.source), async (source) => {
      if (!isSourceReplaced(writer.topology, move.slots, await readInfo(source, 'server'))) return;
      await remotes.withConnection(requireMaster(writer.topology, move.target), async (target) => {
        // Check for loss first, since the deletions that follow would explain any shortfall.
        await recordLossSinceReceipt(context, move, { source, target });
        await resolveDuplicates(context, { source, target }, move.slots);
      });
    });
  } catch (error) {
    if (!(error instanceof CodisError) || hasCode(error, 'coordinator-lost', 'metadata-changed')) throw error;
    report.detail(`cannot look for keys that are on both servers: ${messageOf(error)}`);
  }
}

/** For any command that may push the routes of slots that an earlier run left split. It goes on if a server is down. */
export async function endLeftoverTransfers(context: WriteContext): Promise<void> {
  for (const move of splitMoves(context.writer.topology)) {
    try {
      await endTransfers(context, move);
    } catch (error) {
      if (!hasCode(error, 'server-unreachable', 'auth-failed', 'redis-error')) throw error;
      context.report.detail(`cannot tell whether keys are in flight: ${messageOf(error)}`);
      context.router.useMethod(move.slots, 'semi-async');
    }
  }
}

/**
 * For a group whose master was replaced without its help. The successor has the keys of a batch that the target stored
 * and the old master never deleted. It only warns if a server is down, since the clients wait for the successor.
 */
export async function endTransfersOfLostMaster(context: WriteContext, group: number): Promise<void> {
  const { remotes, writer, report } = context;
  for (const move of splitMoves(writer.topology).filter(({ source }) => source === group)) {
    try {
      await endOnTarget(context, move);
      await remotes.withConnection(requireMaster(writer.topology, group), (source) =>
        remotes.withConnection(requireMaster(writer.topology, move.target), (target) =>
          resolveDuplicates(context, { source, target }, move.slots),
        ),
      );
    } catch (error) {
      if (!(error instanceof CodisError) || error.code === 'coordinator-lost') throw error;
      report.warn(`the last batch of the move may not have been put right: ${error.message}`);
    }
  }
}

function splitMoves(topology: Topology): Move[] {
  const split = unfinishedSlots(topology).filter(({ slot }) => isSplit(slotOf(topology, slot)));
  return groupByPair(split.filter(({ source }) => source !== UNASSIGNED));
}

/** Leaves the slots ready for sync routes. Gives the error of a source that has died, and throws that of one that hangs. */
async function endTransfers(context: WriteContext, move: Move): Promise<CodisError | undefined> {
  let hasAnswered = false;
  try {
    await withMoverConnection(context, move.source, (source) => {
      hasAnswered = true;
      return endOnSource(context, move, source);
    });
  } catch (error) {
    // A source that hangs may wake, and its transfer must then still be there to guard its keys.
    if (hasAnswered || !hasCode(error, 'server-unreachable') || !PROCESS_GONE.test(error.message)) throw error;
    await endOnTarget(context, move);
    return error;
  }
  context.router.useMethod(move.slots, undefined);
  return undefined;
}

/** Ends async transfers on the target alone, when the source will serve no more. Later pushes use the sync method. */
export async function endOnTarget(context: WriteContext, { target, slots }: Move): Promise<void> {
  await context.remotes.withConnection(requireMaster(context.writer.topology, target), (server) =>
    endLateTransfers(context, server, { kind: 'async', waitedMs: context.settings.timeoutMs }),
  );
  context.router.useMethod(slots, undefined);
}

async function endOnSource(context: WriteContext, move: Move, source: RedisConnection): Promise<void> {
  const { remotes, writer, router, settings } = context;
  if (!(await supportsAsync(source))) return;
  for (const database of await readDatabases(source)) {
    await source.select(database);
    if (await waitForTransfer(source, settings.timeoutMs)) continue;
    // A target that does not answer fails this at once. The transfer then stays, guards its keys and ends after a thaw.
    await remotes.withConnection(requireMaster(writer.topology, move.target), (target) =>
      router.whileLocked(move.slots, () => cancel(context, move, { source, target, database })),
    );
  }
  // Sync routes follow, on which a client's request moves its key, whatever the key's expiry.
  await new Expiries(context, source).sweep(await countSlotKeys(source, move.slots));
}

/** For slots that are locked already, and whose routes will be sync. */
export function cancelWhileLocked(context: WriteContext, move: Move): Promise<void> {
  const { remotes, writer } = context;
  return remotes.withConnection(requireMaster(writer.topology, move.source), async (source) => {
    for (const database of await readDatabases(source)) await source.callIn(database, ['SLOTSMGRT-ASYNC-CANCEL']);
    await remotes.withConnection(requireMaster(writer.topology, move.target), (target) =>
      endLateTransfers(context, target, { kind: 'async', waitedMs: context.settings.timeoutMs }),
    );
  });
}

/** False if the transfer has stalled. Not stopped by a signal, since other slots may be locked. */
export async function waitForTransfer(source: RedisConnection, timeoutMs: number): Promise<boolean> {
  for (;;) {
    const transfer = await readTransfer(source);
    if (transfer === undefined || transfer.silenceMs >= timeoutMs) return transfer === undefined;
    await setTimeout(POLL_MS);
  }
}

async function cancel(
  context: WriteContext,
  move: Move,
  { source, target, database }: { source: RedisConnection; target: RedisConnection; database: number },
): Promise<void> {
  const [transfer] = await Promise.all([readTransfer(source), source.call(['SLOTSMGRT-ASYNC-CANCEL'])]);
  context.router.useMethod(move.slots, undefined);
  // Chunks that the target has not read yet would land on top of what is moved next.
  await endLateTransfers(context, target, { kind: 'async', waitedMs: context.settings.timeoutMs });
  const keys = transfer?.keys.filter((key) => move.slots.includes(slotOfKey(key))) ?? [];
  const permit = await permitDuplicateDeletion(context, {
    server: target,
    keeper: source,
    slots: move.slots,
  });
  await permit.deleteDuplicates(database, keys);
}
