/** A verified backup file, as the source of a transfer. Nothing writes it, so its feed is silent. */
import type { KeyFilter } from '../model/glob.js';
import { ALL_SLOTS } from '../model/slots.js';
import type { Feed, Page, Source } from '../transfer/interfaces.js';
import { PAGE_BYTES } from '../transfer/redis/page-reader.js';
import { PAGE_KEYS } from '../transfer/step-queue.js';
import { nameOf } from './contents.js';
import type { BackupFile } from './file/reader.js';
import type { FileRecord } from './file/records.js';

/** A server takes some milliseconds for this many. */
const PAGE_WORDS = 10_000;
const nothing = (): Promise<void> => Promise.resolve();

export class FileSource implements Source {
  readonly slots = ALL_SLOTS;
  /** A file cannot be read by name, so each record waits here from the scan until the sink takes it. */
  private readonly waiting = new Map<Buffer, FileRecord>();

  constructor(
    private readonly file: BackupFile,
    private readonly filter: KeyFilter,
    readonly roundTripMs: number,
  ) {}

  get name(): string {
    return this.file.name;
  }

  /** A big key comes once for each of its parts. */
  async *scan(): AsyncGenerator<Page> {
    const bigTypes = new Map<string, string | undefined>();
    let page = { database: 0, keys: [] as Buffer[], bytes: 0, words: 0 };
    for await (const records of this.file.records(true)) {
      for (const record of records) {
        const { kind, database, key } = record;
        const isWhole = kind === 'first' || kind === 'change';
        if ((isWhole && record.type === undefined) || !this.filter.matches(key)) continue;
        if (!isWhole) bigTypes.set(nameOf(record), (record.type ??= bigTypes.get(nameOf(record))));
        if (kind === 'end') bigTypes.delete(nameOf(record));
        if (
          database !== page.database ||
          page.keys.length === PAGE_KEYS ||
          page.bytes > PAGE_BYTES / 2 ||
          page.words > PAGE_WORDS
        ) {
          if (page.keys.length > 0) yield page;
          page = { database, keys: [], bytes: 0, words: 0 };
        }
        this.waiting.set(key, record);
        page.keys.push(key);
        page.bytes += record.bytes;
        page.words += record.words;
      }
    }
    if (page.keys.length > 0) yield page;
  }

  /** The records of a page that the scan has given. Each can be taken once. */
  take({ keys }: Page): FileRecord[] {
    return keys.map((key) => {
      const record = this.waiting.get(key) as FileRecord;
      this.waiting.delete(key);
      return record;
    });
  }

  databases(): Promise<readonly number[]> {
    return Promise.resolve([]);
  }

  absent(): Promise<readonly Buffer[]> {
    return Promise.resolve([]);
  }

  notExpired({ keys }: Page): Promise<readonly Buffer[]> {
    return Promise.resolve(keys);
  }

  watch(): Promise<Feed> {
    return Promise.resolve({ barrier: nothing, close: nothing });
  }

  confirmIntact(): Promise<void> {
    return nothing();
  }
}
