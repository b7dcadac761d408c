import { refused } from '../../model/errors.js';
import { shellWord } from '../../model/shell.js';
import { requireGroup } from '../../model/topology.js';
import type { Pair, PairCheck } from '../mover.js';

/** A codis-server passes the keys that it receives on as slot commands, which a stock replica skips in silence. */
export async function refuseStockReplicas({ remotes, topology }: PairCheck, { move }: Pair): Promise<void> {
  const members = requireGroup(topology, move.target).servers.slice(1);
  const replicas = await Promise.all(members.map(({ server }) => remotes.inspect(server).catch(() => undefined)));
  const stock = replicas.find((replica) => replica?.flavour === 'stock' && !replica.isMaster);
  if (stock === undefined) return;
  const message = `${stock.address}, a stock replica in group ${move.target}, would miss the keys that its master receives`;
  throw refused('mixed-servers', message, {
    hint: `finish the upgrade first, or: codis-admin server remove ${shellWord(stock.address)}`,
  });
}
