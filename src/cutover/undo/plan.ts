/** What an undo would reopen. */
import type { Remotes } from '../../clients/remotes.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { isReopened, withoutCutover } from '../../model/cutover.js';
import type { UndoPlan } from '../../model/cutover.js';
import { CodisError, refused } from '../../model/errors.js';
import { sum } from '../../model/quantities.js';
import { allEnded } from '../../model/stop.js';
import { requireMaster, slotsOwnedBy } from '../../model/topology.js';
import type { Cutover, Topology } from '../../model/topology.js';
import type { Cluster } from '../../product/cluster.js';
import { readSources } from '../../product/sources.js';
import { readResponsiveTables } from '../../routing/proxy-tables.js';

/** Refuses unless Codis's masters and proxies answer. */
export async function planUndo(
  { remotes }: Cluster,
  topology: Topology,
  writes: UndoPlan['writes'],
): Promise<UndoPlan> {
  const cutover = topology.journal.cutover as Cutover;
  try {
    const groups = await readGroups(remotes, topology);
    await allEnded(topology.proxies.map((proxy) => remotes.proxy(proxy).stats()));
    return { target: cutover.target, switchedAt: cutover.switched_at, groups, writes };
  } catch (error) {
    if (!(error instanceof CodisError)) throw error;
    throw refused(error.code, `Codis cannot be reopened: ${error.message}`, {
      hint: error.hint ?? 'codis-admin check',
    });
  }
}

/** A product that is open already may have a master down, since no promotion is allowed before the undo. */
async function readGroups(remotes: Remotes, topology: Topology): Promise<UndoPlan['groups']> {
  const former = withoutCutover(topology);
  const keysOf = (info: ServerInfo): number => sum(info.keyspace.values());
  if (!isReopened(topology, await readResponsiveTables(remotes, topology))) {
    return (await readSources(remotes, former)).map(({ group, master, info }) => ({
      group,
      master,
      keys: keysOf(info),
    }));
  }
  const owners = former.groups.filter(({ id }) => slotsOwnedBy(former, id).length > 0);
  return Promise.all(
    owners.map(async ({ id }) => {
      const master = requireMaster(former, id);
      return { group: id, master, keys: await remotes.info(master).then(keysOf, () => null) };
    }),
  );
}
