/**
 * The keys that the target has before an import or an export. Its clients may use any of them, even a copy that an
 * unfinished run left, so none that differs from the source is changed unless the operator says so.
 */
import { CodisError, refused } from '../model/errors.js';
import { counted, formatNumber } from '../model/quantities.js';
import { PageComparer } from '../sync/compare.js';
import { KeyCount } from '../sync/findings.js';
import type { Sides } from '../sync/sides.js';
import { Ledger } from '../target/ledger.js';
import { systemClock } from '../transfer/clock.js';
import type { Page } from '../transfer/interfaces.js';
import { inPages, StepQueue } from '../transfer/step-queue.js';
import type { StepResult } from '../transfer/step-queue.js';

export interface ExistingKeys {
  readonly equal: number;
  readonly differing: KeyCount;
  /** How many of those an unfinished run put there. */
  readonly copies: number;
}

/** Which keys to claim in the ledger, so that the run may overwrite and delete them. */
export type Claims = 'none' | 'equal' | 'all';

const PAGES_AT_ONCE = 3;

export async function compareExistingKeys(
  sides: Sides,
  claims: Claims,
  throttle: (keys: number, since: number) => Promise<void> | void,
): Promise<ExistingKeys> {
  const found = { equal: 0, differing: new KeyCount(), copies: 0 };
  const pages = new PageComparer(sides);
  const look = async ({ database, keys }: Page): Promise<StepResult> => {
    const ledger = new Ledger(sides.target, sides.databases.onTarget(database));
    for (const { source, keys: owned } of sides.byOwner(database, keys)) {
      if (source === undefined) continue;
      // The keys that the source lacks are the target's own, and most, so their values are not read.
      const absent = new Set(await sides.absent({ source, database, keys: owned }));
      const onBoth = owned.filter((key) => !absent.has(key));
      const unequal = new Set((await pages.compare(source, { database, keys: onBoth })).map(({ key }) => key));
      const copies = await ledger.claimed([...absent, ...unequal]);
      found.equal += onBoth.length - unequal.size;
      found.copies += copies.length;
      found.differing.add([...unequal, ...copies.filter((key) => absent.has(key))]);
      if (claims !== 'none') await ledger.claim(claims === 'all' ? onBoth : onBoth.filter((key) => !unequal.has(key)));
    }
    return { done: keys.length };
  };
  await StepQueue.run({ clock: systemClock, concurrency: () => PAGES_AT_ONCE, afterEach: throttle }, async (queue) => {
    for await (const { database, keys: scanned } of sides.scanTarget()) {
      for (const keys of inPages(scanned)) await queue.add({ keys, run: () => look({ database, keys }) });
    }
  });
  return found;
}

export function conflictError(target: string, { differing, copies }: ExistingKeys): CodisError {
  const message = `${target} has ${counted(differing.count, 'key')} that the source has with another value or TTL, or not at all`;
  const left =
    copies === 0
      ? ''
      : `; an unfinished run put ${formatNumber(copies)} there, and either side may have changed them since`;
  return refused('key-conflict', `${message} (such as ${differing.examples.join(', ')})${left}`, {
    hint: 'if the source is right, add --replace; or narrow --match',
  });
}
