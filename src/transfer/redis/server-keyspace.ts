/** Lists and looks up the keys of one server, and compares them with another's. It only reads. */
import { LARGE_MARK, readDigests, sameDigest } from '../../clients/compare-scripts.js';
import type { PageDigest } from '../../clients/compare-scripts.js';
import { headroomOf } from '../../clients/headroom.js';
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { asList, asNumber, asText } from '../../clients/resp.js';
import type { Reply } from '../../clients/resp.js';
import { namesThatFit, pageSizeFor, scanDatabase } from '../../clients/scan.js';
import { readDatabases } from '../../clients/server-info.js';
import { isServerLocalKey } from '../../model/keys.js';
import { SLOT_COUNT, slotOfKey } from '../../model/slots.js';
import type { Difference, Keyspace, Page } from '../interfaces.js';
import { PAGE_KEYS } from '../step-queue.js';
import { sameTtl, toleranceSince } from './expiry.js';
import { serverSide, ValueComparer } from './value-comparer.js';
import type { Verdict } from './value-comparer.js';

/** A name keeps its whole reply in memory, so a page that is not full goes out after this many replies. */
const MAX_HELD_REPLIES = 50;
const MAX_SCANS_OF_A_SLOT = 3;
const KEYS_IN_PART = 32;

interface SlotCursor {
  readonly slot: number;
  readonly cursor: string;
  /** How many keys the slot had when the scan began, and how many names have come since. */
  readonly expected: number;
  readonly seen: number;
  readonly scans: number;
  readonly lastPage?: readonly Buffer[];
}

export class ServerKeyspace implements Keyspace {
  readonly name: string;
  private hasSlotCommands = true;

  /** This class selects databases, so the connection must not be a shared one. */
  constructor(readonly connection: RedisConnection) {
    this.name = `server ${connection.address}`;
  }

  databases(): Promise<number[]> {
    return readDatabases(this.connection);
  }

  /** A codis-server lists just the slots. Any other server is scanned whole. */
  async *scan(slots: readonly number[], listDatabases = () => this.databases()): AsyncGenerator<Page> {
    const since = performance.now();
    const [databases] = await Promise.all([listDatabases(), headroomOf(this.connection).refresh()]);
    const roundTripMs = performance.now() - since;
    const wanted = new Uint8Array(SLOT_COUNT);
    for (const slot of slots) wanted[slot] = 1;
    for (const database of databases) {
      const counts = await this.countSlots(database);
      const replies = counts
        ? this.scanSlots(database, slots, counts, pageSizeFor(roundTripMs))
        : scanDatabase(this.connection, database, roundTripMs);
      let [keys, held] = [[] as Buffer[], 0];
      for await (const reply of replies) {
        for (const key of reply) {
          if ((!counts && wanted[slotOfKey(key)] === 0) || isServerLocalKey(key) || keys.push(key) < PAGE_KEYS)
            continue;
          yield { database, keys };
          [keys, held] = [[], 0];
        }
        if (++held < MAX_HELD_REPLIES) continue;
        yield { database, keys };
        [keys, held] = [[], 0];
      }
      if (keys.length > 0) yield { database, keys };
    }
  }

  /** The server usually has all of the keys or none, which one EXISTS shows. */
  async absent({ database, keys }: Page): Promise<readonly Buffer[]> {
    if (keys.length === 0) return keys;
    const found = await this.connection.callIn(database, ['EXISTS', ...keys]).then(asNumber, (error: unknown) => {
      if (!isReplyError(error, /DB index/i)) throw error;
      return 0;
    });
    if (found === keys.length) return [];
    if (found === 0) return keys;
    const size = keys.length > 2 * KEYS_IN_PART ? KEYS_IN_PART : 1;
    const parts = Array.from({ length: Math.ceil(keys.length / size) }, (_, index) =>
      this.absent({ database, keys: keys.slice(index * size, (index + 1) * size) }),
    );
    return (await Promise.all(parts)).flat();
  }

  digest({ database, keys }: Page, withTtls?: boolean): Promise<PageDigest> {
    return readDigests(this.connection, database, keys, withTtls);
  }

  /** Keys by slot, for the slots that have any. Undefined where the server keeps no such counts. */
  async countSlots(database: number, first = 0, count = SLOT_COUNT): Promise<Map<number, number> | undefined> {
    if (!this.hasSlotCommands) return undefined;
    try {
      const pairs = asList(await this.connection.callIn(database, ['SLOTSINFO', first, count])).map(asList);
      return new Map(pairs.map(([slot, keys]) => [asNumber(slot), asNumber(keys)]));
    } catch (error) {
      if (isReplyError(error, /DB index/i)) return new Map();
      if (!isReplyError(error, /unknown command/i)) throw error;
      this.hasSlotCommands = false;
      return undefined;
    }
  }

  /** Several slots are read side by side, and the next replies are on their way while the caller works. */
  private async *scanSlots(
    database: number,
    slots: readonly number[],
    counts: ReadonlyMap<number, number>,
    keysAtOnce: number,
  ): AsyncGenerator<Buffer[]> {
    const waiting = slots
      .filter((slot) => counts.has(slot))
      .map((slot): SlotCursor => ({ slot, cursor: '0', expected: counts.get(slot) ?? 0, seen: 0, scans: 1 }));
    const ask = (): Promise<Buffer[][]> | undefined => {
      const asked: Promise<Buffer[]>[] = [];
      for (let keys = 0; keys < namesThatFit(this.connection, 2 * keysAtOnce) && waiting.length > 0;) {
        const at = waiting.shift() as SlotCursor;
        keys += Math.min(PAGE_KEYS, Math.max(1, at.expected - at.seen));
        asked.push(this.scanSlot(database, at, (next) => waiting.unshift(next)));
      }
      const replies = asked.length === 0 ? undefined : Promise.all(asked);
      // Should the caller leave early, nobody awaits these replies.
      replies?.catch(() => undefined);
      return replies;
    };
    for (let next = ask(); next !== undefined;) {
      const replies = await next;
      next = ask();
      yield replies.flat();
    }
  }

  private async scanSlot(database: number, at: SlotCursor, requeue: (next: SlotCursor) => void): Promise<Buffer[]> {
    const [{ cursor, keys }, counts] = await Promise.all([
      this.readSlotPage(database, at.slot, at.cursor),
      at.cursor === '0' ? undefined : this.countSlots(database, at.slot, 1),
    ]);
    const count = counts?.get(at.slot) ?? 0;
    if (count > 0) keys.push(...(await this.skippedKeys(database, at, keys, Math.min(count, at.expected))));
    const seen = at.seen + keys.length;
    if (cursor !== '0') requeue({ ...at, cursor, seen, lastPage: keys });
    else if (at.cursor !== '0' && seen < at.expected && at.scans < MAX_SCANS_OF_A_SLOT) {
      // The count may have dipped and risen between two pages, so a scan that came up short is repeated too.
      if (seen < count || count < at.expected / 2)
        requeue({ slot: at.slot, cursor, expected: count, seen: 0, scans: at.scans + 1 });
    }
    return keys;
  }

  /**
   * While a table shrinks, Redis 3.2 lists only a part of the bucket at which a scan resumes, if the cursor is too large
   * for the new table. No count shows that, since duplicates and deleted keys make up for it. But a table never shrinks
   * to fewer buckets than keys, so such a cursor can be told, and its bucket is read again from the start.
   */
  private async skippedKeys(database: number, at: SlotCursor, page: Buffer[], count: number): Promise<Buffer[]> {
    const fewestBuckets = 2 ** Math.ceil(Math.log2(Math.max(1, count)));
    if (Number(at.cursor) < fewestBuckets) return [];
    const { keys } = await this.readSlotPage(database, at.slot, String(Number(at.cursor) % fewestBuckets));
    const listed = new Set([...(at.lastPage ?? []), ...page].map((key) => key.toString('latin1')));
    return keys.filter((key) => !listed.has(key.toString('latin1')));
  }

  private async readSlotPage(database: number, slot: number, at: string): Promise<{ cursor: string; keys: Buffer[] }> {
    const command = ['SLOTSSCAN', slot, at, 'COUNT', namesThatFit(this.connection, PAGE_KEYS)];
    const [next, names]: Reply[] = asList(await this.connection.callIn(database, command));
    return { cursor: asText(next), keys: asList(names) as Buffer[] };
  }
}

const KINDS: Partial<Record<Verdict, Difference['kind']>> = {
  'only-first': 'missing',
  'only-second': 'extra',
  type: 'type',
  value: 'value',
  ttl: 'ttl',
};

/** Compares a page of keys on two servers by digest. Only keys whose digests are inconclusive are read. */
export async function compareServers(source: ServerKeyspace, sink: ServerKeyspace, page: Page): Promise<Difference[]> {
  const start = performance.now();
  const [first, second] = await Promise.all([source.digest(page, true), sink.digest(page, true)]);
  const toleranceMs = toleranceSince(start);
  const areAllSame = first.digests.equals(second.digests) && !first.digests.includes(LARGE_MARK);
  if (areAllSame && first.ttls.length + second.ttls.length === 0) return [];
  // A key that is on neither has no TTL either.
  const ttlOf = (ttl = -1): number => Math.max(-1, ttl);
  const unsure = page.keys.filter(
    (_, at) =>
      !(areAllSame || sameDigest(first.digests, second.digests, at)) ||
      !sameTtl(ttlOf(first.ttls[at]), ttlOf(second.ttls[at]), toleranceMs),
  );
  const sides = [serverSide(source.connection, page.database), serverSide(sink.connection, page.database)] as const;
  return differencesOf(unsure, await new ValueComparer(...sides).compare(unsure));
}

/** Takes the verdict on each key, with the source as the first side. */
export function differencesOf(keys: readonly Buffer[], verdicts: readonly Verdict[]): Difference[] {
  return keys.flatMap((key, index) => {
    const kind = KINDS[verdicts[index] as Verdict];
    return kind === undefined ? [] : [{ key, kind }];
  });
}
