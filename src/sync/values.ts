/** Whether the target can hold every value that a copy would send it. */
import type { Context } from '../clients/context.js';
import type { CutoverFinding } from '../model/cutover.js';
import { findUnsupportedKeys, unsupportedKeysRefusal } from '../transfer/redis/unsupported-keys.js';
import { asProblem } from './findings.js';
import type { Sides } from './sides.js';

/** It scans the sources only where the versions and limits of the two sides allow such a key. */
export async function checkValues({ signal }: Pick<Context, 'signal'>, sides: Sides): Promise<CutoverFinding[]> {
  const { sources, target, databases } = sides;
  const found = await findUnsupportedKeys(
    sources.map((source) => sides.connection(source)),
    (await target.masters()).map(({ traits }) => traits),
    {
      filter: (key) => sides.takes(key),
      onTarget: (database) => (database === (databases.only ?? database) ? databases.onTarget(database) : undefined),
      targetOf: (key) => target.traitsFor(key),
      signal,
    },
  );
  const refusal = unsupportedKeysRefusal(found, target.describe());
  return refusal === undefined ? [] : [{ ...asProblem(refusal), count: found.count }];
}
