/** Gives the passes of a large copy to worker threads, where thread-work.ts does them. */
import { randomUUID } from 'node:crypto';
import type { Context } from '../clients/context.js';
import { sum } from '../model/quantities.js';
import { allEnded } from '../model/stop.js';
import type { SourceGroup } from '../product/sources.js';
import type { Pass, ScannedPage } from '../transfer/interfaces.js';
import type { ServerSource } from '../transfer/redis/server-source.js';
import { passInThread } from '../transfer/threads/pass.js';
import type { ThreadJob } from '../transfer/threads/pass.js';
import { threadsFor } from '../transfer/threads/pool.js';
import type { Sides } from './sides.js';
import type { ThreadPlan } from './thread-work.js';

export class SyncThreads {
  private readonly id = randomUUID();

  private constructor(
    private readonly context: Context,
    private readonly sides: Sides,
    private readonly maxThreads: number,
    private readonly mayEvict: boolean,
  ) {}

  /** Undefined for a small copy. The sources must be a product's groups. */
  static ifWorthwhile(context: Context, sides: Sides, mayEvict: boolean): SyncThreads | undefined {
    const infos = sides.sources.map(({ info }) => info);
    const size = { keys: sides.databases.countKeys(infos), bytes: sum(infos.map(({ usedMemory }) => usedMemory)) };
    const maxThreads = threadsFor(context.settings, size);
    // A product's routes come from its coordinator, which only this thread reads.
    return maxThreads === 0 || sides.target.kind === 'codis'
      ? undefined
      : new SyncThreads(context, sides, maxThreads, mayEvict);
  }

  /** `prepare` runs for each database before the thread reads or writes it. */
  async *pass(
    source: ServerSource,
    pass: Pass,
    prepare: (database: number) => Promise<void>,
  ): AsyncGenerator<ScannedPage> {
    const { sides } = this;
    const { target } = sides;
    const databases = await source.databases();
    const masters = await target.masters();
    for (const database of databases) {
      await prepare(database);
      // The first writer closes those of earlier runs, and would take the thread's for such.
      await allEnded(masters.map((node) => node.writer(sides.databases.onTarget(database))));
    }
    const job = this.jobOf([sides.groupOf(source)], { slots: pass.slots, databases });
    yield* passInThread(this.context, { ...job, confirm: () => target.confirmUnchanged() }, pass);
  }

  /** The target's keys, without those that their owners have. Each thread scans some of the masters. */
  async *scanTarget(maxKeys: () => number): AsyncGenerator<ScannedPage> {
    const addresses = (await this.sides.target.masters()).map(({ address }) => address);
    const count = Math.min(this.maxThreads, addresses.length);
    const pass = { kind: 'compare', maxKeys, bigKeys: () => [], outdated: () => [] } as const;
    let scans = Array.from({ length: count }, (_, share) => {
      const masters = addresses.filter((_, index) => index % count === share);
      return passInThread(this.context, this.jobOf(this.sides.sources, { masters }), pass);
    });
    try {
      while (scans.length > 0) {
        const turns = await allEnded(scans.map((scan) => scan.next()));
        scans = scans.filter((_, index) => !turns[index]?.done);
        for (const turn of turns) if (!turn.done) yield turn.value;
      }
    } finally {
      await allEnded(scans.map((scan) => scan.return(undefined)));
    }
  }

  private jobOf(sources: readonly SourceGroup[], scan: ThreadPlan['scan']): ThreadJob<ThreadPlan> {
    const { target, databases, filter, isRerun } = this.sides;
    const { id, mayEvict } = this;
    const access = { ...target.access, report: undefined, takesOver: false, writesBeside: true };
    return {
      name: 'masters' in scan ? scan.masters.join(', ') : sources.map(({ master }) => master).join(', '),
      module: new URL('thread-work.js', import.meta.url),
      plan: {
        id,
        mayEvict,
        isRerun,
        access,
        nodes: target.addresses,
        sources,
        databases,
        patterns: filter.patterns,
        scan,
      },
      maxThreads: this.maxThreads,
      watched: sources.map(({ master }) => master),
    };
  }
}
