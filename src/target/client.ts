/** The client of a target: a Redis or Valkey Cluster, a single server, or a Codis product. It needs no CONFIG or PSYNC. */
import { setTimeout } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import { bulkRequestOf } from '../clients/bulk.js';
import type { BulkReply, Command } from '../clients/bulk.js';
import type { Reply } from '../clients/resp.js';
import type { ServerInfo } from '../clients/server-info.js';
import { failed, hasCode } from '../model/errors.js';
import { allEnded } from '../model/stop.js';
import { keyOf } from '../transfer/redis/destination.js';
import type { KeyCommand } from '../transfer/redis/destination.js';
import type { ServerTraits } from '../transfer/redis/server-traits.js';
import { CLUSTER_SHARDING, CODIS_SHARDING, hashSlotOf, Sharding } from './hash-slots.js';
import { hasSeveralDatabases, identify } from './identify.js';
import { ledgerSetName, withoutSite } from './ledger-names.js';
import { connectToTarget, repliesOf, replyError, TargetNode } from './node.js';
import type { TargetAccess } from './node.js';
import { TargetRoom } from './room.js';
import { parseRedirection, readProductMap, readSlotMap, singleServerMap } from './slot-map.js';
import type { Redirection, SlotMap } from './slot-map.js';
import { describeTarget, formatTargetUrl } from './url.js';

const ASKING: Command = ['ASKING'];
const RETRY_MS = 10;

/**
 * It follows a reshard, but never a failover or a lost connection, since either can lose writes that were
 * acknowledged. Calls then fail, and whoever opens the target again must copy again.
 */
export class TargetClient {
  private readonly opening = new Map<string, Promise<TargetNode>>();
  private readonly nodes = new Map<string, TargetNode>();
  readonly room = new TargetRoom(this.nodes, (address) => this.describe(address));
  /** By database and name, the keys that live on another master than their slot's. */
  private readonly strays = new Map<string, string>();
  private closed = false;
  private hasEarlierLedger = false;

  private constructor(
    readonly access: TargetAccess,
    readonly kind: 'server' | 'cluster' | 'codis',
    private map: SlotMap,
    /** False where there is only database 0, as on a cluster before Valkey 9. */
    readonly hasDatabases = true,
  ) {}

  /** Tries `others`, the nodes known from before, when the one in the URL does not answer. */
  static async open(access: TargetAccess, others: readonly string[] = []): Promise<TargetClient> {
    const [address = access.url.address, ...rest] = others;
    let target: TargetClient | undefined;
    try {
      target = await TargetClient.connect(access, address);
      await target.masters();
      target.hasEarlierLedger = await target.findEarlierLedger();
      return target;
    } catch (error) {
      target?.close();
      if (rest.length === 0 || access.readGroups !== undefined) throw error;
      return TargetClient.open(access, rest);
    }
  }

  private static async connect(access: TargetAccess, address: string): Promise<TargetClient> {
    if (access.readGroups !== undefined) return new TargetClient(access, 'codis', await readProductMap(access));
    const connection = await connectToTarget(access, address);
    try {
      if ((await identify(connection)) === 'server')
        return new TargetClient(access, 'server', singleServerMap(address));
      return new TargetClient(access, 'cluster', await readSlotMap(connection), await hasSeveralDatabases(connection));
    } finally {
      connection.close();
    }
  }

  get isCluster(): boolean {
    return this.kind === 'cluster';
  }

  get hasUnlink(): boolean {
    return this.kind !== 'codis';
  }

  get sharding(): Sharding {
    return this.kind === 'codis' ? CODIS_SHARDING : CLUSTER_SHARDING;
  }

  get name(): string {
    return formatTargetUrl(this.access.url);
  }

  /** What messages call it, or one of its servers. */
  describe(server?: string): string {
    return describeTarget(this.access.url, server);
  }

  /** The last part of the names of the ledger's sets. */
  get ledgerOwner(): string {
    return this.hasEarlierLedger ? withoutSite(this.access.product) : this.access.product;
  }

  /** A cluster goes by the URL of any node. */
  isNamedBy(url: string): boolean {
    return url === this.name || this.addresses.some((address) => url.endsWith(`://${address}`));
  }

  /** Of masters and replicas, the one in the URL first. */
  get addresses(): string[] {
    return [...new Set([this.access.url.address, ...[...this.map.replicas].flat(2)])].filter(Boolean);
  }

  /** The master of each hash slot. */
  get owners(): readonly (string | undefined)[] {
    return this.map.owners;
  }

  replicasOf(master: string): readonly string[] {
    return this.map.replicas.get(master) ?? [];
  }

  /** Those that own slots, and those to which a redirection has led. */
  masters(): Promise<TargetNode[]> {
    const addresses = new Set([...this.map.replicas.keys(), ...this.opening.keys()]);
    return allEnded([...addresses].map((address) => this.node(address)));
  }

  node(address: string): Promise<TargetNode> {
    if (this.closed) return Promise.reject(failed('target-changed', `the connections to ${this.name} were closed`));
    const opening =
      this.opening.get(address) ??
      TargetNode.open(this.access, address).then(
        (node) => {
          this.nodes.set(address, node);
          if (this.closed) node.close();
          return node;
        },
        (error: unknown) => Promise.reject(this.explainUnreachable(address, error)),
      );
    this.opening.set(address, opening);
    return opening;
  }

  /** Has a key read and written on this master, where the scripts that use it find it. */
  addStray(database: number, key: Buffer, master: string): void {
    this.strays.set(`${database} ${key.toString('latin1')}`, master);
  }

  ownerOf(key: Buffer, database?: number): string {
    const holder = this.strays.size === 0 ? undefined : this.strays.get(`${database} ${key.toString('latin1')}`);
    if (holder !== undefined) return holder;
    const hashSlot = this.kind === 'server' ? 0 : this.sharding.slotOf(key);
    const owner = this.map.owners[hashSlot];
    if (owner === undefined) throw failed('target-changed', `no node of ${this.name} serves hash slot ${hashSlot}`);
    return owner;
  }

  get allTraits(): ServerTraits[] {
    return [...this.nodes.values()].map(({ traits }) => traits);
  }

  traitsFor(key: Buffer): ServerTraits {
    const node = this.nodes.get(this.ownerOf(key));
    if (node === undefined) throw failed('target-changed', `${this.name} has a new master`);
    return node.traits;
  }

  /** Reads the slot map again, and fails if any master that took our writes is one no longer. Gives their INFO. */
  async confirmUnchanged(): Promise<ServerInfo[]> {
    const masters = await this.masters();
    const maps = this.isCluster ? masters.slice(0, 1).map(({ control }) => readSlotMap(control)) : [];
    const [infos, [map]] = await Promise.all([
      allEnded(masters.map((node) => node.confirmUnchanged())),
      allEnded(maps),
      this.kind === 'codis' && this.confirmSameGroups(),
    ]);
    if (map !== undefined) {
      await allEnded([...map.replicas.keys()].map((address) => this.node(address)));
      this.map = map;
    }
    return infos;
  }

  /** An error reply fails the call. */
  async call(database: number, commands: readonly KeyCommand[], timeoutMs?: number): Promise<Reply[]> {
    return repliesOf(this.describe(), commands, await this.send(database, commands, timeoutMs));
  }

  /** Sends each command to the node that has its key. Those on one key run in order, and some may run twice. */
  async send(database: number, commands: readonly Command[], timeoutMs?: number): Promise<BulkReply[]> {
    const answers = new Array<BulkReply>(commands.length);
    const deadline = performance.now() + (timeoutMs ?? this.access.timeoutMs);
    let routes = new Map<string, number[]>();
    commands.forEach((command, index) => append(routes, this.ownerOf(keyOf(command as KeyCommand), database), index));
    for (let round = 0, asking = new Set<number>(); routes.size > 0; round++) {
      if (round > 1) await setTimeout(RETRY_MS);
      const [nextRoutes, nextAsking] = [new Map<string, number[]>(), new Set<number>()];
      await allEnded(
        [...routes].map(async ([address, indexes]) => {
          const batch: Command[] = [];
          for (const index of indexes) {
            if (asking.has(index)) batch.push(ASKING);
            batch.push(commands[index] as Command);
          }
          const received = await (
            await (await this.node(address)).writer(database)
          ).callInBulk(bulkRequestOf(batch), timeoutMs);
          // Once a command is turned away, the later ones on its key go with it, or it would land on top of them.
          const redirected = new Map<string, Redirection>();
          let position = 0;
          for (const index of indexes) {
            if (asking.has(index)) position++;
            const answer = (answers[index] = received[position++] ?? null);
            if (redirected.size === 0 && !(answer instanceof Error)) continue;
            const command = commands[index] as Command;
            const key = keyOf(command as KeyCommand);
            const name = key.toString('latin1');
            const redirection = redirected.get(name) ?? (await this.followRedirection(address, key, answer));
            if (redirection === undefined) continue;
            if (performance.now() > deadline)
              throw failed('target-changed', replyError(this.describe(address), command, answer).message);
            redirected.set(name, redirection);
            append(nextRoutes, redirection.address, index);
            if (redirection.kind === 'ASK') nextAsking.add(index);
          }
        }),
      );
      [routes, asking] = [nextRoutes, nextAsking];
    }
    return answers;
  }

  close(): void {
    this.closed = true;
    for (const node of this.nodes.values()) node.close();
  }

  /** A ledger with no site in its name may be another site's, so it counts only where this one has cut over to before. */
  private async findEarlierLedger(): Promise<boolean> {
    const { product, earlierTargets = [] } = this.access;
    if (!earlierTargets.some((url) => this.isNamedBy(url))) return false;
    const databases = new Set((await allEnded((await this.masters()).map((node) => node.databases()))).flat());
    const hasLedger = async (owner: string): Promise<boolean> => {
      const commands = this.owners.flatMap((master, hashSlot): KeyCommand[] =>
        master === undefined ? [] : [['EXISTS', ledgerSetName(this.sharding, owner, hashSlot)]],
      );
      for (const database of databases) if ((await this.call(database, commands)).includes(1)) return true;
      return false;
    };
    return (await hasLedger(withoutSite(product))) && !(await hasLedger(product));
  }

  /** Nobody typed the address of a cluster's other nodes, so the error says where it came from. */
  private explainUnreachable(address: string, error: unknown): Error {
    if (!this.isCluster || address === this.access.url.address || !hasCode(error, 'server-unreachable'))
      return error as Error;
    return failed('server-unreachable', `${this.name} announces a master at ${address}, but ${error.message}`, {
      hint: `behind NAT, set cluster-announce-ip and cluster-announce-port, or run this on the cluster's network; else ${error.hint}`,
      cause: error,
    });
  }

  /** A codis-server redirects nobody, so a write would land on a master that no longer has the slot. */
  private async confirmSameGroups(): Promise<void> {
    if (isDeepStrictEqual((await readProductMap(this.access)).owners, this.map.owners)) return;
    throw failed('target-changed', `the slots or the masters of ${this.name} have changed`);
  }

  /** Where to try again; undefined if the answer is final. */
  private async followRedirection(address: string, key: Buffer, answer: BulkReply): Promise<Redirection | undefined> {
    if (!(answer instanceof Error)) return undefined;
    if (answer.message.startsWith('TRYAGAIN')) return { kind: 'MOVED', address: this.ownerOf(key) };
    if (/^(CLUSTERDOWN|LOADING|READONLY|MASTERDOWN)/.test(answer.message)) {
      throw failed('target-changed', `${this.describe(address)} takes no writes: ${answer.message}`);
    }
    const redirection = parseRedirection(answer.message, address);
    if (redirection?.kind === 'MOVED') {
      await this.node(redirection.address);
      this.map.owners[hashSlotOf(key)] = redirection.address;
    }
    return redirection;
  }
}

function append(routes: Map<string, number[]>, address: string, index: number): void {
  const indexes = routes.get(address);
  if (indexes === undefined) routes.set(address, [index]);
  else indexes.push(index);
}
