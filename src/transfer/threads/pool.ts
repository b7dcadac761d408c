/** The process's worker threads. One starts when a pass needs it, and ends when it has been idle for a while. */
import { availableParallelism } from 'node:os';
import { Worker } from 'node:worker_threads';
import type { Settings } from '../../model/settings.js';

/** Each takes some 50 MB while it works. */
const MAX_THREADS = 16;
/** A thread takes about a second of CPU time to get up to speed, which is a tenth of the time for this much. */
const LARGE_JOB = { keys: 2_000_000, bytes: 2 * 1024 ** 3 };
const IDLE_MS = 10_000;
/** A small young generation is collected often, which frees the buffers of finished pages. */
const RESOURCE_LIMITS = { maxYoungGenerationSizeMb: 24 };

/** How many worker threads a job of this size may use. With 0, the engine's own thread does everything. */
export function threadsFor({ threads }: Settings, { keys, bytes }: { keys: number; bytes: number }): number {
  if (threads !== undefined) return threads;
  const isLarge = keys >= LARGE_JOB.keys || bytes >= LARGE_JOB.bytes;
  return isLarge && availableParallelism() > 1 ? Math.min(MAX_THREADS, availableParallelism()) : 0;
}

const running = new Set<Thread>();

export class Thread {
  readonly worker = new Worker(new URL('worker.js', import.meta.url), { resourceLimits: RESOURCE_LIMITS });
  /** Gives the cause. By then its connections are closed. */
  readonly ended: Promise<unknown>;
  private passes = 0;
  private idle: NodeJS.Timeout | undefined;

  private constructor() {
    running.add(this);
    let cause: unknown = new Error('a worker thread has ended');
    this.worker.on('error', (error) => {
      cause = error;
      running.delete(this);
    });
    this.ended = new Promise((resolve) => this.worker.on('exit', () => resolve(cause)));
    void this.ended.then(() => running.delete(this));
  }

  /** The least busy of at most `max` threads. The caller must `release` it. */
  static acquire(max: number): Thread {
    const [least] = [...running].sort((a, b) => a.passes - b.passes);
    const thread = least !== undefined && (least.passes === 0 || running.size >= max) ? least : new Thread();
    clearTimeout(thread.idle);
    thread.passes++;
    thread.worker.ref();
    return thread;
  }

  release(): void {
    if (--this.passes > 0) return;
    this.worker.unref();
    this.idle = setTimeout(() => {
      running.delete(this);
      void this.worker.terminate();
    }, IDLE_MS).unref();
  }
}
