/**
 * Runs the CLI in this process, with the three ways by which it changes anything wrapped: a command to a server, a
 * push to a proxy, a write to the store. Runs that are not started here are left alone.
 */
import { AsyncLocalStorage } from 'node:async_hooks';
import { failed } from '../../src/model/errors.js';
import { SETTINGS_KEY } from '../../src/model/keys.js';
import type { Route } from '../../src/model/routes.js';
import { REPLICATE_EFFECTS } from '../../src/clients/lua.js';
import { ProxyClient } from '../../src/clients/proxy.js';
import { RedisConnection } from '../../src/clients/redis.js';
import { coordinatorLost, type HeldLock, type StoredNode, type Write } from '../../src/zk-store/client.js';
import { LockedProduct } from '../../src/zk-store/writer.js';
import type { CliArgs, CliResult, Cluster } from '../support/index.js';

/**
 * - `crash`: neither this effect nor anything after it goes out, so no error handler can clean up.
 * - `lost-request`, `lost-reply`: the run lives and sees a failure, before or after the effect.
 * - `refusal`: the store says no, as on a full disk.
 * - `freeze`: nothing goes out until `whileFrozen` has ended, and then this effect does.
 */
export type Fault = 'crash' | 'lost-request' | 'lost-reply' | 'refusal' | 'freeze';

export interface Script {
  /** Asked before each effect. A name is the same whichever way the slots move. */
  fault?(effect: string, index: number): Fault | false | undefined;
  whileFrozen?(): Promise<void>;
  /** Pushes go out one at a time, and wait for these. */
  beforePush?(routes: readonly Route[]): Promise<void>;
  afterPush?(proxy: number, routes: readonly Route[]): Promise<void>;
  /** Makes each node of a write an effect of its own. etcd may apply the nodes of one stage in any order. */
  readonly nodeByNode?: 'forwards' | 'backwards';
}

export interface ScriptedResult extends CliResult {
  /** Up to and including the one that crashed. */
  readonly effects: string[];
}

/** Any other command counts as an effect, and so does a script that writes. A feed's settings are no effect of a move. */
const HARMLESS =
  /^(AUTH|PING|ECHO|INFO|SELECT|GET|EXISTS|DUMP|PTTL|PEXPIRETIME|CONFIG|TIME|TYPE|SCAN|XINFO|MEMORY|P?(UN)?SUBSCRIBE|PUBSUB|PUBLISH|COMMAND|REPLCONF|HGETALL|GETRANGE|STRLEN|LRANGE|OBJECT|SLOTS(INFO|SCAN|MGRT-ASYNC-STATUS)|CLIENT (ID|LIST|SETNAME|TRACKING))\b/i;

class Run {
  readonly effects: string[] = [];
  private dead = false;
  private thawed: Promise<void> | undefined;
  private lastPush: Promise<unknown> = Promise.resolve();

  constructor(
    readonly cluster: Cluster,
    readonly script: Script,
  ) {}

  /** Adds no delay unless frozen, so that pipelined commands keep their order. */
  ifAlive<T>(send: () => Promise<T>): Promise<T> {
    if (this.dead) return Promise.reject(new Error('the process is dead'));
    return this.thawed ? this.thawed.then(send) : send();
  }

  effect<T>(name: string, send: () => Promise<T>, lose: () => Promise<T>): Promise<T> {
    const fault = !this.dead && this.script.fault?.(name, this.effects.length);
    if (!this.dead) this.effects.push(name);
    if (fault === 'crash') this.dead = true;
    if (fault === 'freeze') this.thawed = current.exit(() => this.script.whileFrozen!());
    if (fault === 'lost-request') return lose();
    if (fault === 'lost-reply') return send().then(lose);
    if (fault === 'refusal') return Promise.reject(failed('coordinator-refused', 'no space left on device'));
    return this.ifAlive(send);
  }

  inTurn(push: () => Promise<void>): Promise<void> {
    const result = this.lastPush.then(push);
    this.lastPush = result.catch(() => {});
    return result;
  }
}

const current = new AsyncLocalStorage<Run>();

function wrap(prototype: any, method: string, wrapper: (run: Run, self: any, real: any, ...args: any[]) => unknown) {
  const real = prototype[method];
  prototype[method] = function (...args: unknown[]) {
    const run = current.getStore();
    return run ? wrapper(run, this, real.bind(this), ...args) : real.apply(this, args);
  };
}

wrap(RedisConnection.prototype, 'call', (run, connection, call, args: unknown[], timeoutMs) => {
  const send = () => call(args, timeoutMs);
  const name = String(args[0] === 'CLIENT' ? `CLIENT ${args[1]}` : args[0]);
  const isRead = HARMLESS.test(name) || (name === 'EVAL' && !String(args[1]).includes(REPLICATE_EFFECTS));
  if (isRead || args.some((arg) => String(arg).startsWith(String(SETTINGS_KEY)))) return run.ifAlive(send);
  // A codis-server refuses UNLINK, and how many are sent before its first refusal is a matter of timing.
  if (name === 'UNLINK' && run.cluster.servers[0]!.kind === 'codis') return run.ifAlive(send);
  // How many connections there are to close depends on earlier cases, so kills in a row count as one.
  if (name === 'CLIENT KILL' && run.effects.at(-1)?.startsWith(name)) return run.ifAlive(send);
  const probe = args.some((arg) => String(arg).startsWith('codis-admin:probe:'));
  return run.effect(probe ? `probe ${name}` : `${name} in database ${connection.database}`, send, () => {
    connection.close();
    return send();
  });
});

wrap(ProxyClient.prototype, 'fill', (run, { peer }, fill, routes: Route[]) => {
  const proxy = run.cluster.proxies.findIndex(({ adminAddress }) => adminAddress === peer.address);
  const kind = routes[0]?.locked ? 'lock' : routes[0]?.migrate_from ? 'split' : 'route';
  const send = async () => {
    await run.script.beforePush?.(routes);
    await fill(routes);
    await run.script.afterPush?.(proxy, routes);
  };
  const lose = () => Promise.reject(failed('proxy-unreachable', `proxy ${peer.address} is unreachable: cut off`));
  return run.inTurn(() => run.effect(`push ${kind} ${routes.map(({ id }) => id)} to proxy ${proxy}`, send, lose));
});

function describeWrite({ path, data }: Write): string {
  const slot = /slot-0*(\d+)$/.exec(path)?.[1];
  return slot ? `${slot}=${JSON.parse(String(data)).action.state ?? 'owned'}` : 'journal';
}

wrap(LockedProduct.prototype, 'commit', (run, _, commit, lock: HeldLock, ...rest) => {
  const lose = () => Promise.reject(coordinatorLost('the coordinator', 'cut off'));
  const store = (stages: Write[][]) =>
    run.effect(`store ${stages.flat().map(describeWrite)}`, () => lock.commit(stages), lose);
  async function nodeByNode(stages: Write[][]) {
    const written = new Map<string, StoredNode>();
    for (const write of stages.flatMap((stage) => (run.script.nodeByNode === 'forwards' ? stage : stage.toReversed())))
      for (const [path, node] of await store([[write]])) written.set(path, node);
    return written;
  }
  return commit({ ...lock, commit: run.script.nodeByNode ? nodeByNode : store }, ...rest);
});

/** A crashed run still gives up the product's lock, in place of the wait for it to lapse. */
export async function runScripted(cluster: Cluster, args: CliArgs, script: Script = {}): Promise<ScriptedResult> {
  const run = new Run(cluster, script);
  return { ...(await current.run(run, () => cluster.cli(...args))), effects: run.effects };
}
