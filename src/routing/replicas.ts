/** Proves that a write is on each server that could take its master's place. */
import type { Context } from '../clients/context.js';
import { isReplyError } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import type { Remotes } from '../clients/remotes.js';
import { matchAddress } from '../clients/resolve.js';
import { readInfo } from '../clients/server-info.js';
import type { AttachedReplica, ServerInfo } from '../clients/server-info.js';
import { parseAddress } from '../model/address.js';
import { CodisError, failed } from '../model/errors.js';
import { command, shellWord } from '../model/shell.js';
import { allEnded, pause } from '../model/stop.js';
import type { Group } from '../model/topology.js';
import { mayHaveDroppedWrites, obeysMaxMemory } from './full-replica.js';

/** WAIT holds up the calls behind it, each of which has a deadline of its own. */
const MAX_WAIT_MS = 250;
const FIRST_SYNC_POLL_MS = 200;
/** Longer than the first sync of any server that is fit to replicate. */
const FIRST_SYNC_MS = 3_600_000;

/**
 * The members of a group that replicated its master when this was opened. Other replicas are not waited for. A member
 * that has detached since counts as not caught up, because it may be becoming the next master.
 */
export class GroupReplicas {
  private constructor(
    private readonly master: RedisConnection,
    /** Maps each replica's address as the master spells it to its address in the metadata. */
    private readonly members: ReadonlyMap<string, string>,
    private readonly remotes: Remotes,
    private readonly timeoutMs: number,
  ) {}

  /** Waits for a replica's first sync, so no slot may be locked. `info` spares a round trip. */
  static async open(
    context: Context,
    master: RedisConnection,
    group: Group,
    info?: ServerInfo,
  ): Promise<GroupReplicas> {
    const { report, settings, signal } = context;
    const members = new Map<string, string>();
    const replicas = new GroupReplicas(master, members, context.remotes, settings.timeoutMs);
    const others = group.servers.map(({ server }) => server).filter((server) => server !== master.address);
    if (others.length === 0) return replicas;
    let attached = (info ?? (await readInfo(master, 'replication'))).replicas;
    for (const member of others) {
      const listed = await findListed(member, attached, settings.timeoutMs);
      if (listed !== undefined) members.set(listed, member);
      else report.warn(`${member} does not replicate ${master.address}, so it is not waited for`);
    }
    for (const deadline = performance.now() + FIRST_SYNC_MS; performance.now() < deadline;) {
      const syncing = replicas.among(attached).find(({ online }) => !online);
      if (syncing === undefined) break;
      report.note(`waiting for the first sync of ${members.get(syncing.address)}`);
      await pause(FIRST_SYNC_POLL_MS, signal);
      attached = (await readInfo(master, 'replication')).replicas;
    }
    return replicas;
  }

  get count(): number {
    return this.members.size;
  }

  /**
   * Says whether each has, within `waitMs`, all that the master has now; fails with `replica-lost` if one has left.
   * Usually one round trip, which is pipelined behind the calls already made on the master's connection.
   */
  async caughtUp(waitMs: number): Promise<boolean> {
    if (this.count === 0) return true;
    const { master } = this;
    const deadline = performance.now() + waitMs;
    // WAIT covers only this connection's own last write, and PUBLISH is a write that stores nothing.
    master.call(['PUBLISH', 'codis-admin', '']).catch(() => undefined);
    const start = readInfo(master, 'replication');
    for (let wanted = this.count, sliceMs = Math.min(MAX_WAIT_MS, this.timeoutMs / 4); ;) {
      const wait = Math.max(1, Math.round(Math.min(sliceMs, deadline - performance.now())));
      const waiting = master.call(['WAIT', wanted, wait], wait + this.timeoutMs).catch((error: unknown) => {
        // The INFO that follows this WAIT then shows that the master has become a replica.
        if (!isReplyError(error, /slave|replica|UNBLOCKED/i)) throw error;
      });
      const [before, , after] = await Promise.all([start, waiting, readInfo(master, 'replication')]);
      this.requireAttached(after);
      const goal = Number(before.fields.get('master_repl_offset'));
      if (this.among(after.replicas).every(({ online, offset }) => online && offset >= goal)) return true;
      if (performance.now() >= deadline) return false;
      // A replica outside the group satisfied WAIT. Asking for more replicas than exist makes it block for the slice.
      [wanted, sliceMs] = [Number(after.fields.get('connected_slaves')) + 1, 5];
    }
  }

  /**
   * For keys that this tool has added, once `caughtUp` holds. Whoever adds them keeps the master below its own limit, but
   * a replica with a lower one drops them, and its offset does not show it.
   */
  async requireRoom(): Promise<void> {
    if (this.count === 0) return;
    const master = await readInfo(this.master);
    if (!obeysMaxMemory(master)) return;
    const check = async (member: string): Promise<void> => {
      // Its master has just heard from it, so only this host may be unable to.
      const replica = await this.remotes.info(member).catch((error: unknown) => {
        if (!(error instanceof CodisError)) throw error;
      });
      if (!replica || (replica.maxMemory || Infinity) >= (master.maxMemory || Infinity)) return;
      if (master.usedMemory < replica.maxMemory && !mayHaveDroppedWrites(replica, master)) return;
      const raise = command`server config set maxmemory SIZE --server ${member} --rewrite`;
      throw failed('target-full', `${member} has reached its own maxmemory, so it may lack keys of ${master.address}`, {
        hint: `give it as much as its master, then run the command again: ${raise}`,
      });
    };
    await allEnded([...this.members.values()].map(check));
  }

  /** `info` is the master's. */
  requireAttached(info: ServerInfo): void {
    for (const [listed, member] of this.members) {
      if (info.isMaster && info.replicas.some(({ address }) => address === listed)) continue;
      throw failed(
        'replica-lost',
        `${member} has stopped replicating ${this.master.address}, and may be replacing it`,
        {
          hint: `codis-admin check; if it is gone for good: codis-admin server remove ${shellWord(member)}`,
        },
      );
    }
  }

  private among(attached: readonly AttachedReplica[]): AttachedReplica[] {
    return attached.filter(({ address }) => this.members.has(address));
  }
}

/** A master lists the address that a replica connects from, which on a host with several may be another. */
async function findListed(
  member: string,
  attached: readonly AttachedReplica[],
  timeoutMs: number,
): Promise<string | undefined> {
  const listed = attached.map(({ address }) => address);
  const samePort = listed.filter((address) => parseAddress(address).port === parseAddress(member).port);
  return (await matchAddress(member, samePort, timeoutMs)) ?? (samePort.length === 1 ? samePort[0] : undefined);
}
