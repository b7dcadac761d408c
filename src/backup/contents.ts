/** Verifies a backup, and counts what it holds. */
import type { Readable } from 'node:stream';
import { usage } from '../model/errors.js';
import type { KeyFilter } from '../model/glob.js';
import { describeKey } from '../model/keys.js';
import { SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { BackupFile } from './file/reader.js';
import type { FileRecord } from './file/records.js';

export interface BackupInput {
  readonly name: string;
  /** A path, or stdin. */
  readonly source: string | Readable;
  readonly filter: KeyFilter;
  readonly isPartial: boolean;
}

/** A kind of value that not every server can hold. */
export type Feature = 'stream' | 'expiring-fields' | 'dump';

export interface NamedKey {
  readonly database: number;
  readonly key: Buffer;
}

/** Of the keys of one slot that have not expired. */
export interface SlotContents {
  keys: number;
  bytes: number;
  /** A key of the highest database. */
  highest?: NamedKey;
  readonly features: Map<Feature, NamedKey & { count: number }>;
}

/** A file can name any number of them. */
const MAX_LISTED_DATABASES = 10_000;
/** Room for the names of some 400,000 big keys, all of which end together. */
const [OPEN_KEY_BYTES, MAX_OPEN_BYTES] = [200, 100 * 1024 * 1024];

export class Contents {
  /** With those that have expired. */
  keys = 0;
  expired = 0;
  readonly types = new Map<string, number>();
  readonly databases = new Map<number, number>();
  readonly slots = Array.from({ length: SLOT_COUNT }, (): SlotContents => ({ keys: 0, bytes: 0, features: new Map() }));
  /** The big keys whose end has yet to come. */
  private readonly open = new Map<string, Pick<FileRecord, 'type' | 'bytes' | 'hasExpiringFields'>>();
  private openBytes = 0;
  private readonly now = Date.now();

  constructor(private readonly filter: KeyFilter) {}

  add(record: FileRecord): void {
    const { kind, database, key } = record;
    if (!this.filter.matches(key)) return;
    if (kind === 'first' || kind === 'change') return this.addKey(record, record);
    const name = nameOf(record);
    const big = kind === 'begin' ? { type: undefined, bytes: 0, hasExpiringFields: false } : this.open.get(name);
    if (
      big === undefined ||
      (this.openBytes += kind === 'begin' && !this.open.has(name) ? OPEN_KEY_BYTES + key.length : 0) > MAX_OPEN_BYTES
    ) {
      throw usage('bad-backup', `the backup has parts of key ${describeKey(key)} unlike those of any backup`, {
        hint: 'use another copy of it, or an earlier backup',
      });
    }
    big.type ??= record.type;
    big.bytes += record.bytes;
    big.hasExpiringFields ||= record.hasExpiringFields;
    if (kind !== 'end') return void this.open.set(name, big);
    this.open.delete(name);
    this.openBytes -= OPEN_KEY_BYTES + key.length;
    this.addKey({ database, key, expireAt: record.expireAt }, big);
  }

  private addKey(
    { database, key, expireAt }: Pick<FileRecord, 'database' | 'key' | 'expireAt'>,
    { type, bytes, hasExpiringFields }: Pick<FileRecord, 'type' | 'bytes' | 'hasExpiringFields'>,
  ): void {
    if (type === undefined) return;
    const { types, databases } = this;
    this.keys++;
    types.set(type, (types.get(type) ?? 0) + 1);
    if (databases.size < MAX_LISTED_DATABASES || databases.has(database))
      databases.set(database, (databases.get(database) ?? 0) + 1);
    if (expireAt !== undefined && Number(expireAt) <= this.now) return void this.expired++;
    const slot = this.slots[slotOfKey(key)] as SlotContents;
    slot.keys++;
    slot.bytes += bytes;
    if (database > (slot.highest?.database ?? 0)) slot.highest = { database, key: exampleOf(key) };
    const feature = type === 'stream' || type === 'dump' ? type : hasExpiringFields ? 'expiring-fields' : undefined;
    if (feature === undefined) return;
    const known = slot.features.get(feature) ?? { database, key: exampleOf(key), count: 0 };
    known.count++;
    slot.features.set(feature, known);
  }
}

export function nameOf({ database, key }: NamedKey): string {
  return `${database} ${key.toString('latin1')}`;
}

/** A key is a view that would keep its whole chunk alive. A message shows less of it than this. */
function exampleOf(key: Buffer): Buffer {
  return Buffer.from(key.subarray(0, 256));
}

export interface OpenBackup {
  readonly file: BackupFile;
  /** From the pass that has verified the file. It also counts the records that a later one replaces. */
  readonly atMost: Contents;
  /** It may take another pass. */
  contents(): Promise<Contents>;
}

/** Fails with `bad-backup` unless the file is whole. The caller must close it. */
export async function openBackup(
  { name, source, filter, isPartial }: BackupInput,
  signal: AbortSignal,
): Promise<OpenBackup> {
  const atMost = new Contents(filter);
  let isExact = true;
  const onRecord = (record: FileRecord): void => {
    isExact &&= record.kind === 'first';
    atMost.add(record);
  };
  const file = await BackupFile.open(name, source, { signal, isPartial, onRecord });
  const count = async (): Promise<Contents> => {
    if (isExact && file.end.isEnd) return atMost;
    const contents = new Contents(filter);
    for await (const records of file.records(false)) for (const record of records) contents.add(record);
    return contents;
  };
  let counting: Promise<Contents> | undefined;
  return { file, atMost, contents: () => (counting ??= count()) };
}
