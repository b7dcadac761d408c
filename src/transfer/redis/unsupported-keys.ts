/** Which keys a target cannot hold: one rule, for the scan before a run and for each key that the run copies. */
import { headroomOf } from '../../clients/headroom.js';
import { evalIfAllowed, ownScript, packNames } from '../../clients/lua.js';
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { asList, asNumber, asText } from '../../clients/resp.js';
import { scanDatabase } from '../../clients/scan.js';
import { describeVersion, readInfo } from '../../clients/server-info.js';
import { failed, refused } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { describeKey, isOwnKey } from '../../model/keys.js';
import { counted, formatNumber } from '../../model/quantities.js';
import { allEnded, throwIfStopped } from '../../model/stop.js';
import { PAGE_KEYS } from '../step-queue.js';
import { KeyReader } from './key-reader.js';
import type { SizedKey } from './key-reader.js';
import { describeTooLarge, largestArgument, mayBeTooLarge } from './large-values.js';
import { MemberReader, PageSize, SCAN_START } from './page-reader.js';
import { loadsDumpsOf, readTraits } from './server-traits.js';
import type { ServerTraits } from './server-traits.js';
import { isCollectionType } from './value-commands.js';

export interface UnsupportedKey {
  readonly database: number;
  readonly key: Buffer;
  /** Goes after the key's name: "is a stream, which 10.0.0.1:6379 (Redis 3.2.11) cannot hold". */
  readonly reason: string;
  /** Present if only the value's size is in the way: how to raise the limit. */
  readonly sizeHint?: string;
}

export interface UnsupportedKeys {
  /** A key that a scan lists twice counts twice, unless it is among `keys`. */
  readonly count: number;
  /** The first hundred. */
  readonly keys: readonly UnsupportedKey[];
}

export interface KeySelection {
  /** Whether the key is to be copied. All are, if absent. */
  readonly filter?: (key: Buffer) => boolean;
  /** The target's database for one of the source's, or undefined if it is not copied. The same number, if absent. */
  readonly onTarget?: (database: number) => number | undefined;
  /** The one of the targets that takes this key. If absent, each must be able to hold it. */
  readonly targetOf?: (key: Buffer) => ServerTraits;
  readonly signal?: AbortSignal;
}

const MAX_LISTED = 100;
const MAX_NAMED = 5;
const HINT = 'delete or replace such keys on the source, or use a target that can hold them';

/** A server does not tell which module a type belongs to. */
const MODULE_OF_TYPE: readonly (readonly [type: RegExp, module: RegExp])[] = [
  [/^vectorset$/, /^vectorset$/],
  [/^ReJSON-RL$/, /json$/i],
  [/^(MBbloom|CMSk-|TopK-|TDIS-|bloomfltr)/, /^bf$/],
  [/^TSDB-/, /^timeseries$/],
];

/** Undefined if the target can hold a value of this kind. */
export function whyUnsupported(
  source: ServerTraits,
  target: ServerTraits,
  { type, hasExpiringFields = false }: { readonly type: string; readonly hasExpiringFields?: boolean },
): string | undefined {
  if (type === 'stream') return target.hasStreams ? undefined : `is a stream, which ${nameOf(target)} cannot hold`;
  if (hasExpiringFields && !target.hasFieldExpiry) return `has fields that expire, which ${nameOf(target)} cannot hold`;
  if (type === 'string' || type === 'none' || isCollectionType(type)) return undefined;
  const kind = `has the type ${describeKey(Buffer.from(type))}`;
  if (!loadsDumpsOf(target, source))
    return `${kind}, which goes only as a dump, and ${nameOf(target)} cannot load that`;
  const [, module] = MODULE_OF_TYPE.find(([names]) => names.test(type)) ?? [];
  const lacksModule = module !== undefined && target.modules?.some((name) => module.test(name)) === false;
  return lacksModule ? `${kind}, whose module ${nameOf(target)} lacks` : undefined;
}

/** Whether the target can hold, and load from a dump, any value that the source can have. */
export function takesAnyDump(source: ServerTraits, target: ServerTraits): boolean {
  return loadsDumpsOf(target, source) && (source.modules ?? []).every((name) => target.modules?.includes(name) ?? true);
}

export function lacksDatabase(target: ServerTraits, database: number): string {
  return `needs a database ${database}, which ${nameOf(target)} lacks`;
}

function nameOf({ address, info }: ServerTraits): string {
  return `${address} (${describeVersion(info)})`;
}

/** The error of a run that has met such a key. */
export function keyUnsupported(key: UnsupportedKey): CodisError {
  return failed('key-unsupported', describe(key), { hint: `${HINT}; then run the command again` });
}

/** The refusal of a run, if there are such keys. */
export function unsupportedKeysRefusal(
  { count, keys }: UnsupportedKeys,
  target = 'the target',
): CodisError | undefined {
  if (count === 0) return undefined;
  const named = keys.slice(0, MAX_NAMED).map(describe);
  if (count > named.length) named.push(`and ${formatNumber(count - named.length)} more`);
  const message = `${target} cannot hold ${counted(count, 'key')}: ${named.join('; ')}`;
  const sizeHint = keys.every((key) => key.sizeHint !== undefined) ? keys[0]?.sizeHint : undefined;
  return refused(sizeHint === undefined ? 'key-unsupported' : 'key-too-large', message, { hint: sizeHint ?? HINT });
}

function describe({ database, key, reason }: UnsupportedKey): string {
  return `key ${describeKey(key)}${database === 0 ? '' : ` of database ${database}`} ${reason}`;
}

/**
 * Finds the keys of the sources that one of the targets cannot hold. It only reads, and scans only those databases in
 * which the versions and limits allow such a key. It selects databases, so the connections must not be shared ones.
 */
export async function findUnsupportedKeys(
  sources: readonly RedisConnection[],
  targets: readonly ServerTraits[],
  selection: KeySelection = {},
): Promise<UnsupportedKeys> {
  const keys: UnsupportedKey[] = [];
  let count = 0;
  await allEnded(
    sources.map(async (source) => {
      for await (const found of scanSource(source, targets, selection)) {
        if (keys.some(({ database, key }) => database === found.database && key.equals(found.key))) continue;
        // A key is a view that would keep its whole page alive.
        if (count++ < MAX_LISTED) keys.push({ ...found, key: Buffer.from(found.key) });
      }
    }),
  );
  return { count, keys };
}

async function* scanSource(
  connection: RedisConnection,
  targets: readonly ServerTraits[],
  { filter = () => true, onTarget = (database) => database, targetOf, signal }: KeySelection,
): AsyncGenerator<UnsupportedKey> {
  const [source, { keyspace, fields, usedMemory }] = await Promise.all([readTraits(connection), readInfo(connection)]);
  const reader = new KeyReader(connection, source, connection.timeoutMs);
  const targetsOf = (key: Buffer): readonly ServerTraits[] => (targetOf === undefined ? targets : [targetOf(key)]);
  const checksSizes = targets.some((target) => mayBeTooLarge(source, usedMemory, target));
  const hasOtherTypes = targets.some(
    (target) =>
      (source.hasStreams && !target.hasStreams) || (source.mayHaveOtherTypes && !takesAnyDump(source, target)),
  );
  for (const database of keyspace.keys()) {
    const wanted = onTarget(database);
    if (wanted === undefined) continue;
    const lacksIt = ({ databases = Infinity }: ServerTraits): boolean => wanted >= databases;
    const checksFields =
      source.hasFieldExpiry &&
      targets.some(({ hasFieldExpiry }) => !hasFieldExpiry) &&
      !/(subexpiry|volatile_items)=0\b/.test(fields.get(`db${database}`) ?? '');
    const [checksDatabase, checksTypes] = [targets.some(lacksIt), hasOtherTypes || checksFields];
    if (!checksDatabase && !checksTypes && !checksSizes) continue;
    for await (const page of scanDatabase(connection, database, source.roundTripMs)) {
      if (signal !== undefined) throwIfStopped(signal);
      const keys: Buffer[] = [];
      for (const key of page.filter((each) => !isOwnKey(each) && filter(each))) {
        const target = checksDatabase ? targetsOf(key).find(lacksIt) : undefined;
        if (target === undefined) keys.push(key);
        else yield { database, key, reason: lacksDatabase(target, wanted) };
      }
      for (const { key, type } of checksTypes ? await unusualKeys(connection, database, keys, checksFields) : []) {
        const value = {
          type,
          hasExpiringFields: type === 'hash' && (await hasExpiringField(connection, database, key)),
        };
        const [reason] = targetsOf(key).flatMap((target) => whyUnsupported(source, target, value) ?? []);
        if (reason !== undefined) yield { database, key, reason };
      }
      for (const size of checksSizes ? await largeKeys(reader, database, keys) : []) {
        const target = targetsOf(size.key).reduce((one, other) =>
          other.sizeLimit.largestValue < one.sizeLimit.largestValue ? other : one,
        );
        const bytes = await largestArgument(reader, database, size, target);
        if (bytes <= target.sizeLimit.largestValue) continue;
        const { reason, hint } = describeTooLarge(target, bytes);
        yield { database, key: size.key, reason, sizeHint: hint };
      }
    }
  }
}

/** Those of the keys that do not go in a batch. */
async function largeKeys(reader: KeyReader, database: number, keys: readonly Buffer[]): Promise<SizedKey[]> {
  const large: SizedKey[] = [];
  for (let at = 0; at < keys.length;) {
    const some = keys.slice(at, at + PAGE_KEYS);
    const { unread, unvisited } = await reader.readBatch(database, some, 'all', undefined, 'commands');
    large.push(...unread);
    at += some.length - unvisited.length;
  }
  return large;
}

/** A script looks at this many keys and fields, which takes some milliseconds. */
const SCRIPT_WORK = 5000;
const SHORT_HASH_FIELDS = 1000;

/**
 * Takes the packed names, and 1 if fields count. Returns how many keys it looked at, and the position and type of each
 * that not every server can hold. A long hash is among those unread.
 */
const FIND_UNUSUAL = ownScript(`
local call, keys, found, done, work = redis.call, cmsgpack.unpack(ARGV[1]), {}, 0, 0
local usual = {none = true, string = true, list = true, set = true, zset = true, hash = ARGV[2] == '0'}
local function mayExpire(key)
  if call('HLEN', key) > ${SHORT_HASH_FIELDS} then return true end
  local fields = call('HKEYS', key)
  work = work + #fields
  for _, ttl in ipairs(#fields > 0 and call('HPTTL', key, 'FIELDS', #fields, unpack(fields)) or {}) do
    if ttl >= 0 then return true end
  end
end
while done < #keys and work < ${SCRIPT_WORK} do
  done, work = done + 1, work + 1
  local kind = call('TYPE', keys[done]).ok
  if not usual[kind] and (kind ~= 'hash' or mayExpire(keys[done])) then found[#found + 1] = {done - 1, kind} end
end
return {done, found}`);

async function unusualKeys(
  connection: RedisConnection,
  database: number,
  keys: readonly Buffer[],
  checksFields: boolean,
): Promise<{ key: Buffer; type: string }[]> {
  const found: { key: Buffer; type: string }[] = [];
  for (let left = keys; left.length > 0;) {
    const reply = await evalIfAllowed(connection, database, FIND_UNUSUAL, packNames(left), Number(checksFields));
    const typeOf = async (key: Buffer, at: number): Promise<[number, string]> => [
      at,
      asText(await connection.callIn(database, ['TYPE', key])),
    ];
    const types = reply ? asList(reply[1]).map(asList) : await Promise.all(left.map(typeOf));
    for (const [at, type] of types) {
      if (checksFields || String(type) !== 'hash') found.push({ key: left[Number(at)] as Buffer, type: String(type) });
    }
    left = reply ? left.slice(asNumber(reply[0])) : [];
  }
  return found;
}

async function hasExpiringField(connection: RedisConnection, database: number, key: Buffer): Promise<boolean> {
  const reader = new MemberReader((command) => connection.callIn(database, command), {
    name: `server ${connection.address}`,
    room: headroomOf(connection),
  });
  const [hash, size] = [{ key, type: 'hash' } as const, new PageSize()];
  let cursor = SCAN_START;
  try {
    do {
      const page = await reader.scan(hash, cursor, size);
      if ((await reader.expiries(hash, page.members, 'HPTTL')).some((ttl) => ttl >= 0)) return true;
      cursor = page.cursor;
    } while (cursor !== SCAN_START);
  } catch (error) {
    if (!isReplyError(error, /WRONGTYPE/)) throw error;
  }
  return false;
}
