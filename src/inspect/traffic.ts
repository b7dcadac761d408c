/** Adds up the proxies' own counters. */
import type { CommandStats, ProxyStats } from '../clients/proxy.js';
import { describeMissingProxy, findProxy } from '../edit/proxy.js';
import { refused } from '../model/errors.js';
import { sum } from '../model/quantities.js';
import type { CallTotals, ProxyTraffic, TrafficReport } from '../model/reports.js';
import { pause } from '../model/stop.js';
import type { Cluster } from '../product/cluster.js';
import { survey } from './survey.js';

interface TrafficRequest {
  /** An address, token or id; every proxy when absent. */
  readonly proxy?: string;
  /** Count only what happens in this time. */
  readonly durationMs?: number;
}

export async function readTraffic(
  cluster: Cluster,
  { proxy: name, durationMs }: TrafficRequest,
): Promise<TrafficReport> {
  const topology = await cluster.read();
  const named = name === undefined ? undefined : await findProxy(cluster, topology, name);
  if (name !== undefined && named === undefined) {
    throw refused('proxy-missing', describeMissingProxy(name), { hint: 'codis-admin proxy list' });
  }
  const peers = (named ? [named] : topology.proxies).map((proxy) => ({
    id: proxy.id,
    address: proxy.admin_addr,
    client: cluster.remotes.proxy(proxy),
  }));
  const first = await survey(cluster, peers, async (peer) => ({ ...peer, stats: await peer.client.stats() }));
  let { answers, unanswered } = first;
  if (durationMs !== undefined) {
    await pause(durationMs, cluster.signal);
    const second = await survey(cluster, answers, async (peer) => ({
      ...peer,
      stats: since(peer.stats, await peer.client.stats()),
    }));
    answers = second.answers;
    unanswered = [...unanswered, ...second.unanswered];
  }
  const counters = answers.flatMap(({ stats }) => stats.ops.cmd ?? []);
  const commands = [...new Set(counters.map(({ opstr }) => opstr))]
    .map((command) => ({ command, ...totals(counters.filter(({ opstr }) => opstr === command)) }))
    .filter(({ calls, failures }) => calls + failures > 0)
    .sort((a, b) => b.calls - a.calls);
  const proxies = answers.map(({ id, address, stats }): ProxyTraffic => ({
    id,
    adminAddress: address,
    state: stats.online ? 'online' : 'offline',
    clients: stats.sessions.alive,
    opsPerSecond: stats.ops.qps,
    ...totals(stats.ops.cmd ?? []),
    // With those that failed before the proxy knew their command.
    failures: stats.ops.fails,
  }));
  return { commands, proxies, durationMs: durationMs ?? null, unanswered };
}

function since(before: ProxyStats, now: ProxyStats): ProxyStats {
  // The proxy restarted, or its counters were reset: all that they hold is new.
  if (now.ops.total < before.ops.total || now.ops.fails < before.ops.fails) return now;
  const earlier = new Map(before.ops.cmd?.map((counter) => [counter.opstr, counter]));
  const cmd = now.ops.cmd?.map((counter): CommandStats => {
    const old = earlier.get(counter.opstr);
    if (old === undefined || old.calls > counter.calls) return counter;
    return {
      opstr: counter.opstr,
      calls: counter.calls - old.calls,
      usecs: counter.usecs - old.usecs,
      fails: counter.fails - old.fails,
      redis_errtype: counter.redis_errtype - old.redis_errtype,
    };
  });
  return { ...now, ops: { ...now.ops, fails: now.ops.fails - before.ops.fails, cmd } };
}

function totals(counters: readonly CommandStats[]): CallTotals {
  const calls = sum(counters.map((counter) => counter.calls));
  return {
    calls,
    failures: sum(counters.map(({ fails }) => fails)),
    errors: sum(counters.map(({ redis_errtype }) => redis_errtype)),
    meanMicroseconds: calls === 0 ? null : Math.round(sum(counters.map(({ usecs }) => usecs)) / calls),
  };
}
