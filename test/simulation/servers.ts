/** A model of Redis: databases, TTLs, a replica that lags, and the ways in which it loses data. */
import { slotOfKey } from '../../src/model/slots.js';
import type { Scheduler } from './scheduler.js';

/** One object for each name in each database. */
export interface Key {
  readonly name: string;
  readonly database: number;
  readonly slot: number;
  readonly label: string;
}

/** Each client write has a number of its own, so equal parts have the same origin. Undefined for no key. */
export type Value = { readonly parts: readonly number[]; readonly expiresAt?: number } | undefined;

/** A value of this many parts is too large for one read. One of two parts does not fit into a page's read. */
export const BIG_PARTS = 5;

export const isBig = (value: Value): boolean => value?.parts.length === BIG_PARTS;
export const digestOf = (value: Value): string => value?.parts.join() ?? '';
export const show = (value: Value): string =>
  value ? `[${digestOf(value)}]${value.expiresAt ? ` until ${value.expiresAt.toFixed(2)}` : ''}` : 'nothing';
export const live = (value: Value, now: number): Value => ((value?.expiresAt ?? Infinity) > now ? value : undefined);

export function areEqual(first: Value, second: Value, now: number): boolean {
  const [a, b] = [live(first, now), live(second, now)];
  return a === b || (a?.expiresAt === b?.expiresAt && digestOf(a) === digestOf(b));
}

const KEYS = new Map<string, Key>();

export function keyOf(database: number, name: string): Key {
  const label = `${database}/${name}`;
  let key = KEYS.get(label);
  if (key === undefined) KEYS.set(label, (key = { name, database, slot: slotOfKey(Buffer.from(name)), label }));
  return key;
}

export interface Change {
  readonly key: Key;
  readonly before: Value;
  readonly after: Value;
  readonly by: 'client' | 'tool' | 'redis';
  /** Nothing but this part changed. */
  readonly part?: number;
  readonly at: number;
  readonly replicatedAt: number;
}

/** One process. A restart or a failover gives its group another. */
export class Server {
  readonly data = new Map<Key, Value>();
  readonly history: Change[] = [];
  readonly listeners = new Set<(change: Change) => void>();
  isUp = true;
  flushes = 0;
  evictions = 0;
  /** How often its group has restarted. A replica that takes over is no stranger. */
  restarts = 0;

  constructor(
    private readonly scheduler: Scheduler,
    readonly group: Group,
  ) {}

  get isMaster(): boolean {
    return this.isUp && this.group.master === this;
  }

  /** When the replica will have all that the master has now. */
  get replicatedAt(): number {
    return this.history.at(-1)?.replicatedAt ?? 0;
  }

  get(key: Key): Value {
    return live(this.data.get(key), this.scheduler.now);
  }

  keys(): Key[] {
    return [...this.data.keys()].filter((key) => this.get(key) !== undefined);
  }

  set(key: Key, after: Value, by: Change['by'], part?: number): void {
    const { now } = this.scheduler;
    const before = this.data.get(key);
    if (before === undefined && after === undefined) return;
    const replicatedAt = Math.max(this.replicatedAt, now + this.group.replicaLagMs);
    const change = { key, before, after, by, part, at: now, replicatedAt };
    this.scheduler.log?.(`  ${this.group.name}: ${by} sets ${key.label} to ${show(after)}`);
    this.history.push(change);
    this.store(key, after);
    for (const listener of this.listeners) listener(change);
  }

  /** No feed names the keys. */
  flush(): void {
    this.flushes++;
    const { listeners } = this;
    const muted = [...listeners];
    listeners.clear();
    for (const key of [...this.data.keys()]) this.set(key, undefined, 'redis');
    for (const listener of muted) listeners.add(listener);
  }

  /** Gives the group a new master, which lacks the changes from the first that `isLost`. Gives those. */
  replace(isLost: (change: Change) => boolean): Change[] {
    const next = new Server(this.scheduler, this.group);
    const first = this.history.findIndex(isLost);
    const lost = first < 0 ? [] : this.history.slice(first);
    next.history.push(...this.history.slice(0, this.history.length - lost.length));
    for (const [key, value] of this.data) next.store(key, value);
    for (const { key, before } of [...lost].reverse()) next.store(key, before);
    [next.flushes, next.restarts] = [this.flushes, this.restarts];
    this.group.master = next;
    return lost;
  }

  /** An expired key is hidden at once, and removed and reported a little later. */
  private store(key: Key, value: Value): void {
    if (value === undefined) return void this.data.delete(key);
    this.data.set(key, value);
    const { scheduler } = this;
    if (value.expiresAt === undefined || value.expiresAt > scheduler.now + 10_000) return;
    scheduler.at(Math.max(scheduler.now, value.expiresAt + 3), () => {
      if (this.isUp && this.data.get(key) === value) this.set(key, undefined, 'redis');
    });
  }
}

export class Group {
  master: Server;

  constructor(
    scheduler: Scheduler,
    readonly name: string,
    readonly replicaLagMs: number,
  ) {
    this.master = new Server(scheduler, this);
  }
}
