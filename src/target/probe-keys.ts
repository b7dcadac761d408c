/** Keys with which a check tries the target out. */
import { randomUUID } from 'node:crypto';
import { deleteOwnKeys } from '../deletion/target-copies.js';
import { OWN_KEY_PREFIX } from '../model/keys.js';
import type { TargetClient } from './client.js';
import { Ledger } from './ledger.js';

/** Probe keys expire, in case the check is killed. */
export const PROBE_LIFETIME_MS = 60_000;

/** Gives `use` one unused name for each master, and deletes those keys afterwards. */
export async function withProbeKeys<T>(
  target: TargetClient,
  database: number,
  use: (keys: Buffer[]) => Promise<T>,
): Promise<T> {
  const masters = new Set(target.owners.filter((owner) => owner !== undefined));
  const keys = [...masters].map((master) =>
    Buffer.from(
      `${OWN_KEY_PREFIX}probe:${randomUUID()}:{${target.sharding.tagOf(target.owners.indexOf(master))}}:${target.access.product}`,
    ),
  );
  const remove = (): Promise<void> => deleteOwnKeys(new Ledger(target, database), keys);
  const result = await use(keys).catch(async (error: unknown) => {
    await remove().catch(() => undefined);
    throw error;
  });
  await remove();
  return result;
}
