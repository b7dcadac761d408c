import { canLoad } from '../../clients/compatibility.js';
import { describeSlots } from '../../model/change.js';
import { refused } from '../../model/errors.js';
import { isSplit } from '../../model/routes.js';
import { slotOf } from '../../model/topology.js';
import { whyUnfollowable } from '../../transfer/feeds/server-feed.js';
import type { Pair, PairCheck } from '../mover.js';

/** The first version with client tracking. */
export const OLDEST_STOCK_MAJOR = 6;

export async function checkCopyPair(context: PairCheck, pair: Pair): Promise<void> {
  const { move, source, target } = pair;
  refuseUnfit(context, pair);
  const obstacle = await whyUnfollowable(context, source.address);
  if (obstacle !== undefined) {
    const other = target.flavour === 'codis' ? '; or use --method sync' : '';
    throw refused('feed-refused', `the keys cannot be copied while clients write: ${obstacle}`, {
      hint: `allow those commands on it${other}`,
    });
  }
  await (await import('./large-keys.js')).refuseLargeKeys(context, pair);
  if (target.flavour === 'stock' && (source.flavour === 'codis' || !canLoad(source, target))) {
    const cause = `${source.address} cannot load the data of ${target.address}`;
    context.report.warn(`there is no way back for a slot that has moved to group ${move.target}: ${cause}`);
  }
}

function refuseUnfit({ topology, viaDashboard }: PairCheck, { move, source, target }: Pair): void {
  if (target.flavour === 'codis') return;
  const isQueued = (slot: number): boolean => slotOf(topology, slot).action.state === 'pending';
  if (viaDashboard && move.slots.some(isQueued)) {
    throw refused('stock-needs-no-dashboard', `a dashboard cannot move slots to ${target.address}, a stock server`, {
      hint: 'take them out of its queue, then run the command again: codis-admin slot-migrate --abort',
    });
  }
  const old = [source, target].find(
    ({ flavour, version }) => flavour === 'stock' && Number.parseInt(version) < OLDEST_STOCK_MAJOR,
  );
  if (old !== undefined) {
    throw refused(
      'unsupported-server',
      `${old.address} runs Redis ${old.version}; moves need ${OLDEST_STOCK_MAJOR} or newer`,
    );
  }
  const split = move.slots.filter((slot) => isSplit(slotOf(topology, slot)));
  if (split.length === 0) return;
  const message = `a dashboard began to move ${describeSlots(split)} with slot commands, which ${target.address} lacks`;
  throw refused('unsupported-server', message, {
    hint: 'codis-admin check --deep shows where the keys are; give the slots to that group with slot-init --force',
  });
}
