/** Values that a server refuses for their length. */
import { isBig, LENGTH_COMMANDS } from '../../clients/key-size.js';
import { isReplyError } from '../../clients/redis.js';
import { asList } from '../../clients/resp.js';
import type { Reply } from '../../clients/resp.js';
import { parseAddress } from '../../model/address.js';
import { formatBytes } from '../../model/quantities.js';
import { shellWord } from '../../model/shell.js';
import { formatId, idOf } from './compare-by-type.js';
import type { KeyReader, SizedKey } from './key-reader.js';
import { COMMANDS, isMemberType, PageReader, PageSize, SCAN_START } from './page-reader.js';
import type { PageRequest } from './page-reader.js';
import { loadsDumpsOf, USUAL_LARGEST_VALUE } from './server-traits.js';
import type { ServerTraits } from './server-traits.js';

/** To dump this much holds a server for some tens of milliseconds. */
export const MAX_DUMPED_STRING_BYTES = 8 * 1024 * 1024;

/** A dump is compressed, so it can fit where the string itself does not. */
export function mustGoWhole({ type, length }: SizedKey, { setting, bytes }: ServerTraits['sizeLimit']): boolean {
  return type === 'string' ? setting === 'proto-max-bulk-len' && length > bytes : !(type in LENGTH_COMMANDS);
}

/** Whether the source can have a value over the target's limit. `usedMemory` is 0 where it does not tell. */
export function mayBeTooLarge(source: ServerTraits, usedMemory: number, target: ServerTraits): boolean {
  const largest = Math.max(USUAL_LARGEST_VALUE, source.sizeLimit.largestValue);
  return target.sizeLimit.largestValue < Math.min(largest, usedMemory || Infinity);
}

/** The reason goes after the key's name. */
export function describeTooLarge(
  { address, sizeLimit }: ServerTraits,
  bytes: number,
): { reason: string; hint: string } {
  const { setting, isKnown } = sizeLimit;
  const { host, port } = parseAddress(address);
  const raise = `redis-cli -h ${shellWord(host)} -p ${port} CONFIG SET ${setting} ${2 * bytes}`;
  return {
    reason: `takes ${formatBytes(bytes)}, over the ${setting} of ${formatBytes(sizeLimit.bytes)} on ${address}`,
    hint: isKnown
      ? `raise it there and on its replicas: ${raise}`
      : `have ${setting} raised there to ${2 * bytes}, or shorten the value`,
  };
}

/** The most bytes that a copy of the key would send in one argument; 0 if it sends nothing large. */
export async function largestArgument(
  reader: KeyReader,
  database: number,
  size: SizedKey,
  target: ServerTraits,
): Promise<number> {
  if (!mustGoWhole(size, target.sizeLimit))
    return size.type !== 'string' && isBig(size) ? longestElement(reader, database, size) : 0;
  const canDump =
    loadsDumpsOf(target, reader.traits) && size.bytes <= Math.min(MAX_DUMPED_STRING_BYTES, reader.room.largestReply);
  if (!canDump || size.bytes <= target.sizeLimit.largestValue) return size.bytes;
  return (await reader.readValue(database, size, true))?.value.length ?? 0;
}

async function longestElement(reader: KeyReader, database: number, { key, type }: SizedKey): Promise<number> {
  const { source, room, traits } = reader;
  const options = { name: `server ${source.address}`, room, hasScripts: traits.hasScripts };
  const [pages, size] = [new PageReader((command) => source.callIn(database, command), options), new PageSize()];
  const command = isMemberType(type) ? COMMANDS[type].scan : type === 'list' ? 'LRANGE' : 'XRANGE';
  let from: PageRequest['from'] = command === 'XRANGE' ? '-' : SCAN_START;
  let longest = 0;
  try {
    for (;;) {
      const { elements, cursor, isLast } = await pages.read({ command, key, from }, size);
      longest = Math.max(longest, longestIn(elements));
      if (isLast) return longest;
      if (command === 'LRANGE') from = Number(from) + elements.length;
      else from = command === 'XRANGE' ? formatId(idOf(elements.at(-1)) + 1n) : cursor;
    }
  } catch (error) {
    // The key was replaced meanwhile.
    if (isReplyError(error, /WRONGTYPE/)) return 0;
    throw error;
  }
}

function longestIn(reply: Reply): number {
  if (Buffer.isBuffer(reply)) return reply.length;
  return asList(reply).reduce<number>((longest, each) => Math.max(longest, longestIn(each)), 0);
}
