/** A move as it happens. */
import type { MoveStatus } from '../src/model/move-status.js';
import type { PageCluster } from '../src/model/page.js';
import type { RunState } from '../src/model/run.js';
import type { PairStatus } from '../src/model/status.js';
import { byId, element, update } from './dom.js';
import type { Child } from './dom.js';
import { counted, duration, whole } from './format.js';
import { byline, commandToCopy, groupChip, quiet, state } from './parts.js';
import type { Tone } from './parts.js';

const MOST_PAIRS = 8;

const STATES: Readonly<Record<RunState, { tone: Tone; words: string }>> = {
  running: { tone: 'busy', words: 'under way' },
  paused: { tone: 'warn', words: 'paused' },
  stopped: { tone: 'warn', words: 'stopped on purpose' },
  interrupted: { tone: 'bad', words: 'interrupted' },
};

const PHASES: Readonly<Record<NonNullable<MoveStatus['phase']>, string>> = {
  copy: 'Copying',
  move: 'Moving',
  clean: 'Cleaning up',
  follow: 'Following writes',
  verify: 'Verifying',
  done: 'Done',
};

export function showMove({ status: { move, moves } }: PageCluster): void {
  const section = byId('move');
  section.hidden = move.state === 'none';
  if (move.state === 'none') return;
  const { tone, words } = STATES[move.state];
  const { kind } = move;
  const others = moves.length - MOST_PAIRS;
  const next = nextCommand(move);
  update(
    section,
    element(
      'div',
      { class: 'heading' },
      element('h2', {}, state(tone, `${kind === 'cutover' ? 'Cutover' : 'Move'} ${words}`)),
      element('p', { class: 'pairs' }, moves.slice(0, MOST_PAIRS).map(pair), others > 0 && quiet(`${others} more`)),
      next !== undefined && commandToCopy(`codis-admin ${next}`),
    ),
    kind !== null && progressView(move),
    kind !== null && byline(move),
  );
}

/** None for a move that a dashboard makes on its own, and for a cutover that has ended. */
function nextCommand({ state, kind }: MoveStatus): string | undefined {
  if (state === 'running') return kind === null ? undefined : 'move pause';
  return kind === 'cutover' && state !== 'paused' ? undefined : 'move resume';
}

function pair({ source, target, slotCount }: PairStatus): HTMLElement {
  return element('span', {}, groupChip(source), ' → ', groupChip(target), quiet(` ${counted(slotCount, 'slot')} left`));
}

function progressView(move: MoveStatus): Child {
  const { phase, slotsDone, slotsTotal, keysDone, keysTotal, keysPerSecond, remainingMs, pace, behind } = move;
  const isRunning = move.state === 'running';
  const share = keysTotal ? (keysDone ?? 0) / keysTotal : (slotsDone ?? 0) / (slotsTotal || 1);
  const figure = (name: string, ...value: Child[]): HTMLElement =>
    element('div', {}, element('dt', {}, name), element('dd', {}, value));
  return [
    element('progress', { value: share.toFixed(3), 'aria-label': 'Share of the move that is done' }),
    element(
      'dl',
      { class: 'figures' },
      figure('Done', `${Math.floor(share * 100)}%`),
      isRunning && behind && figure('Behind', counted(behind.keys, 'key')),
      isRunning &&
        !behind &&
        figure('Time left', remainingMs === null ? quiet('not known yet') : duration(remainingMs)),
      figure('Slots', whole(slotsDone), quiet(` of ${whole(slotsTotal)}`)),
      figure('Keys', whole(keysDone), quiet(` of ${whole(keysTotal)}`)),
      isRunning && figure('Keys a second', whole(keysPerSecond), !!pace.rate && quiet(` limit ${whole(pace.rate)}`)),
      phase !== null && figure('Phase', PHASES[phase]),
    ),
  ];
}
