import { describeChange } from '../model/change.js';
import type { Change } from '../model/change.js';
import type { MoveTotals } from '../model/progress.js';
import { counted, formatDuration } from '../model/quantities.js';
import { printable } from './printable.js';
import type { Screen } from './screen.js';

/** One line for each change, after a label such as `would` or `done:`. */
export function changeLines(label: string, changes: readonly Change[]): string {
  return changes
    .flatMap(describeChange)
    .map((line) => `${label} ${printable(line)}`)
    .join('\n');
}

export function totalsLine({ style }: Screen, { slots, keys, elapsedMs, evicted }: MoveTotals): string {
  const rate = counted(Math.round((keys * 1000) / Math.max(1, elapsedMs)), 'key');
  const moved = `${counted(slots, 'slot')} and ${counted(keys, 'key')}`;
  const evictions = evicted === undefined ? '' : ` Meanwhile ${counted(evicted, 'key was', 'keys were')} evicted.`;
  return style.bold(`Moved and verified ${moved} in ${formatDuration(elapsedMs)} (${rate}/s).${evictions}`);
}
