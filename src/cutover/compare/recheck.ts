/**
 * Rechecks keys that differ from outside a run, where whatever follows the writes may lag: it compares them again after longer and
 * longer waits. A key that never matches is different, unless both sides keep changing it.
 */
import { createHash } from 'node:crypto';
import pLimit from 'p-limit';
import { asNumber, asText, isReplyError } from '../../clients/redis.js';
import type { Reply } from '../../clients/redis.js';
import { countDifferences } from '../../model/cutover-report.js';
import { allEnded, pause } from '../../model/stop.js';
import { isMemberType, MemberReader } from '../../transfer/redis/member-reader.js';
import type { Call, Collection } from '../../transfer/redis/member-reader.js';
import { LENGTH_COMMANDS } from '../../transfer/redis/scripts.js';
import type { ValueComparer } from '../../transfer/values/comparer.js';
import { batchedCall } from '../../transfer/values/side.js';
import type { KeyBatch, Sides } from '../sides.js';
import type { SourceGroup } from '../sources.js';
import { findSuspects, keepSuspects } from './differences.js';
import type { Differences, Suspects } from './differences.js';

const QUICK_WAITS_MS = [100, 300];
const WATCHED_WAITS_MS = [600, 1500];
/** With this many, the copy is plainly not equal, and waiting would only refine the count. */
const PLAINLY_DIFFERENT = 1000;
/** A longer value is not dumped, since that would hold its server up. */
const MOST_DUMPED = { members: 1000, bytes: 256 * 1024 };
const MOST_WATCHED_MEMBERS = 5000;
const KEYS_AT_ONCE = 100;

/** The states in which each side has been seen. */
type Seen = readonly [Set<string>, Set<string>];

interface Watched {
  readonly key: Buffer;
  readonly seen: Seen;
  /** Of a big collection, which may never be still as a whole: the members that have differed each time. */
  members?: { readonly of: Collection; readonly seen: Map<Buffer, Seen> };
}

/** Counts in `found` those of the keys that do differ, and those that could not be compared. */
export async function recheckWithBackoff(
  sides: Sides,
  batches: readonly KeyBatch[],
  found: Differences,
  signal: AbortSignal,
): Promise<void> {
  const isPatient = countDifferences(found) < PLAINLY_DIFFERENT;
  const recheck = async (batch: KeyBatch): Promise<void> => {
    let suspects = await findSuspects(sides, batch);
    const { source } = batch;
    if (!isPatient || source === undefined) return found.add(suspects);
    for (const waitMs of QUICK_WAITS_MS) {
      if (suspects.keys.length === 0) return;
      await pause(waitMs, signal);
      suspects = await findSuspects(sides, suspects);
    }
    await watch(sides, source, suspects, found, signal);
  };
  await allEnded(batches.map(recheck));
}

async function watch(
  sides: Sides,
  source: SourceGroup,
  first: Suspects,
  found: Differences,
  signal: AbortSignal,
): Promise<void> {
  const comparer = sides.comparer(source, first.database);
  const calls = sides.valueSides(source, first.database).map(batchedCall) as [Call, Call];
  const watched = new Map(first.keys.map((key): [Buffer, Watched] => [key, { key, seen: nothingSeen() }]));
  const limit = pLimit(KEYS_AT_ONCE);
  let suspects = first;
  for (const waitMs of [0, ...WATCHED_WAITS_MS]) {
    if (suspects.keys.length === 0) return;
    await pause(waitMs, signal);
    if (waitMs > 0) suspects = await findSuspects(sides, suspects);
    await allEnded(
      suspects.keys.map((key) => limit(() => look(comparer, calls, watched.get(key) as Watched).catch(unlessReplaced))),
    );
  }
  // A big key is equal once each of its members has been seen equal.
  suspects = keepSuspects(
    suspects,
    (key, verdict) => verdict !== 'value' || watched.get(key)?.members?.seen.size !== 0,
  );
  const different = keepSuspects(suspects, (key, verdict) => {
    const { seen, members } = watched.get(key) as Watched;
    const parts = members !== undefined && verdict === 'value' ? [...members.seen.values()] : [seen];
    return parts.flat().some(({ size }) => size < 2);
  });
  found.changing += suspects.keys.length - different.keys.length;
  found.add(different);
}

async function look(comparer: ValueComparer, calls: readonly [Call, Call], watched: Watched): Promise<void> {
  const { key } = watched;
  await allEnded(calls.map(async (call, side) => watched.seen[side]?.add(digest(await readState(call, key)))));
  if (watched.members === undefined) {
    const big = await bigCollection(calls, key);
    const names = big && (await fewMembers(comparer.differingMembers(big)));
    if (big === undefined || names === undefined) return;
    watched.members = { of: big, seen: new Map(names.map((name) => [name, nothingSeen()])) };
  }
  const { of, seen } = watched.members;
  const names = [...seen.keys()];
  const differing = new Set(await comparer.compareMembers(of, names));
  const values = await Promise.all(
    calls.map(async (call) => {
      const digests: string[] = [];
      for await (const page of new MemberReader(call).pagesOf(of, names)) {
        digests.push(...page.map(({ value }) => digest(value ?? null)));
      }
      return digests;
    }),
  );
  names.forEach((name, index) => {
    if (!differing.has(name)) seen.delete(name);
    seen.get(name)?.forEach((states, side) => states.add(values[side]?.[index] ?? ''));
  });
}

function nothingSeen(): Seen {
  return [new Set(), new Set()];
}

async function bigCollection([source, target]: readonly [Call, Call], key: Buffer): Promise<Collection | undefined> {
  const [type = '', otherType] = (await Promise.all([source(['TYPE', key]), target(['TYPE', key])])).map(asText);
  if (!isMemberType(type) || type !== otherType) return undefined;
  return (await new MemberReader(source).length({ key, type })) > MOST_DUMPED.members ? { key, type } : undefined;
}

/** Undefined if there are more than a lag would explain. */
async function fewMembers(pages: AsyncIterable<Buffer[]>): Promise<Buffer[] | undefined> {
  const names: Buffer[] = [];
  for await (const page of pages) {
    if (names.push(...page.map((name) => Buffer.from(name))) > MOST_WATCHED_MEMBERS) return undefined;
  }
  return names;
}

/** Enough of a value to tell that it has changed. */
async function readState(call: Call, key: Buffer): Promise<Reply> {
  const type = asText(await call(['TYPE', key]));
  const lengthCommand = LENGTH_COMMANDS[type];
  const length = lengthCommand === undefined ? 0 : asNumber(await call([lengthCommand, key]));
  if (length <= (type === 'string' ? MOST_DUMPED.bytes : MOST_DUMPED.members)) return call(['DUMP', key]);
  if (type === 'string') return [length, await call(['GETRANGE', key, 0, MOST_DUMPED.bytes])];
  if (type === 'list') return [length, ...(await Promise.all([0, -1].map((end) => call(['LINDEX', key, end]))))];
  return type === 'stream' ? Promise.all(['STREAM', 'GROUPS'].map((part) => call(['XINFO', part, key]))) : length;
}

function digest(state: Reply): string {
  const hash = createHash('sha1');
  for (const part of ([state] as unknown[]).flat(Infinity)) hash.update(Buffer.isBuffer(part) ? part : String(part));
  return hash.digest('base64');
}

function unlessReplaced(error: unknown): void {
  if (!isReplyError(error, /WRONGTYPE|no such key/)) throw error;
}
