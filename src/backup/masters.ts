/** The masters of a product, opened as the sources of a backup. */
import type { Context } from '../clients/context.js';
import { readInfo } from '../clients/server-info.js';
import { failed } from '../model/errors.js';
import type { KeyFilter } from '../model/glob.js';
import { isOwnKey } from '../model/keys.js';
import { ALL_SLOTS, slotOfKey } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import type { SourceGroup } from '../product/sources.js';
import type { GroupKeys } from '../sync/sides.js';
import type { StraySources } from '../sync/strays.js';
import { ServerSource } from '../transfer/redis/server-source.js';

export class Masters implements StraySources {
  private readonly owners: (SourceGroup | undefined)[] = [];
  private readonly servers = new Map<SourceGroup, ServerSource>();

  private constructor(readonly sources: readonly SourceGroup[]) {
    for (const source of sources) for (const slot of source.slots) this.owners[slot] = source;
  }

  static async use<T>(
    context: Context,
    sources: readonly SourceGroup[],
    filter: KeyFilter,
    work: (masters: Masters) => Promise<T>,
  ): Promise<T> {
    const masters = new Masters(sources);
    const open = (source: SourceGroup): Promise<ServerSource> =>
      ServerSource.open(context, {
        address: source.master,
        // A script can leave a key on any group, whatever its slot.
        slots: ALL_SLOTS,
        takes: (key) => !isOwnKey(key) && filter.matches(key),
        sinkRoundTripMs: 0,
        confirmMaster: () => masters.confirmMaster(source),
      });
    try {
      await allEnded(sources.map(async (source) => masters.servers.set(source, await open(source))));
      return await work(masters);
    } finally {
      for (const server of masters.servers.values()) server.close();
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

  byOwner(database: number, keys: readonly Buffer[]): GroupKeys[] {
    const owners = new Set(keys.map((key) => this.ownerOf(key)));
    return [...owners].map((source) => ({
      source,
      database,
      keys: keys.filter((key) => this.ownerOf(key) === source),
    }));
  }

  async absent({ source, database, keys }: GroupKeys): Promise<readonly Buffer[]> {
    return source === undefined ? keys : this.server(source).absent({ database, keys });
  }

  private async confirmMaster(source: SourceGroup): Promise<void> {
    if ((await readInfo(this.server(source).reader.source, 'replication')).isMaster) return;
    throw failed('not-a-master', `${source.master} is no longer the master of group ${source.group}`, {
      hint: 'codis-admin check',
    });
  }
}
