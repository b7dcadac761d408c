/** Reads keys as plain commands, for a sink that is no server. It changes nothing on the source. */
import { allEnded } from '../../model/stop.js';
import type { Page } from '../interfaces.js';
import type { KeyCommand } from './destination.js';
import type { ExpireTime } from './expiry.js';
import { inGroups } from './key-reader.js';
import type { KeyReader, KeyValue, SizedKey } from './key-reader.js';
import { commandsOf, isCollectionType } from './value-commands.js';
import type { Contents } from './value-commands.js';

export interface KeyAsCommands {
  readonly key: Buffer;
  readonly type: string;
  /** They build the value on a key that does not exist. A module's type has only a RESTORE. */
  readonly commands: readonly KeyCommand[];
  /** The commands do not set it. It is by the source's clock, like the times within the commands. */
  readonly expireTime: ExpireTime;
}

export interface CommandBatch {
  readonly values: readonly KeyAsCommands[];
  /** Keys that do not exist, or were replaced or grew much while they were read. A feed reports those writes. */
  readonly absent: readonly Buffer[];
  /** Keys that must be read in parts. */
  readonly big: readonly SizedKey[];
}

/** Each key of the page is in one list of one batch. A batch has at most some 2 MB, and less if the source is full. */
export async function* readAsCommands(reader: KeyReader, { database, keys }: Page): AsyncGenerator<CommandBatch> {
  const isBig = (size: SizedKey): boolean => reader.needsParts(size, 'commands');
  const readOne = async (size: SizedKey): Promise<KeyAsCommands | undefined> => {
    if (isCollectionType(size.type)) {
      const contents = await reader.readContents(database, size);
      return contents && ofContents(contents);
    }
    const value = await reader.readValue(database, size, size.type !== 'string');
    return value && ofValue(value, size.type);
  };
  for (let left = keys; left.length > 0;) {
    const batch = await reader.readBatch(database, left, 'nothing', undefined, 'commands');
    const strings = (batch.values as KeyValue[]).map((value) => ofValue(value, 'string'));
    yield {
      values: [...strings, ...batch.contents.map(ofContents)],
      absent: batch.absent,
      big: batch.unread.filter(isBig),
    };
    const small = batch.unread.filter((size) => !isBig(size));
    for (const { members } of inGroups(small, reader.room.limit)) {
      const read = await allEnded(members.map(readOne));
      const absent = members.filter((_, index) => read[index] === undefined).map(({ key }) => key);
      yield { values: read.filter((value) => value !== undefined), absent, big: [] };
    }
    left = batch.unvisited;
  }
}

function ofValue({ key, value, isDump, expireTime }: KeyValue, type: string): KeyAsCommands {
  return { key, type, commands: [isDump ? ['RESTORE', key, 0, value] : ['SET', key, value]], expireTime };
}

function ofContents(contents: Contents): KeyAsCommands {
  const { key, type, expireTime } = contents;
  return { key, type, commands: commandsOf(contents, { shiftMs: 0, hasStreamCounters: true }), expireTime };
}
