/** The part of a thread's work that is the same for any server that it reads. */
import type { Page } from '../interfaces.js';
import type { ServerSource } from '../redis/server-source.js';
import type { PageWork } from './turns.js';

export interface SourceScan {
  readonly slots: readonly number[];
  /** Those that had keys when the pass began. The feed reports every key of any other. */
  readonly databases: readonly number[];
}

export function sourceWork(source: ServerSource, { slots, databases }: SourceScan): Omit<PageWork, 'compare'> {
  const streams = new WeakSet<Buffer>();
  source.onStreams = (keys) => keys.forEach((key) => streams.add(key));
  return {
    roundTripMs: source.roundTripMs,
    async *scan(): AsyncGenerator<Page> {
      for await (const page of source.scan(slots)) if (databases.includes(page.database)) yield page;
    },
    // The feed misses some writes to a stream, unless it is told of the stream as that is read.
    needsEngine: (key) => streams.has(key),
  };
}
