/** A move as it happens. */
import type { PageCluster, PageMove } from '../src/model/page.js';
import type { PairStatus } from '../src/model/status.js';
import { byId, element, update } from './dom.js';
import type { Child } from './dom.js';
import { counted, duration, whole } from './format.js';
import { commandToCopy, groupChip, quiet, state } from './parts.js';
import type { Tone } from './parts.js';

const MOST_PAIRS = 8;

const STATES: Readonly<Record<PageMove['state'], { tone: Tone; title: string; command: string }>> = {
  running: { tone: 'busy', title: 'Move under way', command: 'codis-admin move pause' },
  paused: { tone: 'warn', title: 'Move paused', command: 'codis-admin move resume' },
  stopped: { tone: 'warn', title: 'Move stopped on purpose', command: 'codis-admin move resume' },
  interrupted: { tone: 'bad', title: 'Move interrupted', command: 'codis-admin move resume' },
};

export function showMove({ move, status }: PageCluster): void {
  const section = byId('move');
  section.hidden = move === null;
  if (move === null) return;
  const { tone, title, command } = STATES[move.state];
  const { progress, user, reason } = move;
  const others = status.moves.length - MOST_PAIRS;
  update(
    section,
    element(
      'div',
      { class: 'heading' },
      element('h2', {}, state(tone, title)),
      element(
        'p',
        { class: 'pairs' },
        status.moves.slice(0, MOST_PAIRS).map(pair),
        others > 0 && quiet(`${others} more`),
      ),
      progress && commandToCopy(command),
    ),
    progress && progressView(progress, move.state === 'running'),
    user !== null &&
      element('p', { class: 'quiet' }, `${user} ran `, element('code', {}, move.command), reason && ` · ${reason}`),
  );
}

function pair({ source, target, slotCount }: PairStatus): HTMLElement {
  return element('span', {}, groupChip(source), ' → ', groupChip(target), quiet(` ${counted(slotCount, 'slot')} left`));
}

function progressView(progress: NonNullable<PageMove['progress']>, isRunning: boolean): Child {
  const { phase, slotsDone, slotsTotal, keysDone, keysTotal, keysPerSecond, remainingMs } = progress;
  const share = keysTotal > 0 ? keysDone / keysTotal : slotsDone / Math.max(1, slotsTotal);
  const figure = (name: string, ...value: Child[]): HTMLElement =>
    element('div', {}, element('dt', {}, name), element('dd', {}, value));
  return [
    element('progress', { value: share.toFixed(3), 'aria-label': 'Share of the move that is done' }),
    element(
      'dl',
      { class: 'figures' },
      figure('Done', `${Math.floor(share * 100)}%`),
      isRunning && figure('Time left', remainingMs === null ? 'not known yet' : duration(remainingMs)),
      figure('Slots', whole(slotsDone), quiet(` of ${whole(slotsTotal)}`)),
      figure('Keys', whole(keysDone), quiet(` of ${whole(keysTotal)}`)),
      isRunning && figure('Keys a second', whole(keysPerSecond)),
      figure('Phase', phase),
    ),
  ];
}
