import { expect } from 'vitest';
import { type CliArgs, type CliResult, type Cluster, runInProcess, succeeded, waitFor } from '../support/index.js';

export async function moveStatus(cluster: Pick<Cluster, 'cli'>) {
  return succeeded(await cluster.cli('move', 'status', '--json')).json;
}

/** Waits until `move status` matches, and gives it. */
export function statusWhen(cluster: Pick<Cluster, 'cli'>, matches: (status: any) => unknown) {
  return waitFor(async () => {
    const status = await moveStatus(cluster);
    return matches(status) && status;
  });
}

export async function order(cluster: Pick<Cluster, 'cli'>, ...words: CliArgs) {
  return succeeded(await cluster.cli('move', ...words, '--json')).json;
}

export function startMove(cluster: Cluster, slots: string, target: number, ...more: CliArgs) {
  const stop = new AbortController();
  const args = ['slot-migrate', '--slots', slots, '--target', target, '--json', ...more];
  const done: Promise<CliResult> = runInProcess(args, { env: cluster.env, signal: stop.signal });
  return { done, kill: (signal: 'SIGINT' | 'SIGTERM') => stop.abort(signal) };
}

export const betweenWaves = ({ waiting }: any) => waiting === 'between-waves';

export async function expectNoSlotLocked({ proxies }: Cluster) {
  for (const proxy of proxies) expect((await proxy.routes()).filter((route) => route.locked)).toEqual([]);
}
