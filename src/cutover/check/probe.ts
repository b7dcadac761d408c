/** Keys that a check writes to the target, to see what happens. They expire, should the check be killed. */
import { randomUUID } from 'node:crypto';
import { deleteOwnKeys } from '../../deletion/target-copies.js';
import { OWN_KEY_PREFIX } from '../../model/own-keys.js';
import { tagOf } from '../target/hash-slots.js';
import type { Target } from '../target/target.js';

export const PROBE_LIFETIME_MS = 60_000;

/** Gives `use` one unused name for each master, and deletes those keys afterwards. */
export async function withProbeKeys<T>(
  target: Target,
  database: number,
  use: (keys: Buffer[]) => Promise<T>,
): Promise<T> {
  const masters = new Set(target.owners.filter((owner) => owner !== undefined));
  const keys = [...masters].map((master) =>
    Buffer.from(`${OWN_KEY_PREFIX}probe:{${tagOf(target.owners.indexOf(master))}}:${randomUUID()}`),
  );
  const remove = (): Promise<void> => deleteOwnKeys({ call: (commands) => target.call(database, commands) }, keys);
  const result = await use(keys).catch(async (error: unknown) => {
    await remove().catch(() => undefined);
    throw error;
  });
  await remove();
  return result;
}
