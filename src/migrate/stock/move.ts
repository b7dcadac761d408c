/**
 * Moves slots between stock Redis or Valkey servers: copy while the source serves, then switch.
 * Before `finished` the source is a slot's truth, and any doubt drops the target's copies and starts over.
 * From `finished` on the target is, and nothing here touches that slot there again.
 */
import { randomUUID } from 'node:crypto';
import type { WriteContext } from '../../live/context.js';
import { scanSlots } from '../../live/slot-scan.js';
import { hasCode } from '../../model/errors.js';
import { throwIfStopped } from '../../model/stop.js';
import { requireGroup } from '../../model/topology.js';
import type { Move } from '../../model/topology.js';
import { readDatabases } from '../../remote/server-info.js';
import { withLink } from '../link.js';
import type { Link } from '../link.js';
import { cleanUp, cleanUpUnproven, dropCopies } from './clean-up.js';
import { Copier, COPY_BATCH_KEYS } from './copier.js';
import { journalledSlots, receiptIdOf, switchedSlots, unswitchedSlots, withReceiptId } from './journal.js';
import { readLosses, Receipt, receiptKey } from './receipt.js';
import { recopyWritten, switchInWaves } from './switch.js';
import type { Copy } from './switch.js';
import { WriteLog } from './write-log.js';

const MOST_ATTEMPTS = 3;
/** Written keys are copied again once there are this many, which bounds the memory of a long copy. */
const MOST_LOGGED_KEYS = 100_000;

/** The slots must be journalled. `resumed` says that an earlier run may have left copies on the target. */
export async function moveBetweenStockServers(context: WriteContext, move: Move, resumed: boolean): Promise<void> {
  context.meter.addSlots(switchedSlots(context.writer.topology, move).length);
  let receipt: Receipt | undefined;
  for (let attempt = 1; ; attempt++) {
    const slots = unswitchedSlots(context.writer.topology, move);
    if (slots.length === 0) break;
    if (resumed || attempt > 1) {
      await cleanUpUnproven(context, move);
      await dropCopies(context, { ...move, slots }, receipt?.data);
    }
    await withLink(context, move, async (link) => {
      receipt = await issueReceipt(context, link, { ...move, slots });
      await copyAndSwitch(context, link, receipt, slots).catch((error: unknown) => {
        if (!hasCode(error, 'server-unreachable', 'server-flushed') || attempt === MOST_ATTEMPTS) throw error;
        context.report.warn(`${error.message}; starting the copy again`);
      });
    });
  }
  const unclean = journalledSlots(context.writer.topology, move);
  await cleanUp(context, { ...move, slots: move.slots.filter((slot) => unclean.includes(slot)) }, false);
}

/** For the slots that are about to be copied. Any that switched earlier must have just been found proven. */
async function issueReceipt({ remotes, writer }: WriteContext, link: Link, move: Move): Promise<Receipt> {
  const known = receiptIdOf(writer.topology, move);
  const id = known ?? randomUUID();
  if (known === undefined) await writer.update((topology) => withReceiptId(topology, move, id));
  const { topology } = writer;
  const [source, target] = await Promise.all([
    readLosses(remotes, requireGroup(topology, move.source)),
    readLosses(remotes, requireGroup(topology, move.target)),
  ]);
  const switched = switchedSlots(topology, { ...move, slots: journalledSlots(topology, move) });
  const key = receiptKey(topology.product, move);
  return Receipt.issue(link.target, key, { id, source, target }, { copying: move.slots, switched });
}

function copyAndSwitch(context: WriteContext, link: Link, receipt: Receipt, slots: readonly number[]): Promise<void> {
  const { remotes, meter } = context;
  return remotes.withConnection(link.source.address, (sourceSubscriber) =>
    remotes.withConnection(link.target.address, async (targetSubscriber) => {
      // Tracking starts before the scan, so that each key is seen by the scan, the log, or both.
      const sourceLog = await WriteLog.start(sourceSubscriber, slots);
      const targetLog = await WriteLog.start(targetSubscriber, []);
      const copy: Copy = { link, receipt, copier: new Copier(context, link), sourceLog, targetLog };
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
