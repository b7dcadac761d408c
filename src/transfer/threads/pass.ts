/** Has a worker thread make a pass over one source, so that only counts and doubtful keys reach the engine's thread. */
import { on } from 'node:events';
import { MessageChannel } from 'node:worker_threads';
import type { Context } from '../../clients/context.js';
import { scriptCounterOf } from '../../clients/redis.js';
import { CodisError } from '../../model/errors.js';
import { throwIfStopped } from '../../model/stop.js';
import type { Pass, ScannedPage } from '../interfaces.js';
import type { Answer, Start } from './messages.js';
import { Thread } from './pool.js';
import { pagesOfTurns } from './turns.js';
import type { TurnResult } from './turns.js';

export interface ThreadJob<Plan> {
  /** Whose keys are scanned. */
  readonly name: string;
  /** It exports a `WithWork<Plan>`. */
  readonly module: URL;
  /** Plain data. */
  readonly plan: Plan;
  readonly maxThreads: number;
  /** The servers whose feeds must not take the thread's scripts for an application's. */
  readonly watched: readonly string[];
  /**
   * Runs once the thread has connected, and before its first write. It fails if another run has taken over: that run
   * has closed only the connections that it found.
   */
  confirm?(): Promise<unknown>;
}

/** The thread works only while the caller waits for a page, so no copy of its own lands on one of the engine's. */
export async function* passInThread<Plan>(
  { settings, remotes, report, signal }: Context,
  job: ThreadJob<Plan>,
  pass: Omit<Pass, 'slots'>,
): AsyncGenerator<ScannedPage> {
  throwIfStopped(signal);
  const thread = Thread.acquire(job.maxThreads);
  const { port1: port, port2: remotePort } = new MessageChannel();
  const answers = on(port, 'message', { close: ['close'] }) as AsyncIterator<[Answer]>;
  const nextResult = async (): Promise<TurnResult | undefined> => {
    for (;;) {
      const next = await answers.next();
      if (next.done) throw await thread.ended;
      const [answer] = next.value;
      if ('result' in answer) return answer.result;
      if ('bug' in answer) throw answer.bug;
      if ('report' in answer) report[answer.report](answer.message);
      else throw new CodisError(answer.failure.kind, answer.failure.code, answer.failure.message, answer.failure);
    }
  };
  const stop = (): void => port.postMessage(String(signal.reason));
  signal.addEventListener('abort', stop);
  try {
    const start: Start = {
      ...{ port: remotePort, moduleUrl: job.module.href, plan: job.plan, settings },
      login: { auth: remotes.login.auth, user: remotes.login.user },
      scriptCounters: new Map(job.watched.map((address) => [address, scriptCounterOf(address)])),
    };
    thread.worker.postMessage(start, [remotePort]);
    await nextResult();
    await job.confirm?.();
    report.detail(`a worker thread ${pass.kind === 'copy' ? 'copies' : 'compares'} the keys of ${job.name}`);
    yield* pagesOfTurns(pass, (request) => {
      throwIfStopped(signal);
      port.postMessage(request);
      return nextResult();
    });
  } finally {
    signal.removeEventListener('abort', stop);
    port.close();
    thread.release();
  }
}
