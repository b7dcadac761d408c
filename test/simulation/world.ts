/** All that outlives a run of the tool: groups, the coordinator, proxies and clients. */
import { Checker } from './checker.js';
import { isMove } from './plan.js';
import type { Plan } from './plan.js';
import type { Random, Scheduler } from './scheduler.js';
import { areEqual, BIG_PARTS, Group, isBig, keyOf } from './servers.js';
import type { Key, Value } from './servers.js';

export interface Write {
  readonly key: Key;
  readonly part?: number;
  /** Its result does not depend on the old value. */
  readonly isBlind: boolean;
  apply(old: Value): Value;
}

interface Route {
  group: Group;
  isLocked: boolean;
  readonly waiting: (() => void)[];
}

export type Proxy = ReadonlyMap<number, Route>;

/** A slot's stage is kept on its target, and shares the fate of the keys there. */
export const STAGES = { copying: 1, received: 2, switched: 3, disputed: 4 } as const;

export class World {
  readonly sources: readonly Group[];
  readonly targets: readonly Group[];
  readonly slots: readonly number[];
  readonly keys: readonly Key[];
  readonly proxies: readonly Proxy[];
  readonly checker = new Checker(this);
  /** The coordinator: slots that have switched, those that are purged too, and how the servers stood at the start. */
  readonly switched = new Set<number>();
  readonly purged = new Set<number>();
  /** The slots that the journal records as written on their source after the switch. */
  readonly disputed = new Set<number>();
  readonly baselines = new Map<string, Pick<Group['master'], 'flushes' | 'restarts'>>();
  /** What has happened, by name. */
  readonly seen = new Set<string>();
  private readonly tags = new Map<number, string>();
  private writes = 0;

  constructor(
    readonly scheduler: Scheduler,
    readonly random: Random,
    readonly plan: Plan,
  ) {
    const groups = (role: string, count: number): Group[] =>
      Array.from({ length: count }, (_, index) => new Group(scheduler, `${role}${index}`, plan.replicaLagMs));
    this.sources = groups('source', isMove(plan) ? 1 : 2);
    this.targets = groups('target', plan.use === 'move with one scan' ? 2 : 1);
    for (const tag of 'abcdefgh'.slice(0, plan.slots)) this.tags.set(keyOf(0, tag).slot, `{${tag}}`);
    this.slots = [...this.tags.keys()];
    const names = [...this.tags.values()].flatMap((tag) =>
      Array.from({ length: plan.namesPerSlot }, (_, n) => tag + n),
    );
    this.keys = [...new Set(plan.databases)].flatMap((database) => names.map((name) => keyOf(database, name)));
    const routes = (): Proxy =>
      new Map(this.slots.map((slot) => [slot, { group: this.sourceOf(slot), isLocked: false, waiting: [] }]));
    this.proxies = [routes(), routes()];
    // An undo finds the old data on its sink.
    for (const key of this.keys.filter(() => plan.use === 'undo' && random.chance(0.7))) {
      this.targetOf(key.slot).master.set(key, this.overwrite(key).apply(undefined), 'redis');
    }
    // Database 2 gets its first key during the transfer.
    for (const key of this.keys.filter(({ database }) => database < 2 && random.chance(0.7))) {
      this.execute(this.sourceOf(key.slot), this.overwrite(key));
    }
  }

  sourceOf(slot: number): Group {
    return this.sources[this.slots.indexOf(slot) % this.sources.length];
  }

  targetOf(slot: number): Group {
    return this.targets[this.slots.indexOf(slot) % this.targets.length];
  }

  ownerOf(slot: number): Group {
    return this.switched.has(slot) ? this.targetOf(slot) : this.sourceOf(slot);
  }

  receiptOf(slot: number): Key {
    return keyOf(0, `codis-admin:receipt:${this.tags.get(slot)}`);
  }

  /** Ends a lock, and lets the requests that waited for it go on. */
  push(proxy: Proxy, slot: number, group = this.ownerOf(slot)): void {
    const route = proxy.get(slot) as Route;
    [route.group, route.isLocked] = [group, false];
    for (const send of route.waiting.splice(0)) this.scheduler.after(this.random.between(0, this.plan.latencyMs), send);
  }

  /** A proxy routes by the first key alone. It answers a lock only once no request is in flight, so none is here. */
  send(writes: readonly Write[], proxy = this.random.pick(this.proxies)): void {
    const route = proxy.get(writes[0].key.slot) as Route;
    if (route.isLocked) return void route.waiting.push(() => this.send(writes, proxy));
    for (const write of writes) this.execute(route.group, write);
  }

  /** A write that changes nothing says so in its reply, and promises nothing. */
  execute({ master }: Group, write: Write): void {
    const before = master.get(write.key);
    const after = write.apply(before);
    if (areEqual(before, after, this.scheduler.now)) return;
    master.set(write.key, after, 'client', write.part);
    this.checker.clientWrote(master, write, after);
  }

  drawKey(slots = this.slots): Key {
    const { random, plan } = this;
    return keyOf(random.pick(plan.databases), `${this.tags.get(random.pick(slots))}${random.below(plan.namesPerSlot)}`);
  }

  drawWrite(key = this.drawKey()): Write {
    const { random } = this;
    const choice = random.next();
    const isBigNow = isBig(this.ownerOf(key.slot).master.get(key));
    if (choice < (isBigNow ? 0.8 : 0.1)) {
      const [part, number] = [random.below(isBigNow ? BIG_PARTS : 1), ++this.writes];
      const apply = (old: Value): Value =>
        old && { ...old, parts: old.parts.map((n, at) => (at === part ? number : n)) };
      return { key, part, isBlind: false, apply };
    }
    if (choice < 0.25) {
      const expiresAt = this.drawExpiry(0.6);
      return { key, isBlind: false, apply: (old) => (old && !isBig(old) ? { parts: old.parts, expiresAt } : old) };
    }
    return random.chance(0.25) ? { key, isBlind: true, apply: () => undefined } : this.overwrite(key);
  }

  private overwrite(key: Key): Write {
    const { random, plan } = this;
    const length = random.chance(plan.bigShare) ? BIG_PARTS : random.pick([1, 1, 1, 2]);
    const parts = new Array<number>(length).fill(++this.writes);
    const value = { parts, expiresAt: length === BIG_PARTS ? undefined : this.drawExpiry(0.2) };
    return { key, isBlind: true, apply: () => value };
  }

  private drawExpiry(share: number): number | undefined {
    const { random, scheduler, plan } = this;
    if (!random.chance(share)) return undefined;
    return scheduler.now + (random.chance(0.5) ? random.between(1, 60 * plan.latencyMs) : 1e9);
  }
}
