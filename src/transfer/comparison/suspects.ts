/**
 * The keys in which one target may differ from the source: those that the counts point to, and each one that anybody
 * has written on the target since the counting began. Nothing may be copied while they are checked.
 */
import type { Context } from '../../live/context.js';
import { failed } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { isOwnKey } from '../../model/own-keys.js';
import { formatNumber } from '../../model/quantities.js';
import { slotOfKey } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import type { RedisConnection } from '../../remote/redis.js';
import { BATCH_KEYS } from '../batches.js';
import type { Follower } from '../follower.js';
import { nameOf } from '../key-writer.js';
import { MemberReader } from '../member-reader.js';
import { ServerFeed } from '../server-feed.js';
import { isEndingHash } from '../values/expiring-fields.js';
import { readHeads } from '../values/heads.js';
import type { Head } from '../values/heads.js';
import { serverSide } from '../values/side.js';
import { isEnding, toleranceSince } from '../values/ttl.js';
import { WriteLog } from '../write-log.js';

const CROWDED_BYTES = 2 * 1024 * 1024;
/** More than the copy itself can write between two checks. */
const MOST_BYTES = 64 * 1024 * 1024;
const BATCHES_AT_ONCE = 4;
const ABSENT: Head = { ttl: -2, start: undefined };

export interface ComparedTarget {
  readonly connection: RedisConnection;
  readonly slots: readonly number[];
  /** Throws if the server itself shows why it lost keys. True if it has evicted some, and that is allowed. */
  explainLosses(): Promise<boolean>;
}

interface Difference {
  readonly key: Buffer;
  readonly database: number;
  readonly kind: 'missing' | 'extra' | 'value';
}

export class Suspects {
  /** The target's databases that have had keys. */
  readonly databases = new Set<number>();
  private readonly log = new WriteLog();
  private feed!: ServerFeed;

  private constructor(
    private readonly follower: Follower,
    readonly target: ComparedTarget,
  ) {}

  static async watch(context: Context, follower: Follower, target: ComparedTarget): Promise<Suspects> {
    const suspects = new Suspects(follower, target);
    const slots = new Set(target.slots);
    suspects.feed = await ServerFeed.start(context, target.connection.address, ({ key }) => {
      const slot = slotOfKey(key);
      if (slots.has(slot) && follower.follows([slot]) && !isOwnKey(key)) suspects.add(key, slot);
    });
    return suspects;
  }

  get isCrowded(): boolean {
    return this.log.bytes > CROWDED_BYTES;
  }

  count(slots: readonly number[]): number {
    return this.log.count(slots);
  }

  add(key: Buffer, slot = slotOfKey(key)): void {
    if (this.log.bytes <= MOST_BYTES) this.log.add(slot, key);
  }

  /** Fails with `copy-differs` unless the target is as the source in these slots, but for writes yet to be copied. */
  async confirm(slots: readonly number[]): Promise<void> {
    await allEnded([this.feed.barrier(), this.check(slots)]);
    // Those that the barrier brought. There is usually none.
    await this.check(slots);
  }

  /** Looks at the suspects that are known by now. `afterStep` may be a safe point. */
  async check(slots: readonly number[], afterStep?: () => Promise<void>): Promise<void> {
    if (this.log.bytes > MOST_BYTES) throw this.differs('has many keys written by someone else in the slots that move');
    let keys: Buffer[] = [];
    for (const slot of slots) {
      for (const name of this.log.take(slot)) {
        if (keys.push(Buffer.from(name, 'latin1')) < BATCH_KEYS * BATCHES_AT_ONCE) continue;
        await this.checkKeys(keys);
        await afterStep?.();
        keys = [];
      }
    }
    if (keys.length > 0) await this.checkKeys(keys);
  }

  close(): Promise<void> {
    return this.feed.close();
  }

  private async checkKeys(keys: readonly Buffer[]): Promise<void> {
    const { follower } = this;
    const start = performance.now();
    const looks: Promise<Difference[]>[] = [];
    for (const database of new Set([...follower.databases, ...this.databases])) {
      for (let at = 0; at < keys.length; at += BATCH_KEYS) {
        looks.push(this.findDifferences(database, keys.slice(at, at + BATCH_KEYS)));
      }
    }
    const found = (await allEnded(looks)).flat();
    if (found.length === 0) return;
    await follower.barrier();
    let unexplained = found.filter(({ key }) => follower.follows([slotOfKey(key)]) && !follower.isPending(key));
    if (unexplained.length > 0 && (await this.target.explainLosses())) {
      unexplained = unexplained.filter(({ kind }) => kind !== 'missing');
    }
    const areEnding = await allEnded(unexplained.map((each) => this.endsByItself(each, toleranceSince(start))));
    const [first, ...others] = unexplained.filter((_, index) => !areEnding[index]);
    if (first === undefined) return;
    const what = `key ${nameOf(first.key)} in database ${first.database}`;
    const cause = { missing: `lacks ${what}`, extra: `has a stray ${what}`, value: `has another value for ${what}` };
    const more = others.length > 0 ? `, and differs in at least ${formatNumber(others.length)} more` : '';
    throw this.differs(cause[first.kind] + more);
  }

  private async endsByItself({ key, database, kind }: Difference, toleranceMs: number): Promise<boolean> {
    if (kind === 'value') return false;
    const holder = kind === 'missing' ? this.follower.reader.source : this.target.connection;
    return isEndingHash(new MemberReader((command) => holder.callIn(database, command)), key, toleranceMs);
  }

  private async findDifferences(database: number, keys: readonly Buffer[]): Promise<Difference[]> {
    const { follower, target } = this;
    const start = performance.now();
    const [originals, copies] = await Promise.all([
      // The source may not even have a database in which it has no keys.
      follower.databases.has(database) ? readHeads(serverSide(follower.reader.source, database), keys) : [],
      readHeads(serverSide(target.connection, database), keys),
    ]);
    const toleranceMs = toleranceSince(start);
    return keys.flatMap((key, index) => {
      const kind = compareHeads(originals[index] ?? ABSENT, copies[index] ?? ABSENT, toleranceMs);
      return kind === undefined ? [] : [{ key, database, kind }];
    });
  }

  private differs(cause: string): CodisError {
    const [source, target] = [this.follower.reader.source.address, this.target.connection.address];
    return failed('copy-differs', `the copy differs from ${source}, and no write explains it: ${target} ${cause}`, {
      hint: 'the source still serves these slots and has all their keys; stop whatever changes keys on the target',
    });
  }
}

/** Times to live are not compared, since the two clocks drift apart during a long copy. */
function compareHeads(original: Head, copy: Head, toleranceMs: number): Difference['kind'] | undefined {
  if (copy.ttl === ABSENT.ttl) return isEnding(original.ttl, toleranceMs) ? undefined : 'missing';
  if (original.ttl === ABSENT.ttl) return isEnding(copy.ttl, toleranceMs) ? undefined : 'extra';
  const sameStart = original.start && copy.start ? original.start.equals(copy.start) : original.start === copy.start;
  return sameStart && (original.ttl === -1) === (copy.ttl === -1) ? undefined : 'value';
}
