/** The source and the target, opened for reading side by side. */
import type { Context } from '../clients/context.js';
import { isReplyError } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import { readInfo } from '../clients/server-info.js';
import { failed } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { KeyFilter } from '../model/glob.js';
import { isOwnKey } from '../model/keys.js';
import { ALL_SLOTS } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import type { SourceGroup } from '../product/sources.js';
import type { TargetClient } from '../target/client.js';
import { Databases } from '../target/databases.js';
import { CODIS_SHARDING, Sharding } from '../target/hash-slots.js';
import { scanMasters } from '../target/scan.js';
import type { KeyWrite, Page } from '../transfer/interfaces.js';
import { ServerSource } from '../transfer/redis/server-source.js';
import { serverSide, ValueComparer } from '../transfer/redis/value-comparer.js';
import type { ValueSide } from '../transfer/redis/value-comparer.js';
import type { SeenScripts } from './scripts.js';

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
  /** How the sources' slots are reckoned; by default as Codis does. */
  readonly sharding?: Sharding;
  /** By default, every key is copied. */
  readonly filter?: KeyFilter;
  /** As in `SourceOptions`. */
  readonly isUnfollowed?: boolean;
  /** Gets the scripts that the sources' feeds see. */
  readonly scripts?: SeenScripts;
  /** An earlier attempt has left copies. Most are equal, so values are compared by digest and not sent. */
  readonly isRerun?: boolean;
}

export class Sides implements Endpoints {
  readonly sources: readonly SourceGroup[];
  readonly target: TargetClient;
  readonly databases: Databases;
  readonly sharding: Sharding;
  readonly filter: KeyFilter;
  readonly scripts: SeenScripts | undefined;
  readonly isRerun: boolean;
  /** Sees each write that a source's feed reports, also to keys that are not copied. */
  onWrite: ((source: SourceGroup, write: KeyWrite) => void) | undefined;
  private readonly owners: (SourceGroup | undefined)[];
  private readonly servers = new Map<SourceGroup, ServerSource>();
  private readonly comparers = new Map<string, ValueComparer>();

  private constructor(
    private readonly signal: AbortSignal,
    endpoints: Endpoints,
  ) {
    ({ sources: this.sources, target: this.target, databases: this.databases, scripts: this.scripts } = endpoints);
    ({
      sharding: this.sharding = CODIS_SHARDING,
      filter: this.filter = new KeyFilter(),
      isRerun: this.isRerun = false,
    } = endpoints);
    this.owners = new Array<SourceGroup | undefined>(this.sharding.count).fill(undefined);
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
        // A cluster's node answers for no key of another's slot.
        takes: (key) => sides.takes(key) && (sides.sharding === CODIS_SHARDING || sides.ownerOf(key) === source),
        sinkRoundTripMs,
        isUnfollowed: endpoints.isUnfollowed,
        feed: { onScript: endpoints.scripts?.add.bind(endpoints.scripts) },
        onWrite: (write) => sides.onWrite?.(source, write),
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
    return this.owners[this.sharding.slotOf(key)];
  }

  takes(key: Buffer): boolean {
    return !isOwnKey(key) && this.filter.matches(key);
  }

  /** The target's keys that the copy covers, under the numbers of the source's databases. A key can come twice. */
  async *scanTarget(
    takes = (key: Buffer): boolean => this.takes(key),
    masters?: readonly string[],
  ): AsyncGenerator<Page> {
    const { target, databases } = this;
    for await (const { database, keys } of scanMasters(target, databases.renumberedTo, masters))
      yield { database: databases.only ?? database, keys: keys.filter((key) => takes(key)) };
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

  /** The source comes first. */
  valueSides(source: SourceGroup, database: number): [ValueSide, ValueSide] {
    return [serverSide(this.connection(source), database), targetSide(this.target, this.databases.onTarget(database))];
  }

  comparer(source: SourceGroup, database: number): ValueComparer {
    const name = `${source.group}/${database}`;
    const comparer =
      this.comparers.get(name) ?? new ValueComparer(...this.valueSides(source, database), this.signal, this.isRerun);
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
    throw failed('not-a-master', `${source.master} is no longer a master`, {
      hint: 'run the command again once its failover has ended',
    });
  }
}

function targetSide(target: TargetClient, database: number): ValueSide {
  return {
    name: target.describe(),
    isOneServer: target.kind === 'server',
    room: target.room.forReads,
    send: (commands) => target.send(database, commands),
  };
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
