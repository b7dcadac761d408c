/** The progress of a move, or of other work on many keys. */
import type { MoveStatus } from '../src/model/run.js';
import type { MoveAction, PageCluster } from '../src/model/page.js';
import type { RunState } from '../src/model/run.js';
import type { Caller } from '../src/model/audit.js';
import type { PairStatus } from '../src/model/status.js';
import { actionButton, buttonRow } from './buttons.js';
import { byId, element, update } from './dom.js';
import type { Child } from './dom.js';
import { counted, duration, sentence, whole } from './format.js';
import { byline, commandToCopy, figure, groupChip, quiet, state } from './parts.js';
import type { Tone } from './parts.js';

const MAX_PAIRS = 8;

const STATES: Readonly<Record<RunState, { tone: Tone; words: string }>> = {
  running: { tone: 'busy', words: 'under way' },
  paused: { tone: 'warn', words: 'paused' },
  stopped: { tone: 'warn', words: 'stopped on purpose' },
  interrupted: { tone: 'bad', words: 'interrupted' },
};

const BUTTONS: Readonly<Record<MoveAction, string>> = {
  'move-pause': 'Pause',
  'move-resume': 'Resume',
  'move-pace': 'Set pace',
  'move-stop': 'Stop',
};

export function showMove({
  status: { move },
  moveTitle,
  movePairs: moves,
  moveActions,
  moveCommand,
}: PageCluster): void {
  const section = byId('move');
  section.hidden = move.state === 'none';
  if (move.state === 'none') return;
  const { tone, words } = STATES[move.state];
  const { kind, heldBy } = move;
  const pairs = (some: readonly PairStatus[]): HTMLElement =>
    element(
      'p',
      { class: 'pairs' },
      some.map((each) => pair(each, kind)),
    );
  const buttons = buttonRow(moveActions.map((action) => actionButton(BUTTONS[action], action)));
  const hasButtonToGoOn = buttons && (move.state === 'running' || moveActions.includes('move-resume'));
  const others = moves.slice(MAX_PAIRS);
  update(
    section,
    element(
      'div',
      { class: 'heading' },
      element('h2', {}, state(tone, `${moveTitle} ${words}`)),
      pairs(moves.slice(0, MAX_PAIRS)),
    ),
    element(
      'div',
      { class: 'move-notes' },
      others.length > 0 && element('details', {}, element('summary', {}, `${others.length} more`), pairs(others)),
      heldBy !== null && holderLine(heldBy, move.state),
    ),
    kind !== null && progressView(move),
    kind !== null && byline(move),
    moveCommand !== null && !hasButtonToGoOn && element('p', { class: 'next' }, commandToCopy(moveCommand)),
    buttons,
  );
}

function holderLine({ user, host, reason }: Caller, runState: RunState): HTMLElement {
  const who = `${runState === 'paused' ? 'Paused' : 'Stopped'} by ${user}@${host}`;
  return element('p', {}, element('strong', {}, who), reason === null ? quiet(' · no reason given') : ` · ${reason}`);
}

/** A slot that has switched stays unfinished until its source is cleaned up. A dashboard is given a wave at a time. */
function pair({ source, target, slotCount, slotsSwitched }: PairStatus, kind: MoveStatus['kind']): HTMLElement {
  const left = `${counted(slotCount - slotsSwitched, 'slot')} ${kind === 'dashboard-move' ? 'queued' : 'left'}`;
  const words = slotCount === slotsSwitched ? `${counted(slotCount, 'slot')} to clean up` : left;
  return element('span', {}, groupChip(source), ' → ', groupChip(target), quiet(` ${words}`));
}

function progressView(move: MoveStatus): Child {
  const { phase, activity, percent, slotsDone, slotsTotal, keysDone, keysTotal, keysPerSecond, remainingMs } = move;
  const { keysCompared, keysPurged, pace, behind } = move;
  const isRunning = move.state === 'running';
  const keys = (name: string, count: number | null): Child =>
    count !== null && figure(name, whole(count), !!keysTotal && quiet(` of ${whole(keysTotal)}`));
  return [
    element('progress', { value: percent ?? 0, max: 100, 'aria-label': 'Share that is done' }),
    element(
      'dl',
      { class: 'figures' },
      figure('Done', `${whole(percent)}%`),
      activity !== null && figure('Phase', sentence(activity)),
      isRunning && behind && figure('Behind', counted(behind.keys, 'key')),
      isRunning &&
        phase !== 'follow' &&
        figure('Time left', remainingMs === null ? quiet('not known yet') : duration(remainingMs)),
      !!slotsTotal && figure('Slots', whole(slotsDone), quiet(` of ${whole(slotsTotal)}`)),
      keys(keysCompared === null ? 'Keys' : 'Keys copied', keysDone),
      phase === 'verify' && keys('Keys compared', keysCompared),
      phase === 'clean' && keys('Keys cleaned up', keysPurged),
      !!keysPerSecond &&
        figure('Keys a second', whole(keysPerSecond), !!pace.rate && quiet(` limit ${whole(pace.rate)}`)),
    ),
  ];
}
