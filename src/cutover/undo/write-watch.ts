/** Shows whether clients write to the sources of a copy. */
import { allEnded, pause } from '../../model/stop.js';
import type { SourceGroup } from '../../product/sources.js';
import type { Sides } from '../../sync/sides.js';
import type { Feed, KeyWrite } from '../../transfer/interfaces.js';

const MAX_WATCHED_KEYS = 1000;

export class WriteWatch {
  private readonly feeds: Feed[] = [];
  private readonly written = new Map<SourceGroup, Set<string>>();

  constructor(
    private readonly sides: Sides,
    private readonly signal: AbortSignal,
  ) {}

  async start(): Promise<void> {
    const watch = async (source: SourceGroup): Promise<void> => {
      const names = new Set<string>();
      this.written.set(source, names);
      const note = ({ key, isRemoval }: KeyWrite): void => {
        if (names.size < MAX_WATCHED_KEYS && isRemoval !== true) names.add(key.toString('latin1'));
      };
      this.feeds.push(await this.sides.server(source).watch(note));
    };
    await allEnded(this.sides.sources.map(watch));
  }

  /** Some of the keys that clients write from now on, for this long. */
  async during(milliseconds: number): Promise<readonly Buffer[]> {
    const barrier = (): Promise<unknown> => allEnded(this.feeds.map((feed) => feed.barrier()));
    await barrier();
    for (const names of this.written.values()) names.clear();
    await pause(milliseconds, this.signal);
    await barrier();
    const notExpired = async ([source, names]: [SourceGroup, Set<string>]): Promise<Buffer[]> => {
      if (names.size === 0) return [];
      const [server, keys] = [this.sides.server(source), [...names].map((name) => Buffer.from(name, 'latin1'))];
      const databases = await server.databases();
      return (await allEnded(databases.map((database) => server.notExpired({ database, keys }, true)))).flat();
    };
    return (await allEnded([...this.written].map(notExpired))).flat();
  }

  async close(): Promise<void> {
    await Promise.all(this.feeds.map((feed) => feed.close()));
  }
}
