/** Makes members of a key's copy equal to those on the source. Call one method at a time, lest an older value land last. */
import { allEnded } from '../../model/stop.js';
import { asNumber } from '../../remote/redis.js';
import type { Reply } from '../../remote/redis.js';
import { clockShiftMs, readDeadline, shiftedDeadline } from '../deadlines.js';
import type { KeyCommand, MemberType } from '../destination.js';
import { bytesOf, COMMANDS, SCAN_START } from '../member-reader.js';
import type { Call, Collection, Member, MemberReader } from '../member-reader.js';
import { PageSize } from '../page-size.js';
import type { ServerTraits } from '../server-traits.js';

/** Each is bound to the key's database. */
export interface BigKeyEnds {
  /** `call` must give exact integers. */
  readonly source: { readonly call: Call; readonly traits: ServerTraits };
  /** `send` runs the commands in order, and fails on an error reply. */
  readonly target: {
    readonly send: (commands: readonly KeyCommand[]) => Promise<Reply[]>;
    readonly traits: ServerTraits;
  };
  /** Deletes on the target, without blocking it. */
  readonly deleter: {
    deleteKeys(keys: readonly Buffer[]): Promise<void>;
    deleteMembers(key: Buffer, type: MemberType, members: readonly Buffer[]): Promise<void>;
  };
  /** The barrier of the feed that reports the key's writes. */
  readonly barrier: () => Promise<void>;
}

export interface Lengths {
  readonly length: number;
  /** How many more members the copy has than the source. */
  readonly surplus: number;
}

const PAGES_AT_ONCE = 4;
const ADD = { hash: 'HMSET', set: 'SADD', zset: 'ZADD' } as const;

export class MemberCopier {
  readonly pageSize = new PageSize();
  isScanned = false;
  /** Fields that expire leave each server at its own time, so the two lengths prove nothing. */
  hasExpiringFields = false;
  private cursor = SCAN_START;
  private copyExpires = false;
  private readonly shiftMs: number;

  /** The target must not have the key. */
  constructor(
    readonly collection: Collection,
    private readonly reader: MemberReader,
    private readonly ends: BigKeyEnds,
  ) {
    this.shiftMs = clockShiftMs(ends.source.traits.clock, ends.target.traits.clock);
  }

  /** Reads each page while it stores the one before. Gives how many members it copied. */
  async copyPages(): Promise<number> {
    let [copied, commands] = [0, [] as KeyCommand[]];
    const readPage = async (): Promise<void> => {
      const { cursor, members } = await this.reader.scan(this.collection, this.cursor, this.pageSize);
      commands = (await this.changesFor(members)).additions;
      [this.cursor, this.isScanned, copied] = [cursor, cursor === SCAN_START, copied + members.length];
    };
    const store = async (): Promise<void> => void (commands.length > 0 && (await this.ends.target.send(commands)));
    for (let page = 0; page < PAGES_AT_ONCE && !this.isScanned; page++) await allEnded([store(), readPage()]);
    await store();
    return copied;
  }

  /** Copies these members, and after the scan the key's TTL. Gives undefined if the key or its copy has expired. */
  async copyMembers(names: readonly Buffer[]): Promise<Lengths | undefined> {
    const { collection, reader } = this;
    const { source, target, deleter } = this.ends;
    const { key, type } = collection;
    const [members, sourceLength, deadline] = await Promise.all([
      reader.lookUp(collection, names),
      reader.length(collection),
      readDeadline(source.call, source.traits, key),
    ]);
    // The key went between those two answers. Its copy would else pass for exact, and lose its TTL.
    if (deadline === undefined && sourceLength > 0) return undefined;
    const present = members.filter(({ value }) => value !== undefined);
    this.pageSize.adjust(present.length, bytesOf(present));
    const { additions, gone } = await this.changesFor(members);
    if (gone.length > 0) await deleter.deleteMembers(key, type, gone);

    // The copy can expire before it hears that the key's life was extended. PERSIST then answers 0.
    const commands: KeyCommand[] = this.copyExpires ? [['PERSIST', key], ...additions] : additions;
    const expires = this.isScanned && typeof deadline === 'bigint';
    if (expires) commands.push(['PEXPIREAT', key, shiftedDeadline(deadline, this.shiftMs)]);
    const replies = await target.send([...commands, [COMMANDS[type].length, key]]);
    if (this.copyExpires && asNumber(replies[0]) === 0) return undefined;
    this.copyExpires = expires;
    const length = asNumber(replies.at(-1));
    return { length, surplus: length - sourceLength };
  }

  private async changesFor(members: readonly Member[]): Promise<{ additions: KeyCommand[]; gone: Buffer[] }> {
    const { key, type } = this.collection;
    const deadlines = await this.reader.expiries(this.collection, members, 'HPEXPIRETIME');
    const [words, expiries, gone] = [[] as Buffer[], [] as KeyCommand[], [] as Buffer[]];
    members.forEach(({ name, value }, index) => {
      const deadline = deadlines[index] ?? -1;
      if (value === undefined || deadline === -2) return void gone.push(name);
      if (type === 'set') words.push(name);
      else if (type === 'hash') words.push(name, value);
      else words.push(value, name);
      if (deadline >= 0) expiries.push(['HPEXPIREAT', key, deadline + this.shiftMs, 'FIELDS', 1, name]);
    });
    this.hasExpiringFields ||= expiries.length > 0;
    return { additions: words.length === 0 ? [] : [[ADD[type], key, ...words], ...expiries], gone };
  }
}
