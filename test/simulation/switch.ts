/** The engine's Switch and the ends of its purge, for each use, after those of a move and a cutover. */
import { failed } from '../../src/model/errors.js';
import { slotOfKey } from '../../src/model/slots.js';
import { allEnded } from '../../src/model/stop.js';
import type * as Engine from '../../src/transfer/interfaces.js';
import { absent, keysOf, read, scan } from './ends.js';
import { isMove } from './plan.js';
import { digestOf, live } from './servers.js';
import type { Group, Value } from './servers.js';
import { Connection } from './tool.js';
import type { Tool } from './tool.js';
import { STAGES } from './world.js';
import type { Proxy, World } from './world.js';

const BUDGET_MS = 100;
const MOST_BUDGET_MS = 1000;
const GRACE_MS = 200;
const LOCK_PATIENCE_MS = 300;
const DIGEST_BYTES = 32;

export class ModelSwitch implements Engine.Switch {
  readonly release: Engine.Switch['release'];
  /** Set by a fault: the dashboard fails after it has stored the first slot. */
  failsHalfway = false;
  private readonly world: World;
  private readonly coordinator: Connection;
  private readonly proxies: Map<Proxy, Connection>;
  private remaining: readonly number[] = [];
  private chosen: readonly number[] = [];
  private budgetMs = BUDGET_MS;
  private mayCompareAgain: boolean;
  private readonly disputedBefore: readonly number[];
  /** Disputed slots whose late writes this run knows by key. */
  private readonly excused: number[] = [];

  constructor(private readonly tool: Tool) {
    const world = (this.world = tool.world);
    this.coordinator = new Connection(tool, 'coordinator', 0, 'coordinator-lost');
    this.proxies = new Map(world.proxies.map((proxy, at) => [proxy, new Connection(tool, `proxy${at}`)]));
    this.disputedBefore = [...world.disputed];
    this.mayCompareAgain = this.takesAll && world.random.chance(0.2);
    if (!this.takesAll) this.release = (slots, purge) => this.cleanUp(slots, purge);
  }

  async nextSlots(remaining: readonly number[]): Promise<readonly number[]> {
    const { plan } = this.world;
    this.remaining = remaining;
    await this.tool.throttle.checkpoint(this.tool.stop.signal);
    const isAtOnce = this.takesAll || plan.use === 'move with one scan';
    return (this.chosen = isAtOnce ? remaining : remaining.slice(0, plan.waveSlots));
  }

  async nextWave(status: Engine.CopyStatus, signal: AbortSignal, last?: Engine.FailedWave) {
    const { world, tool } = this;
    if (this.chosen.some((slot) => this.remaining.includes(slot) && !status.ready().includes(slot)))
      world.seen.add('overflow');
    if (status.ready().length === 0) return undefined;
    if (last !== undefined) {
      world.scheduler.log?.(`wave given up: ${last.reason}`);
      world.seen.add('wave given up');
      if ((this.budgetMs *= 2) > MOST_BUDGET_MS) throw failed('move-stalled', last.reason);
    }
    if (world.random.chance(0.3)) await tool.clock.sleep(world.random.between(0, 200), signal);
    await tool.throttle.checkpoint(signal);
    const ready = status.ready();
    if (ready.length === 0 || (this.takesAll && ready.length < this.remaining.length)) return undefined;
    if (this.mayCompareAgain) {
      this.mayCompareAgain = false;
      return 'compare-again';
    }
    if (world.plan.use === 'import or export') {
      world.checker.endAsked();
      return 'end';
    }
    const ofOneTarget = ready.filter((slot) => world.targetOf(slot) === world.targetOf(ready[0]));
    const slots = this.takesAll ? ready : ofOneTarget.slice(0, last ? 1 : world.plan.waveSlots);
    return { slots, budgetMs: this.budgetMs, graceMs: GRACE_MS };
  }

  async whileLocked(wave: Engine.Wave, work: (budgetMs: number) => Promise<void>): Promise<void> {
    const { world, tool } = this;
    const { slots } = wave;
    const since = world.scheduler.now;
    const lock = (proxy: Proxy): void => slots.forEach((slot) => (proxy.get(slot)!.isLocked = true));
    tool.locked = slots;
    try {
      await this.onProxies('lock', lock);
      if (world.scheduler.now - since > LOCK_PATIENCE_MS) return;
      world.checker.locked(wave);
      await work(wave.budgetMs);
    } finally {
      world.checker.unlocking(wave);
      // With the coordinator lost, what is stored is unknown, so the slots stay locked until the next run.
      if (!this.coordinator.loses && !tool.hasLostSession) {
        const owners = slots.map((slot) => world.ownerOf(slot));
        await this.onProxies('unlock', (proxy) => slots.forEach((slot, at) => world.push(proxy, slot, owners[at])));
        world.checker.unlocked(slots);
      }
      tool.locked = [];
      if (tool.hasLostSession || this.coordinator.loses) await Promise.reject(failed('coordinator-lost', 'no session'));
    }
  }

  async prepare(slots: readonly number[]): Promise<string | undefined> {
    const locks = this.onProxies('prepare', (proxy) => slots.every((slot) => proxy.get(slot)?.isLocked));
    await allEnded<unknown>([locks, this.mark(slots, STAGES.received)]);
    if ((await locks).includes(false)) return 'someone else has unlocked the slots';
    this.world.checker.lockWasReadBack();
    return undefined;
  }

  async commit(slots: readonly number[]): Promise<void> {
    await this.storeOwners(slots).catch((error: unknown) => {
      this.tool.wasCutOff = true;
      throw error;
    });
  }

  private async storeOwners(slots: readonly number[]): Promise<void> {
    const { world, tool } = this;
    const store = (some: readonly number[]): Promise<void> =>
      this.coordinator.call('commit', () => {
        if (tool.hasLostSession) throw failed('coordinator-lost', 'the session has expired');
        for (const slot of some) {
          world.checker.switches(slot);
          world.switched.add(slot);
        }
      });
    world.checker.commitSent(slots);
    if (world.plan.use !== 'move beside a dashboard') return store(slots);
    for (const slot of slots) {
      await store([slot]);
      if (this.failsHalfway) {
        world.seen.add('half a commit');
        throw failed('server-unreachable', 'the dashboard failed halfway');
      }
      await this.onProxies('push', (proxy) => world.push(proxy, slot));
    }
  }

  async confirm(slots: readonly number[]): Promise<void> {
    this.world.checker.confirmed(slots);
    this.remaining = this.remaining.filter((slot) => !slots.includes(slot));
    this.budgetMs = BUDGET_MS;
    await this.mark(slots, STAGES.switched);
  }

  async reportLateWrites(keys: readonly Buffer[]): Promise<void> {
    const { world, tool } = this;
    const slots = [...new Set(keys.map(slotOfKey))];
    world.checker.named(keys.map(String));
    const isStored = await this.coordinator
      .call('dispute', () => !tool.hasLostSession && slots.every((slot) => world.disputed.add(slot)))
      .catch(() => false);
    if (world.plan.allowsLateWrites && isStored) {
      for (const slot of slots) if (!this.disputedBefore.includes(slot)) this.excused.push(slot);
      return;
    }
    await this.mark(slots, STAGES.disputed).catch(() => undefined);
    throw failed('late-write', `the source took writes to ${keys.join(', ')} after the switch`);
  }

  async cleanUp(slots: readonly number[], purge: (ends: Engine.PurgeScope) => Promise<void>): Promise<void> {
    const { world, tool } = this;
    const [source] = world.sources;
    world.checker.purgeBegins(slots);
    const keepers = world.targets
      .map((target) => ({ target, own: slots.filter((slot) => world.targetOf(slot) === target) }))
      .filter(({ own }) => own.length > 0)
      .map(({ target, own }) => keeperOn(tool, target, source, own, this.excused));
    await purge({ leftovers: leftoversOn(tool, source, world.targets), keepers });
    await tool.to(source).call('confirm', () => {
      if (!tool.to(source).server.isMaster) throw failed('failover-in-progress', 'the source has another master');
    });
    await this.coordinator.call('forget', () => slots.forEach((slot) => world.purged.add(slot)));
  }

  private get takesAll(): boolean {
    return !isMove(this.world.plan);
  }

  /** A receipt that is gone stays gone. */
  private async mark(slots: readonly number[], stage: number): Promise<void> {
    const { world, tool } = this;
    const marks = world.targets.map(async (target) => {
      const { server } = tool.to(target);
      const receipts = slots.filter((slot) => world.targetOf(slot) === target).map((slot) => world.receiptOf(slot));
      if (receipts.length === 0) return;
      await tool.to(target).call('receipt', () => {
        for (const key of receipts) if (server.get(key)) server.set(key, { parts: [stage] }, 'tool');
      });
    });
    await allEnded(marks);
  }

  private onProxies<T>(what: string, run: (proxy: Proxy) => T): Promise<T[]> {
    return allEnded([...this.proxies].map(([proxy, connection]) => connection.call(what, () => run(proxy))));
  }
}

function digests(values: readonly Value[]): Buffer {
  return Buffer.from(values.map((value) => digestOf(value).padEnd(DIGEST_BYTES)).join(''));
}

export function leftoversOn(tool: Tool, group: Group, keepers: readonly Group[]): Engine.Leftovers {
  const connection = tool.to(group);
  const { server } = connection;
  const { checker } = tool.world;
  return {
    name: group.name,
    scan: (slots) => scan(tool, group, slots),
    absent: (page) => absent(connection, page),
    digest: async (page) => digests(await read(connection, 'purge digest', page)),
    removeIfEqual(page, expected) {
      const approve = checker.deletionSent(server);
      return connection.call('purge', () => {
        const isLeft = keysOf(page).map((key, at) => {
          const value = server.get(key);
          if (value === undefined) return false;
          if (!digests([value]).equals(expected.subarray(at * DIGEST_BYTES, (at + 1) * DIGEST_BYTES))) return true;
          approve(key);
          server.set(key, undefined, 'tool');
          return false;
        });
        return page.keys.filter((_, at) => isLeft[at]);
      });
    },
    confirmUnused: () =>
      connection.call('confirm', () => {
        if (keepers.some((keeper) => !tool.to(keeper).server.isMaster))
          throw failed('failover-in-progress', 'a keeper has another master');
      }),
    hasKeysLeft: (slots) => connection.call('count', () => server.keys().some(({ slot }) => slots.includes(slot))),
  };
}

/** `other` has the leftovers. */
export function keeperOn(
  tool: Tool,
  group: Group,
  other: Group,
  slots: readonly number[],
  excused: readonly number[] = [],
): Engine.Keeper {
  const { world } = tool;
  const connection = tool.to(group);
  const { server } = connection;
  const look = (page: Engine.Page): Promise<Value[]> =>
    connection.call('keeper', () =>
      keysOf(page).map((key) => (world.checker.keeperRead(server, key), server.get(key))),
    );
  const doubt = (): string | undefined => {
    const before = world.baselines.get(group.name);
    if (server.flushes !== before?.flushes) return 'was flushed';
    const hasRestarted = server.restarts !== before.restarts;
    if (world.sources.includes(group)) return hasRestarted ? 'has restarted' : undefined;
    if (slots.some((slot) => world.disputed.has(slot) && !excused.includes(slot))) return 'lacks late writes';
    if (server.evictions > 0) return 'has evicted keys';
    const proofs: unknown[] = hasRestarted ? [STAGES.switched] : [STAGES.received, STAGES.switched];
    return slots.every((slot) => proofs.includes(server.get(world.receiptOf(slot))?.parts[0]))
      ? undefined
      : 'is unproven';
  };
  return {
    ...{ name: group.name, slots },
    scan: (some) => scan(tool, group, some),
    absent: (page) => look(page).then((values) => page.keys.filter((_, at) => values[at] === undefined)),
    // No leftover has the digest of a big key.
    digest: async (page) => digests((await look(page)).map((value) => (value?.parts[2] ? { parts: [-1] } : value))),
    async differing(page) {
      const [kept, left] = await allEnded([look(page), read(tool.to(other), 'purge digest', page)]);
      const digestAt = (values: Value[], at: number): string => digestOf(live(values[at], world.scheduler.now));
      return page.keys.filter((_, at) => digestAt(kept, at) !== digestAt(left, at));
    },
    trust: () =>
      connection.call('trust', (): Engine.Trust => {
        const reason = doubt();
        return reason ? { level: 'doubted', reason: `${group.name} ${reason}` } : { level: 'proven' };
      }),
  };
}
