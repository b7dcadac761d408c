import { parseAddress } from '../../model/address.js';
import { requireMaster } from '../../model/topology.js';
import type { Mover } from '../mover.js';
import { withPending } from '../slot-states.js';
import { refuseStockReplicas } from './checks.js';
import { keysIn, readHolding } from './holding.js';

/** Between two codis-servers, which hand keys over themselves while the proxies look for each key on both. */
export const slotsmgrtMover: Mover = {
  check: refuseStockReplicas,

  sendHint: 'the source must reach the target at that address, and both must have the same password',

  async sendKey({ remotes }, { source, target }, key, waitMs) {
    const { host, port } = parseAddress(target.address);
    await (await remotes.server(source.address)).call(['SLOTSMGRTONE', host, port, waitMs, key]);
  },

  async countKeys({ remotes, writer }, { source, slots }) {
    const master = requireMaster(writer.topology, source);
    return keysIn(await remotes.withConnection(master, (server) => readHolding(server, slots)));
  },

  journal: withPending,

  bundle: (jobs) => jobs.map((job) => [job]),

  async run(context, jobs) {
    const { moveBetweenCodisServers } = await import('./move.js');
    for (const job of jobs) await moveBetweenCodisServers(context, job, false);
  },

  abort: async (context, move) => (await import('./abort.js')).abortBetweenCodisServers(context, move),
};
