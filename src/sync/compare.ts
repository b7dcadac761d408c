/** Compares a group's keys with the target and counts the differences, for a run and for `cutover verify`. */
import { readInfo } from '../clients/server-info.js';
import type { Comparison, ReportedDifference } from '../model/cutover.js';
import { keyFields } from '../model/keys.js';
import type { SourceGroup } from '../product/sources.js';
import { matchStrings } from '../target/strings.js';
import type { Difference, Page } from '../transfer/interfaces.js';
import { differencesOf } from '../transfer/redis/server-keyspace.js';
import type { Verdict } from '../transfer/redis/value-comparer.js';
import type { GroupKeys, Sides } from './sides.js';

/** Keys that are compared together have their values in memory together. */
const GROUP_BYTES = 2 * 1024 * 1024;
/** For fewer keys it is quicker to ask for each TTL than to ask whether any key has one. */
const MANY_KEYS = 200;
const TTL_COUNT_LIFETIME_MS = 500;

export class PageComparer {
  private readonly noExpiryAnswers = new Map<number, { readonly askedAt: number; readonly answer: Promise<boolean> }>();

  constructor(private readonly sides: Sides) {}

  /** Small strings, which are most keys, are settled in one round trip to each side. Only the rest are read in full. */
  async compare(group: SourceGroup, { database, keys }: Page): Promise<Difference[]> {
    if (keys.length === 0) return [];
    const { target, databases } = this.sides;
    const [server, onTarget] = [this.sides.server(group), databases.onTarget(database)];
    const [{ strings, values, absent, unread, streams, unvisited }, noneExpire] = await Promise.all([
      server.reader.readBatch(database, keys, 'strings'),
      keys.length >= MANY_KEYS && this.noneExpire(onTarget),
    ]);
    server.foundStreams(streams);
    const unmatched = strings ? await matchStrings(target, onTarget, strings, noneExpire) : [];

    // The names in a reply are not the buffers that were given.
    const read = [
      ...(Buffer.isBuffer(values) ? [] : values.map(({ key }) => key)),
      ...(strings ? unmatched.map((at) => strings.key(at)) : []),
    ];
    const names = new Set(read.map((key) => key.toString('latin1')));
    let batch = [...absent, ...(names.size === 0 ? [] : keys.filter((key) => names.has(key.toString('latin1'))))];
    const batches = [batch];
    let room = GROUP_BYTES;
    for (const { key, bytes } of unread) {
      if (room <= 0) batches.push((batch = []));
      room = (room <= 0 ? GROUP_BYTES : room) - bytes;
      batch.push(key);
    }
    const found: Difference[] = [];
    for (const some of batches)
      found.push(...differencesOf(some, await this.sides.comparer(group, database).compare(some)));
    return found.concat(await this.compare(group, { database, keys: unvisited }));
  }

  /** Whether the target says that no key of the database has a TTL. A field that it leaves out says nothing. */
  private noneExpire(database: number): Promise<boolean> {
    const last = this.noExpiryAnswers.get(database);
    if (last !== undefined && performance.now() - last.askedAt < TTL_COUNT_LIFETIME_MS) return last.answer;
    const answer = this.sides.target
      .masters()
      .then((masters) => Promise.all(masters.map(({ control }) => readInfo(control, 'keyspace'))))
      .then((infos) => infos.every(({ fields }) => /expires=0(,|$)/.test(fields.get(`db${database}`) ?? '')));
    this.noExpiryAnswers.set(database, { askedAt: performance.now(), answer });
    return answer;
  }
}

export type Unequal = Exclude<Verdict, 'same' | 'gone'>;

/** Keys that differed when they were last compared, and how. */
export interface Mismatches extends GroupKeys {
  readonly verdicts: readonly Unequal[];
}

const EXAMPLES_OF_A_KIND = 10;

/** Counts the keys that differ, and keeps a few of each kind as examples. */
export class Differences implements Comparison {
  compared = 0;
  missing = 0;
  extra = 0;
  different = 0;
  changing = 0;
  readonly examples: ReportedDifference[] = [];

  add({ database, keys, verdicts }: Omit<Mismatches, 'source'>): void {
    verdicts.forEach((verdict, index) => {
      const isOnBoth = verdict !== 'only-first' && verdict !== 'only-second';
      const kind = isOnBoth ? 'different' : verdict === 'only-first' ? 'missing' : 'extra';
      if (++this[kind] > EXAMPLES_OF_A_KIND) return;
      this.examples.push({ kind, ...(isOnBoth && { in: verdict }), database, ...keyFields(keys[index] as Buffer) });
    });
  }
}

/** Gives those of the keys that differ now. A key of a slot that no group owns can only be extra. */
export async function findMismatches(sides: Sides, batch: GroupKeys): Promise<Mismatches> {
  const { source, database, keys } = batch;
  if (source === undefined) return asExtra(batch);
  const all = await sides.comparer(source, database).compare(keys);
  const differs = (verdict: Verdict | undefined): verdict is Unequal => verdict !== 'same' && verdict !== 'gone';
  return { source, database, keys: keys.filter((_, index) => differs(all[index])), verdicts: all.filter(differs) };
}

function asExtra(batch: GroupKeys): Mismatches {
  return { ...batch, verdicts: batch.keys.map(() => 'only-second') };
}

export function filterMismatches(suspects: Mismatches, keep: (key: Buffer, verdict: Unequal) => boolean): Mismatches {
  const kept = suspects.keys.map((key, index) => keep(key, suspects.verdicts[index] as Unequal));
  const isKept = (_: unknown, index: number): boolean => kept[index] === true;
  return { ...suspects, keys: suspects.keys.filter(isKept), verdicts: suspects.verdicts.filter(isKept) };
}
