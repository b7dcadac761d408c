/** The cluster of a soak, and what an operator does to it. */
import { setTimeout as sleep } from 'node:timers/promises';
import { expect } from 'vitest';
import { unfinishedSlots } from '../../src/model/moves.js';
import { slotRange } from '../../src/model/slots.js';
import { masterOf } from '../../src/model/topology.js';
import { addReplica, addSentinels } from '../replication/support.js';
import { seededRandom, startCluster, startRelay, startServer, succeeded, waitFor } from '../support/index.js';
import type { CliArgs, CliResult, Cluster, Relay, Server, ServerKind } from '../support/index.js';
import { Clients, type KindName, readCounts } from './clients.js';

export const SLOTS = slotRange(0, 15);
export const RESUME = ['slot-migrate', '--resume'];
export const ABORT = ['slot-migrate', '--abort'];
export const FIX = ['check', '--fix'];

export interface Setup {
  readonly servers: ServerKind;
  readonly method: 'copy' | 'sync' | 'semi-async';
  /** And multi-key commands. Semi-async can lose their writes. */
  readonly scripts: boolean;
  /** Each group has a replica and a Sentinel. Otherwise its one server is behind a relay. */
  readonly replicated: boolean;
}

export class Site {
  readonly relays: Relay[] = [];
  sentinel: Server | undefined;
  readonly clients: Clients;
  readonly random: (below: number) => number;
  /** What was done and printed, for the message of a failure. */
  readonly story: string[] = [];

  private constructor(
    readonly cluster: Cluster,
    readonly setup: Setup,
    seed: number,
  ) {
    const kinds: KindName[] = ['string', 'hash', 'list', 'set', 'zset'];
    if (setup.servers !== 'codis') kinds.push('stream');
    if (setup.scripts) kinds.push('script', 'union');
    this.clients = new Clients(cluster.proxies, { slots: SLOTS, kinds, keys: 600, seed });
    this.clients.setsDeadlinesOnlyWhilePaused = setup.method !== 'copy';
    this.random = seededRandom(seed);
  }

  static async start(setup: Setup, seed: number): Promise<Site> {
    const cluster = await startCluster({ groups: 0, proxies: 2, coordinator: 'filesystem' });
    const site = new Site(cluster, setup, seed);
    for (const group of [1, 2]) {
      const server = await startServer(setup.servers);
      cluster.servers.push(server);
      if (!setup.replicated) site.relays.push(await startRelay(server.address));
      succeeded(await cluster.cli('group', 'add', group));
      succeeded(await cluster.cli('server', 'add', (site.relays.at(-1) ?? server).address, '--group', group));
    }
    succeeded(await cluster.cli('slot-init', '--slots', SLOTS.join(), '--group', 1));
    succeeded(await cluster.cli('slot-init', '--slots', '16-511', '--group', 1));
    succeeded(await cluster.cli('slot-init', '--slots', '512-1023', '--group', 2));
    if (setup.replicated) {
      for (const group of [1, 2]) await addReplica(cluster, setup.servers, group);
      [site.sentinel] = await addSentinels(cluster, 1);
    }
    await site.clients.refill();
    return site;
  }

  async master(group: number): Promise<Server> {
    const address = masterOf(await this.cluster.topology(), group);
    return this.cluster.servers.find((server) => server.address === address) ?? this.cluster.servers[group - 1];
  }

  async isUnfinished(): Promise<boolean> {
    return unfinishedSlots(await this.cluster.topology()).length > 0;
  }

  async cli(...args: CliArgs): Promise<CliResult> {
    return this.record(args, await this.cluster.cli(...args, '--yes', '--json'));
  }

  record(args: CliArgs, result: CliResult): CliResult {
    const warnings = result.stderr.match(/^.*warning.*$/gm) ?? [];
    const outcome = [result.json?.error, result.json?.findings?.filter(({ severity }) => severity !== 'warning')];
    this.story.push(`${args.join(' ')}: exit ${result.code} ${JSON.stringify(outcome)} ${warnings.join(' ')}`);
    expect(result.json?.error?.code).not.toBe('internal');
    return result;
  }

  /** A request on a slot that a killed run left locked ends only once that is freed. */
  async pauseClients(): Promise<void> {
    const paused = this.clients.pause().then(() => true);
    while (!(await Promise.race([paused, sleep(2000)]))) await this.cli('proxy', 'resync');
  }

  /** For each key, whether some master has the count that its client was last told. */
  async survivors(): Promise<boolean[]> {
    const { counters } = this.clients;
    const counts = await waitFor(() =>
      Promise.all([1, 2].map(async (group) => readCounts(await this.master(group), counters))),
    );
    return counters.map(({ possible }, index) => counts.some((each) => possible.includes(each[index])));
  }

  /** Runs the commands in turn until the last one exits 0. */
  async insist(...commands: CliArgs[]): Promise<void> {
    for (const deadline = Date.now() + 60_000; ; await sleep(200)) {
      let result: CliResult | undefined;
      for (const command of commands) result = await this.cli(...command);
      if (result?.code === 0) return;
      if (Date.now() > deadline) throw new Error('no way out');
    }
  }
}
