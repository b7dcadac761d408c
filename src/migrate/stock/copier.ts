import { allEnded } from '../../model/stop.js';
import { asFields, asList, asNumber, asText, isReplyError } from '../../remote/redis.js';
import type { Argument, Login, RedisConnection } from '../../remote/redis.js';
import { readDatabases } from '../../remote/server-info.js';
import type { WriteContext } from '../../live/context.js';
import { blameTarget } from '../link.js';
import type { Link } from '../link.js';
import { READ_KEYS, STORE_PACK } from './scripts.js';
import { KeySet } from './write-log.js';

/** The most keys for one call. A script cannot unpack many more, and the source serves nobody meanwhile. */
export const COPY_BATCH_KEYS = 1000;
const MOST_BYTES_IN_MIGRATE = 4 * 1024 * 1024;
/** Far below any real rate, so that a big key is given time in proportion and never a false timeout. */
const SLOWEST_BYTES_PER_MS = 2000;
/** What a key costs the target beyond its bytes. */
const KEY_OVERHEAD_BYTES = 100;

interface SizedKey {
  readonly key: Buffer;
  readonly bytes: number;
}

export function migrateCommand(
  destination: Link['destination'],
  options: { readonly database: number; readonly waitMs: number } & Login,
  keys: readonly Buffer[],
): Argument[] {
  // A needless AUTH fails the call after the keys were stored.
  const { auth, user } = options;
  const login = user !== undefined ? ['AUTH2', user, auth] : auth === '' ? [] : ['AUTH', auth];
  return [
    'MIGRATE',
    ...destination,
    '',
    options.database,
    options.waitMs,
    'COPY',
    'REPLACE',
    ...login,
    'KEYS',
    ...keys,
  ];
}

/** Copies keys from source to target. It never changes the source. */
export class Copier {
  /** Every stream seen so far. */
  private readonly streams = new KeySet();
  private database = 0;
  private storing: Promise<unknown> = Promise.resolve();

  constructor(
    private readonly context: WriteContext,
    private readonly link: Link,
  ) {}

  async select(database: number): Promise<void> {
    await allEnded([this.link.source.select(database), this.link.target.select(database)]);
    this.database = database;
  }

  /** Gives the number of keys found. The target may still be storing some until `finish`. */
  async copy(keys: readonly Buffer[]): Promise<number> {
    const { source, target, memory } = this.link;
    const [count, pack, rest] = asList(await source.call(['EVAL', READ_KEYS, keys.length, ...keys]));
    await this.finish();
    const packed = asNumber(count);
    if (packed > 0 && Buffer.isBuffer(pack)) {
      await memory.admit(pack.length + packed * KEY_OVERHEAD_BYTES);
      this.storing = target.call(['EVAL', STORE_PACK, 0, pack]);
      this.storing.catch(() => undefined);
    }
    const others = asList(rest).flatMap((entry): SizedKey[] => {
      const [position = 0, bytes = 0, isStream] = asList(entry).map(asNumber);
      const key = keys[position - 1];
      if (key !== undefined && isStream) this.streams.add(key);
      return key === undefined ? [] : [{ key, bytes }];
    });
    for (const batch of batchesBySize(others)) await this.migrate(batch);
    return packed + others.length;
  }

  async finish(): Promise<void> {
    await this.storing;
  }

  /** Makes the target equal to the source for these keys, in every database. */
  async recopy(keys: readonly Buffer[]): Promise<void> {
    await this.finish();
    for (const database of await this.databases()) {
      await this.select(database);
      // Some are gone from the source, and a copy says nothing of those.
      await this.link.target.call(['UNLINK', ...keys]);
      await this.copy(keys);
    }
    await this.finish();
  }

  /** XACK, XREADGROUP and XSETID send no notice, so streams that they could have changed are always copied again. */
  async silentlyChangedStreams(slots: readonly number[]): Promise<Buffer[]> {
    const streams = this.streams.of(slots);
    const changed = new Set<Buffer>();
    for (const database of streams.length === 0 ? [] : await this.databases()) {
      await this.select(database);
      await allEnded(
        streams.map(async (key) => {
          const [here, there] = await allEnded([this.link.source, this.link.target].map((end) => readStream(end, key)));
          if (here?.groups || there?.groups || here?.lastId !== there?.lastId) changed.add(key);
        }),
      );
    }
    return [...changed];
  }

  private async databases(): Promise<Set<number>> {
    return new Set((await allEnded([readDatabases(this.link.source), readDatabases(this.link.target)])).flat());
  }

  private async migrate({ keys, bytes }: { keys: Buffer[]; bytes: number }): Promise<void> {
    const { context, link, database } = this;
    const { auth, user, timeoutMs } = context.settings;
    // A pending call to the target would time out behind a big key.
    await this.finish();
    await link.memory.admit(bytes);
    const waitMs = timeoutMs + Math.round(bytes / SLOWEST_BYTES_PER_MS);
    await link.source
      .call(migrateCommand(link.destination, { database, waitMs, auth, user }, keys), 2 * waitMs)
      .catch((error: unknown) => blameTarget(context, link, error));
  }
}

function batchesBySize(keys: readonly SizedKey[]): { keys: Buffer[]; bytes: number }[] {
  const batches: { keys: Buffer[]; bytes: number }[] = [];
  for (const { key, bytes } of keys) {
    const last = batches.at(-1);
    if (last === undefined || last.bytes + bytes > MOST_BYTES_IN_MIGRATE) batches.push({ keys: [key], bytes });
    else {
      last.keys.push(key);
      last.bytes += bytes;
    }
  }
  return batches;
}

/** Undefined where the key is no stream. */
async function readStream(
  server: RedisConnection,
  key: Buffer,
): Promise<{ groups: number; lastId: string } | undefined> {
  try {
    const fields = asFields(await server.call(['XINFO', 'STREAM', key]));
    return { groups: asNumber(fields.get('groups')), lastId: asText(fields.get('last-generated-id')) };
  } catch (error) {
    if (isReplyError(error, /no such key|WRONGTYPE/)) return undefined;
    throw error;
  }
}
