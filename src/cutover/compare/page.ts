/** Compares one page of a group's keys with the target, for a run and for `cutover verify`. */
import { readInfo } from '../../clients/server-info.js';
import type { Difference, Page } from '../../transfer/interfaces.js';
import { differencesOf } from '../../transfer/redis/compare-servers.js';
import type { Sides } from '../sides.js';
import type { SourceGroup } from '../sources.js';
import { matchStrings } from '../target/strings.js';

/** Keys that are compared together have their values in memory together. */
const GROUP_BYTES = 2 * 1024 * 1024;
/** For fewer keys it is quicker to ask for each TTL than to ask whether any key has one. */
const MANY_KEYS = 200;
const TTL_COUNT_LIFETIME_MS = 500;

export class PageComparer {
  private readonly lasting = new Map<number, { readonly askedAt: number; readonly answer: Promise<boolean> }>();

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
    const last = this.lasting.get(database);
    if (last !== undefined && performance.now() - last.askedAt < TTL_COUNT_LIFETIME_MS) return last.answer;
    const answer = this.sides.target
      .masters()
      .then((masters) => Promise.all(masters.map(({ control }) => readInfo(control, 'keyspace'))))
      .then((infos) => infos.every(({ fields }) => /expires=0(,|$)/.test(fields.get(`db${database}`) ?? '')));
    this.lasting.set(database, { askedAt: performance.now(), answer });
    return answer;
  }
}
