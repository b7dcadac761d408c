/** Each fault strikes a running command, lets it end, and does what the runbook says. */
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect } from 'vitest';
import { infoOf, watchedMaster } from '../replication/support.js';
import { type CliProcess, type CliResult, type Server, succeeded, tempDir, waitFor } from '../support/index.js';
import { ABORT, FIX, RESUME, type Site } from './site.js';

export interface Victim extends Pick<CliProcess, 'kill'> {
  readonly ended: Promise<CliResult>;
}

export interface Fault {
  /** Clients keep still from before the command starts, where the fault by itself would lose their last writes. */
  readonly quiet?: boolean;
  /** Before the command starts. */
  prepare?(site: Site): Promise<unknown>;
  strike(site: Site, victim: Victim): Promise<void>;
}

const RESUME_AFTER_LOSS = [...RESUME, '--accept-loss'];
const DROP_STRAYS = ['key', 'strays', '--drop'];

const kill: Fault = {
  async strike(_, victim) {
    victim.kill('SIGKILL');
  },
};

/** Longer than the command's deadline, half of the time. */
const stallMs = (site: Site) => 50 + site.random(1800);

const stalledLink: Fault = {
  async strike(site, victim) {
    const relay = site.relays[site.random(2)];
    const direction = site.random(2) ? 'client' : 'server';
    let held = 0;
    relay.intercept(({ from }) => (from === direction && ++held ? 'hold' : 'pass'));
    await waitFor(() => held > 0);
    await Promise.race([victim.ended, sleep(stallMs(site))]);
    relay.intercept();
    if (site.random(3) === 0) relay.cutAll();
    relay.release();
  },
};

const frozenProcess: Fault = {
  async strike(site, victim) {
    const daemons = [...site.cluster.servers, ...site.cluster.proxies];
    const daemon = daemons[site.random(daemons.length)];
    daemon.freeze();
    await Promise.race([victim.ended, sleep(stallMs(site))]);
    daemon.thaw();
  },
};

/**
 * What the fault destroys is gone whatever the tool does. But each acknowledged value that outlives it, on either
 * master, must outlive every command too, until the operator drops it.
 */
function destructive(destroy: (server: Server) => Promise<unknown>): Fault['strike'] {
  return async (site, victim) => {
    await site.pauseClients();
    victim.kill(site.random(2) ? 'SIGKILL' : 'SIGSTOP');
    // A batch that is on its way would otherwise be on neither server when they are looked at.
    await sleep(100);
    const server = await site.master(1 + site.random(2));
    site.story.push(`on ${server.address}`);
    await destroy(server);
    const survived = await site.survivors();
    victim.kill('SIGCONT');
    await victim.ended;

    const commands = [RESUME, ABORT, FIX];
    await site.cli(...commands[site.random(commands.length)]);
    await site.cli('key', 'strays', '--return');
    await site.cli(...RESUME_AFTER_LOSS);
    const survives = await site.survivors();
    const { counters } = site.clients;
    const lost = counters.filter(({ possible }, index) => survived[index] && !survives[index] && !possible.includes(0));
    expect(lost.map(({ key, db }) => `${db}/${key}`)).toEqual([]);

    await site.insist(DROP_STRAYS, RESUME_AFTER_LOSS, DROP_STRAYS, FIX);
    await waitFor(() => site.clients.accept().then(() => true));
    await site.clients.refill();
  };
}

const flush: Fault = { strike: destructive((server) => server.client().flushall()) };

const oldSnapshot: Fault = {
  // Not each time, so that a snapshot can be several moves old.
  prepare: (site) => Promise.all(site.cluster.servers.map((server) => site.random(2) && server.client().save())),
  strike: destructive((server) => server.restart()),
};

const dumps = new WeakMap<Site, string>();

/** Clients write throughout, and lose nothing. */
const restoredMetadata: Fault = {
  async strike(site, victim) {
    const { cluster } = site;
    const now = succeeded(await cluster.cli('config', 'dump')).stdout;
    const file = join(tempDir(), 'dump.json');
    writeFileSync(file, dumps.get(site) ?? now);
    dumps.set(site, now);
    await Promise.race([victim.ended, sleep(site.random(300))]);
    victim.kill('SIGKILL');
    await victim.ended;
    succeeded(await site.cli('product', 'remove', cluster.product, '--force'));
    await site.cli('config', 'restore', file, '--force', '--yes');
    const commands = [RESUME, ABORT, FIX];
    await site.cli(...commands[site.random(commands.length)]);
    const proxies = cluster.proxies.flatMap(({ adminAddress }) => ['--proxy', adminAddress]);
    succeeded(
      await site.cli('config', 'rebuild', ...proxies, ...site.relays.flatMap(({ address }) => ['--server', address])),
    );
    await site.insist(RESUME, DROP_STRAYS, FIX);
  },
};

async function pairOf(site: Site, group: number): Promise<[master: Server, replica: Server]> {
  const { servers } = (await site.cluster.topology()).groups[group - 1];
  const [master, replica] = servers.map(({ server }) =>
    site.cluster.servers.find(({ address }) => address === server)!,
  );
  return [master, replica];
}

/** Redis replicates asynchronously, so a failover by itself would lose what the replica has not got yet. */
async function awaitReplicas(site: Site): Promise<void> {
  for (const group of [1, 2]) {
    const [master, replica] = await pairOf(site, group);
    const offset = Number((await infoOf(master)).master_repl_offset);
    await waitFor(async () => {
      const info = await infoOf(replica);
      return info.master_link_status === 'up' && Number(info.slave_repl_offset) >= offset;
    });
  }
}

async function rejoin(site: Site, victim: Victim, [master, replica]: Server[]): Promise<void> {
  await victim.ended;
  if (!master.running) await master.restart();
  // As Sentinel does some seconds later.
  await master.client().slaveof('127.0.0.1', replica.port);
  await site.insist(FIX);
}

const sentinelFailover: Fault = {
  quiet: true,
  prepare: awaitReplicas,
  async strike(site, victim) {
    const group = 1 + site.random(2);
    const pair = await pairOf(site, group);
    site.story.push(`of group ${group}`);
    const name = `${site.cluster.product}-${group}`;
    await waitFor(() => site.sentinel!.client().call('SENTINEL', 'failover', name));
    await waitFor(async () => (await watchedMaster(site.sentinel!, site.cluster, group)) === pair[1].address);
    await rejoin(site, victim, pair);
  },
};

const promotion: Fault = {
  async strike(site) {
    const [, replica] = await pairOf(site, 1 + site.random(2));
    await site.insist(['server', 'promote', replica.address]);
  },
};

const deadMaster: Fault = {
  quiet: true,
  prepare: awaitReplicas,
  async strike(site, victim) {
    const pair = await pairOf(site, 1 + site.random(2));
    site.story.push(`on ${pair[0].address}`);
    await pair[0].kill();
    await site.insist(['server', 'promote', pair[1].address, '--force']);
    await rejoin(site, victim, pair);
  },
};

export const LONE_FAULTS = { kill, stalledLink, frozenProcess, flush, oldSnapshot, restoredMetadata };
export const REPLICATED_FAULTS = { kill, frozenProcess, flush, sentinelFailover, promotion, deadMaster };
