/**
 * Checks that the target still has what it acknowledged. Each master is given a mark: an entry in the ledger that is no
 * key's fingerprint. A flush removes the mark with the copies, and a replica that has the mark has all earlier writes.
 */
import { bulkRequestOf } from '../clients/bulk.js';
import { isReplyError } from '../clients/redis.js';
import { asList, asNumber, asText } from '../clients/resp.js';
import { readInfo } from '../clients/server-info.js';
import type { ServerInfo } from '../clients/server-info.js';
import { formatAddress } from '../model/address.js';
import { failed, hasCode } from '../model/errors.js';
import { counted, sum } from '../model/quantities.js';
import { allEnded, endsWithin } from '../model/stop.js';
import type { TargetState } from '../model/topology.js';
import type { TargetClient } from './client.js';
import { ledgerNameOf } from './ledger.js';
import type { Ledger } from './ledger.js';
import { connectToTarget, repliesOf } from './node.js';
import type { TargetAccess, TargetNode } from './node.js';
import { formatTargetUrl } from './url.js';

export class TargetWatch {
  /** Since the target was opened. */
  evictedKeys = 0;
  private readonly marks: TargetState['marks'][number][] = [];
  private masters: TargetState['masters'] = [];
  private readonly marked = new Map<Ledger, Promise<void>>();
  private lastMark = -Date.now() * 1000;

  constructor(
    private readonly target: TargetClient,
    private readonly allowEviction: boolean,
    private readonly failoverDetector: FailoverDetector,
  ) {}

  /** As of the last `confirmIntact`. With it, another process can make that check: see `confirmTargetState`. */
  get state(): TargetState {
    return { masters: this.masters, marks: [...this.marks] };
  }

  /** Call it before a database's copies are compared: a flush from then on is noticed. */
  async mark(ledger: Ledger): Promise<void> {
    // A target that evicts may take a mark at any time.
    if (this.allowEviction) return;
    if (!this.marked.has(ledger)) this.marked.set(ledger, this.addMarks(ledger));
    await this.marked.get(ledger);
  }

  private async addMarks(ledger: Ledger): Promise<void> {
    const mark = --this.lastMark;
    const hashSlots = (await this.target.masters()).flatMap((node) => this.hashSlotOn(node) ?? []);
    await ledger.call(hashSlots.map((hashSlot) => ['SADD', ledger.nameOf(hashSlot), mark]));
    this.marks.push(...hashSlots.map((hashSlot) => ({ database: ledger.database, hash_slot: hashSlot, mark })));
  }

  /** Fails with `target-changed` after a failover, a restart or a flush, and with `target-evicts`. Gives the INFO. */
  async confirmIntact(): Promise<ServerInfo[]> {
    const { target } = this;
    const [infos, isMarked] = await Promise.all([target.confirmUnchanged(), hasMarks(target, this.marks)]);
    if (target.kind === 'server') await this.failoverDetector.confirmNoneIsPromoted(infos[0] as ServerInfo);
    const before = new Map((await target.masters()).map(({ info }) => [info.address, info.evictedKeys]));
    this.evictedKeys = sum(infos.map(({ address, evictedKeys }) => evictedKeys - (before.get(address) ?? 0)));
    if (this.evictedKeys > 0 && !this.allowEviction) throw evictionError(target, this.evictedKeys);
    if (!isMarked) throw flushError(target);
    this.masters = infos.map((info) => ({
      address: info.address,
      replid: replidOf(info),
      ...(!this.allowEviction && { evicted_keys: info.evictedKeys }),
    }));
    return infos;
  }

  /** As `confirmIntact`, and it also waits to hear from any Sentinels, so no client may be held. */
  async confirmStillMaster(): Promise<void> {
    const [info] = await this.confirmIntact();
    if (this.target.kind === 'server') await this.failoverDetector.confirmWithSentinels(info as ServerInfo);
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
    const hashSlot = this.hashSlotOn(node);
    if (wanted === 0 || hashSlot === undefined) return true;
    const wait = Math.max(1, Math.round(waitMs));
    const writer = await node.writer(ledger.database);
    // WAIT covers only its own connection's last write.
    const commands = [['SADD', ledger.nameOf(hashSlot), --this.lastMark] as const, ['WAIT', wanted, wait] as const];
    const [, acknowledged] = await writer.callInBulk(bulkRequestOf(commands), wait + target.access.timeoutMs);
    if (!(acknowledged instanceof Error)) return Number(acknowledged) >= wanted;
    if (!/^(NOPERM|ERR unknown command)/.test(acknowledged.message))
      repliesOf(target.describe(node.address), [['WAIT']], [acknowledged]);
    target.access.report.warn(
      `${target.describe()} allows no WAIT, so its replicas may lack the last second of writes`,
    );
    return (await readInfo(node.control, 'replication')).onlineReplicas >= wanted;
  }

  private hashSlotOn({ address }: TargetNode): number | undefined {
    const hashSlot = this.target.owners.lastIndexOf(address);
    return hashSlot < 0 ? undefined : hashSlot;
  }
}

/** `confirmStillMaster`, for a process that has only the state that a watch left. It writes nothing. */
export async function confirmTargetState(target: TargetClient, { masters, marks }: TargetState): Promise<void> {
  const infos = await target.confirmUnchanged();
  for (const { address, replid, evicted_keys: evicted = Infinity } of masters) {
    const info = infos.find((each) => replidOf(each) === replid);
    if (info === undefined) throw failed('target-changed', `${target.describe(address)} has restarted or failed over`);
    if (info.evictedKeys > evicted) throw evictionError(target, info.evictedKeys - evicted);
  }
  if (!(await hasMarks(target, marks))) throw flushError(target);
  if (target.kind === 'server') await new FailoverDetector(target.access).confirmWithSentinels(infos[0] as ServerInfo);
}

async function hasMarks(target: TargetClient, marks: TargetState['marks']): Promise<boolean> {
  const asked = marks.map(({ database, hash_slot, mark }) =>
    target.call(database, [['SISMEMBER', ledgerNameOf(target, hash_slot), mark]]),
  );
  return (await allEnded(asked)).every(([reply]) => reply === 1);
}

function replidOf({ fields, runId }: ServerInfo): string {
  return fields.get('master_replid') ?? runId;
}

function flushError(target: TargetClient): Error {
  return failed('target-changed', `${target.describe()} was flushed`);
}

function evictionError(target: TargetClient, keys: number): Error {
  return failed('target-evicts', `${target.describe()} is full, and has evicted ${counted(keys, 'key')}`, {
    hint: 'give it more memory and run the command again; for a cache, add --allow-eviction',
  });
}

const HELLO_CHANNEL = '__sentinel__:hello';
/** Each Sentinel says every two seconds which server it takes for the master. */
const HELLO_WAIT_MS = 3000;
/** A replica that was promoted answers at once. One that does not is down, and clients may be waiting. */
const REPLICA_WAIT_MS = 100;

/**
 * A single server is not told that it has been replaced: after a failover it says `role:master` for several seconds
 * more, and takes writes that it will then throw away. So its former replicas and its Sentinels are asked instead.
 * One for a whole run, since a replica that has left is no longer listed when the target is opened again.
 */
export class FailoverDetector {
  private readonly replicas = new Set<string>();
  private readonly pendingInfos = new Map<string, Promise<ServerInfo | undefined>>();

  constructor(private readonly access: TargetAccess) {}

  /** Fails if a replica that has left the master, whose INFO this is, has become a master of its data. */
  async confirmNoneIsPromoted(master: ServerInfo, waitMs = REPLICA_WAIT_MS): Promise<void> {
    const attached = new Set(master.replicas.map(({ address }) => address));
    for (const address of attached) this.replicas.add(address);
    const ask = async (address: string): Promise<void> => {
      const reading = this.readInfoOf(address);
      const info = (await endsWithin(reading, waitMs)) ? await reading : undefined;
      const isPromoted = info?.isMaster && info.fields.get('master_replid2') === master.fields.get('master_replid');
      if (isPromoted) throw this.replaced(master, address);
    };
    await allEnded([...this.replicas].filter((address) => !attached.has(address)).map(ask));
  }

  /** Also finds a failover from before the run. Where Sentinels watch the master, it takes up to two seconds. */
  async confirmWithSentinels(master: ServerInfo): Promise<void> {
    const announced = await this.readHello(master.address);
    const info = announced === undefined ? undefined : await this.readInfoOf(announced);
    if (info?.isMaster && info.runId !== master.runId) throw this.replaced(master, info.address);
    await this.confirmNoneIsPromoted(master, HELLO_WAIT_MS);
  }

  /** Gives the master that a Sentinel announces there; undefined if none does. */
  private async readHello(address: string): Promise<string | undefined> {
    const connection = await connectToTarget(this.access, address);
    try {
      if (asNumber(asList(await connection.call(['PUBSUB', 'NUMSUB', HELLO_CHANNEL]))[1]) === 0) return undefined;
      const hello = new Promise<string>((resolve) => connection.onMessage((payload) => resolve(asText(payload))));
      // ioredis knows it only in lower case.
      await connection.call(['subscribe', HELLO_CHANNEL]);
      if (!(await endsWithin(hello, HELLO_WAIT_MS))) return undefined;
      const [host = '', port] = (await hello).split(',').slice(5);
      return /^\d+$/.test(port ?? '') ? formatAddress({ host, port: Number(port) }) : undefined;
    } catch (error) {
      if (isReplyError(error)) return undefined;
      throw error;
    } finally {
      connection.close();
    }
  }

  /** Undefined if it does not answer, or not to this login. */
  private readInfoOf(address: string): Promise<ServerInfo | undefined> {
    const read = async (): Promise<ServerInfo> => {
      const connection = await connectToTarget(this.access, address);
      return readInfo(connection).finally(() => connection.close());
    };
    const unlessDown = (error: unknown): undefined => {
      if (!hasCode(error, 'server-unreachable', 'auth-failed', 'redis-error', 'bad-address')) throw error;
    };
    if (!this.pendingInfos.has(address)) {
      this.pendingInfos.set(
        address,
        read()
          .catch(unlessDown)
          .finally(() => this.pendingInfos.delete(address)),
      );
    }
    return this.pendingInfos.get(address) as Promise<ServerInfo | undefined>;
  }

  private replaced(master: ServerInfo, address: string): Error {
    return failed('target-replaced', `${master.address} has failed over to ${address}`, {
      hint: `run the command again with ${formatTargetUrl({ ...this.access.url, address })}`,
    });
  }
}
