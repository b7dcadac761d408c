/** Lets a test act at an exact moment of a move that runs in this process. */
import { afterEach, expect, vi } from 'vitest';
import { STORE_PACK } from '../../src/transfer/redis/destination.js';
import { isOwnKey } from '../../src/model/keys.js';
import type { Route } from '../../src/model/routes.js';
import { ProxyClient } from '../../src/clients/proxy.js';
import { RedisConnection } from '../../src/clients/redis.js';
import { type Argument } from '../../src/clients/resp.js';
import { type CliArgs, type Cluster, keyInSlot, runInProcess } from '../support/index.js';

const { call } = RedisConnection.prototype;
const { fill } = ProxyClient.prototype;

/** Hooks that have not fired yet. A test whose fault never happened proves nothing, so it fails. */
const waiting = new Set<unknown>();

afterEach(() => {
  vi.restoreAllMocks();
  const missed = [...waiting].map(String);
  waiting.clear();
  expect(missed, 'hooks that never fired').toEqual([]);
});

/** Runs `act` before the first Redis command that matches. */
export function beforeCommand(matches: (args: readonly Argument[], address: string) => boolean, act: () => unknown) {
  let acted = false;
  waiting.add(act);
  vi.spyOn(RedisConnection.prototype, 'call').mockImplementation(async function (this: RedisConnection, ...args) {
    if (!acted && matches(args[0], this.address)) {
      acted = true;
      waiting.delete(act);
      await act();
    }
    return call.apply(this, args);
  });
}

export const listsClientsOf =
  (server: { address: string }) =>
  ([name, what]: readonly unknown[], address: string) =>
    name === 'CLIENT' && what === 'LIST' && address === server.address;

/** Runs `act` before the first push that matches reaches any proxy. */
export function beforePush(matches: (routes: readonly Route[]) => boolean | undefined, act: () => unknown) {
  let acting: Promise<unknown> | undefined;
  waiting.add(act);
  vi.spyOn(ProxyClient.prototype, 'fill').mockImplementation(async function (this: ProxyClient, routes) {
    if (matches(routes)) {
      waiting.delete(act);
      await (acting ??= Promise.resolve(act()));
    }
    return fill.call(this, routes);
  });
}

/** The command that gives a stock target a batch of keys. */
export const storesKeys = (args: readonly Argument[]) =>
  args[1] === STORE_PACK || (args[0] === 'SET' && !isOwnKey(args[1] as Buffer));

export const locks = (slot: number) => (routes: readonly Route[]) => routes.find(({ id }) => id === slot)?.locked;

/** The push that sends a slot's clients to group 2. */
export const unlocks = (slot: number) => (routes: readonly Route[]) =>
  routes.some(({ id, locked, backend_addr_group_id }) => id === slot && !locked && backend_addr_group_id === 2);

/** Every push from now on, in order. */
export function recordPushes(): (readonly Route[])[] {
  const pushes: (readonly Route[])[] = [];
  vi.spyOn(ProxyClient.prototype, 'fill').mockImplementation(function (this: ProxyClient, routes) {
    pushes.push(routes);
    return fill.call(this, routes);
  });
  return pushes;
}

export function migrate(cluster: Cluster, slots: string, ...more: CliArgs) {
  return cluster.cli('slot-migrate', '--slots', slots, '--target', 2, '--json', ...more);
}

export const SEMI_ASYNC = ['--method', 'semi-async'] as const;

/** A move with SLOTSMGRT, in semi-async unless `more` names another method. */
export function sendSlots(cluster: Cluster, slots: string, ...more: CliArgs) {
  return migrate(cluster, slots, ...(more.includes('--method') ? [] : SEMI_ASYNC), ...more);
}

/** Starts a move and stops it by a signal once the first command that matches is sent. */
export async function interruptAt(
  cluster: Cluster,
  command: string | typeof storesKeys,
  slots: string,
  ...more: CliArgs
) {
  const stop = new AbortController();
  beforeCommand(typeof command === 'string' ? ([name]) => name === command : command, () => stop.abort('SIGINT'));
  const args = ['slot-migrate', '--slots', slots, '--target', 2, ...more];
  expect(await runInProcess(args, { env: cluster.env, signal: stop.signal })).toMatchObject({ code: 130 });
  vi.restoreAllMocks();
}

/** Writes `count` strings with no hash tag into each slot, and gives their names. */
export async function fillSlots(cluster: Cluster, slots: readonly number[], count: number, value = 'v') {
  const keys = slots.flatMap((slot) => Array.from({ length: count }, (_, index) => keyInSlot(slot, `k${index}:`)));
  await Promise.all(keys.map((key) => cluster.proxies[0].client().set(key, value)));
  return keys;
}

export async function lockedSlots(proxy: Cluster['proxies'][number]) {
  return (await proxy.routes()).filter((route) => route.locked).map((route) => route.id);
}
