/**
 * Big keys, for a file. The engine's copy of a big key asks its destination what it has, which a file cannot be asked.
 * So what it needs to know is kept here, and the types whose copiers search the destination have their own.
 */
import type { Reply } from '../clients/resp.js';
import { BigKeyCopy, PassBudget } from '../transfer/big-keys/big-key-copy.js';
import { ListCopier } from '../transfer/big-keys/list-copier.js';
import { KeyPair } from '../transfer/big-keys/part-copier.js';
import type { PartCopier } from '../transfer/big-keys/part-copier.js';
import type { Words } from '../transfer/feeds/feed.js';
import { KeyWriter } from '../transfer/redis/destination.js';
import type { Destination, KeyCommand } from '../transfer/redis/destination.js';
import type { ExpireTime } from '../transfer/redis/expiry.js';
import type { SizedKey } from '../transfer/redis/key-reader.js';
import { isMemberType } from '../transfer/redis/page-reader.js';
import type { MemberType } from '../transfer/redis/page-reader.js';
import type { ServerTraits } from '../transfer/redis/server-traits.js';
import { REMOVE_MEMBERS } from './file/format.js';
import type { BackupWriter } from './file/writer.js';
import { MemberParts } from './member-parts.js';
import { StreamParts } from './stream-parts.js';

export interface PartsTarget {
  readonly file: BackupWriter;
  /** Called after each part. It may wait. */
  drain(): Promise<void>;
  /** Called as a pass begins, and as it is dropped. */
  onPass?(isBegun: boolean): void;
}

export class BigKeyBackup extends BigKeyCopy {
  private readonly copy: CopyInFile;
  private readonly keyPair: KeyPair;

  constructor(
    target: PartsTarget,
    source: KeyPair['server'],
    database: number,
    size: SizedKey,
    budget = new PassBudget(),
  ) {
    const { reader } = source;
    // A key is a view that would keep its whole page alive.
    const key = Buffer.from(size.key);
    const copy = new CopyInFile(target, reader.traits, database, key);
    const pair = new KeyPair(database, key, source, new KeyWriter(copy, reader.traits));
    super(pair, { ...size, key }, budget, (now) => reader.needsParts(now, 'commands'));
    [this.copy, this.keyPair] = [copy, pair];
  }

  /** The file's checksum vouches for the parts. */
  override compare(): void {}

  /** Ends the key in the file, as it was in the last step. No part may follow. */
  finish(): void {
    this.copy.finish();
  }

  protected override copierFor(size: SizedKey): PartCopier {
    const { keyPair: pair, copy, key } = this;
    const { type } = size;
    copy.begin();
    if (isMemberType(type)) return new MemberParts(pair, { key, type }, copy);
    if (type === 'stream') return new StreamParts(pair, copy);
    return type === 'list' ? new ListParts(pair) : super.copierFor(size);
  }
}

/** Saves a big key that is not followed. The caller must make sure that nothing writes it meanwhile. */
export async function saveBigKey(
  file: BackupWriter,
  source: Pick<KeyPair['server'], 'name' | 'reader' | 'roundTripMs'>,
  database: number,
  size: SizedKey,
  afterStep?: (parts: number) => Promise<void>,
): Promise<boolean> {
  const { name, reader, roundTripMs } = source;
  const server = { name, reader, roundTripMs, wantCommands: () => Promise.resolve(false) };
  const big = new BigKeyBackup({ file, drain: () => file.drain() }, server, database, size);
  while (big.dirtyCount > 0 && big.passes <= 1) {
    const { parts } = await big.step({ barrier: () => Promise.resolve() });
    await afterStep?.(parts);
  }
  const isSaved = big.dirtyCount === 0 && !big.hasEnded;
  if (isSaved) big.finish();
  return isSaved;
}

/** What the file has of one key. */
class CopyInFile implements Destination {
  /** Null where it proves nothing. */
  length: number | null = 0;
  /** Commands that go in only at the end, since they cannot be taken back. */
  closing: readonly KeyCommand[] = [];
  private exists = false;
  private expireTime: ExpireTime = 'never';

  constructor(
    private readonly target: PartsTarget,
    private readonly traits: ServerTraits,
    private readonly database: number,
    private readonly key: Buffer,
  ) {}

  get name(): string {
    return this.target.file.name;
  }

  traitsFor(): ServerTraits {
    return this.traits;
  }

  begin(): void {
    this.target.file.beginBigKey(this.database, this.key);
    this.target.onPass?.(true);
    [this.exists, this.length, this.closing, this.expireTime] = [true, 0, [], 'never'];
  }

  finish(): void {
    if (!this.exists) return;
    this.target.file.addParts(this.database, this.closing);
    this.target.file.endBigKey(this.database, this.key, this.length, this.expireTime);
    this.exists = false;
  }

  async send(database: number, commands: readonly KeyCommand[]): Promise<Reply[]> {
    const parts: KeyCommand[] = [];
    const replies = commands.map((command) => this.run(command, parts));
    this.target.file.addParts(database, parts);
    if (parts.length > 0) await this.target.drain();
    return replies;
  }

  /** A new pass or a later record of the key replaces the parts. */
  deleteKeys(): Promise<void> {
    this.exists = false;
    this.target.onPass?.(false);
    return Promise.resolve();
  }

  async deleteMembers(database: number, key: Buffer, type: MemberType, members: readonly Buffer[]): Promise<void> {
    await this.send(database, [[REMOVE_MEMBERS[type], key, ...members]]);
  }

  private run(command: KeyCommand, parts: KeyCommand[]): Reply {
    const [name, , first = '', second = ''] = command;
    const length = this.length ?? 0;
    if (name === 'EXISTS') return Number(this.exists);
    if (name === 'STRLEN' || name === 'LLEN') return length;
    if (name === 'PTTL')
      return this.expireTime === 'never'
        ? -1
        : Math.max(0, Number(this.expireTime) - Date.now() - this.traits.clock.aheadMs);
    if (name === 'PERSIST' || name === 'PEXPIREAT') {
      this.expireTime = name === 'PERSIST' ? 'never' : BigInt(String(first));
      return 1;
    }
    if (name === 'SETRANGE') this.length = Math.max(length, Number(first) + (second as Buffer).length);
    else if (name === 'LPUSH' || name === 'RPUSH') this.length = length + command.length - 2;
    // The end of a trim is always counted from the tail.
    else if (name === 'LTRIM') this.length = Math.max(0, length - Number(first) + Number(second) + 1);
    else if (name === 'RESTORE') this.length = null;
    parts.push(name === 'RESTORE' ? [name, this.key, 0, second] : command);
    return null;
  }
}

class ListParts extends ListCopier {
  /** What these two change can be learned only by running them on the copy. */
  override written(name: string, words: Words): boolean {
    return name !== 'LINSERT' && name !== 'LREM' && super.written(name, words);
  }
}
