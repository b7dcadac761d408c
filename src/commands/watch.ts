/** Repeated observation, for `status`, `move status` and `serve`. */
import { setTimeout } from 'node:timers/promises';
import { CodisError, usage } from '../model/errors.js';
import { parseDuration } from '../model/quantities.js';
import { LiveView } from '../terminal/live.js';
import type { Frame } from '../terminal/live.js';
import { STREAMED } from '../terminal/terminal.js';
import type { Result } from '../terminal/terminal.js';
import type { Session } from './session.js';

export const DEFAULT_INTERVAL_MS = 1000;
const MIN_INTERVAL_MS = 100;
const SHORT_TIMEOUT_MS = 2000;

/** Renders one frame after another, until a signal comes or stdout closes. */
export async function watch({ terminal }: Session, render: () => Promise<Frame>, intervalMs: number): Promise<Result> {
  const view = new LiveView(terminal);
  const ended = AbortSignal.any([terminal.io.signal, view.closed]);
  // Restore the terminal at once, without waiting for the current frame: a second signal exits immediately.
  ended.addEventListener('abort', () => view.end());
  try {
    for (let first = true; !ended.aborted; first = false) {
      try {
        const frame = await render();
        if (!ended.aborted) view.show(frame);
      } catch (error) {
        // A failure of the first frame is more likely a wrong address than a transient fault.
        if (first || !(error instanceof CodisError)) throw error;
        if (!ended.aborted) view.showFailure(error);
      }
      await setTimeout(intervalMs, undefined, { signal: ended }).catch(() => undefined);
    }
  } finally {
    if (!ended.aborted) view.end();
  }
  return STREAMED;
}

export function parseInterval(text: string): number {
  const interval = parseDuration(text);
  if (interval < MIN_INTERVAL_MS) throw usage('bad-duration', `--interval must be at least ${MIN_INTERVAL_MS}ms`);
  return interval;
}

/** Short unless `--timeout` is given: an overview must not hang on the dead component that it is there to show. */
export function observationTimeoutMs({ options, settings }: Session): number {
  return options.timeout === undefined ? SHORT_TIMEOUT_MS : settings.timeoutMs;
}
