/** Builds a copy of a key by plain commands, which any version takes and none of which holds a server up. */
import { asList, asText } from '../../clients/redis.js';
import type { Argument } from '../../clients/redis.js';
import { failed } from '../../model/errors.js';
import { sum } from '../../model/quantities.js';
import { throwIfStopped } from '../../model/stop.js';
import { isMemberType, MemberReader, SCAN_START } from '../../transfer/redis/member-reader.js';
import type { Call, Collection } from '../../transfer/redis/member-reader.js';
import { PageSize } from '../../transfer/redis/page-size.js';
import { LENGTH_COMMANDS } from '../../transfer/redis/scripts.js';

export interface Building {
  readonly key: Buffer;
  /** The name under which the copy is built. */
  readonly draft: Buffer;
  readonly signal: AbortSignal;
}

type Parts = AsyncGenerator<Argument[][]>;

/** What a killed run leaves of a draft expires after this. */
const DRAFT_LIFE_MS = 600_000;
const STRING_PART_BYTES = 512 * 1024;

/** False if the draft did not come out as long as the key: one was written, or the other evicted, meanwhile. */
export async function buildInParts(building: Building, read: Call, write: Call): Promise<boolean> {
  const { key, draft, signal } = building;
  const type = asText(await read(['TYPE', key]));
  if (type === 'none') return false;
  for await (const commands of partsOf(building, type, read)) {
    await Promise.all([...commands, ['PEXPIRE', draft, DRAFT_LIFE_MS]].map(write));
    throwIfStopped(signal);
  }
  const length = LENGTH_COMMANDS[type] ?? 'EXISTS';
  const [original, copy] = await Promise.all([read([length, key]), write([length, draft])]);
  return asText(original) === asText(copy);
}

function partsOf(building: Building, type: string, read: Call): Parts {
  if (isMemberType(type)) return memberParts(building.draft, { key: building.key, type }, new MemberReader(read));
  if (type === 'list') return listParts(building, read);
  if (type === 'string') return stringParts(building, read);
  throw failed('redis-error', `its owner does not load the dump of this ${type}`);
}

async function* stringParts({ key, draft }: Building, read: Call): Parts {
  for (let start = 0; ; start += STRING_PART_BYTES) {
    const part = (await read(['GETRANGE', key, start, start + STRING_PART_BYTES - 1])) as Buffer;
    yield [['APPEND', draft, part]];
    if (part.length < STRING_PART_BYTES) return;
  }
}

async function* listParts({ key, draft }: Building, read: Call): Parts {
  const size = new PageSize();
  for (let start = 0; ;) {
    const elements = asList(await read(['LRANGE', key, start, start + size.count - 1])) as Buffer[];
    if (elements.length === 0) return;
    yield [['RPUSH', draft, ...elements]];
    start += elements.length;
    size.adjust(elements.length, sum(elements.map(({ length }) => length)));
  }
}

async function* memberParts(draft: Buffer, collection: Collection, reader: MemberReader): Parts {
  const size = new PageSize();
  const name = { hash: 'HMSET', set: 'SADD', zset: 'ZADD' }[collection.type];
  let cursor = SCAN_START;
  do {
    const { members, ...page } = await reader.scan(collection, cursor, size);
    cursor = page.cursor;
    if (members.length === 0) continue;
    const words = members.flatMap(
      ({ name: member, value = '' }) => ({ HMSET: [member, value], ZADD: [value, member] })[name] ?? [member],
    );
    const deadlines = await reader.expiries(collection, members, 'HPEXPIRETIME');
    const expiries = members.flatMap(({ name: field }, index) => {
      const deadline = deadlines[index] ?? -1;
      return deadline < 0 ? [] : [['HPEXPIREAT', draft, deadline, 'FIELDS', 1, field]];
    });
    yield [[name, draft, ...words], ...expiries];
  } while (cursor !== SCAN_START);
}
