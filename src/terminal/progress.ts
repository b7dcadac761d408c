/** Shows a move as it goes: a live bar, a plain line now and then, or JSON events. */
import type { Ora } from 'ora';
import type { MoveProgress } from '../model/progress.js';
import { formatDuration, formatNumber } from '../model/quantities.js';

export interface ProgressView {
  update(progress: MoveProgress): void;
  /** Clears the way for another line; the next update draws again. */
  clear(): void;
}

const BAR_WIDTH = 12;
const LOG_INTERVAL_MS = 5000;
const EVENT_INTERVAL_MS = 250;
const PHASE_NAMES = { copy: 'copying', move: 'moving', clean: 'cleaning up', done: 'done' };

export function liveBar(stream: NodeJS.WritableStream): ProgressView {
  let spinner: Ora | undefined;
  let loading: Promise<void> | undefined;
  return {
    update(progress) {
      // Stdin is left alone: ora would otherwise turn Ctrl-C into an exit that skips the clean stop.
      loading ??= import('ora').then(({ default: ora }) => void (spinner = ora({ stream, discardStdin: false })));
      if (spinner === undefined) return;
      if (progress.phase === 'done') return void spinner.stop();
      const filled = Math.round(fractionDone(progress) * BAR_WIDTH);
      spinner.text = `${'█'.repeat(filled)}${'░'.repeat(BAR_WIDTH - filled)} ${describe(progress)}`;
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
        write(describe(progress));
      }
    },
    clear: () => undefined,
  };
}

/** An event for each change of phase and each finished wave, and a few a second between them. */
export function jsonEvents(emit: (event: object) => void): ProgressView {
  let last: MoveProgress | undefined;
  return {
    update(progress) {
      const unchanged = last?.phase === progress.phase && last.slotsDone === progress.slotsDone;
      if (unchanged && progress.elapsedMs - (last?.elapsedMs ?? 0) < EVENT_INTERVAL_MS) return;
      last = progress;
      emit({ event: 'progress', ...progress, keysPerSecond: rate(progress), remainingMs: remainingMs(progress) });
    },
    clear: () => undefined,
  };
}

function describe(progress: MoveProgress): string {
  const remaining = remainingMs(progress);
  return [
    `${PHASE_NAMES[progress.phase]} ${progress.slotsDone}/${progress.slotsTotal} slots`,
    `${formatNumber(progress.keysDone)} keys`,
    `${formatNumber(rate(progress))}/s`,
    ...(remaining ? [`${formatDuration(Math.ceil(remaining / 1000) * 1000)} left`] : []),
  ].join(', ');
}

function fractionDone({ keysDone, keysTotal, slotsDone, slotsTotal, phase }: MoveProgress): number {
  return phase === 'move' || keysTotal === 0 ? Math.min(slotsDone / Math.max(1, slotsTotal), 1) : keysDone / keysTotal;
}

function rate({ keysDone, elapsedMs }: MoveProgress): number {
  return Math.round((keysDone * 1000) / Math.max(1, elapsedMs));
}

function remainingMs(progress: MoveProgress): number | null {
  const { keysDone, keysTotal } = progress;
  const done = keysDone < keysTotal ? keysDone / keysTotal : fractionDone(progress);
  return done > 0 ? Math.round((progress.elapsedMs * (1 - done)) / done) : null;
}
