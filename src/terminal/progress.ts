/** A move's progress, as a live bar, periodic lines or JSON events; and the view of `move status`. */
import type { Ora } from 'ora';
import { describeCaller } from '../model/audit.js';
import { describeActivity } from '../model/progress.js';
import type { MoveProgress } from '../model/progress.js';
import { counted, formatDuration, formatNumber } from '../model/quantities.js';
import { describePace, runTitle } from '../model/run.js';
import type { MoveStatus, RunRecord } from '../model/run.js';
import { joinLines, withFlags, wordsOf, wrap, wrapSentences } from './layout.js';
import { printable } from './printable.js';
import type { Screen } from './screen.js';

/** The commands that move keys take `--progress json`, which makes each line of stderr one event. */
export type ProgressEvent =
  | ({
      /**
       * One comes with each change of `phase`, `slotsDone` or `waiting`, and up to four times a second between them.
       * Only the exit code says that the move was verified.
       */
      readonly event: 'progress';
    } & MoveProgress)
  | TextEvent;

export interface TextEvent {
  /** `plan` has the plan as text, before it is carried out. `detail` needs `--verbose`. `--json` leaves out `error`. */
  readonly event: 'plan' | 'note' | 'warning' | 'detail' | 'error';
  readonly message: string;
}

export interface ProgressView {
  update(progress: MoveProgress): void;
  /** Erases the bar so that another line can be printed. The next update redraws it. */
  clear(): void;
}

const BAR_WIDTH = 12;
const SPINNER_WIDTH = 2;
const LOG_INTERVAL_MS = 5000;
const EVENT_INTERVAL_MS = 250;

export function liveBar(stream: NodeJS.WritableStream & { readonly columns?: number }): ProgressView {
  let spinner: Ora | undefined;
  let loading: Promise<void> | undefined;
  return {
    update(progress) {
      // Stdin is left alone: ora would otherwise turn Ctrl-C into an exit that skips the clean stop.
      loading ??= import('ora').then(({ default: ora }) => void (spinner = ora({ stream, discardStdin: false })));
      if (spinner === undefined) return;
      if (progress.phase === 'done') return void spinner.stop();
      const filled = Math.floor((progress.percent * BAR_WIDTH) / 100);
      const line = `${'█'.repeat(filled)}${'░'.repeat(BAR_WIDTH - filled)} ${describeProgress(progress)}`;
      spinner.text = wrapSentences(line, (stream.columns || Infinity) - SPINNER_WIDTH);
      if (!spinner.isSpinning) spinner.start();
    },
    clear: () => void spinner?.stop(),
  };
}

export function plainLines(write: (line: string) => void): ProgressView {
  let shownAt = 0;
  return {
    update(progress) {
      if (progress.phase === 'done') shownAt = 0;
      else if (progress.elapsedMs - shownAt >= LOG_INTERVAL_MS) {
        shownAt = progress.elapsedMs;
        write(describeProgress(progress));
      }
    },
    clear: () => undefined,
  };
}

/** An event for each change of phase and each finished wave, and a few a second between them. */
export function jsonEvents(emit: (event: ProgressEvent) => void): ProgressView {
  let last: MoveProgress | undefined;
  return {
    update(progress) {
      const unchanged = (['phase', 'slotsDone', 'waiting'] as const).every(
        (field) => last?.[field] === progress[field],
      );
      if (unchanged && progress.elapsedMs - (last?.elapsedMs ?? 0) < EVENT_INTERVAL_MS) return;
      last = progress;
      emit({ event: 'progress', ...progress });
    },
    clear: () => undefined,
  };
}

function describeProgress(progress: MoveProgress): string {
  const { phase, percent, remainingMs: remaining, waiting, behind } = progress;
  const activity = describeActivity(progress);
  if (phase === 'follow' && behind && !waiting)
    return `${percent}%, ${activity}, ${describeLag(behind.keys, behind.ms)}`;
  const keys = { verify: progress.keysCompared, clean: progress.keysPurged }[phase as string] ?? progress.keysDone;
  const slots = `${progress.slotsDone}/${progress.slotsTotal} slots`;
  return [
    `${percent}%`,
    activity,
    ...(progress.slotsTotal > 0 ? [slots] : []),
    counted(keys, 'key'),
    ...(progress.keysPerSecond > 0 ? [`${formatNumber(progress.keysPerSecond)}/s`] : []),
    ...(remaining ? [`${formatDuration(Math.ceil(remaining / 1000) * 1000)} left`] : []),
  ].join(', ');
}

function describeLag(keys: number, milliseconds: number): string {
  return `${counted(keys, 'key')} behind${milliseconds < 1000 ? '' : ` for ${formatDuration(milliseconds)}`}`;
}

const LABEL_WIDTH = 11;

/** The move's state and progress on one line, without colour. */
export function moveLine(status: MoveStatus): string {
  const { state, phase, percent, slotsDone, slotsTotal, keysDone } = status;
  if (state === 'none') return 'no move is under way';
  if (phase === null) return `${state}: ${counted(slotsTotal ?? 0, 'slot')} unfinished`;
  if (state === 'running') return `${state}: ${describeProgress(status as MoveProgress)}`;
  const slots = slotsTotal ? `${slotsDone}/${slotsTotal} slots, ` : '';
  return `${state}: ${percent}%, ${slots}${counted(keysDone ?? 0, 'key')}`;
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
    `${style.bold(runTitle(kind).padEnd(LABEL_WIDTH))}${paint(wrapped(moveLine(status)))}`,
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

export function otherRunLines(runs: readonly RunRecord[]): string[] {
  return runs.map(({ id, state, command }) => printable(`Also ${state}: ${command}; to steer it, add --run ${id}`));
}
