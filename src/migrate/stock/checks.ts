import { describeSlots } from '../../model/change.js';
import { refused } from '../../model/errors.js';
import { isSplit } from '../../model/routes.js';
import { slotOf } from '../../model/topology.js';
import type { Pair, PairCheck } from '../mover.js';

/** The first version with client tracking. */
export const OLDEST_STOCK_MAJOR = 6;

export function refuseUnfitStock({ topology, viaDashboard }: PairCheck, { move, source, target }: Pair): void {
  if (viaDashboard) {
    throw refused('stock-needs-no-dashboard', `a dashboard cannot move slots of ${source.address}, a stock server`, {
      hint: 'stop the dashboard, then run the command again with the coordinator',
    });
  }
  const old = [source, target].find(({ version }) => Number.parseInt(version) < OLDEST_STOCK_MAJOR);
  if (old !== undefined) {
    throw refused(
      'unsupported-server',
      `${old.address} runs Redis ${old.version}; moves need ${OLDEST_STOCK_MAJOR} or newer`,
    );
  }
  const split = move.slots.filter((slot) => isSplit(slotOf(topology, slot)));
  if (split.length === 0) return;
  const message = `a dashboard began to move ${describeSlots(split)} with slot commands, which ${source.address} lacks`;
  throw refused('unsupported-server', message, {
    hint: 'codis-admin check --deep shows where the keys are; give the slots to that group with slot-init --force',
  });
}
