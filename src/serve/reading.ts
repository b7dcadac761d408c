/** One observation, with the replies behind it that the metrics, the plots and the dashboard's reads pass on. */
import type { ProxyStats } from '../clients/proxy.js';
import type { Server } from '../clients/remotes.js';
import { summarize } from '../health/diagnose/status.js';
import type { Observer } from '../health/observe/observer.js';
import type { Observation } from '../model/observation.js';
import type { Status } from '../model/status.js';

export interface Reading {
  /** By `performance.now`. */
  readonly begunAtMs: number;
  readonly seen: Observation;
  readonly status: Status;
  /** By address; only those that answered. */
  readonly servers: ReadonlyMap<string, Server>;
  /** By token; only those that answered. */
  readonly proxies: ReadonlyMap<string, ProxyStats>;
}

/** It asks the cluster no more than `status` does. */
export async function takeReading(observer: Observer): Promise<Reading> {
  const begunAtMs = performance.now();
  const seen = await observer.observe({ keys: 'none', coordinator: true });
  const { remotes } = observer;
  const servers = [...seen.servers]
    .filter(([, { state }]) => state === 'up')
    .map(async ([address]) => [address, await remotes.inspect(address)] as const);
  const proxies = seen.proxies
    .filter(({ state }) => state === 'up')
    .map(async ({ proxy }) => [proxy.token, await remotes.proxy(proxy).stats()] as const);
  return {
    begunAtMs,
    seen,
    status: summarize(seen),
    servers: new Map(await Promise.all(servers)),
    proxies: new Map(await Promise.all(proxies)),
  };
}
