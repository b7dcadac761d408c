/**
 * Shows whether clients write to the sources of a copy, from their feeds and their own counts. A feed does not tell a
 * deletion from an expiry, but the counts do.
 */
import { exists, hasFlag } from '@ioredis/commands';
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { callsOf, listClients, readInfo } from '../../clients/server-info.js';
import { refused } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { sum } from '../../model/quantities.js';
import { allEnded } from '../../model/stop.js';
import type { SourceGroup } from '../../product/sources.js';
import type { Sides } from '../../sync/sides.js';

const MAX_WATCHED_KEYS = 1000;
/** The fields of INFO that count what a server has removed by itself. */
const OWN_REMOVALS = ['expired_keys', 'evicted_keys', 'expired_subkeys', 'expired_fields'];
/** The undo runs these itself, to claim keys and to record the settings of a feed. */
const OWN_WRITES = ['sadd', 'hset', 'hmset', 'hdel'];

/** NaN where the server does not say. */
interface WriteCalls {
  readonly all: number;
  /** Without the commands of `OWN_WRITES`, whoever has run them. */
  readonly byClients: number;
}
const UNCOUNTED: WriteCalls = { all: NaN, byClients: NaN };

/** Some of the keys that clients have changed. */
export interface Writes {
  readonly written: readonly Buffer[];
  /** It can also have keys that expired beside them. */
  readonly deleted: readonly Buffer[];
  /** The servers' counts show that clients have run write commands. */
  readonly areCounted: boolean;
}

interface Watched {
  readonly source: SourceGroup;
  /** By name, whether all that was reported is its removal. */
  readonly names: Map<string, boolean>;
  /** NaN where the server does not say. */
  removals: number;
  writeCalls: WriteCalls;
}

export class WriteWatch {
  private readonly watched = new Map<SourceGroup, Watched>();

  /** The caller runs the sources' feeds. `isWhole` says that every key of theirs is copied. */
  constructor(
    private readonly sides: Sides,
    private readonly isWhole: boolean,
  ) {
    for (const source of sides.sources)
      this.watched.set(source, { source, names: new Map(), removals: NaN, writeCalls: UNCOUNTED });
    const { only } = sides.databases;
    sides.onWrite = (source, { key, database = only, isRemoval = false }) => {
      const { names } = this.watched.get(source) as Watched;
      if (names.size >= MAX_WATCHED_KEYS || database !== (only ?? database) || !sides.takes(key)) return;
      const name = key.toString('latin1');
      names.set(name, isRemoval && names.get(name) !== false);
    };
  }

  /** Watches from now on. Expiries are counted first, so that each one that is reported is in the count. */
  async begin(): Promise<void> {
    await this.onEach(async (each) => (each.removals = await countRemovals(this.sides.connection(each.source))));
    await this.forgetEarlier();
  }

  /** After `begin`: does the same in one round trip, since clients may be waiting. */
  async forgetEarlier(): Promise<void> {
    const { sides } = this;
    await this.onEach((each) =>
      allEnded<unknown>([
        sides
          .server(each.source)
          .barrier()
          .then(() => each.names.clear()),
        countWriteCalls(sides.connection(each.source)).then((calls) => (each.writeCalls = calls)),
      ]),
    );
  }

  async read(): Promise<Writes> {
    const found = await this.onEach((each) => this.readOne(each));
    return {
      written: found.flatMap(({ written }) => written),
      deleted: found.flatMap(({ deleted }) => deleted),
      areCounted: found.some(({ areCounted }) => areCounted),
    };
  }

  private async readOne({ source, names, ...before }: Watched): Promise<Writes> {
    const [server, connection] = [this.sides.server(source), this.sides.connection(source)];
    await server.barrier();
    if (names.size === 0) return { written: [], deleted: [], areCounted: false };
    const reported = [...names].map(([name, isRemoval]) => ({ key: Buffer.from(name, 'latin1'), isRemoval }));
    const keys = reported.flatMap(({ key, isRemoval }) => (isRemoval ? [] : [key]));
    const databases = await server.databases();
    const present = new Set(
      (await allEnded(databases.map((database) => server.notExpired({ database, keys }, true)))).flat(),
    );
    const gone = reported.flatMap(({ key }) => (present.has(key) ? [] : [key]));
    // Last, so that they cover each key that was found gone.
    const [removals, writeCalls] = await Promise.all([countRemovals(connection), countWriteCalls(connection)]);
    const areCounted = Math.abs(writeCalls.byClients - before.writeCalls.byClients) > 0;
    const exceedsExpiries = writeCalls.all !== before.writeCalls.all && gone.length > removals - before.removals;
    // Where others have keys too, the commands may be theirs.
    const areDeleted = exceedsExpiries || (areCounted && this.isWhole);
    return { written: [...present], deleted: areDeleted ? gone : [], areCounted };
  }

  private onEach<T>(work: (each: Watched) => Promise<T>): Promise<T[]> {
    return allEnded([...this.watched.values()].map(work));
  }
}

/** The connections whose last command was a write, however long ago. None where a service allows no CLIENT LIST. */
export async function findWriters(sides: Sides): Promise<string[]> {
  const list = (source: SourceGroup): ReturnType<typeof listClients> =>
    listClients(sides.connection(source)).catch((error: unknown) =>
      isReplyError(error) ? [] : Promise.reject(error as Error),
    );
  return (await allEnded(sides.sources.map(list)))
    .flat()
    .filter((client) => isWrite(client.get('cmd') ?? '') && !client.get('name')?.startsWith('codis-admin'))
    .map((client) => `${client.get('addr')} (${client.get('cmd')?.toUpperCase()})`);
}

export function targetWritten(evidence: string): CodisError {
  return refused('target-written', `clients still write to the target past the proxies: ${evidence}`, {
    hint: 'stop them, or point them at the proxies; CLIENT LIST on the target shows who they are',
  });
}

async function countRemovals(connection: RedisConnection): Promise<number> {
  const { fields } = await readInfo(connection, 'stats');
  return fields.has('expired_keys') ? sum(OWN_REMOVALS.map((name) => Number(fields.get(name) ?? 0))) : NaN;
}

async function countWriteCalls(connection: RedisConnection): Promise<WriteCalls> {
  const info = await readInfo(connection, 'commandstats');
  if (info.fields.size === 0) return UNCOUNTED;
  const all = callsOf(info, ...[...info.fields.keys()].map((name) => name.replace('cmdstat_', '')).filter(isWrite));
  return { all, byClients: all - callsOf(info, ...OWN_WRITES) };
}

function isWrite(command: string): boolean {
  return exists(command) && hasFlag(command, 'write');
}
