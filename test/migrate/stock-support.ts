/** What the tests of moves onto stock servers share. */
import { expect } from 'vitest';
import { type ClusterOptions, type Server, type ServerKind, startCluster, startServer } from '../support/index.js';
import { type CliResult, succeeded } from '../support/index.js';

/** Group 1 has every slot, on a server of the first kind. Group 2 has a server of the second. */
export async function startPair(
  from: ServerKind,
  to: ServerKind,
  options: ClusterOptions & { targetArgs?: string[] } = {},
) {
  const cluster = await startCluster({ coordinator: 'filesystem', servers: from, groups: 1, ...options });
  const target = await startServer(to, { password: options.auth, args: options.targetArgs ?? options.serverArgs });
  cluster.servers.push(target);
  succeeded(await cluster.cli('group', 'add', 2));
  succeeded(await cluster.cli('server', 'add', target.address, '--group', 2));
  return { cluster, source: cluster.servers[0], target, proxy: cluster.proxies[0] };
}

export async function callsOf(server: Server, command: string): Promise<number> {
  const stats = await server.client().info('commandstats');
  return Number(new RegExp(`cmdstat_${command}:calls=(\\d+)`).exec(stats)?.[1] ?? 0);
}

export function expectError({ code, json, stderr }: CliResult, exitCode: number, name: string) {
  expect([code, json?.error?.code], json?.error?.message ?? stderr).toEqual([exitCode, name]);
  return json.error as { message: string; hint: string };
}

/** Calls `write` again and again until the function that this gives is called, which says how often it was. */
export function keepWriting(write: (turn: number) => Promise<unknown>): () => Promise<number> {
  let [turns, isStopped] = [0, false];
  const writing = (async () => {
    while (!isStopped) await write(turns++);
  })();
  writing.catch(() => {});
  return () => ((isStopped = true), writing.then(() => turns));
}
