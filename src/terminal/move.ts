/** The move under way, as `move status` and `status` show it. */
import type { MoveStatus } from '../model/move-status.js';
import type { MoveProgress } from '../model/progress.js';
import { counted, formatNumber } from '../model/quantities.js';
import { describeCaller, describePace } from '../model/run.js';
import { joinLines, wrap } from './layout.js';
import { printable } from './printable.js';
import { describeLag, describeProgress } from './progress.js';
import { withFlags, wordsOf } from './prose.js';
import type { Screen } from './screen.js';

const LABEL_WIDTH = 11;

/** Its state and how far it is, without colour. */
export function moveLine(status: MoveStatus): string {
  const { state, phase, percent, slotsDone, slotsTotal, keysDone } = status;
  if (state === 'none') return 'no move is under way';
  if (phase === null) return `${state}: ${counted(slotsTotal ?? 0, 'slot')} unfinished`;
  if (state === 'running') return `${state}: ${describeProgress(status as MoveProgress)}`;
  return `${state}: ${percent}%, ${slotsDone}/${slotsTotal} slots, ${counted(keysDone ?? 0, 'key')}`;
}

export function moveView({ style, width, commandFlags }: Screen, status: MoveStatus): string {
  const { state, kind, user, host, pid, command, reason, startedAt, heldBy, detail } = status;
  if (state === 'none') return 'No move is under way.';
  const wrapped = (text: string): string =>
    wrap(wordsOf(text), width - LABEL_WIDTH).join(`\n${' '.repeat(LABEL_WIDTH)}`);
  const row = (label: string, text: string | null | false): string | undefined =>
    text ? `${style.dim(label.padEnd(LABEL_WIDTH))}${wrapped(printable(text))}` : undefined;
  const { slowedToRate, target, pendingKeys, lagMs } = detail;
  const isSlowed = state === 'running' && typeof slowedToRate === 'number';
  const paint = state === 'running' ? style.green : style.yellow;
  return joinLines(
    `${style.bold((kind === 'cutover' ? 'Cutover' : 'Move').padEnd(LABEL_WIDTH))}${paint(wrapped(moveLine(status)))}`,
    row('Target', typeof target === 'string' && target),
    row('Copy', state === 'running' && typeof pendingKeys === 'number' && describeLag(pendingKeys, Number(lagMs))),
    row('Pace', kind !== null && (describePace(status.pace) || 'no limit')),
    row('Slowed to', isSlowed && `${formatNumber(slowedToRate)} keys/s, since the servers answer slowly`),
    row('Command', command),
    row('Run by', kind !== null && `${user}@${host} (pid ${pid}), since ${startedAt?.replace(/\.\d+Z$/, 'Z')}`),
    row('Reason', reason),
    row(state === 'paused' ? 'Paused by' : 'Stopped by', heldBy && describeCaller(heldBy)),
    row('To go on', state !== 'running' && withFlags('codis-admin move resume', commandFlags)),
  );
}
