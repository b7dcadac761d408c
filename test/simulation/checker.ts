/**
 * The five rules. The models tell it of every step that changes anything, and it knows nothing of the engine's state.
 * Whatever it excuses is a loss of Redis's own or one of the WINDOWS, each under a narrow condition.
 */
import type { Page, Wave } from '../../src/transfer/interfaces.js';
import { PAGE_KEYS } from '../../src/transfer/step-queue.js';
import { isMove } from './plan.js';
import { areEqual, digestOf, isBig, live, show } from './servers.js';
import type { Change, Key, Server, Value } from './servers.js';
import type { Tool } from './tool.js';
import type { World, Write } from './world.js';

/** What the engine cannot see. Each needs a write that a lock should have kept out, or a server that loses keys. */
export const WINDOWS = {
  unwatched: 'the source takes a write for a switched slot, and no run is there to see it or lives to report it',
  lateDeletion: 'the source takes a deletion for a switched slot, which looks like an expiry',
  lateTtl: 'the source takes a new TTL for a switched key just as the purge deletes it',
  carriedOver: 'the sink takes a write under the second lock, just as a late write is carried over',
  lateEviction: 'the source evicts a key during its switch, which is carried over as a deletion',
  changedLast: 'a copy is changed on the sink after the last look at it under the lock',
  changedUnwatched: 'a copy is changed after its comparison, on a sink that has no feed',
  changedBigKey: 'the copy of a big key is changed while the engine writes it too',
  unknownDatabase: 'a key is added to the sink in a database that the source lacks, and the feed names no database',
  replacedKeeper: 'a keeper gets another master, which loses keys, while the purge still asks the old one',
  forgottenEviction: 'the sink evicts a key and then gets another master, which has counted no eviction',
} as const;
type Window = keyof typeof WINDOWS;

/** What one run of the tool has done. */
class Run {
  readonly watchedSince = new Map<Server, number>();
  readonly barrierAt = new Map<Server, number>();
  readonly comparedSince = new Map<number, number>();
  readonly unlockedAt = new Map<number, number>();
  readonly named = new Set<string>();
  readonly writtenInParts = new Set<Key>();
  readonly reportedVaguely = new Set<string>();
  readonly evictedLate = new Set<string>();
  /** When each database of each source was first read. */
  readonly databases = new Map<string, number>();
  /** For each key that was looked up on its keeper, what that had, and whether it had lost the key. */
  readonly looks = new Map<Key, { value: Value; loss: Loss | undefined }>();
  lock: { wave: Wave; at: number; wasReadBack: boolean; isCommitted: boolean } | undefined;
  /** The last lock, which a commit that is on its way can outlive. */
  lockedAt = 0;
  /** Those that it was given. */
  slots: readonly number[] = [];
  failedOverAt = Infinity;
  /** For a copy with no switch: each value that a key has had on its source since the end was asked for. */
  lastValues = new Map<Key, Value[]>();

  constructor(readonly tool: Tool) {}
}

type LossKind = 'failover' | 'eviction' | 'reset';

interface Loss {
  readonly server: Server;
  readonly value: Value;
  readonly at: number;
  readonly isEviction: boolean;
}

export class Checker {
  /** For each key, its acknowledged value, and what Redis has left of it. */
  private readonly ledger = new Map<Key, Value[]>();
  /** Why a key may differ from the ledger, until a client overwrites it. */
  private readonly excuses = new Map<Key, Window | 'named' | 'redis'>();
  /** The last write to each key on its source that the sink may lack. */
  private readonly lateWrites = new Map<Key, { server: Server; at: number; value: Value }>();
  /** The last write by a client to each key on its target. */
  private readonly sinkWrites = new Map<Key, number>();
  private readonly sourceWrites = new Map<Key, { server: Server; at: number; value: Value }>();
  private readonly lostOnSource = new Map<Key, Loss>();
  private readonly lostOnSink = new Map<Key, Loss>();
  private readonly switchedAt = new Map<number, number>();
  /** When each slot was locked for that. */
  private readonly lockedAt = new Map<number, number>();
  /** A slot switched to a sink that had just lost keys, and no run has failed since. */
  private owesFailure = false;
  private run!: Run;

  constructor(private readonly world: World) {}

  private get now(): number {
    return this.world.scheduler.now;
  }

  clientWrote(server: Server, write: Write, value: Value): void {
    const { world, now } = this;
    const { key } = write;
    const isOnSink = server.group === world.targetOf(key.slot);
    if (isOnSink) this.sinkWrites.set(key, now);
    else this.sourceWrites.set(key, { server, at: now, value });
    if (!isOnSink) (this.run as Run | undefined)?.lastValues.get(key)?.push(value);
    // Until the switch, a write on the sink only spoils a copy.
    if (isOnSink && !world.switched.has(key.slot)) return;
    const old = write.isBlind ? [undefined] : (this.ledger.get(key) ?? [undefined]);
    this.ledger.set(
      key,
      old.map((each) => write.apply(live(each, now))),
    );
    if (server.group !== world.ownerOf(key.slot)) this.lateWrites.set(key, { server, at: now, value });
    else if (write.isBlind) this.excuses.delete(key);
  }

  /** `server` had the values `before`. With `undone`, its group has a new master that lacks those changes. */
  redisLost(server: Server, before: ReadonlyMap<Key, Value>, how: LossKind, undone?: readonly Change[]): void {
    const { world, now } = this;
    const { group } = server;
    if (how === 'failover') this.run.failedOverAt = Math.min(this.run.failedOverAt, now);
    for (const key of world.keys) {
      const [value, left] = [before.get(key), group.master.get(key)];
      if (areEqual(value, left, now)) continue;
      // Redis has lost what it was serving, so what it has left is right too.
      if (group === world.ownerOf(key.slot)) this.accept(key, left);
      const loss = { server, value, at: now, isEviction: how === 'eviction' };
      if (group === world.targetOf(key.slot)) {
        // Without only its clients' last writes, the sink is no worse than the source's leftovers.
        if (undone?.some((change) => change.key === key && change.by === 'tool') ?? true)
          this.lostOnSink.set(key, loss);
      } else if (group === world.sourceOf(key.slot)) {
        this.run.lastValues.get(key)?.push(left);
        if (how === 'reset') this.lostOnSource.set(key, loss);
        if (this.lateWrites.has(key)) this.excuses.set(key, 'redis');
        this.sourceWrites.set(key, { server, at: now, value: left });
        if (how !== 'eviction' || !this.isSwitching(key.slot)) continue;
        this.excuse(key, 'lateEviction');
        this.run.evictedLate.add(key.name);
      }
    }
  }

  runBegins(tool: Tool): void {
    this.run = new Run(tool);
  }

  /** The copy starts from the servers as they are now. */
  copyBegins(slots: readonly number[]): void {
    this.run.slots = slots;
    this.lostOnSource.clear();
    for (const key of this.lostOnSink.keys()) if (!this.world.switched.has(key.slot)) this.lostOnSink.delete(key);
  }

  feedStarted(server: Server): void {
    this.run.watchedSince.set(server, this.now);
    // The engine copies the source as it finds it. Whether a rerun may do that is for its caller to say.
    for (const [key, loss] of this.lostOnSource) if (loss.server.group === server.group) this.lostOnSource.delete(key);
  }

  barrierPassed(server: Server, at: number): void {
    this.run.barrierAt.set(server, at);
  }

  comparisonBegins(slots: readonly number[]): void {
    for (const slot of slots) if (!this.run.comparedSince.has(slot)) this.run.comparedSince.set(slot, this.now);
  }

  reportedWithoutDatabase(server: Server, key: Key): void {
    if (server.group === this.world.sourceOf(key.slot) && !server.get(key)) this.run.reportedVaguely.add(key.name);
  }

  reads(source: string, { database, keys }: Page): void {
    const name = `${source}/${database}`;
    if (!this.run.databases.has(name)) this.run.databases.set(name, this.now);
    if (keys.length > PAGE_KEYS) this.fail(1, `one read has ${keys.length} keys`);
  }

  toolWrites(server: Server, key: Key, value: Value): void {
    const { run, world } = this;
    if (isBig(value) && run.comparedSince.has(key.slot)) run.writtenInParts.add(key);
    const loss = this.lostOnSource.get(key);
    // A former master that the tool still reads has not lost it, so there a client deleted it or let it expire.
    const isSeen = loss?.server === run.tool.to(world.sourceOf(key.slot)).server;
    if (value === undefined && isSeen && loss.value !== undefined && server.get(key) === loss.value) {
      this.fail(4, `the last copy of ${key.label} was deleted after its source had lost it`);
    }
    const switchedAt = this.switchedAt.get(key.slot);
    if (switchedAt === undefined) return;
    world.seen.add('carried over');
    if (!run.lock?.wave.slots.includes(key.slot)) this.fail(3, `${key.label} was copied to a slot that is in service`);
    // No client reads a master that has been replaced.
    if (!server.isMaster) return;
    const writtenAt = this.sinkWrites.get(key) ?? -1;
    if (writtenAt > run.lockedAt) this.excuse(key, 'carriedOver');
    else if (writtenAt > switchedAt) this.fail(3, `a copy of ${key.label} replaced what a client wrote to the sink`);
  }

  endAsked(): void {
    const { world } = this;
    this.run.lastValues = new Map(world.keys.map((key) => [key, [world.sourceOf(key.slot).master.get(key)]]));
  }

  locked(wave: Wave): void {
    this.run.lock = { wave, at: this.now, wasReadBack: false, isCommitted: this.switchedAt.has(wave.slots[0]) };
    this.run.lockedAt = this.now;
  }

  lockWasReadBack(): void {
    if (this.run.lock) this.run.lock.wasReadBack = true;
  }

  commitSent(slots: readonly number[]): void {
    const { run, world } = this;
    if (!run.lock?.wasReadBack) return this.fail(3, 'a commit was sent with no lock that had been read back');
    this.checkLockTime(run.lock.wave);
    run.lock.isCommitted = true;
    for (const slot of slots) {
      const { server } = run.tool.to(world.targetOf(slot));
      this.requireReplicated(server, slot);
    }
  }

  /** The commit lands. */
  switches(slot: number): void {
    const { world, run, now } = this;
    const [source, sink] = [world.sourceOf(slot).master, world.targetOf(slot).master];
    this.switchedAt.set(slot, now);
    this.lockedAt.set(slot, run.lockedAt);
    for (const key of world.keys) {
      const [original, copy] = [source.get(key), sink.get(key)];
      if (key.slot !== slot) continue;
      const written = this.sourceWrites.get(key);
      const isLate = written !== undefined && written.at > run.lockedAt;
      if (isLate) this.lateWrites.set(key, written);
      if (areEqual(original, copy, now)) continue;
      const window = this.whyChangeIsUnseen(key, sink);
      if ((this.lostOnSink.get(key)?.at ?? -1) > run.lockedAt) {
        this.accept(key, copy);
        this.owesFailure ||= original !== undefined && !isLate && window === undefined && !isMove(world.plan);
      } else if (window !== undefined) this.excuse(key, window);
      else if (!isLate) this.fail(2, `${key.label} switched as ${show(copy)}, and its source has ${show(original)}`);
    }
  }

  unlocking(wave: Wave): void {
    if (this.run.lock?.isCommitted === false) this.checkLockTime(wave);
    this.run.lock = undefined;
  }

  unlocked(slots: readonly number[]): void {
    const { unlockedAt } = this.run;
    for (const slot of slots) if (this.switchedAt.has(slot) && !unlockedAt.has(slot)) unlockedAt.set(slot, this.now);
  }

  confirmed(slots: readonly number[]): void {
    const { run, world } = this;
    for (const slot of slots) {
      const { server } = run.tool.to(world.sourceOf(slot));
      if ((run.barrierAt.get(server) ?? -1) < (run.unlockedAt.get(slot) ?? Infinity)) {
        this.fail(3, `slot ${slot} was confirmed with no barrier since its unlock`);
      }
      this.requireReplicated(run.tool.to(world.targetOf(slot)).server, slot);
      run.comparedSince.delete(slot);
    }
  }

  named(names: readonly string[]): void {
    this.world.seen.add('late write named');
    for (const name of names) {
      const keys = this.world.keys.filter((key) => key.name === name);
      // A removal in one database looks like a write in another, and an eviction like a deletion. Those alarms lose nothing.
      const isAmbiguous = (keys.length > 1 && this.run.reportedVaguely.has(name)) || this.run.evictedLate.has(name);
      if (
        !isAmbiguous &&
        !keys.some((key) => this.lateWrites.has(key) || this.excuses.has(key) || this.lostOnSink.has(key))
      ) {
        this.fail(5, `${name} was reported as written on the source, and was not`);
      }
      this.run.named.add(name);
      for (const key of keys) this.excuses.set(key, 'named');
    }
  }

  purgeBegins(slots: readonly number[]): void {
    if (slots.some((slot) => !this.world.switched.has(slot))) this.fail(1, 'a purge began before the switch');
  }

  keeperRead(server: Server, key: Key): void {
    const losses = this.world.sources.includes(server.group) ? this.lostOnSource : this.lostOnSink;
    this.run.looks.set(key, { value: server.get(key), loss: losses.get(key) });
  }

  /** Gives what to call for each key that the purge's request then deletes. */
  deletionSent(server: Server): (key: Key) => void {
    const { run, world } = this;
    const barrierAt = run.barrierAt.get(server) ?? -1;
    const looks = new Map(run.looks);
    return (key) => {
      if (server.group === world.ownerOf(key.slot)) return this.fail(1, `${key.label} was deleted where it is served`);
      const look = looks.get(key);
      if (look === undefined) return this.fail(4, `${key.label} was deleted with no look at its keeper`);
      if (run.named.has(key.name)) return this.fail(4, `${key.label} was deleted after it was reported as kept`);
      const late = this.lateWrites.get(key);
      const isWatched = late?.server === server && late.at > (run.watchedSince.get(server) ?? Infinity);
      const isSameValue = digestOf(look.value) === digestOf(server.get(key));
      if (isWatched && late.at > barrierAt && (isSameValue || this.wasOnlyTtl(server, key)))
        this.excuse(key, 'lateTtl');
      if (isSameValue) return;
      if (look.loss) this.deletesLastCopy(key, look.loss);
      const isOverwritten = isWatched && (this.sinkWrites.get(key) ?? -1) > late.at;
      if (isWatched && !isOverwritten && !this.isAcknowledged(key, look.value) && !this.excuses.has(key)) {
        this.fail(4, `${key.label} was deleted, though it was written after the switch`);
      }
    };
  }

  /** The run owes an account of each late write before its last barrier, its slot's commit, or `lookedUntil`. */
  runEnded(outcome: string, lookedUntil: number): void {
    const { run, world, now } = this;
    if (outcome !== 'done') this.owesFailure = false;
    else if (this.owesFailure) this.fail(5, 'the run ended well, though the sink lost keys before the commit');
    for (const [key, { server, at, value }] of this.lateWrites) {
      const unlockedAt = run.unlockedAt.get(key.slot) ?? -1;
      const seenUntil = Math.max(run.barrierAt.get(server) ?? -1, lookedUntil, this.switchedAt.get(key.slot) ?? -1);
      const isWatched = at > (run.watchedSince.get(server) ?? Infinity) && at < seenUntil;
      const alike = world.plan.hasDetail ? [key] : world.keys.filter(({ name }) => name === key.name);
      const isTouched = alike.some((each) => (this.sinkWrites.get(each) ?? -1) > (this.lockedAt.get(key.slot) ?? 0));
      if (!isWatched || outcome === 'killed' || run.tool.wasCutOff || !run.slots.includes(key.slot))
        this.excuse(key, 'unwatched');
      else if (live(value, now) === undefined && (at > unlockedAt || isTouched || !world.plan.canWatchSink)) {
        this.excuse(key, 'lateDeletion');
      }
    }
    this.lateWrites.clear();
    this.requireAcknowledgedWrites();
    if (outcome !== 'done') return;
    if (world.plan.use === 'import or export') return this.requireLastValues();
    if (world.switched.size < world.slots.length) this.fail(5, 'the run ended well, and not every slot has switched');
    if (isMove(world.plan) && world.purged.size < world.slots.length) {
      this.fail(5, 'the run ended well, and not every slot is purged');
    }
  }

  /** The operator has been told of these slots, and has dealt with their keys. */
  acceptLoss(slots: readonly number[]): void {
    for (const key of this.world.keys) if (slots.includes(key.slot)) this.lostOnSink.delete(key);
  }

  private deletesLastCopy(key: Key, { server, at, isEviction }: Loss): void {
    const asked = this.run.tool.to(server.group).server;
    if (isEviction && server !== asked) this.excuse(key, 'forgottenEviction');
    else if (!asked.isMaster && at > this.run.failedOverAt) this.excuse(key, 'replacedKeeper');
    else this.fail(4, `${key.label} was deleted after its keeper had lost it`);
  }

  private requireAcknowledgedWrites(): void {
    const { world } = this;
    for (const key of world.keys) {
      const value = world.ownerOf(key.slot).master.get(key);
      if (this.isAcknowledged(key, value)) continue;
      const excuse = this.run.named.has(key.name) ? 'named' : this.excuses.get(key);
      if (excuse !== undefined) world.seen.add(`lost: ${excuse}`);
      else this.fail(3, `${key.label} is ${show(value)}, and ${show(this.ledger.get(key)?.[0])} was acknowledged`);
    }
  }

  /** A big key that is being written has each part as of some moment since then. */
  private requireLastValues(): void {
    const { world, run, now } = this;
    for (const key of world.keys) {
      const [copy, values = []] = [world.targetOf(key.slot).master.get(key), run.lastValues.get(key)];
      const hasRecentParts =
        isBig(copy) &&
        copy!.parts.every((part, at) => values.some((value) => isBig(value) && value!.parts[at] === part));
      if (hasRecentParts || values.some((value) => areEqual(value, copy, now))) continue;
      if (this.lostOnSink.has(key) || (this.sinkWrites.get(key) ?? -1) >= (run.comparedSince.get(key.slot) ?? 0))
        continue;
      this.fail(2, `the copy ended with ${key.label} as ${show(copy)}, and its source has ${show(values[0])}`);
    }
  }

  private requireReplicated(server: Server, slot: number): void {
    const isBehind = ({ key, by, replicatedAt }: Change): boolean =>
      by === 'tool' && key.slot === slot && replicatedAt > this.now + 1e-6 && key !== this.world.receiptOf(slot);
    if (server.history.some(isBehind)) this.fail(5, `slot ${slot} went on before the sink's replica had its keys`);
  }

  private whyChangeIsUnseen(key: Key, sink: Server): Window | undefined {
    const { run, world } = this;
    const at = this.sinkWrites.get(key) ?? -1;
    if (at > run.lockedAt) return 'changedLast';
    if (at < (run.comparedSince.get(key.slot) ?? Infinity)) return undefined;
    if (!world.plan.canWatchSink) return 'changedUnwatched';
    if (run.writtenInParts.has(key)) return 'changedBigKey';
    const isKnown = (run.databases.get(`${world.sourceOf(key.slot).name}/${key.database}`) ?? Infinity) < at;
    return !world.plan.hasDetail && !isKnown && sink.get(key) ? 'unknownDatabase' : undefined;
  }

  private checkLockTime({ budgetMs, graceMs }: Wave): void {
    const heldMs = this.now - this.run.lockedAt;
    if (heldMs > budgetMs + graceMs + 1 && !this.run.tool.wasDelayed) this.fail(1, `clients waited for ${heldMs} ms`);
  }

  private wasOnlyTtl(server: Server, key: Key): boolean {
    const last = server.history.findLast((change) => change.key === key);
    return digestOf(last?.before) === digestOf(last?.after);
  }

  private isSwitching(slot: number): boolean {
    return this.switchedAt.has(slot) && this.run.comparedSince.has(slot);
  }

  private isAcknowledged(key: Key, value: Value): boolean {
    return (this.ledger.get(key) ?? [undefined]).some((each) => areEqual(each, value, this.now));
  }

  private accept(key: Key, value: Value): void {
    this.ledger.set(key, [...(this.ledger.get(key) ?? [undefined]), value]);
  }

  private excuse(key: Key, window: Window): void {
    if (!this.excuses.has(key)) this.excuses.set(key, window);
  }

  private fail(rule: number, what: string): void {
    this.world.scheduler.fail(`rule ${rule}: ${what}`);
  }
}
