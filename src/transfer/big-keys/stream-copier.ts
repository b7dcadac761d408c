/**
 * Copies a stream by ids. Entries never change, so new ones show in its last id, and trimming in its first. Any other
 * write names ids or a group. An entry can be pending after it was deleted, but can be claimed only while it exists.
 * So the copy gets its pending entries before it loses an entry, and a placeholder for one that it never had.
 */
import { ownScript, packNames, REPLICATE_EFFECTS } from '../../clients/lua.js';
import { isReplyError } from '../../clients/redis.js';
import { asFields, asList, asNumber, asText } from '../../clients/resp.js';
import type { Argument, Reply } from '../../clients/resp.js';
import { allEnded } from '../../model/stop.js';
import type { Words } from '../feeds/feed.js';
import {
  byId,
  callBoth,
  formatId,
  idOf,
  parseId,
  PENDING_ENTRY_BYTES,
  sameElements,
  sameFields,
} from '../redis/compare-by-type.js';
import type { StreamId } from '../redis/compare-by-type.js';
import type { KeyCommand } from '../redis/destination.js';
import { toleranceSince } from '../redis/expiry.js';
import { bytesIn, PAGE_BYTES, PAGE_ELEMENTS, PageSize } from '../redis/page-reader.js';
import { createStream, PLACEHOLDER_FIELDS } from '../redis/value-commands.js';
import { CopyInvalid } from './part-copier.js';
import type { KeyPair, PartCopier, StepFeed } from './part-copier.js';

const MAX_WRITTEN_IDS = 300_000;
const COUNTER_FIELDS = ['last-generated-id', 'entries-added', 'max-deleted-entry-id'];
const ID = /^\d+(-\d+)?$/;
/** A script cannot unpack many more. */
const MAX_PACKED_WORDS = 1000;

/** Takes the packed words of some entries, each of which begins with its id, and how many words each has. */
const ADD_ENTRIES = ownScript(`
${REPLICATE_EFFECTS}
local words, last = cmsgpack.unpack(ARGV[1]), 0
for count in ARGV[2]:gmatch('%d+') do
  redis.call('XADD', KEYS[1], unpack(words, last + 1, last + count))
  last = last + count
end`);

export class StreamCopier implements PartCopier {
  hasSameLength = true;
  private readonly groups: StreamGroups;
  private readonly pageSize = new PageSize();
  /** The last id of the stream when the pass began, and as last read. */
  private passEnd: StreamId | undefined;
  private lastId = 0n;
  /** Every entry up to this id has been copied, and every entry before `firstId` trimmed. */
  private copied = 0n;
  private firstId = 0n;
  private uncompared: IdRange | undefined;
  /** Ids that may be gone from the stream. */
  private readonly deleted = new Set<StreamId>();
  /** By group, the ids whose pending entries were written, or `all`. */
  private readonly pending = new Map<string, Set<StreamId> | 'all'>();
  private pendingCount = 0;

  constructor(private readonly pair: KeyPair) {
    this.groups = new StreamGroups(pair);
  }

  get dirtyCount(): number {
    if (this.passEnd === undefined || this.copied < this.passEnd || this.uncompared !== undefined) return Infinity;
    const uncopied = this.copied < this.lastId ? PAGE_ELEMENTS : 0;
    return uncopied + this.deleted.size + this.pendingCount + this.pending.size;
  }

  written(name: string, words: Words): boolean {
    const [, , second, third] = words;
    const idsFrom = (at: number): StreamId[] => {
      const texts = words.slice(at).map(String);
      const end = texts.findIndex((text) => !ID.test(text));
      return texts.slice(0, end < 0 ? undefined : end).map((text) => parseId(Buffer.from(text)));
    };
    if (name === 'XDEL') for (const id of idsFrom(2)) this.deleted.add(id);
    else if (name === 'XACK') this.addPending(second, idsFrom(3));
    else if (name === 'XCLAIM') this.addPending(second, idsFrom(5));
    else if (name === 'XGROUP') this.addPending(third, /^(DESTROY|DELCONSUMER)$/i.test(String(words[1])) ? 'all' : []);
    else if (name === 'XDELEX' || name === 'XACKDEL') {
      const ids = idsFrom(words.findLastIndex((word) => /^IDS$/i.test(String(word))) + 2);
      for (const id of ids) this.deleted.add(id);
      for (const group of this.groups.names) this.addPending(group, ids);
    } else if (name !== 'XADD' && name !== 'XTRIM') return false;
    return this.deleted.size + this.pendingCount <= MAX_WRITTEN_IDS;
  }

  groupsWritten(): void {
    for (const group of this.groups.names) this.addPending(group, 'all');
  }

  compare(): void {
    this.uncompared = { from: 0n, to: this.copied };
    for (const group of this.groups.names) this.addPending(group, []);
  }

  async step(feed: StepFeed): Promise<number> {
    const { pair, groups } = this;
    const { key } = pair;
    if (this.passEnd === undefined) await pair.write(createStream(key));
    // Taken first, so that all that is read below is newer than these writes.
    const [written, deleted] = [new Map(this.pending), [...this.deleted].slice(0, PAGE_ELEMENTS)];
    let parts = this.pendingCount + written.size + deleted.length;
    this.pending.clear();
    this.pendingCount = 0;
    for (const id of deleted) this.deleted.delete(id);

    const [summary, added] = await Promise.all([pair.source.call(['XINFO', 'STREAM', key]), groups.copyGroups()]);
    for (const group of added) written.set(group.toString('latin1'), 'all');
    this.lastId = parseId(asFields(summary).get('last-generated-id'));
    this.passEnd ??= this.lastId;
    if (this.lastId < this.copied) throw new CopyInvalid('outrun');
    const touched = groups.names.filter((group) => written.has(group.toString('latin1')));
    await allEnded(touched.map((group) => this.copyWrittenPending(group, written.get(group.toString('latin1')))));
    if (this.copied < this.lastId) parts += await this.copyEntries();
    await this.removeEntries(feed, deleted);
    if (this.uncompared !== undefined) parts += await this.comparePage(this.uncompared);
    await allEnded(touched.map((group) => groups.copyConsumers(group)));
    if (this.copied === this.lastId && this.deleted.size === 0) await this.copyCounters(summary);
    return Math.max(1, parts);
  }

  private addPending(group: Buffer | undefined, ids: readonly StreamId[] | 'all'): void {
    const name = group?.toString('latin1') ?? '';
    const known = this.pending.get(name) ?? new Set();
    this.pending.set(name, ids === 'all' ? ids : known);
    if (ids === 'all' || known === 'all') return;
    for (const id of ids) known.add(id);
    this.pendingCount += ids.length;
  }

  /** Pending entries with later ids are copied together with their stream entries. */
  private copyWrittenPending(group: Buffer, ids: Set<StreamId> | 'all' = 'all'): Promise<void> {
    if (ids === 'all') return this.groups.copyPending(group, { from: 0n, to: this.copied });
    const copied = [...ids].filter((id) => id <= this.copied);
    return this.groups.copyPendingIds(group, copied);
  }

  /** A page of entries, and the pending entries of the same ids. */
  private async copyEntries(): Promise<number> {
    const { pair, groups } = this;
    const from = this.copied + 1n;
    const page = await this.readEntries('source', { from, to: this.lastId });
    // Read after the entries, so that each id which is pending then is in the page, or is gone for good.
    const count = groups.pageCount;
    const pending = await Promise.all(
      groups.names.map((group) => groups.readPending('source', group, page.range, count)),
    );
    const [to = page.range.to] = pending.flatMap((entries) => entries[count - 1]?.id ?? []).sort(byId);
    const entries = new Map(page.entries.map((entry) => [idOf(entry), entry as Entry]));
    for (const { id } of pending.flat()) {
      if (id > to || entries.has(id)) continue;
      entries.set(id, [Buffer.from(formatId(id)), PLACEHOLDER_FIELDS]);
      this.deleted.add(id);
    }
    const ids = [...entries.keys()].filter((id) => id <= to).sort(byId);
    const added = ids.map((id) => entries.get(id) as Entry);
    const writes = this.commandsToAdd(added);
    const isReadBack = pair.verifiesWrites && ids.length > 0;
    const reads: KeyCommand[] = isReadBack ? [['XRANGE', pair.key, formatId(from), '+', 'COUNT', ids.length + 1]] : [];
    const stored = (await pair.write([...writes, ...reads], bytesIn(added))).at(-1);
    if (isReadBack && !sameElements(added, stored)) throw new CopyInvalid('differs');
    const within = pending.map((entries) => entries.filter(({ id }) => id <= to));
    await allEnded(groups.names.map((group, at) => groups.storePending(group, { from, to }, within[at] ?? [])));
    this.copied = to;
    return ids.length;
  }

  /** A command for each entry costs this process ten times what it costs the server, so a script adds them if it can. */
  private commandsToAdd(entries: readonly Entry[]): KeyCommand[] {
    const { key, writer } = this.pair;
    const words: Buffer[] = [];
    if (writer.takesPacks && entries.every(([, fields]) => fields.length < MAX_PACKED_WORDS)) {
      for (const [id, fields] of entries) words.push(id, ...fields);
    }
    const pack = packNames(words);
    if (words.length === 0 || pack.length > PAGE_BYTES)
      return entries.map(([id, fields]) => ['XADD', key, id, ...fields]);
    return [['EVAL', ADD_ENTRIES, 1, key, pack, entries.map(([, fields]) => 1 + fields.length).join()]];
  }

  /** Deletes those of the ids that are gone, and trims the copy as far as the stream. */
  private async removeEntries(feed: StepFeed, named: readonly StreamId[]): Promise<void> {
    const { pair, groups } = this;
    const { key, source } = pair;
    const gone: StreamId[] = [];
    const ids = named.filter((id) => id <= this.copied);
    for (let at = 0, count = this.pageSize.count; at < ids.length; at += count) {
      const some = ids.slice(at, at + count);
      const reads = some.map((id) => ['XRANGE', key, formatId(id), formatId(id)]);
      const replies = await source.callAll(source.pageBytes, reads);
      gone.push(...some.filter((_, index) => asList(replies[index]).length === 0));
    }
    // Read last: XDEL raises the highest deleted id and trimming does not, so a trimmed entry must be trimmed here too.
    const summary = asFields(await source.call(['XINFO', 'STREAM', key]));
    const firstEntry = summary.get('first-entry');
    const first = Array.isArray(firstEntry) ? idOf(firstEntry) : parseId(summary.get('last-generated-id')) + 1n;
    const firstId = first <= this.copied ? first : this.copied + 1n;
    const deleted = gone.filter((id) => id >= firstId);
    const trimmed = { from: this.firstId, to: firstId - 1n };
    const mustTrim = trimmed.from <= trimmed.to && (await this.hasEntries(trimmed));
    if (mustTrim || deleted.length > 0) {
      await allEnded<unknown>([
        feed.barrier(),
        ...groups.names.map(async (group) => {
          await groups.copyPendingIds(group, deleted);
          if (mustTrim) await groups.copyPending(group, trimmed);
        }),
      ]);
    }
    if (deleted.length > 0) await pair.write([['XDEL', key, ...deleted.map(formatId)]], 0);
    if (mustTrim) await this.trim(trimmed);
    this.firstId = firstId;
  }

  private async hasEntries({ from, to }: IdRange): Promise<boolean> {
    const { target, key } = this.pair;
    return asList(await target.call(['XRANGE', key, formatId(from), formatId(to), 'COUNT', 1])).length > 0;
  }

  private async trim(range: IdRange): Promise<void> {
    const { pair } = this;
    try {
      await pair.write([['XTRIM', pair.key, 'MINID', formatId(range.to + 1n)]], 0);
    } catch (error) {
      // Redis 6.0 trims only by length.
      if (!isReplyError(error, /syntax error/i)) throw error;
      for (let page; (page = await this.readEntries('target', range)).entries.length > 0;) {
        await pair.write([['XDEL', pair.key, ...page.entries.map((entry) => formatId(idOf(entry)))]], 0);
      }
    }
  }

  /** The copy is read first, so that it has each entry which the stream still has afterwards. */
  private async comparePage(range: IdRange): Promise<number> {
    const { groups } = this;
    const onTarget = await this.readEntries('target', range);
    const onSource = await this.readEntries('source', onTarget.range);
    const isSame = sameElements(onSource.entries, onTarget.entries);
    const copies = new Map(isSame ? [] : onTarget.entries.map((entry) => [idOf(entry), entry]));
    for (const entry of isSame ? [] : onSource.entries) {
      if (!sameElements(entry, copies.get(idOf(entry)))) throw new CopyInvalid('differs');
      copies.delete(idOf(entry));
    }
    const { to } = onSource.range;
    for (const id of copies.keys()) if (id <= to && id >= this.firstId) this.deleted.add(id);
    await allEnded(groups.names.map((group) => groups.copyPending(group, onSource.range)));
    this.uncompared = to < range.to ? { from: to + 1n, to: range.to } : undefined;
    return onSource.entries.length;
  }

  /** `range` is the part of the given one that the page covers. */
  private async readEntries(side: 'source' | 'target', range: IdRange): Promise<{ entries: Reply[]; range: IdRange }> {
    const request = {
      command: 'XRANGE',
      key: this.pair.key,
      from: formatId(range.from),
      to: formatId(range.to),
    } as const;
    const { elements, isLast } = await this.pair[side].read(request, this.pageSize);
    return { entries: elements, range: { from: range.from, to: isLast ? range.to : idOf(elements.at(-1)) } };
  }

  /** `summary` is XINFO's from when the stream's last id was the one that has been copied. */
  private async copyCounters(summary: Reply): Promise<void> {
    const { pair } = this;
    const { key, source, target } = pair;
    const [now, onTarget] = await callBoth([source, target], ['XINFO', 'STREAM', key]);
    const [fields, copy] = [asFields(summary), asFields(onTarget)];
    this.hasSameLength = asNumber(asFields(now).get('length')) === asNumber(copy.get('length'));
    if (!sameFields([summary, onTarget], COUNTER_FIELDS)) {
      const [lastId, added, deletedId] = COUNTER_FIELDS.map((name) => asText(fields.get(name))) as [
        string,
        string,
        string,
      ];
      const isCounted = fields.has('entries-added') && copy.has('entries-added');
      const counters = isCounted ? ['ENTRIESADDED', added, 'MAXDELETEDID', deletedId] : [];
      const [, stored = null] = await pair.write([
        ['XSETID', key, lastId, ...counters],
        ['XINFO', 'STREAM', key],
      ]);
      // An entry that was deleted since the summary has raised the highest deleted id.
      this.hasSameLength &&= sameFields([summary, stored], COUNTER_FIELDS);
    }
    await this.groups.copyPositions();
  }
}

/** As XRANGE gives it. */
type Entry = [id: Buffer, fields: Buffer[]];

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

/**
 * Makes the consumer groups of a stream's copy equal to the stream's: their consumers, pending entries and positions.
 */
class StreamGroups {
  /** The source's consumer groups, as of the last `copyGroups`. */
  names: Buffer[] = [];

  constructor(private readonly pair: KeyPair) {}

  /** Returns the groups that it has created. */
  async copyGroups(): Promise<Buffer[]> {
    const { pair } = this;
    const [onSource, onTarget] = await this.list('GROUPS');
    this.names = [...onSource.keys()].map(bytesOf);
    const added = onlyIn(onSource, onTarget);
    await pair.write([
      ...onlyIn(onTarget, onSource).map((name): KeyCommand => ['XGROUP', 'DESTROY', pair.key, name]),
      ...added.map((name): KeyCommand => ['XGROUP', 'CREATE', pair.key, name, 0]),
    ]);
    return added;
  }

  /** After the stream's own counters, since a server limits `entries-read` by them. */
  async copyPositions(): Promise<void> {
    const { pair } = this;
    const [onSource, onTarget] = await this.list('GROUPS');
    const moved = [...onSource].filter(
      ([name, group]) => onTarget.has(name) && !samePosition(group, onTarget.get(name)),
    );
    const commands = moved.map(([name, group]): KeyCommand => {
      const fields = asFields(group);
      const isCounted = fields.has('entries-read') && asFields(onTarget.get(name)).has('entries-read');
      const count = isCounted ? ['ENTRIESREAD', asText(fields.get('entries-read') ?? -1)] : [];
      return ['XGROUP', 'SETID', pair.key, bytesOf(name), asText(fields.get('last-delivered-id')), ...count];
    });
    if (commands.length === 0) return;
    const stored = byName((await pair.write([...commands, ['XINFO', 'GROUPS', pair.key]])).at(-1));
    const isStored = moved.every(([name, group]) =>
      sameFields([group, stored.get(name) ?? null], ['last-delivered-id']),
    );
    if (!isStored) throw new CopyInvalid('differs');
  }

  /** Call this after copying the pending entries, which create their consumers. */
  async copyConsumers(group: Buffer): Promise<void> {
    const { key } = this.pair;
    const [onSource, onTarget] = await this.list('CONSUMERS', group);
    await this.pair.write([
      ...onlyIn(onTarget, onSource).map((name): KeyCommand => ['XGROUP', 'DELCONSUMER', key, group, name]),
      ...onlyIn(onSource, onTarget).map((name): KeyCommand => ['XGROUP', 'CREATECONSUMER', key, group, name]),
    ]);
  }

  /** How many pending entries are read at once. */
  get pageCount(): number {
    return Math.floor(this.pair.source.pageBytes / PENDING_ENTRY_BYTES);
  }

  async readPending(side: 'source' | 'target', group: Buffer, range: IdRange, count: number): Promise<PendingEntry[]> {
    const command = ['XPENDING', this.pair.key, group, formatId(range.from), formatId(range.to), count];
    const [page] = await this.pair[side].callAll(count * PENDING_ENTRY_BYTES, [command]);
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

  /** Returns the id at which to go on. */
  private async copyPendingPage(group: Buffer, range: IdRange, count: number): Promise<StreamId> {
    const since = performance.now();
    const pages = await Promise.all([
      this.readPending('source', group, range, count),
      this.readPending('target', group, range, count),
    ]);
    const [to = range.to] = pages.flatMap((page) => page[count - 1]?.id ?? []).sort(byId);
    const [onSource = [], onTarget = []] = pages.map((page) => page.filter(({ id }) => id <= to));
    const copies = new Map(onTarget.map((entry) => [entry.id, entry]));
    const toleranceMs = toleranceSince(since);
    const changed = onSource.filter((entry) => {
      const copy = copies.get(entry.id);
      copies.delete(entry.id);
      return !sameDelivery(entry, copy) || (copy?.idleMs ?? 0) - entry.idleMs > toleranceMs;
    });
    await this.storePending(group, { from: range.from, to }, onSource, changed, [...copies.keys()]);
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
    const { pair } = this;
    const commands = changed.map(({ id, consumer, idleMs, deliveries }): KeyCommand => {
      const options = ['IDLE', idleMs, 'RETRYCOUNT', deliveries, 'FORCE', 'JUSTID'];
      return ['XCLAIM', pair.key, group, consumer, 0, formatId(id), ...options];
    });
    if (acknowledged.length > 0) commands.push(['XACK', pair.key, group, ...acknowledged.map(formatId)]);
    await pair.write(commands);
    if (commands.length === 0 || !pair.verifiesWrites) return;
    const stored = await this.readPending('target', group, range, all.length + 1);
    if (stored.length !== all.length || !all.every((entry, at) => sameDelivery(entry, stored[at]))) {
      throw new CopyInvalid('differs');
    }
  }

  private async list(what: string, ...group: Argument[]): Promise<[Map<string, Reply>, Map<string, Reply>]> {
    const { source, target, key } = this.pair;
    const [onSource, onTarget] = await callBoth([source, target], ['XINFO', what, key, ...group]);
    return [byName(onSource), byName(onTarget)];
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
