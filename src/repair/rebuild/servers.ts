/** Follows replication from any server to its master, and from there to every replica. */
import type { Context } from '../../clients/context.js';
import type { Server } from '../../clients/remotes.js';
import { matchAddress } from '../../clients/resolve.js';
import { refusePika } from '../../migrate/preflight/masters.js';
import { failed, hasCode, refused } from '../../model/errors.js';
import { allEnded } from '../../model/stop.js';

/** One process, in the spelling under which it was first met. */
export interface Found {
  readonly address: string;
  /** Undefined if it does not answer. */
  readonly server: Server | undefined;
}

export class ServerFinder {
  private readonly found: Found[] = [];

  constructor(private readonly context: Context) {}

  /** Asks all at once, and meets them in order. */
  async meet(addresses: readonly string[]): Promise<Found[]> {
    const answers = await allEnded(addresses.map((address) => this.ask(address)));
    const met: Found[] = [];
    for (const answer of answers) {
      const known = await this.recognize(answer);
      if (known === undefined) this.found.push(answer);
      met.push(known ?? answer);
    }
    return met;
  }

  /** One that does not answer is taken to be a master. */
  async masterOf(address: string): Promise<Found> {
    const passed = new Set<Found>();
    for (let next = address; ;) {
      const [found] = (await this.meet([next])) as [Found];
      if (found.server?.masterAddress === undefined || found.server.isMaster) return found;
      if (passed.has(found)) {
        throw refused('not-a-master', `${address} has no master: the servers replicate each other in a circle`, {
          hint: 'run SLAVEOF NO ONE on the one that has the newest data',
        });
      }
      passed.add(found);
      next = found.server.masterAddress;
    }
  }

  /** Those that it lists, and those that were met and follow it, as while their link is down. */
  async replicasOf(master: Found): Promise<Found[]> {
    const listed = await this.meet(master.server?.replicas.map(({ address }) => address) ?? []);
    for (const { address } of listed.filter(({ server }) => server === undefined)) {
      this.context.report.warn(`${address}, a replica of ${master.address}, does not answer, and is left out`);
    }
    const replicas: Found[] = [];
    for (const each of [...this.found]) {
      if (each.server?.isMaster === false && (await this.masterOf(each.address)) === master) replicas.push(each);
    }
    return replicas;
  }

  private async ask(address: string): Promise<Found> {
    const known = this.found.find((each) => each.address === address);
    if (known !== undefined) return known;
    const server = await this.context.remotes.inspect(address).catch((error: unknown) => {
      if (!hasCode(error, 'server-unreachable')) throw error;
      return undefined;
    });
    if (server !== undefined) refusePika(server);
    // Its slots would seem to be empty.
    if (server?.isMaster && server.fields.get('loading') === '1') {
      throw failed('server-loading', `server ${address} is still loading its data`, { hint: 'run the command again' });
    }
    return { address, server };
  }

  private async recognize({ address, server }: Found): Promise<Found | undefined> {
    if (server !== undefined) return this.found.find((each) => each.server?.runId === server.runId);
    const silent = this.found.filter((each) => each.server === undefined);
    const spellings = silent.map((each) => each.address);
    const match = await matchAddress(address, spellings, this.context.settings.timeoutMs);
    return silent.find((each) => each.address === match);
  }
}
