/** A backup file, as the sink of a transfer. It only appends. */
import type { Strays } from '../sync/strays.js';
import { PassBudget } from '../transfer/big-keys/big-key-copy.js';
import type { CopyResult, Difference, Page, Sink } from '../transfer/interfaces.js';
import { readAsCommands } from '../transfer/redis/command-reader.js';
import type { SizedKey } from '../transfer/redis/key-reader.js';
import type { ServerSource } from '../transfer/redis/server-source.js';
import { BigKeyBackup } from './big-keys.js';
import type { BackupWriter } from './file/writer.js';
import type { Masters } from './masters.js';

/** What may be added under a lock, where nothing waits for the disk. */
const MAX_LOCKED_BYTES = 64 * 1024 * 1024;
const MAX_BUDGETS = 10_000;

export class FileSink implements Sink<ServerSource> {
  readonly isAppendOnly = true;
  /** Clients are waiting, so a slow disk or pipe must not hold up a write. */
  isLocked = false;
  private isFinished = false;
  private readonly bigKeys = new Set<BigKeyBackup>();
  /** By database and name. A key that keeps being deleted and built again does not get a new budget each time. */
  private readonly budgets = new Map<string, PassBudget>();

  constructor(
    readonly file: BackupWriter,
    private readonly masters: Masters,
    private readonly strays: Strays,
  ) {}

  get name(): string {
    return this.file.name;
  }

  /** It has no key that was deleted unseen, since the engine fails if it misses a write. */
  async *scan(): AsyncGenerator<Page> {}

  async copy(source: ServerSource, page: Page): Promise<CopyResult> {
    const { database } = page;
    const result = { copied: 0, absent: [] as Buffer[], big: [] as BigKeyBackup[] };
    for await (const { values, absent, big } of readAsCommands(source.reader, await this.select(source, page))) {
      this.file.addKeys(database, values);
      source.foundStreams([...values, ...big].filter(({ type }) => type === 'stream').map(({ key }) => key));
      result.copied += values.length;
      result.absent.push(...absent);
      result.big.push(...big.map((size) => this.inParts(source, database, size)));
      await this.drain();
    }
    return result;
  }

  /** The checksum vouches for the values. This finds the keys that the first scan has skipped. */
  async compare(source: ServerSource, page: Page): Promise<Difference[]> {
    if (this.isFinished) return [];
    const { database, keys } = await this.select(source, page);
    const unseen = keys.filter((key) => !this.file.names.mayHave(database, key));
    const absent = new Set(await source.absent({ database, keys: unseen }));
    return unseen.filter((key) => !absent.has(key)).map((key) => ({ key, kind: 'missing' }));
  }

  remove({ database, keys }: Page, source: ServerSource): Promise<void> {
    const group = this.masters.groupOf(source);
    // Another group may have got a key of that name since this one was read.
    const gone = keys.filter((key) => this.strays.sourceOf(database, key) === group);
    this.strays.copiesRemoved(group, { database, keys: gone });
    this.file.addRemovals(database, gone);
    return this.drain();
  }

  awaitReplicas(): Promise<boolean> {
    return Promise.resolve(true);
  }

  confirmIntact(): Promise<void> {
    return this.drain();
  }

  /** Call it when every key is current. Nothing is added afterwards. */
  finishKeys(): void {
    this.isFinished = true;
    for (const big of this.bigKeys) big.finish();
  }

  drain(): Promise<void> {
    return this.file.drain(this.isLocked ? MAX_LOCKED_BYTES : undefined);
  }

  private select(source: ServerSource, page: Page): Promise<Page> {
    return this.strays.select(this.masters.groupOf(source), page);
  }

  private inParts(source: ServerSource, database: number, size: SizedKey): BigKeyBackup {
    const { budgets, bigKeys } = this;
    const name = `${database} ${size.key.toString('latin1')}`;
    const budget = budgets.get(name) ?? new PassBudget();
    if (budgets.size === MAX_BUDGETS) budgets.clear();
    budgets.set(name, budget);
    this.file.names.add(database, size.key);
    const onPass = (isBegun: boolean): void => void (isBegun ? bigKeys.add(big) : bigKeys.delete(big));
    const big: BigKeyBackup = new BigKeyBackup(
      { file: this.file, drain: () => this.drain(), onPass },
      source,
      database,
      size,
      budget,
    );
    return big;
  }
}
