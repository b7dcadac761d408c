/** Shows a move as it goes: a live bar, a plain line now and then, or JSON events. */
import type { Ora } from 'ora';
import { describeActivity, type MoveProgress } from '../model/progress.js';
import { counted, formatDuration, formatNumber } from '../model/quantities.js';
import { wrapSentences } from './prose.js';

export interface ProgressView {
  update(progress: MoveProgress): void;
  /** Clears the way for another line; the next update draws again. */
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

export function describeLag(keys: number, milliseconds: number): string {
  return `${counted(keys, 'key')} behind${milliseconds < 1000 ? '' : ` for ${formatDuration(milliseconds)}`}`;
}
