/**
 * Moves slots between stock Redis or Valkey servers: copy while the source serves, then switch.
 * Before `finished` the source is a slot's truth, and any doubt drops the target's copies and starts over.
 * From `finished` on the target is, and nothing here touches that slot there again.
 */
import { describeSlots } from '../../model/change.js';
import { failed, hasCode } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { withOwner } from '../../model/moves.js';
import { throwIfStopped } from '../../model/stop.js';
import { withJournal } from '../../model/topology.js';
import type { Move } from '../../model/topology.js';
import { readDatabases } from '../../remote/server-info.js';
import type { WriteContext } from '../../live/context.js';
import { endLateTransfers } from '../late-transfers.js';
import { confirmMasters, withLink, withMoverConnection } from '../link.js';
import type { Link } from '../link.js';
import { Copier, COPY_BATCH_KEYS } from './copier.js';
import { switchedSlots, unswitchedSlots, withReturnCopy } from './journal.js';
import { purgeSlots, scanSlots } from '../../live/slot-scan.js';
import { recopyWritten, switchInWaves } from './switch.js';
import type { Copy } from './switch.js';
import { WriteLog } from './write-log.js';

const MOST_ATTEMPTS = 3;
/** Written keys are copied again once there are this many, which bounds the memory of a long copy. */
const MOST_LOGGED_KEYS = 100_000;

/** The slots must be journalled. `resumed` says that an earlier run may have left copies on the target. */
export async function moveBetweenStockServers(context: WriteContext, move: Move, resumed: boolean): Promise<void> {
  context.meter.addSlots(switchedSlots(context.writer.topology, move).length);
  for (let attempt = 1; ; attempt++) {
    const slots = unswitchedSlots(context.writer.topology, move);
    if (slots.length === 0) break;
    if (resumed || attempt > 1) {
      await endEarlierCopies(context, move);
      await dropCopies(context, { ...move, slots });
    }
    await withLink(context, move, (link) =>
      copyAndSwitch(context, link, slots).catch(async (error: unknown) => {
        if (!hasCode(error, 'server-unreachable', 'server-flushed')) throw error;
        await refuseEmptiedTarget(context, link, switchedSlots(context.writer.topology, move), error);
        if (attempt === MOST_ATTEMPTS) throw error;
        context.report.warn(`${error.message}; starting the copy again`);
      }),
    );
  }
  await cleanUp(context, move, false);
}

/** If the target has lost slots that had switched, the source's leftovers are all that remains of them. */
async function refuseEmptiedTarget(
  { remotes }: WriteContext,
  link: Link,
  switched: readonly number[],
  error: CodisError,
): Promise<void> {
  const { address, runId } = await remotes.info(link.target.address, 'server');
  const flushed = error.code === 'server-flushed' && error.cause === address;
  if (switched.length === 0 || (runId === link.targetRunId && !flushed)) return;
  const message = `${address} was ${flushed ? 'flushed' : 'restarted'} after it took over ${describeSlots(switched)}`;
  throw failed('target-reset', message, {
    hint: `if it lost them, save the older copies on ${link.source.address} first, since going on deletes those`,
  });
}

/** An earlier MIGRATE, still queued on the source, would otherwise land after the target's copies were dropped. */
export function endEarlierCopies(context: WriteContext, move: Move): Promise<void> {
  return withMoverConnection(context, move.source, () => Promise.resolve());
}

/** Deletes the target's copies of slots that have not switched. */
export async function dropCopies(context: WriteContext, move: Move): Promise<void> {
  if (move.slots.length === 0) return;
  await withMoverConnection(context, move.target, async (target) => {
    await endLateTransfers(context, target, { kind: 'migrate', waitedMs: context.settings.timeoutMs });
    await purgeSlots(target, move.slots, context.signal);
  });
}

/** Deletes the source's leftovers of slots that have switched, and ends their move. */
export async function cleanUp(context: WriteContext, move: Move, thenReturn: boolean): Promise<void> {
  const { writer, router, signal } = context;
  const { slots, target } = move;
  if (slots.length === 0) return;
  context.meter.enter('clean');
  // The leftovers go only when every proxy is known to have left them.
  await router.verify(slots);
  await withLink(context, move, async (link) => {
    await confirmMasters(context, link);
    await purgeSlots(link.source, slots, signal);
  });
  // The owner is stored before the journal lets go: without it, the slots would look as if they had never moved.
  await writer.update((topology) => withJournal(withOwner(topology, slots, target), topology.journal));
  await router.push(slots);
  await writer.update((topology) => (thenReturn ? withReturnCopy(topology, move) : withOwner(topology, slots, target)));
}

function copyAndSwitch(context: WriteContext, link: Link, slots: readonly number[]): Promise<void> {
  const { remotes, meter } = context;
  return remotes.withConnection(link.source.address, (sourceSubscriber) =>
    remotes.withConnection(link.target.address, async (targetSubscriber) => {
      // Tracking starts before the scan, so that each key is seen by the scan, the log, or both.
      const sourceLog = await WriteLog.start(sourceSubscriber, slots);
      const targetLog = await WriteLog.start(targetSubscriber, []);
      const copy: Copy = { link, copier: new Copier(context, link), sourceLog, targetLog };
      meter.enter('copy');
      await copyAll(context, copy, slots);
      meter.enter('move');
      await switchInWaves(context, copy, slots);
    }),
  );
}

async function copyAll({ meter, signal }: WriteContext, copy: Copy, slots: readonly number[]): Promise<void> {
  const { link, copier, sourceLog } = copy;
  const batchSize = meter.batchSize(COPY_BATCH_KEYS);
  for (const database of await readDatabases(link.source)) {
    await copier.select(database);
    for await (const keys of scanSlots(link.source, slots, signal)) {
      for (let start = 0; start < keys.length; start += batchSize) {
        throwIfStopped(signal);
        const since = performance.now();
        await meter.pace(await copier.copy(keys.slice(start, start + batchSize)), since, signal);
      }
      if (sourceLog.written.size < MOST_LOGGED_KEYS) continue;
      await recopyWritten(copy, slots);
      await copier.select(database);
    }
  }
  await copier.finish();
}
