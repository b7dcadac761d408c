import { refuseStrandedKeys } from '../../migrate/assign.js';
import { refuseFailovers } from '../../live/failovers.js';
import { checkMaster } from '../../migrate/preflight/masters.js';
import { checkMove } from '../../migrate/preflight/move.js';
import { checkProxies } from '../../migrate/preflight/proxies.js';
import { describeSlots } from '../../model/change.js';
import { refused } from '../../model/errors.js';
import { unfinishedSlots } from '../../model/moves.js';
import { slotOf, UNASSIGNED } from '../../model/topology.js';
import type { Checks } from './context.js';

export const slotChecks: Checks<'assign-slots' | 'move-slots' | 'abort-moves'> = {
  async 'move-slots'({ cluster, topology, actual, via, pacing }, { moves }) {
    const advertised = (await cluster.store?.readJodis(topology.product)) ?? [];
    await checkMove(cluster, { moves, topology, actual, advertised, pacing, viaDashboard: via === 'dashboard' });
  },

  // The servers are not asked: an abort must be able to unlock and cancel while one of them is down.
  async 'abort-moves'({ cluster, topology }, { moves }) {
    await refuseFailovers(
      cluster.remotes,
      topology,
      moves.flatMap(({ source, target }) => [source, target]),
    );
    await checkProxies(cluster, topology);
  },

  async 'assign-slots'({ cluster, topology }, change) {
    if (change.group !== UNASSIGNED) {
      await refuseFailovers(cluster.remotes, topology, [change.group]);
      await checkMaster(cluster, topology, change.group);
    }
    await checkProxies(cluster, topology);
    if (change.force) {
      for (const { id } of topology.groups.filter((group) => group.id !== change.group)) {
        const lost = change.slots.filter((slot) => slotOf(topology, slot).group_id === id);
        if (lost.length > 0) cluster.report.warn(`giving up any keys that group ${id} has in ${describeSlots(lost)}`);
      }
      return;
    }
    const moving = unfinishedSlots(topology)
      .map(({ slot }) => slot)
      .filter((slot) => change.slots.includes(slot));
    if (moving.length > 0) {
      throw refused('move-unfinished', `the move of ${describeSlots(moving)} is unfinished`, {
        hint: 'codis-admin slot-migrate --resume, or --abort',
      });
    }
    const owners = change.slots.map((slot) => slotOf(topology, slot).group_id);
    await refuseFailovers(cluster.remotes, topology, owners);
    await refuseStrandedKeys(cluster, topology, change);
  },
};
