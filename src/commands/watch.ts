import { setTimeout } from 'node:timers/promises';
import { CodisError } from '../model/errors.js';
import { LiveView, type Frame } from '../terminal/live.js';
import { STREAMED, type Result } from '../terminal/terminal.js';
import type { Session } from './session.js';

/** Shows one look after another, until a signal comes or nobody reads any more. */
export async function watch({ terminal }: Session, look: () => Promise<Frame>, intervalMs: number): Promise<Result> {
  const view = new LiveView(terminal);
  const ended = AbortSignal.any([terminal.io.signal, view.closed]);
  // At once, not after the look that is under way: a second signal would exit with the terminal still ours.
  ended.addEventListener('abort', () => view.end());
  try {
    for (let first = true; !ended.aborted; first = false) {
      try {
        const frame = await look();
        if (!ended.aborted) view.show(frame);
      } catch (error) {
        // A first look that fails is more likely a wrong address than a hiccup.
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
