import { counted, formatBytes, sum } from '../model/quantities.js';
import type { SlotUsage } from '../model/reports.js';
import { formatSlots } from '../model/slots.js';
import { bytesCell, figureCell, idCell, shareCell, table } from './screen.js';
import type { Cell, Screen } from './screen.js';

export interface SlotsView {
  readonly shown: readonly SlotUsage[];
  /** Every slot that was measured. Shares are relative to these. */
  readonly all: readonly SlotUsage[];
  readonly asRanges: boolean;
  readonly by: 'keys' | 'bytes';
}

export function slotsView(screen: Screen, { shown, all, asRanges, by }: SlotsView): string {
  if (shown.length === 0) return 'No slots.';
  const known = all.filter((slot) => slot.keys !== null);
  const whole = total(known, by) ?? 0;
  const figures = known.length === 0 ? [] : ['KEYS', ...(by === 'bytes' ? ['MEMORY'] : []), 'SHARE'];
  const rows = (asRanges ? runs(shown) : shown.map((slot): SlotRun => [slot])).map((run): Cell[] => [
    asRanges ? formatSlots(run.map(({ slot }) => slot)) : run[0].slot,
    idCell(run[0].group),
    stateCell(screen, run[0]),
    ...(figures.length === 0
      ? []
      : [
          figureCell(total(run, 'keys')),
          ...(by === 'bytes' ? [bytesCell(total(run, 'bytes'))] : []),
          shareCell(total(run, by), whole),
        ]),
  ]);
  const lines = table(screen, [asRanges ? 'SLOTS' : 'SLOT', 'GROUP', 'STATE', ...figures], rows);
  if (known.length === 0) return lines;
  const memory = by === 'bytes' ? `, about ${formatBytes(whole)},` : '';
  const uncounted = known.length < all.length ? `; ${counted(all.length - known.length, 'slot')} not counted` : '';
  return `${lines}\n\n${counted(total(known, 'keys') ?? 0, 'key')}${memory} in ${counted(known.length, 'slot')}${uncounted}.`;
}

type SlotRun = [SlotUsage, ...SlotUsage[]];

/** Consecutive slots that differ only in their figures. */
function runs(slots: readonly SlotUsage[]): SlotRun[] {
  const found: SlotRun[] = [];
  for (const slot of slots) {
    const run = found.at(-1);
    const alike = (['group', 'state', 'target'] as const).every((field) => run?.[0][field] === slot[field]);
    if (alike && run?.at(-1)?.slot === slot.slot - 1) run.push(slot);
    else found.push([slot]);
  }
  return found;
}

function total(slots: readonly SlotUsage[], figure: 'keys' | 'bytes'): number | null {
  const parts = slots.map((slot) => slot[figure]);
  return parts.every((part) => part !== null) ? sum(parts) : null;
}

function stateCell({ style }: Screen, { state, target }: SlotUsage): Cell {
  if (target !== null) return { text: `${state} to group ${target}`, paint: style.yellow };
  return { text: state, paint: state === 'online' ? style.green : style.red };
}
