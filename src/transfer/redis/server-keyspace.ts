/** Lists and looks up the keys of one server. It only reads. */
import { readDigests } from '../../clients/digest.js';
import type { PageDigest } from '../../clients/digest.js';
import { asList, asNumber, asText, isReplyError } from '../../clients/redis.js';
import type { RedisConnection, Reply } from '../../clients/redis.js';
import { roomOf } from '../../clients/room.js';
import { namesThatFit, pageSizeFor, scanDatabase } from '../../clients/scan.js';
import { readDatabases } from '../../clients/server-info.js';
import { isOwnKey } from '../../model/own-keys.js';
import { SLOT_COUNT, slotOfKey } from '../../model/slots.js';
import type { Keyspace, Page } from '../interfaces.js';
import { PAGE_KEYS } from '../pipeline.js';

/** A name keeps its whole reply in memory, so a page that is not full goes out after this many replies. */
const MOST_HELD_REPLIES = 50;
const MOST_SCANS_OF_A_SLOT = 3;
const KEYS_IN_PART = 32;

interface SlotCursor {
  readonly slot: number;
  readonly cursor: string;
  /** How many keys it had when the scan began, and how many names have come since. */
  readonly expected: number;
  readonly seen: number;
  readonly scans: number;
}

export class ServerKeyspace implements Keyspace {
  readonly name: string;
  private hasSlotCommands = true;

  /** It selects databases, so the connection must not be a shared one. */
  constructor(readonly connection: RedisConnection) {
    this.name = `server ${connection.address}`;
  }

  databases(): Promise<number[]> {
    return readDatabases(this.connection);
  }

  /** A codis-server lists just the slots. Any other server is scanned whole. */
  async *scan(slots: readonly number[], listDatabases = () => this.databases()): AsyncGenerator<Page> {
    const since = performance.now();
    const [databases] = await Promise.all([listDatabases(), roomOf(this.connection).refresh()]);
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
          if ((!counts && wanted[slotOfKey(key)] === 0) || isOwnKey(key) || keys.push(key) < PAGE_KEYS) continue;
          yield { database, keys };
          [keys, held] = [[], 0];
        }
        if (++held < MOST_HELD_REPLIES) continue;
        yield { database, keys };
        [keys, held] = [[], 0];
      }
      if (keys.length > 0) yield { database, keys };
    }
  }

  /** Usually it has all or none, which one call shows. */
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
      // Should the caller leave early, nobody awaits them.
      replies?.catch(() => undefined);
      return replies;
    };
    for (let next = ask(); next !== undefined;) {
      const replies = await next;
      next = ask();
      yield replies.flat();
    }
  }

  private async scanSlot(database: number, at: SlotCursor, goOn: (next: SlotCursor) => void): Promise<Buffer[]> {
    const command = ['SLOTSSCAN', at.slot, at.cursor, 'COUNT', namesThatFit(this.connection, PAGE_KEYS)];
    const [next, names]: Reply[] = asList(await this.connection.callIn(database, command));
    const [cursor, keys] = [asText(next), asList(names) as Buffer[]];
    const seen = at.seen + keys.length;
    if (cursor !== '0') goOn({ ...at, cursor, seen });
    else if (at.cursor !== '0' && seen < at.expected && at.scans < MOST_SCANS_OF_A_SLOT) {
      // Redis 3.2 skips keys when a table shrinks between two pages, so a scan that came up short is repeated.
      const expected = (await this.countSlots(database, at.slot, 1))?.get(at.slot) ?? 0;
      if (seen < expected || expected < at.expected / 2)
        goOn({ ...at, cursor, expected, seen: 0, scans: at.scans + 1 });
    }
    return keys;
  }
}
