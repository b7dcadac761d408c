/** Counts the keys that differ, and keeps a few of each kind as examples. */
import type { Verdict } from '../../transfer/values/comparer.js';
import type { Comparison, Difference } from '../../model/cutover-report.js';
import { keyFields } from '../../model/key-name.js';
import type { KeyBatch, Sides } from '../sides.js';

export type Unequal = Exclude<Verdict, 'same' | 'gone'>;

/** Keys that differed when they were last compared, and how. */
export interface Suspects extends KeyBatch {
  readonly verdicts: readonly Unequal[];
}

const EXAMPLES_OF_A_KIND = 10;

export class Differences implements Comparison {
  compared = 0;
  missing = 0;
  extra = 0;
  different = 0;
  changing = 0;
  readonly examples: Difference[] = [];

  add({ database, keys, verdicts }: Omit<Suspects, 'source'>): void {
    verdicts.forEach((verdict, index) => {
      const isOnBoth = verdict !== 'only-first' && verdict !== 'only-second';
      const kind = isOnBoth ? 'different' : verdict === 'only-first' ? 'missing' : 'extra';
      if (++this[kind] > EXAMPLES_OF_A_KIND) return;
      this.examples.push({ kind, ...(isOnBoth && { in: verdict }), database, ...keyFields(keys[index] as Buffer) });
    });
  }
}

/** Gives those of the keys that differ now. A key of a slot that no group owns can only be extra. */
export async function findSuspects(sides: Sides, batch: KeyBatch): Promise<Suspects> {
  const { source, database, keys } = batch;
  if (source === undefined) return asExtra(batch);
  const all = await sides.comparer(source, database).compare(keys);
  const differs = (verdict: Verdict | undefined): verdict is Unequal => verdict !== 'same' && verdict !== 'gone';
  return { source, database, keys: keys.filter((_, index) => differs(all[index])), verdicts: all.filter(differs) };
}

function asExtra(batch: KeyBatch): Suspects {
  return { ...batch, verdicts: batch.keys.map(() => 'only-second') };
}

export function keepSuspects(suspects: Suspects, keep: (key: Buffer, verdict: Unequal) => boolean): Suspects {
  const kept = suspects.keys.map((key, index) => keep(key, suspects.verdicts[index] as Unequal));
  const isKept = (_: unknown, index: number): boolean => kept[index] === true;
  return { ...suspects, keys: suspects.keys.filter(isKept), verdicts: suspects.verdicts.filter(isKept) };
}
