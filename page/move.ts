/** A move as it happens. */
import type { MoveStatus } from '../src/model/move-status.js';
import type { PageCluster } from '../src/model/page.js';
import type { RunState } from '../src/model/run.js';
import type { PairStatus } from '../src/model/status.js';
import { byId, element, update } from './dom.js';
import type { Child } from './dom.js';
import { counted, duration, sentence, whole } from './format.js';
import { byline, commandToCopy, groupChip, quiet, state } from './parts.js';
import type { Tone } from './parts.js';

const MOST_PAIRS = 8;

const STATES: Readonly<Record<RunState, { tone: Tone; words: string }>> = {
  running: { tone: 'busy', words: 'under way' },
  paused: { tone: 'warn', words: 'paused' },
  stopped: { tone: 'warn', words: 'stopped on purpose' },
  interrupted: { tone: 'bad', words: 'interrupted' },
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
  const { phase, activity, percent, slotsDone, slotsTotal, keysDone, keysTotal, keysPerSecond, remainingMs } = move;
  const { keysCompared, keysPurged, pace, behind } = move;
  const isRunning = move.state === 'running';
  const figure = (name: string, ...value: Child[]): HTMLElement =>
    element('div', {}, element('dt', {}, name), element('dd', {}, value));
  const keys = (name: string, count: number | null): Child =>
    count !== null && figure(name, whole(count), quiet(` of ${whole(keysTotal)}`));
  return [
    element('progress', { value: percent ?? 0, max: 100, 'aria-label': 'Share of the move that is done' }),
    element(
      'dl',
      { class: 'figures' },
      figure('Done', `${whole(percent)}%`),
      activity !== null && figure('Phase', sentence(activity)),
      isRunning && behind && figure('Behind', counted(behind.keys, 'key')),
      isRunning &&
        phase !== 'follow' &&
        figure('Time left', remainingMs === null ? quiet('not known yet') : duration(remainingMs)),
      figure('Slots', whole(slotsDone), quiet(` of ${whole(slotsTotal)}`)),
      keys(keysCompared === null ? 'Keys' : 'Keys copied', keysDone),
      phase === 'verify' && keys('Keys compared', keysCompared),
      phase === 'clean' && keys('Keys cleaned up', keysPurged),
      !!keysPerSecond &&
        figure('Keys a second', whole(keysPerSecond), !!pace.rate && quiet(` limit ${whole(pace.rate)}`)),
    ),
  ];
}
