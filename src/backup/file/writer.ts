/** Appends keys to a backup file. The order of the calls is the order in the file. */
import { createHash } from 'node:crypto';
import { promisify } from 'node:util';
import { gzip } from 'node:zlib';
import { bulkRequestOf } from '../../clients/bulk.js';
import type { Command } from '../../clients/bulk.js';
import { failed } from '../../model/errors.js';
import { describeKey } from '../../model/keys.js';
import { formatBytes, sum } from '../../model/quantities.js';
import type { KeyAsCommands } from '../../transfer/redis/command-reader.js';
import { keyOf } from '../../transfer/redis/destination.js';
import type { KeyCommand } from '../../transfer/redis/destination.js';
import { shiftedExpireTime } from '../../transfer/redis/expiry.js';
import type { ExpireTime } from '../../transfer/redis/expiry.js';
import { CLEAR, FORMAT, MAX_NAME_BYTES, MAX_WORDS, VERSION } from './format.js';
import type { Header, Note, Section } from './format.js';
import { SeenNames } from './names.js';
import type { Output } from './output.js';

/** Each is compressed by itself, so that other cores can do that. */
const BLOCK_BYTES = 1024 * 1024;
const MAX_QUEUED_BYTES = 4 * BLOCK_BYTES;
const USUAL_KEYS = 8_000_000;
const compress = promisify(gzip);

export class BackupWriter {
  /** Compressed, as far as they have been written. */
  bytes = 0;
  /** Of the keys that have been added. */
  readonly names: SeenNames;
  private readonly hash = createHash('sha256');
  private commands = 0;
  private section: Section | undefined;
  private database: number | undefined;
  private block: Buffer[] = [];
  private blockBytes = 0;
  /** The blocks on their way out, oldest first. After one has failed, all the later ones fail. */
  private readonly queue: { readonly bytes: number; readonly written: Promise<void> }[] = [];
  private queuedBytes = 0;
  private lastWrite = Promise.resolve();
  private hasFailed = false;

  constructor(
    private readonly output: Output,
    header: Pick<Header, 'kind' | 'product' | 'match' | 'productKeys' | 'metadata'>,
  ) {
    this.names = new SeenNames(header.productKeys ?? USUAL_KEYS);
    const whole: Header = { format: FORMAT, version: VERSION, startedAt: new Date().toISOString(), ...header };
    const json = Buffer.from(JSON.stringify(whole));
    if (json.length > MAX_NAME_BYTES) {
      throw failed('too-large', `the metadata is larger than the limit of ${formatBytes(MAX_NAME_BYTES)}`, {
        hint: 'codis-admin config dump shows it',
      });
    }
    this.append([['ECHO', json]]);
  }

  get name(): string {
    return this.output.name;
  }

  /** A key may be added again, and the last time counts. */
  addKeys(database: number, values: readonly KeyAsCommands[]): void {
    const [first, again] = [[] as KeyCommand[], [] as KeyCommand[]];
    for (const { key, commands: own, expireTime } of values) {
      // A reader must remember each key that may come twice, and no other.
      const commands = this.names.add(database, key) ? first : again;
      if (own[0]?.[0] !== 'SET') commands.push([CLEAR, key]);
      for (const command of own) commands.push(command);
      if (expireTime !== 'never') commands.push(expiryCommand(key, expireTime));
    }
    this.add('keys', database, first);
    this.add('changes', database, again);
  }

  addRemovals(database: number, keys: readonly Buffer[]): void {
    this.add(
      'changes',
      database,
      keys.filter((key) => this.names.mayHave(database, key)).map((key) => [CLEAR, key]),
    );
  }

  /** Whatever the file has of the key no longer counts. Other keys may come between its parts. */
  beginBigKey(database: number, key: Buffer): void {
    this.names.add(database, key);
    this.add('parts', database, [[CLEAR, key]]);
  }

  addParts(database: number, commands: readonly KeyCommand[]): void {
    this.add('parts', database, commands);
  }

  /** The TTL comes last. Loaded after it has run out, it would delete the key, and a later part would revive a piece. */
  endBigKey(database: number, key: Buffer, length: number | null, expireTime: ExpireTime): void {
    this.enter('parts', database);
    this.note({ length });
    this.addParts(database, [expireTime === 'never' ? ['PERSIST', key] : expiryCommand(key, expireTime)]);
  }

  /** Takes the code of all the function libraries. */
  addLibraries(libraries: readonly Buffer[]): void {
    if (sum(libraries.map(({ length }) => length)) > MAX_NAME_BYTES) {
      throw failed('too-large', `the functions are larger than the limit of ${formatBytes(MAX_NAME_BYTES)}`, {
        hint: "to back up only the keys, add --match '*'",
      });
    }
    for (const code of libraries) this.append([['FUNCTION', 'LOAD', code]]);
  }

  /** Waits while the output lags, and throws what it has failed with. Call it after each batch. */
  async drain(maxBytes = MAX_QUEUED_BYTES): Promise<void> {
    if (this.hasFailed) await this.lastWrite;
    while (this.queuedBytes > maxBytes) await this.queue[0]?.written;
  }

  /** For a file of a deletion. Once this returns, all that was added is on the disk, and can be restored. */
  async checkpoint(): Promise<void> {
    await this.seal(new Date(), false);
    await this.output.sync();
  }

  async finish(at = new Date()): Promise<void> {
    await this.seal(at, true);
    await this.output.finish();
  }

  /** After a failure. A file of a deletion keeps what it had at its last checkpoint. Never fails. */
  async abandon(): Promise<void> {
    await this.lastWrite.catch(() => undefined);
    await this.output.abandon();
  }

  private add(section: Section, database: number, commands: readonly KeyCommand[]): void {
    if (commands.length === 0) return;
    const huge = commands.find((command) => command.length > MAX_WORDS || keyOf(command).length > MAX_NAME_BYTES);
    if (huge !== undefined) {
      throw failed(
        'key-too-large',
        `the name or an entry of key ${describeKey(keyOf(huge))} is too long for a backup`,
        {
          hint: 'leave it out with --match',
        },
      );
    }
    this.enter(section, database);
    this.append(commands);
  }

  private enter(section: Section, database: number): void {
    if (section !== this.section) this.note({ section });
    if (database !== this.database) this.append([['SELECT', database]]);
    [this.section, this.database] = [section, database];
  }

  private note(note: Note): void {
    this.append([['ECHO', JSON.stringify(note)]]);
  }

  private append(commands: readonly Command[]): void {
    const { frames } = bulkRequestOf(commands);
    this.hash.update(frames);
    this.commands += commands.length;
    this.block.push(frames);
    if ((this.blockBytes += frames.length) >= BLOCK_BYTES) this.sendBlock();
  }

  private seal(at: Date, isEnd: boolean): Promise<void> {
    this.note({ commands: this.commands, sha256: this.hash.copy().digest('hex'), at: at.toISOString(), isEnd });
    if (this.blockBytes > 0) this.sendBlock();
    return this.lastWrite;
  }

  private sendBlock(): void {
    const bytes = this.blockBytes;
    const compressing = compress(Buffer.concat(this.block), { level: 1, chunkSize: BLOCK_BYTES / 4 });
    [this.block, this.blockBytes] = [[], 0];
    this.lastWrite = Promise.all([compressing, this.lastWrite]).then(async ([compressed]) => {
      await this.output.write(compressed);
      this.bytes += compressed.length;
      this.queuedBytes -= bytes;
      this.queue.shift();
    });
    // `drain` and `seal` throw it.
    this.lastWrite.catch(() => (this.hasFailed = true));
    this.queue.push({ bytes, written: this.lastWrite });
    this.queuedBytes += bytes;
  }
}

function expiryCommand(key: Buffer, expireTime: bigint): KeyCommand {
  return ['PEXPIREAT', key, shiftedExpireTime(expireTime, 0)];
}
