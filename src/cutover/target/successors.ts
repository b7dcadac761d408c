/**
 * A single server is not told that it has been replaced: after a failover it says `role:master` for several seconds
 * more, and takes writes that it will then throw away. So its former replicas and its Sentinels are asked instead.
 */
import { asList, asNumber, asText, isReplyError } from '../../clients/redis.js';
import { readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { formatAddress } from '../../model/address.js';
import { failed, hasCode } from '../../model/errors.js';
import { allEnded, endsWithin } from '../../model/stop.js';
import { connectToTarget } from './node.js';
import type { TargetAccess } from './node.js';
import { formatTargetUrl } from './url.js';

const HELLO_CHANNEL = '__sentinel__:hello';
/** Each Sentinel says every two seconds which server it takes for the master. */
const HELLO_WAIT_MS = 3000;
/** A replica that was promoted answers at once. One that does not is down, and clients may be waiting. */
const REPLICA_WAIT_MS = 100;

/** One for a whole run, since a replica that has left is no longer listed when the target is opened again. */
export class Successors {
  private readonly replicas = new Set<string>();
  private readonly looks = new Map<string, Promise<ServerInfo | undefined>>();

  constructor(private readonly access: TargetAccess) {}

  /** Fails if a replica that has left the master, whose INFO this is, has become a master of its data. */
  async confirmNoneIsPromoted(master: ServerInfo, waitMs = REPLICA_WAIT_MS): Promise<void> {
    const attached = new Set(master.replicas.map(({ address }) => address));
    for (const address of attached) this.replicas.add(address);
    const ask = async (address: string): Promise<void> => {
      const look = this.look(address);
      const info = (await endsWithin(look, waitMs)) ? await look : undefined;
      const isHeir = info?.isMaster && info.fields.get('master_replid2') === master.fields.get('master_replid');
      if (isHeir) throw this.replaced(master, address);
    };
    await allEnded([...this.replicas].filter((address) => !attached.has(address)).map(ask));
  }

  /** Also finds a failover from before the run. Where Sentinels watch the master, it takes up to two seconds. */
  async confirmWithSentinels(master: ServerInfo): Promise<void> {
    const announced = await this.readHello(master.address);
    const info = announced === undefined ? undefined : await this.look(announced);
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
  private look(address: string): Promise<ServerInfo | undefined> {
    const read = async (): Promise<ServerInfo> => {
      const connection = await connectToTarget(this.access, address);
      return readInfo(connection).finally(() => connection.close());
    };
    const unlessDown = (error: unknown): undefined => {
      if (!hasCode(error, 'server-unreachable', 'auth-failed', 'redis-error', 'bad-address')) throw error;
    };
    if (!this.looks.has(address)) {
      this.looks.set(
        address,
        read()
          .catch(unlessDown)
          .finally(() => this.looks.delete(address)),
      );
    }
    return this.looks.get(address) as Promise<ServerInfo | undefined>;
  }

  private replaced(master: ServerInfo, address: string): Error {
    return failed('target-replaced', `the target ${master.address} has failed over to ${address}`, {
      hint: `Codis serves as before; run the cutover again with ${formatTargetUrl({ ...this.access.url, address })}`,
    });
  }
}
