/** Keeps a verified copy on the target, whatever befalls either side. It holds no lock. */
import type { Cluster } from '../../cluster/cluster.js';
import { refuseIfCutOver } from '../../model/cutover.js';
import type { Comparison } from '../../model/cutover-report.js';
import { failed, messageOf } from '../../model/errors.js';
import { unfinishedSlots } from '../../model/moves.js';
import { counted } from '../../model/quantities.js';
import { Pass } from '../compare/pass.js';
import { Sides } from '../compare/sides.js';
import { loadProduct, readCutoverRuns, recordsOf, refuseOtherRuns } from '../records.js';
import { readSources, refuseEmptiedSources } from '../sources.js';
import type { Source } from '../sources.js';
import { mendingJudge } from './mending-judge.js';
import { Mirror } from './mirror.js';
import type { MirrorOptions } from './mirror.js';
import { Setbacks } from './setbacks.js';
import type { CopyContext } from './source-copy.js';

export class Supervisor {
  mirror: Mirror | undefined;
  /** The last comparison, if no copy has been replaced since. */
  verified: { readonly comparison: Comparison; readonly endedAt: number } | undefined;
  readonly setbacks: Setbacks;
  knownNodes: readonly string[] = [];

  constructor(
    private readonly cluster: Cluster,
    private readonly context: CopyContext,
    private readonly run: string,
    /** As last read, with their counts of keys. */
    private sources: readonly Source[],
    private options: Omit<MirrorOptions, 'knownNodes'>,
  ) {
    this.setbacks = new Setbacks(context.settings.timeoutMs);
  }

  /** Looks at both sides, and replaces the copies that need it. Gives the mirror if it is complete. */
  async look(): Promise<Mirror | undefined> {
    const { cluster, context } = this;
    for (const { failure } of this.mirror?.copies ?? []) if (failure !== undefined) this.tolerate(failure);
    const [topology, runs] = await Promise.all([loadProduct(cluster), readCutoverRuns(recordsOf(cluster))]);
    // Before any write: this process may have been frozen while another took over.
    refuseIfCutOver(topology, 'go on copying');
    refuseOtherRuns(runs, this.run);
    const mirror = await this.intactMirror();
    const moving = new Set(unfinishedSlots(topology).flatMap(({ source, target }) => [source, target]));
    if (moving.size > 0) {
      this.verified = undefined;
      // They would mirror the move's deletions, and a feed disturbs a codis-server that moves slots semi-async.
      await mirror.stop(({ source }) => moving.has(source.group));
      context.report.note('slots are moving on Codis; their groups are copied again when that has ended');
      return undefined;
    }
    const sources = await readSources(context.remotes, topology);
    refuseEmptiedSources(this.sources, sources);
    this.sources = sources;
    if (await mirror.follow(sources)) this.verified = undefined;
    return mirror.isCopied ? mirror : undefined;
  }

  /** Compares every key, and mends what differs. */
  async verify(mirror: Mirror): Promise<void> {
    const { context, sources } = this;
    const { target, databases, destination, watch } = mirror;
    const infos = sources.map(({ info }) => info);
    this.verified = undefined;
    context.meter.enter('verify');
    for (const database of databases.inUse(infos, [])) await watch.mark(destination.ledgerOf(database));
    const found = await Sides.use(context, { sources, target, databases }, (sides) =>
      new Pass(context, sides, mendingJudge(mirror, sides)).run(),
    );
    await watch.confirmIntact();
    const wrong = found.different + (watch.evictedKeys > 0 ? 0 : found.missing);
    const example = found.examples.find(({ kind }) => kind !== 'extra');
    if (wrong > 0) {
      throw failed(
        'copy-differs',
        `${counted(wrong, 'key')} still differ after being copied again, such as ${example?.key}`,
        {
          hint: 'Codis serves as before; find out what else writes to the target, then run the command again',
        },
      );
    }
    this.verified = { comparison: { ...found }, endedAt: performance.now() };
    this.setbacks.clear();
    context.meter.enter('follow');
  }

  /** Throws the error unless it will pass. */
  tolerate(error: unknown): void {
    this.setbacks.tolerate(error);
    this.context.report.warn(`${messageOf(error)}; trying again`);
  }

  private async intactMirror(): Promise<Mirror> {
    const { mirror, knownNodes } = this;
    if (mirror === undefined) {
      this.mirror = await Mirror.open(this.context, { ...this.options, knownNodes });
      this.options = { ...this.options, isFirstCopy: false };
      this.knownNodes = this.mirror.target.addresses;
      return this.mirror;
    }
    try {
      await mirror.watch.confirmIntact();
      this.knownNodes = mirror.target.addresses;
      return mirror;
    } catch (error) {
      // What the target acknowledged may be lost, so every group is copied again.
      [this.mirror, this.verified] = [undefined, undefined];
      await mirror.close();
      throw error;
    }
  }
}
