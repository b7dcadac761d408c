/** What must hold before an import or an export writes a key. */
import type { Context } from '../clients/context.js';
import type { StrayChoice } from '../model/cutover.js';
import { refused } from '../model/errors.js';
import { throwIfStopped } from '../model/stop.js';
import { checkServerCommands } from '../sync/check-commands.js';
import { checkDatabases } from '../sync/check-databases.js';
import { describeFinding, refuseProblems } from '../sync/findings.js';
import { checkMemory } from '../sync/memory.js';
import type { Sides } from '../sync/sides.js';
import { Strays } from '../sync/strays.js';
import { checkValues } from '../sync/values.js';
import { CODIS_SHARDING } from '../target/hash-slots.js';
import { compareExistingKeys, conflictError } from './existing-keys.js';
import type { ExistingKeys } from './existing-keys.js';

export interface CheckOptions {
  readonly strays: StrayChoice | undefined;
  readonly follows: boolean;
  readonly replaces: boolean;
  readonly allowEviction: boolean;
}

export interface Checked {
  readonly existing: ExistingKeys;
  /** The source allows no feed. */
  readonly isUnfollowed: boolean;
}

export async function checkCopy(context: Context, sides: Sides, options: CheckOptions): Promise<Checked> {
  const { sources, target } = sides;
  const masters = await target.masters();
  const shared = sources.find(
    ({ info }) => info.runId !== '' && masters.some((node) => node.info.runId === info.runId),
  );
  if (shared !== undefined) {
    throw refused('target-is-codis', `${shared.master} is a server of this product, or a proxy before one`, {
      hint: 'give the URL of the other deployment',
    });
  }
  const strays = new Strays(sides, options.strays);
  const [existing, ...found] = await Promise.all([
    compareExistingKeys(sides, 'none', () => throwIfStopped(context.signal)),
    checkServerCommands(context, sides),
    checkValues(context, sides),
    checkDatabases(sides),
    // A cluster's node holds no key of another's slot.
    sides.sharding === CODIS_SHARDING ? strays.scan(context.signal).then(() => strays.findings) : [],
  ]);
  const copies = existing.equal + existing.differing.count;
  const findings = [...found.flat(), ...(await checkMemory(sides, copies, options.allowEviction))];
  // Without a feed, a key that is written during the copy differs in the comparison, and fails it.
  const isUnfollowed = !options.follows && findings.some(({ code }) => code === 'feed-refused');
  const weighed = findings.filter(({ code }) => !isUnfollowed || code !== 'feed-refused');
  refuseProblems(weighed);
  if (existing.differing.count > 0 && !options.replaces) throw conflictError(target.name, existing);
  for (const finding of weighed) context.report.warn(describeFinding(finding));
  return { existing, isUnfollowed };
}
