/** Shows a move as it goes: a live bar, a plain line now and then, or JSON events. */
import type { Ora } from 'ora';
import type { MoveProgress } from '../model/progress.js';
import { counted, formatDuration, formatNumber } from '../model/quantities.js';

export interface ProgressView {
  update(progress: MoveProgress): void;
  /** Clears the way for another line; the next update draws again. */
  clear(): void;
}

const BAR_WIDTH = 12;
const LOG_INTERVAL_MS = 5000;
const EVENT_INTERVAL_MS = 250;
const PHASE_NAMES = {
  copy: 'copying',
  move: 'moving',
  clean: 'cleaning up',
  follow: 'following',
  verify: 'verifying',
  done: 'done',
};
const WAIT_NAMES = { paused: 'paused', 'between-waves': 'waiting between waves', lending: 'waiting for urgent work' };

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
      spinner.text = `${'█'.repeat(filled)}${'░'.repeat(BAR_WIDTH - filled)} ${describeProgress(progress)}`;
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
export function jsonEvents(emit: (event: object) => void): ProgressView {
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

export function describeProgress(progress: MoveProgress): string {
  const { remainingMs: remaining, waiting, behind } = progress;
  if (progress.phase === 'follow' && behind && !waiting)
    return `following writes, ${describeLag(behind.keys, behind.ms)}`;
  return [
    `${PHASE_NAMES[progress.phase]} ${progress.slotsDone}/${progress.slotsTotal} slots`,
    `${formatNumber(progress.keysDone)} keys`,
    waiting ? WAIT_NAMES[waiting] : `${formatNumber(progress.keysPerSecond)}/s`,
    ...(remaining ? [`${formatDuration(Math.ceil(remaining / 1000) * 1000)} left`] : []),
  ].join(', ');
}

export function describeLag(keys: number, milliseconds: number): string {
  return `${counted(keys, 'key')} behind${milliseconds < 1000 ? '' : ` for ${formatDuration(milliseconds)}`}`;
}

function fractionDone({ keysDone, keysTotal, slotsDone, slotsTotal, phase }: MoveProgress): number {
  return phase === 'move' || keysTotal === 0 ? Math.min(slotsDone / Math.max(1, slotsTotal), 1) : keysDone / keysTotal;
}
