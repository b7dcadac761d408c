/** Codis and the target, opened for reading side by side. */
import type { Context } from '../clients/context.js';
import { isReplyError } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import { scanDatabase } from '../clients/scan.js';
import { readInfo } from '../clients/server-info.js';
import type { ServerInfo } from '../clients/server-info.js';
import { failed } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { isOwnKey } from '../model/keys.js';
import { sum } from '../model/quantities.js';
import { ALL_SLOTS, SLOT_COUNT, slotOfKey } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import type { TargetClient } from '../target/client.js';
import type { Page } from '../transfer/interfaces.js';
import { ServerSource } from '../transfer/redis/server-source.js';
import { serverSide, ValueComparer } from '../transfer/redis/value-comparer.js';
import type { ValueSide } from '../transfer/redis/value-comparer.js';
import type { SourceGroup } from './sources.js';

/** Keys of one database, and the group that they are read from. */
export interface GroupKeys {
  readonly source: SourceGroup | undefined;
  readonly database: number;
  readonly keys: readonly Buffer[];
}

export interface Endpoints {
  readonly sources: readonly SourceGroup[];
  readonly target: TargetClient;
  readonly databases: Databases;
}

export class Sides implements Endpoints {
  readonly sources: readonly SourceGroup[];
  readonly target: TargetClient;
  readonly databases: Databases;
  private readonly owners = new Array<SourceGroup | undefined>(SLOT_COUNT).fill(undefined);
  private readonly servers = new Map<SourceGroup, ServerSource>();
  private readonly comparers = new Map<string, ValueComparer>();

  private constructor(
    private readonly signal: AbortSignal,
    endpoints: Endpoints,
  ) {
    ({ sources: this.sources, target: this.target, databases: this.databases } = endpoints);
    for (const source of this.sources) for (const slot of source.slots) this.owners[slot] = source;
  }

  static async use<T>(context: Context, endpoints: Endpoints, work: (sides: Sides) => Promise<T>): Promise<T> {
    const sides = new Sides(context.signal, endpoints);
    const sinkRoundTripMs = Math.max(0, ...(await endpoints.target.masters()).map(({ traits }) => traits.roundTripMs));
    const open = (source: SourceGroup): Promise<ServerSource> =>
      ServerSource.open(context, {
        address: source.master,
        // A script can leave a key on any group, whatever its slot.
        slots: ALL_SLOTS,
        database: endpoints.databases.only,
        takes: (key) => !isOwnKey(key),
        sinkRoundTripMs,
        confirmMaster: () => sides.confirmMaster(source),
      });
    try {
      await allEnded(endpoints.sources.map(async (source) => sides.servers.set(source, await open(source))));
      return await work(sides);
    } finally {
      for (const server of sides.servers.values()) server.close();
    }
  }

  ownerOf(key: Buffer): SourceGroup | undefined {
    return this.owners[slotOfKey(key)];
  }

  server(source: SourceGroup): ServerSource {
    return this.servers.get(source) as ServerSource;
  }

  groupOf(server: ServerSource): SourceGroup {
    return this.sources.find((source) => this.server(source) === server) as SourceGroup;
  }

  connection(source: SourceGroup): RedisConnection {
    return this.server(source).reader.source;
  }

  /** Codis comes first. */
  valueSides(source: SourceGroup, database: number): [ValueSide, ValueSide] {
    return [serverSide(this.connection(source), database), targetSide(this.target, this.databases.onTarget(database))];
  }

  comparer(source: SourceGroup, database: number): ValueComparer {
    const name = `${source.group}/${database}`;
    const comparer = this.comparers.get(name) ?? new ValueComparer(...this.valueSides(source, database), this.signal);
    this.comparers.set(name, comparer);
    return comparer;
  }

  byOwner(database: number, keys: readonly Buffer[], sourceOf = (key: Buffer) => this.ownerOf(key)): GroupKeys[] {
    const batches = new Map<SourceGroup | undefined, Buffer[]>();
    for (const key of keys) {
      const source = sourceOf(key);
      if (batches.get(source)?.push(key) === undefined) batches.set(source, [key]);
    }
    return [...batches].map(([source, owned]) => ({ source, database, keys: owned }));
  }

  /** Those of the keys that the batch's group lacks. */
  async absent({ source, database, keys }: GroupKeys): Promise<readonly Buffer[]> {
    return source === undefined ? keys : this.server(source).absent({ database, keys });
  }

  private async confirmMaster(source: SourceGroup): Promise<void> {
    if ((await readInfo(this.connection(source), 'replication')).isMaster) return;
    throw failed('not-a-master', `${source.master} is no longer the master of group ${source.group}`, {
      hint: 'codis-admin check',
    });
  }
}

/**
 * Which of Codis's databases go to the target, and to which of its own.
 * A single server gets each database under its own number. A cluster has only database 0, and so gets one.
 */
export class Databases {
  /** Undefined for all. */
  readonly only: number | undefined;

  constructor(
    /** `--database`. */
    readonly chosen: number | undefined,
    private readonly toCluster: boolean,
  ) {
    this.only = chosen ?? (toCluster ? 0 : undefined);
  }

  onTarget(database: number): number {
    return this.toCluster ? 0 : database;
  }

  /** Those that are copied and may have keys. */
  inUse(sources: readonly ServerInfo[]): number[] {
    if (this.only !== undefined) return [this.only];
    return [...new Set(sources.flatMap(({ keyspace }) => [...keyspace.keys()]))].sort((a, b) => a - b);
  }

  countKeys(sources: readonly ServerInfo[]): number {
    return sum(this.inUse(sources).flatMap((database) => sources.map((info) => info.keyspace.get(database) ?? 0)));
  }

  /** Keys by database, for those that are not copied. */
  leftBehind(sources: readonly ServerInfo[]): Map<number, number> {
    const left = new Map<number, number>();
    for (const [database, keys] of sources.flatMap(({ keyspace }) => [...keyspace])) {
      if (database !== (this.only ?? database)) left.set(database, (left.get(database) ?? 0) + keys);
    }
    return left;
  }
}

function targetSide(target: TargetClient, database: number): ValueSide {
  return {
    name: `the target ${target.name}`,
    isOneServer: !target.isCluster,
    send: (commands) => target.send(database, commands),
  };
}

/** The target's keys, except this tool's own, under the numbers of Codis's databases. A key can come twice. */
export async function* scanTarget(target: TargetClient, databases: Databases): AsyncGenerator<Page> {
  for (const node of await target.masters()) {
    const connection = await node.connect();
    try {
      for (const database of databases.only === undefined ? await node.databases() : [databases.only]) {
        for await (const keys of scanDatabase(connection, databases.onTarget(database), node.traits.roundTripMs)) {
          yield { database, keys: keys.filter((key) => !isOwnKey(key)) };
        }
      }
    } finally {
      connection.close();
    }
  }
}

export function targetResharded({ name }: TargetClient): CodisError {
  return failed('target-resharded', `the target ${name} was resharded during the comparison`, {
    hint: 'run the command again when the reshard has ended',
  });
}

/** It changes whenever a reshard moves a key, which a scan of one master after another can then miss. */
export async function readReshardState(target: TargetClient): Promise<string> {
  await target.confirmUnchanged();
  if (!target.isCluster) return '';
  const arrivals = (await target.masters()).map(({ control }) =>
    readInfo(control, 'commandstats').then(
      ({ fields }) => fields.get('cmdstat_restore-asking'),
      (error: unknown) => (isReplyError(error) ? undefined : Promise.reject(error as Error)),
    ),
  );
  return [...(await Promise.all(arrivals)), ...target.owners].join();
}
