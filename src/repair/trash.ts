/** Frees the big keys that a killed `key delete` had renamed. The operator deleted them, and no client can see them. */
import { emptyTrash } from '../deletion/unwanted.js';
import { trashOf } from '../health/findings/precautions.js';
import type { Observation } from '../model/observation.js';
import { throwIfStopped } from '../model/stop.js';
import type { Cluster } from '../product/cluster.js';

export async function freeTrash({ remotes, signal }: Cluster, seen: Observation): Promise<void> {
  const afterPart = (): Promise<void> => Promise.resolve(throwIfStopped(signal));
  for (const address of seen.keyCounts.keys()) {
    const trash = trashOf(seen, address);
    if (trash.length === 0) continue;
    await remotes.withConnection(address, async (server) => {
      for (const { database, key } of trash) await emptyTrash({ server, database, afterPart }, [key]);
    });
  }
}
