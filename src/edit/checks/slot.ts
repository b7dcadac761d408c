import { isDeepStrictEqual } from 'node:util';
import { checkAbort } from '../../migrate/abort.js';
import { refuseStrandedKeys, warnOfHiddenKeys } from '../../migrate/assign.js';
import { checkMaster } from '../../migrate/check-master.js';
import { checkMove } from '../../migrate/check-move.js';
import { checkProxies } from '../../migrate/check-proxies.js';
import { describeSlots } from '../../model/change.js';
import { refused } from '../../model/errors.js';
import { unfinishedSlots } from '../../model/moves.js';
import { slotOf, UNASSIGNED } from '../../model/topology.js';
import { refuseFailovers } from '../../routing/failovers.js';
import type { Checks } from './context.js';
import { checkBringingOnline } from './proxy.js';

export const slotChecks: Checks<'assign-slots' | 'move-slots' | 'abort-moves'> = {
  async 'move-slots'(context, { moves }) {
    const { cluster, topology, actual, via, pacing } = context;
    const advertised = (await cluster.store?.readJodis(topology.product)) ?? [];
    const isOutdated = async (): Promise<boolean> =>
      !isDeepStrictEqual(unfinishedSlots(await cluster.read()), unfinishedSlots(actual));
    const viaDashboard = via === 'dashboard';
    await checkMove(cluster, { moves, topology, actual, advertised, pacing, viaDashboard, isOutdated });
    // A move brings restarted proxies online.
    for (const proxy of topology.proxies) await checkBringingOnline(context, proxy);
  },

  'abort-moves'({ cluster: { settings, remotes, report, signal }, topology, via, pacing }, { moves, force }) {
    const viaDashboard = via === 'dashboard';
    return checkAbort({ settings, remotes, report, signal, topology, pacing, viaDashboard }, moves, force);
  },

  async 'assign-slots'({ cluster, topology }, change) {
    if (change.group !== UNASSIGNED) {
      await refuseFailovers(cluster.remotes, topology, [change.group]);
      await checkMaster(cluster, topology, change.group);
    }
    await checkProxies(cluster, topology);
    if (change.force) return warnOfHiddenKeys(cluster, topology, change);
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
