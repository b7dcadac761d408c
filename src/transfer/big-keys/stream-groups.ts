/** Makes the consumer groups of a stream's copy equal to the stream's: their consumers, pending entries and positions. */
import { asFields, asList, asNumber, asText } from '../../clients/redis.js';
import type { Argument, Reply } from '../../clients/redis.js';
import { allEnded } from '../../model/stop.js';
import type { KeyCommand } from '../redis/destination.js';
import { callBoth, PENDING_ENTRY_BYTES, sameFields } from '../values/sequences.js';
import { byId, formatId, parseId } from '../values/stream-ids.js';
import type { StreamId } from '../values/stream-ids.js';
import { toleranceSince } from '../values/ttl.js';
import { CopyInvalid } from './key-ends.js';
import type { KeyEnds } from './key-ends.js';

/** Both ends are included. */
export interface IdRange {
  readonly from: StreamId;
  readonly to: StreamId;
}

export interface PendingEntry {
  readonly id: StreamId;
  readonly consumer: Buffer;
  readonly idleMs: number;
  readonly deliveries: number;
}

const POSITION_FIELDS = ['last-delivered-id', 'entries-read'];
/** Written ids are read as one range, unless more than this many others are pending among them. */
const SPARE_ENTRIES = 100;

export class StreamGroups {
  /** As of the last `copyGroups`. */
  names: Buffer[] = [];

  constructor(private readonly ends: KeyEnds) {}

  /** Gives those that it has created. */
  async copyGroups(): Promise<Buffer[]> {
    const { ends } = this;
    const [ours, theirs] = await this.list('GROUPS');
    this.names = [...ours.keys()].map(bytesOf);
    const added = onlyIn(ours, theirs);
    await ends.write([
      ...onlyIn(theirs, ours).map((name): KeyCommand => ['XGROUP', 'DESTROY', ends.key, name]),
      ...added.map((name): KeyCommand => ['XGROUP', 'CREATE', ends.key, name, 0]),
    ]);
    return added;
  }

  /** After the stream's own counters, since a server limits `entries-read` by them. */
  async copyPositions(): Promise<void> {
    const { ends } = this;
    const [ours, theirs] = await this.list('GROUPS');
    const moved = [...ours].filter(([name, group]) => theirs.has(name) && !samePosition(group, theirs.get(name)));
    const commands = moved.map(([name, group]): KeyCommand => {
      const fields = asFields(group);
      const isCounted = fields.has('entries-read') && asFields(theirs.get(name)).has('entries-read');
      const count = isCounted ? ['ENTRIESREAD', asText(fields.get('entries-read') ?? -1)] : [];
      return ['XGROUP', 'SETID', ends.key, bytesOf(name), asText(fields.get('last-delivered-id')), ...count];
    });
    if (commands.length === 0) return;
    const stored = byName((await ends.write([...commands, ['XINFO', 'GROUPS', ends.key]])).at(-1));
    const isStored = moved.every(([name, group]) =>
      sameFields([group, stored.get(name) ?? null], ['last-delivered-id']),
    );
    if (!isStored) throw new CopyInvalid('differs');
  }

  /** After the pending entries, which create their consumers. */
  async copyConsumers(group: Buffer): Promise<void> {
    const { key } = this.ends;
    const [ours, theirs] = await this.list('CONSUMERS', group);
    await this.ends.write([
      ...onlyIn(theirs, ours).map((name): KeyCommand => ['XGROUP', 'DELCONSUMER', key, group, name]),
      ...onlyIn(ours, theirs).map((name): KeyCommand => ['XGROUP', 'CREATECONSUMER', key, group, name]),
    ]);
  }

  /** How many pending entries are read at once. */
  get pageCount(): number {
    return Math.floor(this.ends.source.pageBytes / PENDING_ENTRY_BYTES);
  }

  async readPending(side: 'source' | 'target', group: Buffer, range: IdRange, count: number): Promise<PendingEntry[]> {
    const command = ['XPENDING', this.ends.key, group, formatId(range.from), formatId(range.to), count];
    const [page] = await this.ends[side].callAll(count * PENDING_ENTRY_BYTES, [command]);
    return asList(page)
      .map(asList)
      .map(([id, consumer, idleMs, deliveries]) => ({
        id: parseId(id),
        consumer: consumer as Buffer,
        idleMs: asNumber(idleMs),
        deliveries: asNumber(deliveries),
      }));
  }

  /** The copy must have the stream's entries of that range, since only an entry that exists can be claimed. */
  async copyPending(group: Buffer, { from, to }: IdRange): Promise<void> {
    for (let next = from; next <= to;) next = await this.copyPendingPage(group, { from: next, to }, this.pageCount);
  }

  async copyPendingIds(group: Buffer, ids: readonly StreamId[]): Promise<void> {
    const sorted = [...ids].sort(byId);
    const [from, to] = [sorted[0], sorted.at(-1)];
    if (from === undefined || to === undefined) return;
    const count = Math.min(this.pageCount, ids.length + SPARE_ENTRIES);
    const next = await this.copyPendingPage(group, { from, to }, count);
    const left = sorted.filter((id) => id >= next);
    const half = Math.ceil(left.length / 2);
    await allEnded([left.slice(0, half), left.slice(half)].map((some) => this.copyPendingIds(group, some)));
  }

  /** Gives the id at which to go on. */
  private async copyPendingPage(group: Buffer, range: IdRange, count: number): Promise<StreamId> {
    const since = performance.now();
    const pages = await Promise.all([
      this.readPending('source', group, range, count),
      this.readPending('target', group, range, count),
    ]);
    const [to = range.to] = pages.flatMap((page) => page[count - 1]?.id ?? []).sort(byId);
    const [ours = [], theirs = []] = pages.map((page) => page.filter(({ id }) => id <= to));
    const copies = new Map(theirs.map((entry) => [entry.id, entry]));
    const toleranceMs = toleranceSince(since);
    const changed = ours.filter((entry) => {
      const copy = copies.get(entry.id);
      copies.delete(entry.id);
      return !sameDelivery(entry, copy) || (copy?.idleMs ?? 0) - entry.idleMs > toleranceMs;
    });
    await this.storePending(group, { from: range.from, to }, ours, changed, [...copies.keys()]);
    return to + 1n;
  }

  /** `all` is what the copy must have in the range afterwards. */
  async storePending(
    group: Buffer,
    range: IdRange,
    all: readonly PendingEntry[],
    changed = all,
    acknowledged: readonly StreamId[] = [],
  ): Promise<void> {
    const { ends } = this;
    const commands = changed.map(({ id, consumer, idleMs, deliveries }): KeyCommand => {
      const options = ['IDLE', idleMs, 'RETRYCOUNT', deliveries, 'FORCE', 'JUSTID'];
      return ['XCLAIM', ends.key, group, consumer, 0, formatId(id), ...options];
    });
    if (acknowledged.length > 0) commands.push(['XACK', ends.key, group, ...acknowledged.map(formatId)]);
    await ends.write(commands);
    if (commands.length === 0 || !ends.readsBack) return;
    const stored = await this.readPending('target', group, range, all.length + 1);
    if (stored.length !== all.length || !all.every((entry, at) => sameDelivery(entry, stored[at]))) {
      throw new CopyInvalid('differs');
    }
  }

  private async list(what: string, ...group: Argument[]): Promise<[Map<string, Reply>, Map<string, Reply>]> {
    const { source, target, key } = this.ends;
    const [ours, theirs] = await callBoth([source, target], ['XINFO', what, key, ...group]);
    return [byName(ours), byName(theirs)];
  }
}

function byName(records: Reply | undefined): Map<string, Reply> {
  return new Map(
    asList(records).map((record) => [(asFields(record).get('name') as Buffer).toString('latin1'), record]),
  );
}

function bytesOf(name: string): Buffer {
  return Buffer.from(name, 'latin1');
}

function onlyIn(first: ReadonlyMap<string, Reply>, second: ReadonlyMap<string, Reply>): Buffer[] {
  return [...first.keys()].filter((name) => !second.has(name)).map(bytesOf);
}

function samePosition(first: Reply, second: Reply | undefined): boolean {
  return sameFields([first, second ?? null], POSITION_FIELDS);
}

function sameDelivery({ id, consumer, deliveries }: PendingEntry, other: PendingEntry | undefined): boolean {
  return other?.id === id && other.deliveries === deliveries && other.consumer.equals(consumer);
}
