/** The two ends of a copy back: the cutover's target is its source, and Codis's old masters take the keys. */
import { withoutCutover } from '../../model/cutover.js';
import { messageOf } from '../../model/errors.js';
import type { KeyFilter } from '../../model/glob.js';
import { isOwnKey, STAGED_PREFIX } from '../../model/keys.js';
import { ALL_SLOTS } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import type { Cutover } from '../../model/topology.js';
import type { Cluster } from '../../product/cluster.js';
import { readSources } from '../../product/sources.js';
import type { SourceGroup } from '../../product/sources.js';
import { removeLedger } from '../../sync/remove-ledger.js';
import type { Endpoints } from '../../sync/sides.js';
import type { SourceDeployment } from '../../sync/source-deployment.js';
import { TargetClient } from '../../target/client.js';
import { Databases } from '../../target/databases.js';
import { productAccess } from '../../target/node.js';
import type { TargetAccess } from '../../target/node.js';
import { removeStagedKeys } from '../../target/staged-keys.js';
import { ServerKeyspace } from '../../transfer/redis/server-keyspace.js';
import { loadProduct } from '../records.js';

/** No client reaches these servers until the switch back, so every key on them is the undo's to replace. */
export function oldServersAccess(cluster: Cluster): TargetAccess {
  return {
    ...productAccess(cluster, `undo:${cluster.requireProduct()}`),
    readGroups: async () => readSources(cluster.remotes, withoutCutover(await loadProduct(cluster))),
    ownsEveryKey: true,
  };
}

/** Cuts off any undo that still writes to Codis, and removes its marks and unfinished keys there. */
export async function closeCopyBack(cluster: Cluster): Promise<void> {
  const access = oldServersAccess(cluster);
  await removeLedger(cluster, access);
  try {
    const codis = await TargetClient.open(access);
    await removeStagedKeys(codis).finally(() => codis.close());
  } catch (error) {
    cluster.report.warn(`Codis may still have keys ${STAGED_PREFIX}*, which can be deleted (${messageOf(error)})`);
  }
}

export interface CopyBackScope {
  readonly cutover: Cutover;
  readonly target: SourceDeployment;
  /** As the cutover mapped them, from Codis to the target. */
  readonly databases: Databases;
  readonly filter: KeyFilter;
  /** The operator has named the one database that comes back. */
  readonly leavesOtherDatabases: boolean;
}

/** Every key of the target comes back, so any client that writes there is one of this product's. */
export function takesWholeTarget({ filter, leavesOtherDatabases }: CopyBackScope): boolean {
  return filter.matchesAll && !leavesOtherDatabases;
}

export async function endpointsOf(
  cluster: Cluster,
  { cutover, target, databases, filter }: CopyBackScope,
  sources: readonly SourceGroup[],
  codis: TargetClient,
): Promise<Endpoints> {
  if (cutover.copied_strays) await routeStrays(cluster, codis);
  const reversed = new Databases(databases.renumberedTo, databases.only);
  return { sources, target: codis, databases: reversed, sharding: target.sharding, filter };
}

/** A script finds such a key on its first key's group, so its new value must go back there. */
async function routeStrays({ remotes }: Cluster, codis: TargetClient): Promise<void> {
  const route = (master: string): Promise<void> =>
    remotes.withConnection(master, async (connection) => {
      const others = ALL_SLOTS.filter((slot) => codis.owners[slot] !== master);
      for await (const { database, keys } of new ServerKeyspace(connection).scan(others)) {
        for (const key of keys) if (!isOwnKey(key)) codis.addStray(database, key, master);
      }
    });
  await allEnded((await codis.masters()).map(({ address }) => route(address)));
}
