/** Compares a group's keys with the target and counts the differences, for a run and for `cutover verify`. */
import { isReplyError } from '../clients/redis.js';
import { readInfo } from '../clients/server-info.js';
import type { Comparison, ReportedDifference } from '../model/cutover.js';
import { keyFields } from '../model/keys.js';
import { allEnded } from '../model/stop.js';
import type { SourceGroup } from '../product/sources.js';
import { matchStrings } from '../target/strings.js';
import type { Difference, Page } from '../transfer/interfaces.js';
import { differencesOf, unprovenByDigest } from '../transfer/redis/server-keyspace.js';
import type { Verdict } from '../transfer/redis/value-comparer.js';
import type { GroupKeys, Sides } from './sides.js';

/** Keys that are compared together have their values in memory together. */
const GROUP_BYTES = 2 * 1024 * 1024;
/** For fewer keys it is quicker to ask for each TTL than to ask whether any key has one. */
const MANY_KEYS = 200;
const TTL_COUNT_LIFETIME_MS = 500;
/** Fewer keys are read at once, which saves the round trip for their digests. */
const DIGESTED_KEYS = 32;
/** After a page with few small strings, this many are compared by digest before the next look for such strings. */
const DIGESTED_PAGES = 16;
/** From this size on, the servers hash a string in less time than this process takes to receive it twice. */
const DIGESTED_BYTES = 2048;
const AFTER_REFUSAL_MS = 5000;

export class PageComparer {
  private readonly noExpiryAnswers = new Map<number, { readonly askedAt: number; readonly answer: Promise<boolean> }>();
  private readonly pagesToDigest = new Map<SourceGroup, number>();
  private digestsRefusedAt = -Infinity;

  constructor(private readonly sides: Sides) {}

  /**
   * Small strings that never expire are settled in one round trip to each side, and most other keys by digest. Only the
   * rest are read in full, which costs ten times as much. A rerun digests the strings too, since that sends fewer bytes.
   */
  async compare(group: SourceGroup, page: Page): Promise<Difference[]> {
    const pagesLeft = this.sides.isRerun ? Infinity : (this.pagesToDigest.get(group) ?? 0);
    if (pagesLeft === 0 || page.keys.length < DIGESTED_KEYS) return this.read(group, page, true);
    this.pagesToDigest.set(group, pagesLeft - 1);
    return this.read(group, { ...page, keys: await this.unproven(group, page) }, false);
  }

  private async read(group: SourceGroup, { database, keys }: Page, mayDigest: boolean): Promise<Difference[]> {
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
    const small = names.size === 0 ? [] : keys.filter((key) => names.has(key.toString('latin1')));
    const others = [...small, ...unread.map(({ key }) => key)];
    const digests = mayDigest && others.length >= DIGESTED_KEYS;
    const areLong = strings !== undefined && strings.count > 0 && strings.bytes.length > strings.count * DIGESTED_BYTES;
    if (areLong || (digests && others.length > (strings?.count ?? 0))) this.pagesToDigest.set(group, DIGESTED_PAGES);
    const unsure = new Set(digests ? await this.unproven(group, { database, keys: others }) : others);

    let batch = [...absent, ...small.filter((key) => unsure.has(key))];
    const batches = [batch];
    let room = GROUP_BYTES;
    for (const { key, bytes } of unread.filter(({ key }) => unsure.has(key))) {
      if (room <= 0) batches.push((batch = []));
      room = (room <= 0 ? GROUP_BYTES : room) - bytes;
      batch.push(key);
    }
    const found: Difference[] = [];
    for (const some of batches)
      found.push(...differencesOf(some, await this.sides.comparer(group, database).compare(some)));
    const rest = { database, keys: unvisited };
    return found.concat(await (mayDigest ? this.compare(group, rest) : this.read(group, rest, false)));
  }

  /** A cluster refuses a script whose key is moving between its masters, and some services refuse all of this kind. */
  private async unproven(group: SourceGroup, { database, keys }: Page): Promise<readonly Buffer[]> {
    if (performance.now() - this.digestsRefusedAt < AFTER_REFUSAL_MS) return keys;
    const { target, databases } = this.sides;
    const [source, onTarget] = [this.sides.server(group).keyspace, databases.onTarget(database)];
    const shares = new Map<string, Buffer[]>();
    for (const key of keys) {
      const master = target.ownerOf(key, onTarget);
      if (shares.get(master)?.push(key) === undefined) shares.set(master, [key]);
    }
    const digest = async ([master, share]: [string, Buffer[]]): Promise<Buffer[]> => {
      const sink = await (await target.node(master)).keyspace();
      return unprovenByDigest(source, sink, { database, keys: share }, onTarget).catch((error: unknown) => {
        if (!isReplyError(error)) throw error;
        this.digestsRefusedAt = performance.now();
        return share;
      });
    };
    return (await allEnded([...shares].map(digest))).flat();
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
