/** Compares the types of modules. */
import { isDeepStrictEqual } from 'node:util';
import { asFields, asList, asNumber, asText, isReplyError } from '../../clients/redis.js';
import type { Argument, Reply } from '../../clients/redis.js';
import { noRoomToRead } from '../redis/page-reader.js';
import type { PageReader } from '../redis/page-reader.js';
import { callBoth } from './sequences.js';
import type { PageReaders } from './sequences.js';

/** A dump ends with the version of its format, and a checksum. */
const DUMP_FOOTER_BYTES = 10;
const VECTOR_SET_FIELDS = ['quant-type', 'vector-dim', 'projection-input-dim', 'size', 'attributes-count'];
const MOST_VECTORS_AT_ONCE = 500;
/** For an element's name and attributes. */
const ELEMENT_BYTES = 1024;

export function sameModuleValue(readers: PageReaders, key: Buffer, type: string): Promise<boolean> {
  return type === 'vectorset' ? sameVectorSet(readers, key) : sameDump(readers, key);
}

/** For a type that has no commands that we know. */
async function sameDump(readers: PageReaders, key: Buffer): Promise<boolean> {
  const [first, second] = await Promise.all(readers.map((reader) => readDump(reader, key)));
  if (!Buffer.isBuffer(first) || !Buffer.isBuffer(second)) return false;
  return first.subarray(0, -DUMP_FOOTER_BYTES).equals(second.subarray(0, -DUMP_FOOTER_BYTES));
}

async function readDump(reader: PageReader, key: Buffer): Promise<Reply | undefined> {
  const [usage] = await Promise.all([reader.memoryUsage(key), reader.room.refresh()]);
  if (usage > reader.room.largestReply) throw noRoomToRead(reader.name, key, usage);
  return (await reader.callAll(usage, [['DUMP', key]]))[0];
}

/** Its dump has the nodes of its index in an order that changes with each load. */
async function sameVectorSet(readers: PageReaders, key: Buffer): Promise<boolean> {
  const [first, second] = (await callBoth(readers, ['VINFO', key])).map(asFields);
  if (!VECTOR_SET_FIELDS.every((name) => asText(first?.get(name)) === asText(second?.get(name)))) return false;
  const bytesEach = 4 * asNumber(first?.get('vector-dim')) + ELEMENT_BYTES;
  const pageBytes = Math.min(...readers.map((reader) => reader.pageBytes));
  const count = Math.max(1, Math.min(MOST_VECTORS_AT_ONCE, Math.floor(pageBytes / bytesEach)));
  for await (const names of elementsOf(readers[0], key, count, asNumber(first?.get('size')))) {
    const commands = names.flatMap((name): Argument[][] => [
      ['VEMB', key, name, 'RAW'],
      ['VGETATTR', key, name],
    ]);
    const [ours, theirs] = await Promise.all(readers.map((reader) => reader.callAll(count * bytesEach, commands)));
    if (!isDeepStrictEqual(ours, theirs)) return false;
  }
  return true;
}

async function* elementsOf(reader: PageReader, key: Buffer, count: number, size: number): AsyncGenerator<Buffer[]> {
  try {
    for (let from: Argument = '-'; ;) {
      const names = asList(await reader.call(['VRANGE', key, from, '+', count])) as Buffer[];
      yield names;
      if (names.length < count) return;
      from = Buffer.concat([Buffer.from('('), names.at(-1) as Buffer]);
    }
  } catch (error) {
    if (!isReplyError(error, /unknown command/i)) throw error;
  }
  // Before Redis 8.4, the names can only be listed all at once.
  const names = asList(await reader.call(['VRANDMEMBER', key, size])) as Buffer[];
  for (let at = 0; at < names.length; at += count) yield names.slice(at, at + count);
}
