/** Counts what a master has lost, if it is back by the time the move notices that it was gone. */
import type { RedisConnection } from '../../clients/redis.js';
import { readDatabases } from '../../clients/server-info.js';
import type { Move } from '../../model/topology.js';
import { readTransfer } from './async-transfer.js';
import { keysIn, readHolding } from './holding.js';
import { waitOut } from './in-flight.js';
import { refuseLossSinceReceipt } from './receipt.js';
import type { Masters } from './receipt.js';
import { absentFrom } from './successor.js';
import type { Transit } from './transit.js';

/**
 * If a server is still down, the next run asks. This comes before a stalled transfer is cancelled: that deletes on the
 * target, whose counters would then explain any loss.
 */
export async function countAfterRestart(transit: Transit, move: Move, begun: readonly number[]): Promise<void> {
  const { remotes, writer } = transit.context;
  const count = await remotes
    .withConnection(transit.link.source.address, (source) =>
      remotes.withConnection(transit.link.target.address, (target) => countBoth(transit, source, target, begun)),
    )
    .catch(() => undefined);
  if (count !== undefined) refuseLossSinceReceipt(writer.topology, move.slots, count.masters, count.coming);
}

async function countBoth(
  { context, hasAsync }: Transit,
  source: RedisConnection,
  target: RedisConnection,
  begun: readonly number[],
): Promise<{ masters: Masters; coming: number }> {
  // A target that hangs must fail this before any wait.
  await target.call(['PING']);
  const onBoth = hasAsync ? await countStalledCopies(source, target, context.settings.timeoutMs) : 0;
  // The source first: a key that moves in between is then counted twice, and never missed.
  const here = await readHolding(source, begun);
  const there = await readHolding(target, []);
  return { masters: { source: here.info, target: there.info }, coming: keysIn(here) - onBoth };
}

/** Waits until each transfer has ended or stalled, and counts the keys that the stalled ones have on both servers. */
async function countStalledCopies(
  source: RedisConnection,
  target: RedisConnection,
  timeoutMs: number,
): Promise<number> {
  let copies = 0;
  for (const database of await readDatabases(source)) {
    await source.select(database);
    if (await waitOut(source, timeoutMs)) continue;
    const batch = { database, keys: (await readTransfer(source))?.keys ?? [] };
    const lacking = new Set([...(await absentFrom(target, batch)), ...(await absentFrom(source, batch))]);
    copies += batch.keys.length - lacking.size;
  }
  return copies;
}
