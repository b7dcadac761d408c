/**
 * Evidence that the target still has what it acknowledged. Each master is given a mark: an entry in the ledger that is
 * no key's fingerprint. A flush takes the mark along with the copies, and a replica that has it has all before it.
 */
import { exchangeOf } from '../../clients/bulk.js';
import { readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { failed } from '../../model/errors.js';
import { counted, sum } from '../../model/quantities.js';
import { allEnded } from '../../model/stop.js';
import type { Ledger } from './ledger.js';
import { repliesOf } from './node.js';
import type { TargetNode } from './node.js';
import type { Successors } from './successors.js';
import type { Target } from './target.js';

export class TargetWatch {
  /** Since the target was opened. */
  evictedKeys = 0;
  private readonly marks: { readonly ledger: Ledger; readonly name: Buffer; readonly mark: number }[] = [];
  private readonly marked = new Map<Ledger, Promise<void>>();
  private lastMark = -Date.now() * 1000;

  constructor(
    private readonly target: Target,
    private readonly allowEviction: boolean,
    private readonly successors: Successors,
  ) {}

  /** Call it before a database's copies are compared: a flush from then on is noticed. */
  async mark(ledger: Ledger): Promise<void> {
    // A target that evicts may take a mark at any time.
    if (this.allowEviction) return;
    if (!this.marked.has(ledger)) this.marked.set(ledger, this.addMarks(ledger));
    await this.marked.get(ledger);
  }

  private async addMarks(ledger: Ledger): Promise<void> {
    const mark = --this.lastMark;
    const names = (await this.target.masters()).flatMap((node) => this.ledgerKeyOn(node, ledger) ?? []);
    await ledger.call(names.map((name) => ['SADD', name, mark]));
    this.marks.push(...names.map((name) => ({ ledger, name, mark })));
  }

  /** Fails with `target-changed` after a failover, a restart or a flush, and with `target-evicts`. Gives the INFO. */
  async confirmIntact(): Promise<ServerInfo[]> {
    const { target } = this;
    const asked = this.marks.map(({ ledger, name, mark }) => ledger.call([['SISMEMBER', name, mark]]));
    const [infos, found] = await Promise.all([target.confirmUnchanged(), allEnded(asked)]);
    if (!target.isCluster) await this.successors.confirmNoneIsPromoted(infos[0] as ServerInfo);
    const before = new Map((await target.masters()).map(({ info }) => [info.address, info.evictedKeys]));
    this.evictedKeys = sum(infos.map(({ address, evictedKeys }) => evictedKeys - (before.get(address) ?? 0)));
    if (this.evictedKeys > 0 && !this.allowEviction) {
      throw failed('target-evicts', `the target is full, and has evicted ${counted(this.evictedKeys, 'key')}`, {
        hint: 'give it more memory and run the command again; for a cache, add --allow-eviction',
      });
    }
    if (found.some(([reply]) => reply !== 1)) throw failed('target-changed', `the target ${target.name} was flushed`);
    return infos;
  }

  /** As `confirmIntact`, and it also waits to hear from any Sentinels, so no client may be held. */
  async confirmStillMaster(): Promise<void> {
    const [info] = await this.confirmIntact();
    if (!this.target.isCluster) await this.successors.confirmWithSentinels(info as ServerInfo);
  }

  /** The first master whose replicas do not have, within `waitMs`, all that it has now. Undefined if there is none. */
  async laggingMaster(ledger: Ledger, waitMs: number): Promise<string | undefined> {
    const masters = await this.target.masters();
    const caughtUp = await allEnded(masters.map((node) => this.replicasCaughtUp(node, ledger, waitMs)));
    return masters.find((_, index) => !caughtUp[index])?.address;
  }

  private async replicasCaughtUp(node: TargetNode, ledger: Ledger, waitMs: number): Promise<boolean> {
    const { target } = this;
    // One that has left has not caught up, until the cluster agrees that it has failed.
    const wanted = Math.max(node.replicaCount, target.replicasOf(node.address).length);
    const name = this.ledgerKeyOn(node, ledger);
    if (wanted === 0 || name === undefined) return true;
    const wait = Math.max(1, Math.round(waitMs));
    const writer = await node.writer(ledger.database);
    // WAIT covers only its own connection's last write.
    const commands = [['SADD', name, --this.lastMark] as const, ['WAIT', wanted, wait] as const];
    const [, acknowledged] = await writer.callInBulk(exchangeOf(commands), wait + target.access.timeoutMs);
    if (!(acknowledged instanceof Error)) return Number(acknowledged) >= wanted;
    if (!/^(NOPERM|ERR unknown command)/.test(acknowledged.message))
      repliesOf(node.address, [['WAIT']], [acknowledged]);
    target.access.report.warn('the target allows no WAIT, so its replicas may lack the last second of writes');
    return (await readInfo(node.control, 'replication')).onlineReplicas >= wanted;
  }

  private ledgerKeyOn({ address }: TargetNode, ledger: Ledger): Buffer | undefined {
    const hashSlot = this.target.owners.lastIndexOf(address);
    return hashSlot < 0 ? undefined : ledger.nameOf(hashSlot);
  }
}
