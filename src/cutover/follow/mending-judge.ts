/**
 * Judges suspects from inside a run, which knows exactly what has been written: a key that differs, and waits for no
 * recopy, is copied again and compared again. A copy whose original is gone is deleted, which is how a rerun catches up
 * with deletions. Any other key on the target is left alone.
 */
import { allEnded } from '../../model/stop.js';
import { asText } from '../../remote/redis.js';
import { findSuspects, keepSuspects } from '../compare/differences.js';
import type { Differences, Suspects, Unequal } from '../compare/differences.js';
import type { Judge } from '../compare/pass.js';
import type { KeyBatch, Sides } from '../compare/sides.js';
import type { Mirror } from './mirror.js';

const MOST_MENDS = 3;

export function mendingJudge(mirror: Mirror, sides: Sides): Judge {
  return async (first, found) => {
    let batches: readonly KeyBatch[] = first;
    for (let mends = 0; batches.length > 0; mends++) {
      const left = await mirror.whileHeld(() => allEnded(batches.map((batch) => mend(mirror, sides, batch, found))));
      const differing = left.filter(({ keys }) => keys.length > 0);
      if (mends === MOST_MENDS) return void (await allEnded(differing.map((each) => giveUpOn(sides, each, found))));
      batches = differing;
    }
  };
}

/** Gives the keys that it has marked for a recopy. */
async function mend(mirror: Mirror, sides: Sides, batch: KeyBatch, found: Differences): Promise<Suspects> {
  const { destination } = mirror;
  const suspects = await findSuspects(sides, batch);
  // The follower is held, so a key that Codis gets from here on is copied after this deletion.
  const extra = keepSuspects(suspects, (_, verdict) => verdict === 'only-second');
  const copies = new Set(await destination.ledgerOf(batch.database).claimed(extra.keys));
  await destination.deleteKeys(batch.database, [...copies]);
  found.add(keepSuspects(extra, (key) => !copies.has(key)));

  // To copy an evicted key again would only evict another.
  const isEvicted = (verdict: Unequal): boolean => verdict === 'only-first' && mirror.watch.evictedKeys > 0;
  found.add(keepSuspects(suspects, (_, verdict) => isEvicted(verdict)));
  const rest = keepSuspects(suspects, (_, verdict) => verdict !== 'only-second' && !isEvicted(verdict));
  const copy = mirror.copies.find(({ source }) => source.group === batch.source?.group);
  if (copy === undefined) return rest;
  return copy.use(async (follower) => {
    await follower.barrier();
    const wrong = keepSuspects(rest, (key) => !follower.isPending(key));
    found.changing += rest.keys.length - wrong.keys.length;
    for (const key of wrong.keys) follower.markWritten(key);
    return wrong;
  });
}

/** A feed may be silent about a stream's readers. The switch then copies and compares the stream under its lock. */
async function giveUpOn(sides: Sides, suspects: Suspects, found: Differences): Promise<void> {
  const { source, database, keys } = suspects;
  const types =
    source && (await Promise.all(keys.map((key) => sides.connection(source).callIn(database, ['TYPE', key]))));
  const streams = new Set(keys.filter((_, index) => asText(types?.[index]) === 'stream'));
  const different = keepSuspects(suspects, (key, verdict) => verdict !== 'value' || !streams.has(key));
  found.changing += keys.length - different.keys.length;
  found.add(different);
}
