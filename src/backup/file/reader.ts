/** Reads a backup file: first all of it, to verify it, and then as often as needed, for the records that count. */
import { randomUUID } from 'node:crypto';
import { open, rm } from 'node:fs/promises';
import type { FileHandle } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { addAbortSignal, pipeline } from 'node:stream';
import type { Readable } from 'node:stream';
import { createGunzip } from 'node:zlib';
import { CodisError, failed, usage } from '../../model/errors.js';
import { throwIfStopped } from '../../model/stop.js';
import type { Checkpoint, Header } from './format.js';
import { isInShare, LastRecords } from './names.js';
import type { Share } from './names.js';
import { describeSystemError } from './output.js';
import { Damage } from './parser.js';
import { RecordReader } from './records.js';
import type { FileRecord } from './records.js';

export interface ReadOptions {
  readonly signal: AbortSignal;
  /** For the file of a deletion that was killed in the middle of a write: take it up to its last checkpoint. */
  readonly isPartial?: boolean;
  /** Sees each record while the file is verified, those that a later one replaces too. */
  readonly onRecord?: (record: FileRecord) => void;
  readonly maxChangedKeys?: number;
}

const CHUNK_BYTES = 256 * 1024;
/** Their table takes 40 MB. A file with more is read once for each share of them. */
const MAX_CHANGED_KEYS = 1_500_000;
/** By which their number is estimated. */
const SAMPLE: Share = { index: 0, count: 256 };

export class BackupFile {
  header!: Header;
  /** It lacks `isEnd` in the file of a deletion that did not finish. */
  end!: Checkpoint & { readonly records: number };
  /** The code of each function library. */
  libraries: readonly Buffer[] = [];
  /** Whether a record may replace another. */
  private hasChanges = false;
  private shares = 1;
  /** Of the whole file, if one table holds them. */
  private lastRecords: LastRecords | undefined;

  private constructor(
    readonly name: string,
    /** It stays open, so every pass reads the same file, even if a newer backup takes its name. */
    private readonly file: FileHandle,
    readonly bytes: number,
    private readonly options: ReadOptions,
  ) {}

  /** Fails with `bad-backup` unless the file is whole. The caller must `close` it. */
  static async open(name: string, input: string | Readable, options: ReadOptions): Promise<BackupFile> {
    const file = await openInput(name, input, options.signal);
    try {
      const backup = new BackupFile(name, file, (await file.stat()).size, options);
      await backup.verify();
      return backup;
    } catch (error) {
      await file.close();
      throw error;
    }
  }

  /** Undefined unless the file begins as a backup does. */
  static async headerOf(path: string, signal: AbortSignal): Promise<Header | undefined> {
    const file = await openInput(path, path, signal);
    const reader = new RecordReader(false);
    try {
      const passing = new BackupFile(path, file, (await file.stat()).size, { signal }).pass(reader);
      while (reader.header === undefined && !(await passing.next()).done);
      await passing.return(undefined);
    } catch {
      throwIfStopped(signal);
    } finally {
      await file.close();
    }
    return reader.header;
  }

  /** The last record of each key, and the parts that follow it if the key is big. Those of one key come in order. */
  async *records(keepsValues: boolean): AsyncGenerator<FileRecord[]> {
    for (let index = 0; index < this.shares; index++) {
      const share = { index, count: this.shares };
      const last = this.lastRecords ?? (await this.findLastRecords(share));
      const counts = ({ kind, number, database, key }: FileRecord): boolean => {
        if (!isInShare(share, database, key)) return false;
        const latest = last.get(database, key);
        return kind === 'first' ? latest === 0 : number >= latest;
      };
      for await (const records of this.verifiedPass(keepsValues))
        yield this.hasChanges ? records.filter(counts) : records;
    }
  }

  close(): Promise<void> {
    return this.file.close();
  }

  private async verify(): Promise<void> {
    const { isPartial, onRecord, maxChangedKeys = MAX_CHANGED_KEYS } = this.options;
    const reader = new RecordReader(false);
    let last: LastRecords | undefined = new LastRecords();
    const sample = new LastRecords();
    let damage: Damage | undefined;
    try {
      for await (const records of this.pass(reader)) {
        for (const record of records) {
          onRecord?.(record);
          if (!replacesOthers(record)) continue;
          this.hasChanges = true;
          if (isInShare(SAMPLE, record.database, record.key)) sample.set(record.database, record.key, record.number);
          last?.set(record.database, record.key, record.number);
          if (last?.size === maxChangedKeys) last = undefined;
        }
      }
      const isWhole = reader.isSealed && (reader.checkpoint?.isEnd === true || reader.header?.kind === 'deletion');
      if (!isWhole) throw new Damage('it is cut short');
    } catch (error) {
      if (!(error instanceof Damage)) throw error;
      damage = error;
    }
    const { header, checkpoint } = reader;
    if (header === undefined) {
      throw usage('bad-backup', `${this.name} is not a backup, or its beginning is damaged or cut short`, {
        hint: 'name a file that backup create wrote; an RDB file goes through a spare server and key import',
      });
    }
    const hasGoodPart = header.kind === 'deletion' && checkpoint !== undefined;
    if (damage !== undefined && !(isPartial && hasGoodPart)) throw this.damaged(damage, hasGoodPart);
    [this.header, this.end] = [header, checkpoint as typeof this.end];
    this.libraries = reader.libraries;
    // What comes after the last checkpoint replaces nothing.
    this.lastRecords = damage === undefined ? last : undefined;
    if (last === undefined) this.shares = 1 + Math.ceil((SAMPLE.count * sample.size) / maxChangedKeys);
  }

  private damaged({ message }: Damage, hasGoodPart = false): CodisError {
    return usage('bad-backup', `${this.name} is damaged: ${message}`, {
      hint: hasGoodPart
        ? 'if key delete was killed while it wrote the file, add --partial, which takes the part that is whole'
        : 'use another copy of it, or an earlier backup',
    });
  }

  private async findLastRecords(share: Share): Promise<LastRecords> {
    const last = new LastRecords();
    for await (const records of this.verifiedPass(false)) {
      for (const record of records) {
        const { database, key, number } = record;
        if (replacesOthers(record) && isInShare(share, database, key)) last.set(database, key, number);
      }
    }
    return last;
  }

  /** Reads what was verified, and fails if that is no longer what the file has. */
  private async *verifiedPass(keepsValues: boolean): AsyncGenerator<FileRecord[]> {
    const { end } = this;
    const reader = new RecordReader(keepsValues);
    const hasReachedEnd = (): boolean => reader.checkpoint?.sha256 === end.sha256;
    try {
      for await (const records of this.pass(reader)) {
        yield end.isEnd ? records : records.filter(({ number }) => number <= end.records);
        if (hasReachedEnd()) return;
      }
    } catch (error) {
      if (!(error instanceof Damage)) throw error;
      yield reader.take().filter(({ number }) => hasReachedEnd() && number <= end.records);
    }
    if (hasReachedEnd()) return;
    throw failed('bad-backup', `${this.name} has changed since it was verified`, { hint: 'run the command again' });
  }

  private async *pass(reader: RecordReader): AsyncGenerator<FileRecord[]> {
    const gunzip = createGunzip({ chunkSize: CHUNK_BYTES });
    try {
      for await (const chunk of pipeline(this.chunks(), gunzip, () => undefined) as AsyncIterable<Buffer>) {
        throwIfStopped(this.options.signal);
        reader.read(chunk);
        yield reader.take();
      }
    } catch (error) {
      const { code = '' } = error as NodeJS.ErrnoException;
      if (error instanceof Damage || error instanceof CodisError) throw error;
      if (!code.startsWith('Z_')) throw cannotRead(this.name, error);
      throw new Damage(code === 'Z_BUF_ERROR' ? 'it is cut short' : 'it does not decompress');
    }
    // zlib stops without a word at bytes that begin no block.
    if (gunzip.bytesWritten < this.bytes) throw new Damage('it does not decompress');
  }

  private async *chunks(): AsyncGenerator<Buffer> {
    for (let position = 0; position < this.bytes;) {
      const size = Math.min(CHUNK_BYTES, this.bytes - position);
      const { buffer, bytesRead } = await this.file.read(Buffer.allocUnsafe(size), 0, size, position);
      if (bytesRead === 0) return;
      position += bytesRead;
      yield buffer.subarray(0, bytesRead);
    }
  }
}

function replacesOthers({ kind }: FileRecord): boolean {
  return kind === 'change' || kind === 'begin';
}

async function openInput(name: string, input: string | Readable, signal: AbortSignal): Promise<FileHandle> {
  if (typeof input !== 'string') return spool(name, input, signal);
  const file = await open(input, 'r').catch((error: unknown) => Promise.reject(cannotRead(name, error)));
  const kind = await file.stat();
  if (kind.isFile() || kind.isDirectory()) return file;
  return spool(name, file.createReadStream(), signal);
}

/** A pipe can be read only once, and nothing may be restored before its end has been seen. */
async function spool(name: string, input: Readable, signal: AbortSignal): Promise<FileHandle> {
  const path = join(tmpdir(), `codis-admin-${randomUUID()}`);
  let file: FileHandle | undefined;
  try {
    file = await open(path, 'ax+', 0o600);
    // With no name, it goes with this process however that ends.
    await rm(path);
    let isFirst = true;
    for await (const chunk of addAbortSignal(signal, input) as AsyncIterable<Buffer | string>) {
      const bytes = Buffer.from(chunk);
      await file.appendFile(bytes);
      // Endless input that is no gzip must not fill the disk.
      if (isFirst && bytes[0] !== GZIP_FIRST_BYTE) break;
      isFirst = false;
    }
    return file;
  } catch (error) {
    await file?.close();
    throwIfStopped(signal);
    throw failed('cannot-write', `cannot keep ${name} in ${tmpdir()}: ${describeSystemError(error)}`, {
      hint: 'set TMPDIR to a folder that has room for the backup',
    });
  }
}

const GZIP_FIRST_BYTE = 0x1f;

function cannotRead(name: string, error: unknown): CodisError {
  return usage('bad-file', `cannot read ${name}: ${describeSystemError(error)}`, { hint: 'check the name' });
}
