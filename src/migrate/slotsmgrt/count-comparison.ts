/**
 * Compares what a target holds with what its source held. Clients go on deleting keys on both, so a shortfall is a
 * loss only as far as the servers' own counters cannot explain it.
 */
import type { Context } from '../../clients/context.js';
import type { ProxyStats } from '../../clients/proxy.js';
import { callsOf } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { failed } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { counted, sum } from '../../model/quantities.js';
import { allEnded } from '../../model/stop.js';
import type { Proxy } from '../../model/topology.js';
import { keysIn } from './slot-keys.js';
import type { SlotKeyCounts } from './slot-keys.js';

/** A proxy's counters can omit the requests that follow a counted one within a tenth of a second. */
const UNCOUNTED_MS = 150;

/** A server as it is now, and how many scripts this tool has run there since the comparison began. */
export interface ServerCounters {
  readonly info: ServerInfo;
  readonly ownScripts: number;
}

export interface Baseline {
  readonly source: ServerInfo;
  readonly target: ServerInfo;
  readonly proxies: readonly Proxy[];
  readonly stats: readonly ProxyStats[];
}

export function keysLost(message: string): CodisError {
  return failed('keys-lost', message, {
    hint: 'restore that server first if you have a backup; to go on, add --accept-loss',
  });
}

export class CountComparison {
  /** Every slot that has begun to move. */
  readonly slots: number[] = [];
  private held = 0;
  private sent = 0;
  private readonly countedFrom: number;
  /** What clients may have deleted before the proxies' counts can be relied on; undefined until then. */
  private deletedEarly: number | undefined;

  constructor(
    private readonly context: Pick<Context, 'remotes'>,
    private readonly start: Baseline,
  ) {
    this.countedFrom = performance.now() + UNCOUNTED_MS;
    if (start.stats.every(({ sessions }) => sessions.alive === 0)) this.deletedEarly = 0;
  }

  /** `keys` is what the source holds of slots that are about to move. */
  expect(slots: readonly number[], keys: number): void {
    this.slots.push(...slots);
    this.held += keys;
  }

  addSent(keys: number): void {
    this.sent += keys;
  }

  /** `target` has its key counts of `slots`. Give `source` only once it has sent them all. */
  async check(target: SlotKeyCounts & ServerCounters, source?: ServerCounters): Promise<void> {
    const { start } = this;
    const expected = Math.max(this.sent, source ? this.held : 0);
    const missing = Math.max(0, expected - keysIn(target));
    const { address } = target.info;
    const lacks = `${address} lacks ${counted(missing, 'key')} that ${start.source.address} held`;
    if (expected > 0 && wasFlushed(target.info, start.target)) {
      throw keysLost(`${address} was flushed during the move${missing > 0 ? `: ${lacks}` : ''}`);
    }
    if (source && wasFlushed(source.info, start.source)) {
      throw keysLost(`${source.info.address} was flushed during the move${missing > 0 ? `: ${lacks}` : ''}`);
    }

    const onTarget = explain(target, start.target);
    const onSource = source ? explain(source, start.source) : { expired: 0, deleted: 0 };
    if (source && performance.now() > this.countedFrom) this.deletedEarly ??= onTarget.deleted + onSource.deleted;
    // Nothing that happened on the source explains a key that it has sent.
    const unexplained = (most: number): boolean =>
      this.sent - keysIn(target) > onTarget.expired + Math.min(most, onTarget.deleted) ||
      missing > onTarget.expired + onSource.expired + Math.min(most, onTarget.deleted + onSource.deleted);
    if (!unexplained(this.deletedEarly ?? Infinity)) return;
    if (!unexplained(Infinity) && (await this.haveClientsActed())) return;
    if (!unexplained((this.deletedEarly ?? Infinity) + (await this.countProbes()))) return;
    throw keysLost(`${lacks}, and no expiry, eviction or client explains it`);
  }

  /** A dry run beside this move sets a key on the source and deletes it, past the proxies. */
  private async countProbes(): Promise<number> {
    const { source } = this.start;
    const now = await this.context.remotes.info(source.address, 'commandstats');
    return Math.max(0, callsOf(now, 'set') - callsOf(source, 'set'));
  }

  private async haveClientsActed(): Promise<boolean> {
    const { proxies, stats } = this.start;
    const now = await allEnded(proxies.map((proxy) => this.context.remotes.proxy(proxy).stats()));
    const activity = (all: readonly ProxyStats[]): number =>
      sum(all.map((each) => each.ops.total + each.sessions.total));
    // Without a proxy, nothing tells whether there are clients.
    if (proxies.length > 0 && activity(now) === activity(stats)) return false;
    this.deletedEarly = Infinity;
    return true;
  }
}

function wasFlushed(now: ServerInfo, start: ServerInfo): boolean {
  return now.runId === start.runId && flushesOf(now) > flushesOf(start);
}

function explain({ info, ownScripts }: ServerCounters, start: ServerInfo): { expired: number; deleted: number } {
  // Another process has counters of its own.
  const before = info.runId === start.runId ? start : undefined;
  return { expired: expiredOrEvicted(info, before), deleted: maxDeleted(info, before, ownScripts) };
}

/**
 * Through a proxy each removes one key at most: it splits a DEL. What a proxy runs in a split slot is counted as its
 * wrapper.
 */
const REMOVING_COMMANDS = `
  del expire expireat pexpire pexpireat hdel lpop rpop rpoplpush lrem ltrim spop srem smove zrem zremrangebylex
  zremrangebyrank zremrangebyscore sdiffstore sinterstore sunionstore zinterstore zunionstore sort bitop georadius
  georadiusbymember rename renamenx slotsmgrt-exec-wrapper`
  .trim()
  .split(/\s+/);

/** Commands that can create a key. The server counts them inside scripts too. */
const CREATING_COMMANDS = `
  set setex psetex setnx mset msetnx getset append setrange setbit bitfield bitop incr incrby incrbyfloat decr decrby
  hset hsetnx hmset hincrby hincrbyfloat lpush rpush rpoplpush sadd smove sdiffstore sinterstore sunionstore sort zadd
  zincrby zinterstore zunionstore geoadd georadius georadiusbymember pfadd pfmerge rename renamenx move`
  .trim()
  .split(/\s+/);

// In the counts below, `info` must have every section.

export function creationsOf(info: ServerInfo): number {
  return callsOf(info, ...CREATING_COMMANDS);
}

export function flushesOf(info: ServerInfo): number {
  return callsOf(info, 'flushall', 'flushdb', 'slotsdel');
}

/** Keys expired or evicted since `before`, or else since the server started. Infinity (unknown) after RESETSTAT. */
export function expiredOrEvicted(now: ServerInfo, before?: ServerInfo): number {
  return growth(now, before, (info) => Number(info.fields.get('expired_keys') ?? 0) + info.evictedKeys);
}

/** The most keys that clients can have deleted. `ownScripts` is how many of the scripts were this tool's. */
export function maxDeleted(now: ServerInfo, before?: ServerInfo, ownScripts = 0): number {
  const scripts =
    growth(now, before, (info) => callsOf(info, 'eval', 'evalsha', 'slotsmgrt-exec-wrapper')) - ownScripts;
  const deletions = growth(now, before, (info) => callsOf(info, ...REMOVING_COMMANDS));
  // A script can name any number of keys in one DEL, and a wrapper may hold a script.
  return scripts > 0 && deletions > 0 ? Infinity : deletions;
}

function growth(now: ServerInfo, before: ServerInfo | undefined, read: (info: ServerInfo) => number): number {
  if (before === undefined) return read(now);
  const commands = (info: ServerInfo): number => Number(info.fields.get('total_commands_processed'));
  return commands(now) < commands(before) || read(now) < read(before) ? Infinity : read(now) - read(before);
}
