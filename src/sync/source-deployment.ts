/** Another deployment as the source of a copy: a server, a cluster or a Codis product. */
import type { Context } from '../clients/context.js';
import { isReplyError } from '../clients/redis.js';
import type { Remotes } from '../clients/remotes.js';
import { failed, hasCode, refused } from '../model/errors.js';
import { ALL_SLOTS } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import { readMaster } from '../product/sources.js';
import type { SourceGroup } from '../product/sources.js';
import { TargetClient } from '../target/client.js';
import { Databases } from '../target/databases.js';
import { CODIS_SHARDING } from '../target/hash-slots.js';
import type { Sharding } from '../target/hash-slots.js';
import { remotesOf } from '../target/node.js';
import type { TargetAccess } from '../target/node.js';
import { readMigratingSlots, readSlotMap } from '../target/slot-map.js';
import type { SlotMap } from '../target/slot-map.js';
import { FailoverDetector } from '../target/watch.js';

export class SourceDeployment {
  readonly name: string;
  readonly isCluster: boolean;
  /** A single server counts as one group that has all of Codis's slots. */
  readonly sharding: Sharding;
  readonly remotes: Remotes;
  private readonly failoverDetector: FailoverDetector;
  /** A cluster's nodes as last seen, since any of them may be down. */
  private nodes: readonly string[];

  private constructor(
    private readonly access: TargetAccess,
    /** It is closed, and says only what kind of deployment this is. */
    private readonly client: TargetClient,
  ) {
    [this.name, this.isCluster, this.nodes] = [client.name, client.isCluster, client.addresses];
    this.sharding = client.isCluster ? client.sharding : CODIS_SHARDING;
    this.remotes = remotesOf(access);
    this.failoverDetector = new FailoverDetector(access);
  }

  /** The caller closes it. */
  static async open(access: TargetAccess, knownNodes: readonly string[] = []): Promise<SourceDeployment> {
    const client = await TargetClient.open(access, [access.url.address, ...knownNodes]);
    client.close();
    return new SourceDeployment(access, client);
  }

  /** Undefined while slots move, since their owners may not have all of their keys. */
  async read(): Promise<readonly SourceGroup[] | undefined> {
    const { access, remotes } = this;
    if (access.readGroups !== undefined) return access.readGroups();
    if (this.isCluster) return this.readCluster();
    const source = await readMaster(remotes, { group: 1, master: access.url.address, slots: ALL_SLOTS }).catch(
      (error: unknown) => {
        if (!hasCode(error, 'not-a-master')) throw error;
        throw failed(error.code, `${this.name} is a replica`, { hint: 'give the URL of its master' });
      },
    );
    await this.failoverDetector.confirmNoneIsPromoted(source.info);
    return [source];
  }

  /** As `read`, before a run. It also asks any Sentinels, which takes up to two seconds. */
  async readSettled(): Promise<readonly SourceGroup[]> {
    const sources = await this.read();
    if (sources === undefined)
      throw refused('move-unfinished', `slots are moving on ${this.name}`, { hint: 'try again when that has ended' });
    if (this.access.readGroups === undefined && !this.isCluster)
      await allEnded(sources.map(({ info }) => this.failoverDetector.confirmWithSentinels(info)));
    return sources;
  }

  /** As a cluster and some services have. They refuse to be asked for a key in any other. */
  async hasOneDatabase(): Promise<boolean> {
    if (this.access.readGroups !== undefined) return false;
    try {
      await this.remotes.withConnection(this.nodes[0] ?? '', (connection) => connection.select(1));
      return false;
    } catch (error) {
      if (isReplyError(error)) return true;
      throw error;
    }
  }

  /** How a cutover to this deployment maps Codis's databases. */
  databasesFor(chosen: number | undefined): Databases {
    return Databases.choose(chosen, this.client);
  }

  /** For work whose servers are this deployment's. */
  contextIn({ settings, report, signal }: Context): Context {
    return { settings, report, signal, remotes: this.remotes };
  }

  close(): void {
    this.remotes.close();
  }

  private async readCluster(): Promise<SourceGroup[] | undefined> {
    const { remotes } = this;
    const { owners, replicas } = await this.readSlotMap(this.nodes);
    const slotsByMaster = new Map<string, number[]>();
    owners.forEach((master, hashSlot) => {
      if (master === undefined) {
        throw failed('sources-changed', `no master of ${this.name} serves hash slot ${hashSlot}`, {
          hint: 'mend that cluster first, as with redis-cli --cluster fix',
        });
      }
      if (slotsByMaster.get(master)?.push(hashSlot) === undefined) slotsByMaster.set(master, [hashSlot]);
    });
    const masters = [...slotsByMaster].map(([master, slots], index) => ({ group: index + 1, master, slots }));
    const [sources, migrating] = await Promise.all([
      allEnded(masters.map((each) => readMaster(remotes, each))),
      allEnded(masters.map(async ({ master }) => readMigratingSlots(await remotes.server(master)))),
    ]);
    this.nodes = [...slotsByMaster.keys(), ...[...replicas.values()].flat()];
    return migrating.flat().length === 0 ? sources : undefined;
  }

  private async readSlotMap([first = '', ...others]: readonly string[]): Promise<SlotMap> {
    try {
      return await readSlotMap(await this.remotes.server(first));
    } catch (error) {
      if (others.length === 0 || !hasCode(error, 'server-unreachable')) throw error;
      return this.readSlotMap(others);
    }
  }
}
