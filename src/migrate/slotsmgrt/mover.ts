/** The mover between two codis-servers, which send keys themselves while the proxies look for each key on both. */
import { canLoad, describeCannotLoad } from '../../clients/server-info.js';
import { parseAddress } from '../../model/address.js';
import { refused } from '../../model/errors.js';
import { shellWord } from '../../model/shell.js';
import { requireGroup, requireMaster } from '../../model/topology.js';
import type { CheckContext, Mover, Pair } from '../mover.js';
import { withPending } from '../slot-states.js';
import { countSlotKeys, keysIn } from './slot-keys.js';

export const slotsmgrtMover: Mover = {
  async check(context, pair) {
    const { source, target } = pair;
    if (!canLoad(target, source)) {
      throw refused('dump-incompatible', describeCannotLoad(target, source), { hint: 'use --method copy' });
    }
    await refuseStockReplicas(context, pair);
  },

  sendHint: 'the source must reach the target at that address, and both must have the same password',

  async sendKey({ remotes }, { source, target }, key, waitMs) {
    const { host, port } = parseAddress(target.address);
    await (await remotes.server(source.address)).call(['SLOTSMGRTONE', host, port, waitMs, key]);
  },

  async countKeys({ remotes, writer }, { source, slots }) {
    const master = requireMaster(writer.topology, source);
    return keysIn(await remotes.withConnection(master, (server) => countSlotKeys(server, slots)));
  },

  journal: withPending,

  bundle: (jobs) => jobs.map((job) => [job]),

  async run(context, jobs) {
    const { moveBetweenCodisServers } = await import('./move.js');
    for (const job of jobs) await moveBetweenCodisServers(context, job, false);
  },

  abort: async (context, move) => (await import('./abort.js')).abortBetweenCodisServers(context, move),
};

/** A codis-server passes the keys that it receives on as slot commands, which a stock replica skips in silence. */
async function refuseStockReplicas({ remotes, topology }: CheckContext, { move }: Pair): Promise<void> {
  const members = requireGroup(topology, move.target).servers.slice(1);
  const replicas = await Promise.all(members.map(({ server }) => remotes.inspect(server).catch(() => undefined)));
  const stock = replicas.find((replica) => replica?.flavour === 'stock' && !replica.isMaster);
  if (stock === undefined) return;
  const message = `${stock.address}, a stock replica in group ${move.target}, would miss the keys that its master receives`;
  throw refused('mixed-servers', message, {
    hint: `finish the upgrade first, or: codis-admin server remove ${shellWord(stock.address)}`,
  });
}
