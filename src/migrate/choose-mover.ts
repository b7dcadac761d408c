/** The one place that decides which mover a move gets. */
import type { Server } from '../clients/remotes.js';
import { refused } from '../model/errors.js';
import { slotOf } from '../model/topology.js';
import type { Move, Topology } from '../model/topology.js';
import { copyMover } from './copy/mover.js';
import type { CheckContext, Mover, Pair } from './mover.js';
import { isUnstarted } from './slot-states.js';
import { slotsmgrtMover } from './slotsmgrt/mover.js';

/** The slots of a move that one mover takes. */
export interface MoverSlots {
  readonly mover: Mover;
  readonly move: Move;
}

/** A slot that has started is finished the way it began. The others are copied, unless `--method` says otherwise. */
export async function chooseMovers(context: CheckContext, { move, source, target }: Pair): Promise<MoverSlots[]> {
  const { topology, pacing, viaDashboard } = context;
  const pika = [source, target].find(({ flavour }) => flavour === 'pika');
  if (pika !== undefined) throw pikaUnsupported(pika);
  if (source.flavour === 'stock' || target.flavour === 'stock') return [{ mover: copyMover, move }];

  const fresh = (await wantsSlotsmgrt(context, source)) ? slotsmgrtMover : copyMover;
  // A check of a move that has no slots left still looks at the two servers.
  if (move.slots.length === 0) return [{ mover: fresh, move }];
  return partsOf(move, (id) => {
    const slot = slotOf(topology, id);
    if (isCopied(topology, id)) return copyMover;
    // A slot in a live dashboard's queue is the dashboard's to move.
    const isFresh = slot.action.state === undefined || (isUnstarted(slot) && !viaDashboard);
    return isFresh ? fresh : slotsmgrtMover;
  });

  async function wantsSlotsmgrt({ report }: CheckContext, { address }: Server): Promise<boolean> {
    const { method = 'auto' } = pacing;
    if (method !== 'auto') return method !== 'copy';
    // The engine is loaded on use, since every edit loads this file.
    const obstacle = await (await import('../transfer/feeds/server-feed.js')).whyUnfollowable(context, address);
    if (obstacle !== undefined) report.note(`group ${move.source} sends its keys with SLOTSMGRT, since ${obstacle}`);
    return obstacle !== undefined;
  }
}

/** For a move that has started. It asks no server, since an abort must work while one is down. */
export function moversInJournal(topology: Topology, move: Move): MoverSlots[] {
  return partsOf(move, (slot) => (isCopied(topology, slot) ? copyMover : slotsmgrtMover));
}

function isCopied({ journal }: Topology, slot: number): boolean {
  return journal.copies.some(({ slots }) => slots.includes(slot));
}

/** Split slots come first, since their keys are on two servers. */
function partsOf(move: Move, moverOf: (slot: number) => Mover): MoverSlots[] {
  return [slotsmgrtMover, copyMover]
    .map((mover) => ({ mover, move: { ...move, slots: move.slots.filter((slot) => moverOf(slot) === mover) } }))
    .filter((part) => part.move.slots.length > 0);
}

export function pikaUnsupported(server: Server): Error {
  const message = `${server.address} is a Pika server, which can report a slot with keys as empty`;
  return refused('unsupported-server', message, { hint: "move its slots with Pika's own dashboard" });
}
