/**
 * Stores strays on their owner, and never over a key that is there, however recently a client wrote it. A key that
 * takes more than one command to store is built under a name of our own, and RENAMENX then puts it in place.
 */
import { randomUUID } from 'node:crypto';
import pLimit from 'p-limit';
import type { Context } from '../../clients/context.js';
import type { KeySize } from '../../clients/key-size.js';
import { asList, asText, isReplyError } from '../../clients/redis.js';
import type { Argument, Reply } from '../../clients/redis.js';
import { messageOf } from '../../model/errors.js';
import { nameOf } from '../../model/key-name.js';
import { OWN_KEY_PREFIX } from '../../model/own-keys.js';
import { allEnded } from '../../model/stop.js';
import { clockShiftMs, shiftedDeadline } from '../../transfer/redis/deadlines.js';
import type { Deadline } from '../../transfer/redis/deadlines.js';
import { KeyReader } from '../../transfer/redis/key-reader.js';
import type { KeyValue } from '../../transfer/redis/key-reader.js';
import { isMemberType } from '../../transfer/redis/member-reader.js';
import { buildInParts } from './build-in-parts.js';
import type { End } from './ends.js';

type Command = readonly Argument[];

const MOST_BYTES_AT_ONCE = 4 * 1024 * 1024;
const MOST_MEMBERS_AT_ONCE = 10_000;
const KEYS_IN_PARTS_AT_ONCE = 16;
const MOST_WARNINGS = 10;

/** Whether to read, store or free the key in one go would hold a server up. */
export function isLarge(size: KeySize): boolean {
  return (isMemberType(size.type) && size.length > MOST_MEMBERS_AT_ONCE) || size.bytes > MOST_BYTES_AT_ONCE;
}

export class PutBack {
  private readonly reader: KeyReader;
  private warnings = 0;

  constructor(
    private readonly context: Context,
    private readonly stray: End,
    private readonly owner: End,
  ) {
    this.reader = new KeyReader(stray.server, stray.traits, context.settings.timeoutMs);
  }

  /** Gives the keys that the owner was seen to hold as they were stored. */
  async store(database: number, sizes: readonly KeySize[]): Promise<Buffer[]> {
    const needsParts = (size: KeySize): boolean => isLarge(size) && size.type !== 'stream';
    const whole = sizes.filter((size) => !needsParts(size)).map(({ key }) => key);
    const stored: Buffer[] = [];
    const inParts = sizes.filter(needsParts).map(({ key }) => key);
    for await (const values of this.read(database, whole)) {
      const fits = ({ value }: KeyValue): boolean => value.length <= this.owner.traits.sizeLimit.largestValue;
      inParts.push(...values.filter((value) => !fits(value)).map(({ key }) => key));
      const sent = values.filter(fits);
      const outcomes = await this.transact(
        database,
        sent.map((value) => this.commandsFor(value)),
      );
      for (const [index, { key }] of sent.entries()) {
        if (outcomes[index] === 'stored') stored.push(key);
        // An older server cannot load a newer one's dump.
        else if (outcomes[index] === 'missing') inParts.push(key);
      }
    }
    const inTurn = pLimit(KEYS_IN_PARTS_AT_ONCE);
    const arrived = await allEnded(inParts.map((key) => inTurn(() => this.storeInParts(database, key))));
    return [...stored, ...inParts.filter((_, index) => arrived[index])];
  }

  private async *read(database: number, keys: readonly Buffer[]): AsyncGenerator<KeyValue[]> {
    if (keys.length === 0) return;
    const { values, unread, unvisited } = await this.reader.readBatch(database, keys, 'nothing');
    yield values as KeyValue[];
    while (unread.length > 0) {
      let bytes = 0;
      const over = unread.findIndex((each, index) => (bytes += each.bytes) > MOST_BYTES_AT_ONCE && index > 0);
      const some = unread.splice(0, over < 0 ? unread.length : over);
      const read = await Promise.all(some.map((each) => this.reader.readValue(database, each, each.type !== 'string')));
      yield read.filter((value) => value !== undefined);
    }
    yield* this.read(database, unvisited);
  }

  private commandsFor({ key, value, isDump, deadline }: KeyValue): Command[] {
    const create = (name: Buffer): Command => (isDump ? ['RESTORE', name, 0, value] : ['SETNX', name, value]);
    if (deadline === 'never') return [create(key), ['EXISTS', key]];
    const draft = draftName();
    return [create(draft), ...this.renaming(draft, key, deadline)];
  }

  private renaming(draft: Buffer, key: Buffer, deadline: Deadline): Command[] {
    const shiftMs = clockShiftMs(this.stray.traits.clock, this.owner.traits.clock);
    return [
      deadline === 'never' ? ['PERSIST', draft] : ['PEXPIREAT', draft, shiftedDeadline(deadline, shiftMs)],
      ['RENAMENX', draft, key],
      ['PEXPIRE', draft, 0],
      ['EXISTS', key],
    ];
  }

  private async storeInParts(database: number, key: Buffer): Promise<boolean> {
    const { stray, owner, context } = this;
    const draft = draftName();
    try {
      const isBuilt = await buildInParts(
        { key, draft, signal: context.signal },
        (command) => stray.server.callIn(database, command),
        (command) => owner.server.callIn(database, command),
      );
      const deadline = isBuilt ? await this.reader.readDeadline(database, key) : undefined;
      if (deadline === undefined) return false;
      return (await this.transact(database, [this.renaming(draft, key, deadline)]))[0] === 'stored';
    } catch (error) {
      if (!isReplyError(error)) throw error;
      if (this.warnings++ < MOST_WARNINGS) context.report.warn(`key ${nameOf(key)} stays: ${messageOf(error)}`);
      return false;
    } finally {
      await owner.server.callIn(database, ['PEXPIRE', draft, 0]).catch(() => undefined);
    }
  }

  /** Each list stores one key and ends with its EXISTS. No client comes between, so that speaks of what we stored. */
  private async transact(database: number, lists: readonly Command[][]): Promise<('stored' | 'taken' | 'missing')[]> {
    if (lists.length === 0) return [];
    const { server } = this.owner;
    await server.select(database);
    const timeoutMs = this.reader.timeoutFor(2 * MOST_BYTES_AT_ONCE);
    const commands = [['MULTI'], ...lists.flat(), ['EXEC']];
    const replies = asList((await allEnded(commands.map((command) => server.call(command, timeoutMs)))).at(-1));
    let start = 0;
    return lists.map((list) => {
      const own: Reply[] = replies.slice(start, (start += list.length));
      const renamed = list.findIndex(([name]) => name === 'RENAMENX');
      if (asText(own.at(-1)) !== '1') return 'missing';
      return ['OK', '1'].includes(asText(own[Math.max(0, renamed)])) ? 'stored' : 'taken';
    });
  }
}

function draftName(): Buffer {
  return Buffer.from(`${OWN_KEY_PREFIX}probe:${randomUUID()}`);
}
