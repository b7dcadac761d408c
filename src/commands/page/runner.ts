/**
 * Runs each of the page's commands in a process of its own. A move then shares no event loop with viewers while it has
 * slots locked, and the watchdog outlives it if it crashes.
 */
import { fork } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import type { Settings } from '../../model/settings.js';
import type { CommandEnd, CommandEvent, CommandRequest, CommandRunner } from '../../serve/actions.js';

/** The settings come this way, so that no password is in a command line. */
export type ToWorker = (CommandRequest & { readonly settings: Settings }) | 'stop';
export type FromWorker = CommandEvent | { readonly event: 'end'; readonly end: CommandEnd };

const WORKER = fileURLToPath(new URL('worker.js', import.meta.url));

export function commandRunner(settings: Settings): CommandRunner {
  return (request, signal, onEvent) =>
    new Promise((resolve, reject) => {
      // Detached, or Ctrl-C at the terminal of serve could end it before it has a handler, or a hang-up at any time.
      const worker = fork(WORKER, { detached: true, execArgv: [], stdio: ['ignore', 'ignore', 'inherit', 'ipc'] });
      // A worker that cannot be written to has ended, and its exit is what is reported.
      const send = (message: ToWorker): void => void worker.send(message, () => undefined);
      const stop = (): void => send('stop');
      worker.on('message', (message: FromWorker) =>
        message.event === 'end' ? resolve(message.end) : onEvent(message),
      );
      worker.on('error', reject).on('close', (code, killedBy) => {
        signal.removeEventListener('abort', stop);
        reject(new Error(`the command's process ended with ${killedBy ?? `exit ${code}`} before it was done`));
      });
      send({ ...request, settings });
      if (signal.aborted) stop();
      else signal.addEventListener('abort', stop);
    });
}
