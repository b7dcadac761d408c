/** The scan of a source, which gives each key its first copy. It always advances, whatever is written meanwhile. */
import { isOwnKey } from '../model/own-keys.js';
import { slotOfKey } from '../model/slots.js';
import type { Backlog } from './backlog.js';
import { Batches } from './batches.js';
import type { Copier } from './copier.js';
import type { Pipeline } from './pipeline.js';

/** A name in an unfilled batch keeps its whole page in memory, so batches go out after this many names of any slot. */
const MOST_HELD_NAMES = 100_000;

export interface FirstCopy {
  readonly backlog: Backlog;
  readonly copiers: readonly (Copier | undefined)[];
  readonly pipeline: Pipeline;
  readonly onScanned?: (database: number, slot: number, key: Buffer) => void;
  batchSize(): number;
  /** Called after each batch and page, with the number of keys that were left to the log. */
  rest(leftToLog: number): Promise<void>;
}

export async function copyPages(copy: FirstCopy, database: number, pages: AsyncIterable<Buffer[]>): Promise<void> {
  const { backlog, copiers, pipeline } = copy;
  const batches = new Batches(database, false);
  let heldNames = 0;
  for await (const page of pages) {
    batches.size = copy.batchSize();
    let leftToLog = 0;
    for (const key of page) {
      const slot = slotOfKey(key);
      if (!backlog.slots.has(slot) || isOwnKey(key)) continue;
      copy.onScanned?.(database, slot, key);
      // A notice cannot be dropped for a key that the scan has yet to send: a new key may never be scanned.
      // So it is the scan that skips the key, which is then copied once all the same.
      if (backlog.log.has(slot, key)) {
        leftToLog++;
        continue;
      }
      const piece = batches.add(copiers[slot] as Copier, key);
      if (piece === undefined) continue;
      await pipeline.add(piece);
      await copy.rest(0);
      batches.size = copy.batchSize();
    }
    if ((heldNames += page.length) >= MOST_HELD_NAMES) {
      heldNames = 0;
      for (const piece of batches.rest()) await pipeline.add(piece);
    }
    await copy.rest(leftToLog);
    if (backlog.slots.size === 0) return;
  }
  for (const piece of batches.rest()) await pipeline.add(piece);
  await pipeline.finish();
}
