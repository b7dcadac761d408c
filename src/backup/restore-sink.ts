/** The masters of a product, as the sink of a restore. Each key goes to its slot's owner. */
import pLimit from 'p-limit';
import type { Placement } from '../deletion/restored-keys.js';
import { failed, hasCode } from '../model/errors.js';
import { describeKey } from '../model/keys.js';
import { SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import type { SourceGroup } from '../product/sources.js';
import { KeyCount } from '../sync/findings.js';
import type { CopyResult, Difference, Page, Sink } from '../transfer/interfaces.js';
import { nameOf } from './contents.js';
import type { FileSource } from './file-source.js';
import type { FileCommand } from './file/format.js';
import type { FileRecord } from './file/records.js';
import type { Lease } from './lease.js';
import type { Owner, StagedKey } from './owner.js';

const [SENT, STORED, REPLACED, SETTLED] = [1, 2, 4, 8];

/** What has become of each record of the file, in half a byte. It outlasts an attempt, so the next can skip them. */
export class RestoreLog {
  private readonly flags: Uint8Array;
  private readonly inDoubt = new Uint8Array(SLOT_COUNT);
  private sources: readonly SourceGroup[] | undefined;

  constructor(records: number) {
    this.flags = new Uint8Array(1 + Math.floor(records / 2));
  }

  /**
   * A master that was restarted, flushed or replaced, or has evicted, may have lost what it acknowledged, or what a move
   * has brought it since.
   */
  beginAttempt(sources: readonly SourceGroup[]): void {
    const brokenOf = (some: readonly SourceGroup[], others: readonly SourceGroup[]): SourceGroup[] =>
      some.filter(
        ({ dataGeneration, info }) =>
          !others.some(
            (other) => other.dataGeneration === dataGeneration && other.info.evictedKeys === info.evictedKeys,
          ),
      );
    const before = this.sources ?? sources;
    for (const { slots } of [...brokenOf(before, sources), ...brokenOf(sources, before)]) {
      for (const slot of slots) this.inDoubt[slot] = 1;
    }
    this.sources = sources;
  }

  isSettled(record: FileRecord): boolean {
    return (this.get(record) & SETTLED) !== 0 && this.inDoubt[slotOfKey(record.key)] === 0;
  }

  outcomeOf(record: FileRecord): 'created' | 'replaced' | 'kept' {
    const flags = this.get(record);
    return flags & REPLACED ? 'replaced' : flags & STORED ? 'created' : 'kept';
  }

  /** Whether the last try found the key in place, so that only its value can show it to be an earlier try's. */
  wasFound(record: FileRecord): boolean {
    return (this.get(record) & SENT) !== 0;
  }

  /** If the answer is lost, the keys that the next attempt finds may be these. */
  async sending<T>(records: readonly FileRecord[], send: () => Promise<T>): Promise<T> {
    for (const record of records) this.set(record, this.get(record) | (this.get(record) & SENT ? STORED : SENT));
    try {
      return await send();
    } catch (error) {
      // The server has answered that it wrote nothing.
      if (hasCode(error, 'sources-changed')) for (const record of records) this.set(record, this.get(record) & ~SENT);
      throw error;
    }
  }

  notePlaced(record: FileRecord, placement: Placement): void {
    const before = this.get(record) & (STORED | REPLACED);
    const now = placement === 'created' ? STORED : placement === 'replaced' ? STORED | REPLACED : 0;
    const found = placement === 'kept' && before !== 0 ? SENT : 0;
    this.set(record, (before || now) | found | (placement === 'big' ? 0 : SETTLED));
  }

  private get({ number }: FileRecord): number {
    return ((this.flags[Math.floor(number / 2)] as number) >> (4 * (number % 2))) & 15;
  }

  private set(record: FileRecord, flags: number): void {
    const at = Math.floor(record.number / 2);
    const shift = 4 * (record.number % 2);
    this.flags[at] = ((this.flags[at] as number) & ~(15 << shift)) | (flags << shift);
  }
}

export interface RestoreSinkOptions {
  readonly name: string;
  readonly owners: readonly Owner[];
  readonly lease: Lease;
  readonly log: RestoreLog;
  readonly replaces: boolean;
  readonly confirmIntact: () => Promise<void>;
}

export class RestoreSink implements Sink<FileSource> {
  readonly name: string;
  readonly counts = { created: 0, replaced: 0, kept: 0, expired: 0, compared: 0 };
  /** Keys that were read back right as they took their names, and differ now. On an intact master, a client did that. */
  readonly changed = new KeyCount();
  private readonly owners: (Owner | undefined)[] = [];
  /** The big keys whose end has yet to come. One that is skipped has no staged key. */
  private readonly bigKeys = new Map<string, { readonly begin: FileRecord; readonly staged: StagedKey | undefined }>();
  /** Those that were restored, since their ends do not know their beginnings. */
  private readonly restoredBigKeys = new Set<number>();
  private readonly inOrder = pLimit(1);

  constructor(private readonly options: RestoreSinkOptions) {
    this.name = options.name;
    for (const owner of options.owners) for (const slot of owner.group.slots) this.owners[slot] = owner;
  }

  /** A restore deletes nothing, so the product's other keys are none of its business. */
  async *scan(): AsyncGenerator<Page> {}

  async copy(source: FileSource, page: Page): Promise<CopyResult> {
    const { lease, log } = this.options;
    const records = source.take(page);
    const parts = records.filter((record) => !isWhole(record));
    const wholes = parts.length === 0 ? records : records.filter(isWhole);
    const due = wholes.filter((record) => {
      const outcome = log.isSettled(record) ? log.outcomeOf(record) : this.hasExpired(record) ? 'expired' : undefined;
      if (outcome !== undefined) this.counts[outcome]++;
      return outcome === undefined;
    });
    const writes = [...this.byOwner(due)].map(([owner, own]) => lease.use(() => this.store(owner, page.database, own)));
    // Queued before the first wait, which keeps the order of the file.
    if (parts.length > 0) writes.push(this.inOrder(() => lease.use(() => this.addParts(parts))));
    await allEnded(writes);
    return { copied: wholes.length + parts.filter(({ kind }) => kind === 'end').length };
  }

  /** Clients may use the keys by now, so a difference is counted and not repaired. */
  async compare(source: FileSource, page: Page): Promise<Difference[]> {
    const { log } = this.options;
    const restored = source
      .take(page)
      .filter((record) =>
        isWhole(record) ? log.outcomeOf(record) !== 'kept' : this.restoredBigKeys.has(record.number),
      );
    const compareOn = async (owner: Owner, records: readonly FileRecord[]): Promise<void> => {
      const differing = await owner.findDiffering(page.database, records);
      this.counts.compared += records.length;
      for (const record of differing) {
        if (!log.wasFound(record)) this.changed.add([record.key]);
        else {
          this.counts[log.outcomeOf(record)]--;
          this.counts.kept++;
        }
      }
    };
    await allEnded([...this.byOwner(restored)].map(([owner, records]) => compareOn(owner, records)));
    return [];
  }

  remove(): Promise<void> {
    throw new TypeError('a restore removes no key');
  }

  awaitReplicas(): Promise<boolean> {
    throw new TypeError('a restore switches no slot');
  }

  confirmIntact(): Promise<void> {
    return this.options.confirmIntact();
  }

  private async store(owner: Owner, database: number, records: readonly FileRecord[]): Promise<void> {
    const [small, staged] = [[] as FileRecord[], [] as FileRecord[]];
    for (const record of records) (owner.fitsScript(record) ? small : staged).push(record);
    const onPlaced = (record: FileRecord, placement: Placement): void => {
      this.note(record, placement);
      if (placement === 'big') staged.push(record);
    };
    if (small.length > 0) await this.options.log.sending(small, () => owner.store(database, small, onPlaced));
    const storeAside = async (record: FileRecord): Promise<void> => {
      const key = owner.stage(record);
      await owner.build(key, record.commands);
      await this.publish(owner, key, record, record);
    };
    await allEnded(staged.map(storeAside));
  }

  private async addParts(records: readonly FileRecord[]): Promise<void> {
    for (let at = 0; at < records.length;) {
      const record = records[at++] as FileRecord;
      const [owner, name] = [this.ownerOf(record), nameOf(record)];
      if (record.kind === 'begin') {
        const begin = { ...record, key: Buffer.from(record.key) };
        this.bigKeys.set(name, { begin, staged: (await this.isDue(owner, begin)) ? owner.stage(begin) : undefined });
        continue;
      }
      const big = this.bigKeys.get(name);
      // An earlier page has failed.
      if (big === undefined) return;
      if (record.kind === 'end') {
        this.bigKeys.delete(name);
        await this.endBigKey(owner, big.begin, big.staged, record);
        continue;
      }
      const commands: FileCommand[] = [...record.commands];
      for (let next = records[at]; next?.kind === 'part' && next.key.equals(record.key); next = records[++at]) {
        commands.push(...next.commands);
      }
      try {
        if (big.staged !== undefined) await owner.build(big.staged, commands);
      } catch (error) {
        // Pages that are queued behind this one must not finish a key that lacks a part.
        this.bigKeys.clear();
        throw error;
      }
    }
  }

  /** It spares the server a big key that would only be dropped. */
  private async isDue(owner: Owner, begin: FileRecord): Promise<boolean> {
    if (this.options.log.isSettled(begin)) return false;
    return this.options.replaces || (await owner.send(begin.database, [['EXISTS', begin.key]]))[0] === 0;
  }

  private async endBigKey(
    owner: Owner,
    begin: FileRecord,
    staged: StagedKey | undefined,
    end: FileRecord,
  ): Promise<void> {
    const { log } = this.options;
    if (this.hasExpired(end) && log.outcomeOf(begin) === 'kept') {
      if (staged !== undefined) await owner.drop(staged);
      return void this.counts.expired++;
    }
    if (staged === undefined) this.counts[log.outcomeOf(begin)]++;
    else await this.publish(owner, staged, begin, end);
    if (log.outcomeOf(begin) !== 'kept') this.restoredBigKeys.add(end.number);
  }

  private async publish(owner: Owner, staged: StagedKey, first: FileRecord, last: FileRecord): Promise<void> {
    const placement = await this.options.log.sending([first], () => owner.publish(staged, last));
    if (placement === undefined) this.counts.expired++;
    else this.note(first, placement);
  }

  private note(record: FileRecord, placement: Placement): void {
    const { log } = this.options;
    log.notePlaced(record, placement);
    if (placement !== 'big') this.counts[log.outcomeOf(record)]++;
  }

  private hasExpired(record: FileRecord): boolean {
    const { expireAt, key } = record;
    return expireAt !== undefined && Number(expireAt) <= (this.owners[slotOfKey(key)]?.now ?? Date.now());
  }

  private byOwner(records: readonly FileRecord[]): Map<Owner, FileRecord[]> {
    const shares = new Map<Owner, FileRecord[]>();
    for (const record of records) {
      const owner = this.ownerOf(record);
      if (!shares.get(owner)?.push(record)) shares.set(owner, [record]);
    }
    return shares;
  }

  private ownerOf({ key }: FileRecord): Owner {
    const owner = this.owners[slotOfKey(key)];
    if (owner !== undefined) return owner;
    throw failed('slots-unassigned', `no group owns slot ${slotOfKey(key)}, of key ${describeKey(key)}`, {
      hint: 'codis-admin slot-init',
    });
  }
}

function isWhole({ kind }: FileRecord): boolean {
  return kind === 'first' || kind === 'change';
}
