/** One comparison of every key, both ways, while writes go on. A key that differs is only a suspect, to be judged. */
import pLimit from 'p-limit';
import { BATCH_KEYS } from '../../transfer/batches.js';
import { KeyReader } from '../../transfer/key-reader.js';
import { Pipeline } from '../../transfer/pipeline.js';
import { readTraits } from '../../transfer/server-traits.js';
import type { Context } from '../../live/context.js';
import type { Meter } from '../../live/meter.js';
import { failed } from '../../model/errors.js';
import { isOwnKey } from '../../model/own-keys.js';
import { allEnded, throwIfStopped } from '../../model/stop.js';
import { scanDatabase } from '../../remote/scan.js';
import type { Source } from '../sources.js';
import type { TargetNode } from '../target/node.js';
import { readReshardState, scanNode } from '../target/reading.js';
import { asExtra, Differences, findSuspects } from './differences.js';
import type { KeyBatch, Sides } from './sides.js';
import { siftKeys } from './sift.js';

/** Looks at suspects again, and counts those that do differ. It gets one batch for each group and database. */
export type Judge = (suspects: readonly KeyBatch[], found: Differences) => Promise<void>;

/** They wait in memory, and are judged together, since judging takes a wait. */
const MOST_SUSPECTS = 5000;
const MOST_SUSPECT_BYTES = 4 * 1024 * 1024;
/** More would only take memory: this process is what limits the speed. */
const SERVERS_AT_ONCE = 4;
const PAGES_AT_ONCE = 2;

export class Pass {
  private readonly found = new Differences();
  private readonly suspects = new Map<string, KeyBatch & { keys: Buffer[] }>();
  private held = { keys: 0, bytes: 0 };
  private readonly inTurn = pLimit(1);
  /** The databases in which no key of the target had a TTL when the pass began. */
  private lasting = new Set<number>();
  private hasFailed = false;

  constructor(
    private readonly context: Context & { readonly meter: Meter },
    private readonly sides: Sides,
    private readonly judge: Judge,
  ) {}

  /** Fails with `target-resharded` if keys changed masters meanwhile, since the scans may have missed some. */
  async run(): Promise<Differences> {
    const { sources, target, databases } = this.sides;
    const infos = sources.map(({ info }) => info);
    const targets = await target.confirmUnchanged();
    const inUse = databases.inUse(infos, targets);
    const isLasting = (database: number): boolean =>
      targets.every(({ fields }) => /expires=0,|^$/.test(fields.get(`db${databases.onTarget(database)}`) ?? ''));
    this.lasting = new Set(inUse.filter(isLasting));
    await this.inLanes(sources, (source, pipeline) => this.compareSource(source, inUse, pipeline));
    const before = await readReshardState(target);
    await this.inLanes(await target.masters(), (node, pipeline) => this.findExtraKeys(node, inUse, pipeline));
    const after = await readReshardState(target);
    await this.judgeSuspects();
    if (after === before) return this.found;
    throw failed('target-resharded', `the target ${target.name} was resharded during the comparison`, {
      hint: 'run the command again when the reshard has ended',
    });
  }

  private async compareSource(source: Source, databases: readonly number[], pipeline: Pipeline): Promise<void> {
    const { sides } = this;
    const connection = sides.connection(source);
    const reader = new KeyReader(connection, await readTraits(connection), this.context.settings.timeoutMs);
    for (const database of databases) {
      for await (const page of scanDatabase(connection, database, reader.traits.roundTripMs)) {
        if (this.hasFailed) return;
        const owned = page.filter((key) => sides.ownerOf(key) === source && !isOwnKey(key));
        this.found.compared += owned.length;
        const size = Math.ceil(owned.length / Math.max(1, Math.round(owned.length / BATCH_KEYS)));
        for (let at = 0; at < owned.length; at += size) {
          const keys = owned.slice(at, at + size);
          const run = async (): Promise<{ keys: number }> => {
            for (const rest of await siftKeys(sides, reader, {
              database,
              keys,
              noneExpire: this.lasting.has(database),
            })) {
              this.suspect(await findSuspects(sides, { source, database, keys: rest }));
            }
            return { keys: keys.length };
          };
          await pipeline.add({ keys, run });
        }
        throwIfStopped(this.context.signal);
      }
    }
  }

  private async findExtraKeys(node: TargetNode, databases: readonly number[], pipeline: Pipeline): Promise<void> {
    const { sides } = this;
    for (const database of databases) {
      for await (const keys of scanNode(node, sides.databases.onTarget(database))) {
        if (this.hasFailed) return;
        const run = async (): Promise<{ keys: number }> => {
          const batches = sides.byOwner(database, keys);
          await allEnded(
            batches.map(async (each) => this.suspect(asExtra({ ...each, keys: await sides.absent(each) }))),
          );
          return { keys: 0 };
        };
        await pipeline.add({ keys, run });
      }
    }
  }

  private async inLanes<T>(
    servers: readonly T[],
    work: (server: T, pipeline: Pipeline) => Promise<void>,
  ): Promise<void> {
    const { meter, signal } = this.context;
    const inLane = (server: T): Promise<void> =>
      meter.inLane(async (lane) => {
        const afterEach = async (keys: number, since: number): Promise<void> => {
          await lane.paceCompared(keys, since, signal);
          if (this.held.keys >= MOST_SUSPECTS || this.held.bytes >= MOST_SUSPECT_BYTES) await this.judgeSuspects();
        };
        const pipeline = new Pipeline({ width: () => PAGES_AT_ONCE, afterEach });
        try {
          await work(server, pipeline);
          await pipeline.finish();
        } catch (error) {
          this.hasFailed = true;
          await pipeline.abandon();
          throw error;
        }
      });
    const limit = pLimit(SERVERS_AT_ONCE);
    await allEnded(servers.map((server) => limit(inLane, server)));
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

  private async judgeSuspects(): Promise<void> {
    const suspects = [...this.suspects.values()];
    this.suspects.clear();
    this.held = { keys: 0, bytes: 0 };
    if (suspects.length > 0) await this.inTurn(() => this.judge(suspects, this.found));
  }
}
