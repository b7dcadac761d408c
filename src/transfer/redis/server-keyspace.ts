/** Lists and looks up the keys of one server, and compares them with another's. It only reads. */
import { LARGE_MARK, readDigests, sameDigest } from '../../clients/compare-scripts.js';
import type { PageDigest } from '../../clients/compare-scripts.js';
import { headroomOf } from '../../clients/headroom.js';
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { asNumber } from '../../clients/resp.js';
import { populatedSlots, readSlotCounts, scanDatabase, scanSlotsAhead } from '../../clients/scan.js';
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
const KEYS_IN_PART = 32;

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
        ? scanSlotsAhead(this.connection, populatedSlots(database, slots, counts), roundTripMs)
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
    const found = await this.countExisting({ database, keys });
    if (found === keys.length) return [];
    if (found === 0) return keys;
    const size = found !== undefined && keys.length > 2 * KEYS_IN_PART ? KEYS_IN_PART : 1;
    const parts = Array.from({ length: Math.ceil(keys.length / size) }, (_, index) =>
      this.absent({ database, keys: keys.slice(index * size, (index + 1) * size) }),
    );
    return (await Promise.all(parts)).flat();
  }

  /** Undefined where the keys must be asked for one by one, as on a cluster's node. */
  private async countExisting({ database, keys }: Page): Promise<number | undefined> {
    try {
      return asNumber(await this.connection.callIn(database, ['EXISTS', ...keys]));
    } catch (error) {
      if (isReplyError(error, /DB index|SELECT is not allowed/i)) return 0;
      if (isReplyError(error, /^CROSSSLOT/)) return undefined;
      throw error;
    }
  }

  digest({ database, keys }: Page, withTtls?: boolean): Promise<PageDigest> {
    return readDigests(this.connection, database, keys, withTtls);
  }

  /** Keys by slot, for the slots that have any. Undefined where the server keeps no such counts. */
  async countSlots(database: number, first = 0, count = SLOT_COUNT): Promise<Map<number, number> | undefined> {
    if (!this.hasSlotCommands) return undefined;
    try {
      return await readSlotCounts(this.connection, { database, first, last: first + count - 1 });
    } catch (error) {
      if (isReplyError(error, /DB index/i)) return new Map();
      if (!isReplyError(error, /unknown command/i)) throw error;
      this.hasSlotCommands = false;
      return undefined;
    }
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
export async function compareServers(
  source: ServerKeyspace,
  sink: ServerKeyspace,
  page: Page,
  onStream?: (key: Buffer) => void,
): Promise<Difference[]> {
  const unsure = await unprovenByDigest(source, sink, page);
  const sides = [serverSide(source.connection, page.database), serverSide(sink.connection, page.database)] as const;
  return unsure.length === 0 ? [] : differencesOf(unsure, await new ValueComparer(...sides).compare(unsure, onStream));
}

/** The keys whose digests and TTLs do not show them to be equal. */
export async function unprovenByDigest(
  source: ServerKeyspace,
  sink: ServerKeyspace,
  page: Page,
  sinkDatabase = page.database,
): Promise<Buffer[]> {
  const start = performance.now();
  const onSink = { ...page, database: sinkDatabase };
  const [first, second] = await Promise.all([source.digest(page, true), sink.digest(onSink, true)]);
  const toleranceMs = toleranceSince(start);
  const areAllSame = first.digests.equals(second.digests) && !first.digests.includes(LARGE_MARK);
  if (areAllSame && first.ttls.length + second.ttls.length === 0) return [];
  // A key that is on neither has no TTL either.
  const ttlOf = (ttl = -1): number => Math.max(-1, ttl);
  return page.keys.filter(
    (_, at) =>
      !(areAllSame || sameDigest(first.digests, second.digests, at)) ||
      !sameTtl(ttlOf(first.ttls[at]), ttlOf(second.ttls[at]), toleranceMs),
  );
}

/** Takes the verdict on each key, with the source as the first side. */
export function differencesOf(keys: readonly Buffer[], verdicts: readonly Verdict[]): Difference[] {
  return keys.flatMap((key, index) => {
    const kind = KINDS[verdicts[index] as Verdict];
    return kind === undefined ? [] : [{ key, kind }];
  });
}
