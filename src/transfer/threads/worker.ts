/** The program of a worker thread. It serves any number of passes, each on connections of its own. */
import { on } from 'node:events';
import { parentPort } from 'node:worker_threads';
import { shareScriptCounter } from '../../clients/redis.js';
import { Remotes } from '../../clients/remotes.js';
import { CodisError, messageOf } from '../../model/errors.js';
import type { Reporter } from '../../model/progress.js';
import { systemClock } from '../clock.js';
import type { Answer, Start, WithWork } from './messages.js';
import { Turns } from './turns.js';
import type { TurnRequest } from './turns.js';

async function serve({ port, moduleUrl, plan, settings, login, scriptCounters }: Start): Promise<void> {
  const answer = (message: Answer): void => port.postMessage(message);
  const report: Reporter = {
    note: (message) => answer({ report: 'note', message }),
    warn: (message) => answer({ report: 'warn', message }),
    detail: (message) => answer({ report: 'detail', message }),
    progress: () => undefined,
  };
  const [remotes, stop] = [new Remotes(login, settings.timeoutMs), new AbortController()];
  // The reason for a stop comes as text, and may come in the middle of a turn.
  port.on('message', (message) => typeof message === 'string' && stop.abort(message));
  const requests = on(port, 'message', { close: ['close'] }) as AsyncIterable<[TurnRequest | string]>;
  for (const [address, counter] of scriptCounters) shareScriptCounter(address, counter);
  try {
    const { withWork } = (await import(moduleUrl)) as { withWork: WithWork<unknown> };
    await withWork({ settings, remotes, report, signal: stop.signal }, plan, async (work) => {
      const turns = new Turns(work, systemClock);
      try {
        answer({ result: undefined });
        for await (const [request] of requests) {
          if (typeof request !== 'string') answer({ result: await turns.take(request) });
        }
      } finally {
        await turns.close();
      }
    });
  } catch (error) {
    if (error instanceof CodisError) {
      const { kind, code, message, hint, cause } = error;
      answer({ failure: { kind, code, message, hint, cause: cause === undefined ? undefined : messageOf(cause) } });
    } else answer({ bug: error });
  } finally {
    remotes.close();
    port.close();
  }
}

parentPort?.on('message', (start: Start) => void serve(start));
