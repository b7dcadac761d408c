/** The one comparison of `cutover verify`: every key, both ways, while writes go on. A key that differs is rechecked. */
import pLimit from 'p-limit';
import type { Context } from '../../clients/context.js';
import { ALL_SLOTS } from '../../model/slots.js';
import { allEnded, throwIfStopped } from '../../model/stop.js';
import type { Meter } from '../../run/meter.js';
import { systemClock } from '../../transfer/clock.js';
import type { Page } from '../../transfer/interfaces.js';
import { inPages, Pipeline } from '../../transfer/pipeline.js';
import type { KeyBatch, Sides } from '../sides.js';
import type { SourceGroup } from '../sources.js';
import type { Strays } from '../strays.js';
import { readReshardState, scanTarget, targetResharded } from '../target/reading.js';
import { Differences } from './differences.js';
import { PageComparer } from './page.js';
import { recheckWithBackoff } from './recheck.js';

/** They wait in memory, and are rechecked together, since that takes a wait. */
const MOST_SUSPECTS = 5000;
const MOST_SUSPECT_BYTES = 4 * 1024 * 1024;
/** More would only take memory: this process is what limits the speed. */
const SERVERS_AT_ONCE = 4;
const PAGES_AT_ONCE = 3;

export class Pass {
  private readonly found = new Differences();
  private readonly suspects = new Map<string, KeyBatch & { keys: Buffer[] }>();
  private held = { keys: 0, bytes: 0 };
  private readonly inTurn = pLimit(1);
  private readonly pages: PageComparer;
  private hasFailed = false;

  constructor(
    private readonly context: Context & { readonly meter: Meter },
    private readonly sides: Sides,
    private readonly strays: Strays,
  ) {
    this.pages = new PageComparer(sides);
  }

  /** Fails with `target-resharded` if keys changed masters meanwhile, since the scans may have missed some. */
  async run(): Promise<Differences> {
    const { sides } = this;
    const { sources, target, databases } = sides;
    const limit = pLimit(SERVERS_AT_ONCE);
    const compareGroup = (source: SourceGroup): Promise<void> =>
      this.visit(sides.server(source).scan(ALL_SLOTS), (page) => this.compare(source, page));
    await allEnded(sources.map((source) => limit(compareGroup, source)));
    const before = await readReshardState(target);
    await this.visit(scanTarget(target, databases), (page) => this.findExtras(page));
    const after = await readReshardState(target);
    await this.recheck();
    if (after !== before) throw targetResharded(target);
    return this.found;
  }

  private async compare(source: SourceGroup, page: Page): Promise<number> {
    const selected = await this.strays.select(source, page);
    this.found.compared += selected.keys.length;
    const differences = await this.pages.compare(source, selected);
    this.suspect({ source, database: page.database, keys: differences.map(({ key }) => key) });
    return page.keys.length;
  }

  private async findExtras({ database, keys }: Page): Promise<number> {
    const { sides, strays } = this;
    const batches = sides.byOwner(database, keys, (key) => strays.sourceOf(database, key));
    await allEnded(batches.map(async (batch) => this.suspect({ ...batch, keys: await sides.absent(batch) })));
    return 0;
  }

  /** `look` gives how many keys count as progress. */
  private async visit(scan: AsyncIterable<Page>, look: (page: Page) => Promise<number>): Promise<void> {
    const { meter, signal } = this.context;
    const afterEach = async (keys: number): Promise<void> => {
      meter.addCompared(keys);
      if (this.held.keys >= MOST_SUSPECTS || this.held.bytes >= MOST_SUSPECT_BYTES) await this.recheck();
    };
    await Pipeline.run({ clock: systemClock, width: () => PAGES_AT_ONCE, afterEach }, async (pipeline) => {
      for await (const { database, keys: found } of scan) {
        throwIfStopped(signal);
        if (this.hasFailed) return;
        for (const keys of inPages(found))
          await pipeline.add({ keys, run: async () => ({ done: await look({ database, keys }) }) });
      }
    }).catch((error: unknown) => {
      this.hasFailed = true;
      throw error;
    });
  }

  private suspect({ source, database, keys }: KeyBatch): void {
    if (keys.length === 0) return;
    const name = `${source?.group}/${database}`;
    const batch = this.suspects.get(name) ?? { source, database, keys: [] };
    this.suspects.set(name, batch);
    for (const key of keys) {
      // A copy, since the key is a view that would keep its whole page alive.
      batch.keys.push(Buffer.from(key));
      this.held = { keys: this.held.keys + 1, bytes: this.held.bytes + key.length };
    }
  }

  private async recheck(): Promise<void> {
    const suspects = [...this.suspects.values()];
    this.suspects.clear();
    this.held = { keys: 0, bytes: 0 };
    await this.inTurn(() => recheckWithBackoff(this.sides, suspects, this.found, this.context.signal));
  }
}
