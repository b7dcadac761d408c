/** A product that was removed after a cutover, and created again, has no journal to say that its old keys are stale. */
import { sameAddress } from '../../model/address.js';
import type { Change } from '../../model/change.js';
import { retiredServerError } from '../../model/cutover.js';
import { hasCode } from '../../model/errors.js';
import { findGroup, slotsOwnedBy } from '../../model/topology.js';
import type { CheckContext } from './context.js';

export async function refuseRetiredServers(context: CheckContext, change: Change): Promise<void> {
  const { cluster, topology } = context;
  const servers = serversOpenedBy(context, change);
  // With that journal, no slot can be assigned.
  if (servers.length === 0 || topology.journal.cutover !== undefined) return;
  const retirement = await (await cluster.records())?.readRetirement();
  if (retirement === undefined) return;
  for (const server of servers.filter((each) => retirement.servers.some((old) => sameAddress(old, each)))) {
    const mayHoldKeys = await cluster.remotes.info(server).then(
      ({ keyspace, fields }) => keyspace.size > 0 || fields.get('loading') === '1',
      (error: unknown) => hasCode(error, 'server-unreachable') || Promise.reject(error as Error),
    );
    if (mayHoldKeys) throw retiredServerError(retirement, server);
  }
}

/** A group that has slots was let in empty, so its keys are new ones. */
function serversOpenedBy({ topology }: CheckContext, change: Change): string[] {
  if (change.kind === 'add-server') return [change.server];
  if (change.kind !== 'assign-slots' || slotsOwnedBy(topology, change.group).length > 0) return [];
  return findGroup(topology, change.group)?.servers.map(({ server }) => server) ?? [];
}
