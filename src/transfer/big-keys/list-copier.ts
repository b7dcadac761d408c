/**
 * Copies a list page by page while its ends move. An index means something only at one moment, so each page is read in
 * a transaction with a marker of the feed. The writes before the marker are then done to the copy, and the page is
 * placed.
 */
import { isReplyError } from '../../clients/redis.js';
import { asList, asNumber } from '../../clients/resp.js';
import type { Argument, Reply } from '../../clients/resp.js';
import { failed } from '../../model/errors.js';
import { allEnded, endsWithin } from '../../model/stop.js';
import type { Words } from '../feeds/feed.js';
import type { Marker } from '../interfaces.js';
import { sameElements } from '../redis/compare-by-type.js';
import { bytesIn, PAGE_ELEMENTS, PageSize } from '../redis/page-reader.js';
import { ListWindow, listWritesOf } from './list-window.js';
import type { Change, End, ListWrite } from './list-window.js';
import { CopyInvalid } from './part-copier.js';
import type { KeyPair, PartCopier, StepFeed } from './part-copier.js';

/** What a page is read for. */
type Task = End | 'compare';

/** The list at one moment. */
interface Snapshot {
  readonly length: number;
  readonly items: Buffer[];
  /** How many of the waiting writes came before this snapshot. */
  readonly writes: number;
}

const MAX_WAITING_BYTES = 32 * 1024 * 1024;
/** What a waiting write costs beyond its words. */
const WRITE_OVERHEAD_BYTES = 200;
/** Consecutive pages that were useless, because the list had shifted before they were read. */
const MAX_MISSES = 20;
const MAX_COMPARISONS_AFTER_GUESSES = 2;
const MIN_MARGIN = 8;
/** After waiting this long for a marker, a barrier is sent, which fails if the feed has failed. */
const MARKER_WAIT_MS = 100;

export class ListCopier implements PartCopier {
  /** A length that differs fails the step. */
  readonly hasSameLength = true;
  /** Undefined until the first step. */
  private window: ListWindow | undefined;
  private readonly waiting: ListWrite[] = [];
  private waitingBytes = 0;
  private lastWords: Words | undefined;
  /** How many of the items that the list had when the pass began are still to be copied. */
  private uncopied = Infinity;
  private readonly pageSize = new PageSize();
  /** By how much the last page of each task was off. */
  private readonly drift = { head: 0, tail: 0, compare: 0 };
  private misses = 0;
  private turn = 0;
  /** An edit may have been in the items that the copy lacks, so only a comparison shows whether the copy is right. */
  private hasGuessed = false;
  private comparisonsAfterGuesses = 0;

  constructor(private readonly pair: KeyPair) {}

  get dirtyCount(): number {
    const { window } = this;
    if (window === undefined || this.uncopied > 0 || window.uncompared.start < window.uncompared.end) return Infinity;
    return this.waiting.length + window.listLength - window.length;
  }

  written(name: string, words: Words): boolean {
    // A command that moves an item within the list is reported for both its keys.
    if (words === this.lastWords) return true;
    this.lastWords = words;
    const writes = listWritesOf(this.pair.key, name, words);
    this.waiting.push(...(writes ?? []));
    this.waitingBytes += WRITE_OVERHEAD_BYTES + bytesIn(words);
    return writes !== undefined && this.waitingBytes <= MAX_WAITING_BYTES;
  }

  compare(): void {
    if (this.window !== undefined) this.window.uncompared = { start: 0, end: this.window.length };
    // A guess may also have misplaced the pages that follow it.
    if (this.uncopied === 0) this.hasGuessed = false;
  }

  async step(feed: StepFeed): Promise<number> {
    const task = this.nextTask();
    const range = task && this.rangeFor(task);
    const snapshot = await this.read(feed, range);
    if (snapshot === undefined) return this.countMiss(0);
    const writes = this.waiting.splice(0, snapshot.writes);
    this.waitingBytes *= this.waiting.length / Math.max(1, this.waiting.length + writes.length);
    if (this.window === undefined) {
      this.window = new ListWindow(this.pair.key, snapshot.length, () => this.pair.verifiesWrites);
      this.uncopied = snapshot.length;
    } else await this.replay(this.window, writes, snapshot.length);
    const { window } = this;
    const first = range?.first ?? 0;
    let placed = 0;
    if (task !== undefined && range !== undefined) this.drift[task] = this.indexFor(task) - range.expected;
    if (task === 'head' || task === 'tail') placed = this.fill(window, task, first, snapshot.items);
    await this.send(window);
    if (task === 'compare') placed = await this.comparePage(window, first, snapshot.items);
    if (window.isComplete) this.uncopied = 0;
    if (this.hasGuessed && this.uncopied === 0) this.compareAfterGuess();
    if (task !== undefined && this.isDue(task)) this.countMiss(placed);
    return Math.max(1, writes.length + placed);
  }

  /** A list that keeps needing guesses would be compared for ever. */
  private compareAfterGuess(): void {
    if (++this.comparisonsAfterGuesses > MAX_COMPARISONS_AFTER_GUESSES) throw new CopyInvalid('outrun');
    this.compare();
  }

  private isDue(task: Task): boolean {
    const { window } = this;
    if (window === undefined) return task === 'tail';
    return task === 'compare' ? window.uncompared.start < window.uncompared.end : window.missing[task] > 0;
  }

  /** Round robin, since a constantly written end would starve the other tasks. */
  private nextTask(): Task | undefined {
    const due = (['head', 'tail', 'compare'] as const).filter((task) => this.isDue(task));
    return due[this.turn++ % due.length];
  }

  /** The index in the list at which the task goes on. The `head` task works backwards from there. */
  private indexFor(task: Task): number {
    const { window } = this;
    if (window === undefined) return 0;
    return window.missing.head + { head: 0, tail: window.length, compare: window.uncompared.start }[task];
  }

  /** The head will have moved by the time of the read: by the waiting writes, and about as far again as last time. */
  private rangeFor(task: Task): { first: number; count: number; expected: number } {
    const { count } = this.pageSize;
    const expected = this.indexFor(task) + this.waitingShift(task);
    const drift = this.drift[task];
    const margin = Math.min(Math.floor(count / 2), Math.abs(drift) + MIN_MARGIN);
    if (task !== 'head') return { first: Math.max(0, expected + drift - margin), count: PAGE_ELEMENTS, expected };
    const end = Math.max(1, expected + drift + margin);
    // A page is cut off at its end, which is here the part that is needed.
    const first = Math.max(0, end - Math.ceil(count / 2) - margin);
    return { first, count: end - first, expected };
  }

  private waitingShift(task: Task): number {
    let shift = 0;
    for (const write of this.waiting) {
      if (write.kind === 'push' && write.end === 'head') shift += write.items?.length ?? 1;
      else if (write.kind === 'pop' && write.end === 'head') shift -= write.count;
    }
    return this.window === undefined ? 0 : Math.max(shift, -this.indexFor(task));
  }

  /** Undefined if the list was written beside a read that has no marker. */
  private async read(feed: StepFeed, range?: { first: number; count: number }): Promise<Snapshot | undefined> {
    const { key, source } = this.pair;
    const marker = feed.marker?.();
    let [length, writes] = [0, undefined as number | undefined];
    const withLength = async (...commands: (readonly Argument[])[]): Promise<Reply> => {
      const before = this.waiting.length;
      const reads = [['LLEN', key], ...commands];
      const marked = marker && (await this.readAtMarker(feed, marker, reads));
      const replies = marked?.replies ?? (await Promise.all(reads.map(source.call)));
      [length, writes] = [asNumber(replies[0]), marked?.writes];
      if (marked === undefined) {
        await feed.barrier();
        if (this.waiting.length === before) writes = before;
      }
      return replies[1] ?? null;
    };
    const request = range && ({ command: 'LRANGE', key, from: range.first, count: range.count } as const);
    const items = request
      ? (await source.read(request, this.pageSize, withLength)).elements
      : asList(await withLength());
    return writes === undefined ? undefined : { length, writes, items: items as Buffer[] };
  }

  /** Undefined where the server is over its `maxmemory`, and takes no transaction. */
  private async readAtMarker(
    feed: StepFeed,
    marker: Marker,
    reads: readonly (readonly Argument[])[],
  ): Promise<{ replies: Reply[]; writes: number } | undefined> {
    const { source } = this.pair;
    let writes: number | undefined;
    const seen = new Promise<void>((resolve) => marker.onSeen(() => resolve(void (writes = this.waiting.length))));
    const calls = [['MULTI'], ...reads, marker.command, ['EXEC']].map(source.call);
    let replies: Reply[];
    try {
      replies = asList((await allEnded(calls)).at(-1));
    } catch (error) {
      if (isReplyError(error, /^OOM/)) return undefined;
      throw error;
    }
    const failure = (replies as unknown[]).find((reply) => reply instanceof Error);
    if (failure !== undefined)
      throw failed('redis-error', `${source.name} refused a read: ${failure.message}`, { cause: failure.message });
    if (!(await endsWithin(seen, MARKER_WAIT_MS))) await feed.barrier();
    return writes === undefined ? undefined : { replies, writes };
  }

  private async replay(window: ListWindow, writes: ListWrite[], length: number): Promise<void> {
    for (const write of writes) {
      if (write.kind === 'push') window.push(write.end, write.items);
      else if (write.kind === 'pop') window.pop(write.end, write.count);
      else if (write.kind === 'trim') window.trim(write.first, write.last);
      else if (write.kind === 'set') window.set(write.index, write.item);
      else await this.replayEdit(window, write);
    }
    const unexplained = length - window.listLength;
    if (unexplained === 0) return;
    if (!this.hasGuessed || window.missing.tail + unexplained < 0) throw new CopyInvalid('outrun');
    window.missing.tail += unexplained;
  }

  /** LINSERT and LREM search the list from one end, and stop once they have found enough. */
  private async replayEdit(
    window: ListWindow,
    write: Extract<ListWrite, { kind: 'insert' | 'remove' }>,
  ): Promise<void> {
    const { key } = this.pair;
    const { missing, isComplete, length } = window;
    const [count, change] = write.kind === 'insert' ? [1, 1] : [write.count, -1];
    window.edit(write.kind === 'insert' ? ['LINSERT', key, ...write.words] : ['LREM', key, count, write.item]);
    // A command that changes nothing is not replicated.
    if (isComplete && Math.abs(count) === 1) return window.resize(change);
    const changed = (await this.send(window, false)) - length;
    const [near, far] = count < 0 ? (['tail', 'head'] as const) : (['head', 'tail'] as const);
    if (changed === 0 && Math.abs(count) === 1 && (missing.head === 0 || missing.tail === 0)) {
      missing[missing.head === 0 ? 'tail' : 'head'] += change;
    } else {
      const hasFoundEnough = count !== 0 && Math.abs(changed) === Math.abs(count);
      this.hasGuessed ||= missing[near] > 0 || (missing[far] > 0 && !hasFoundEnough);
    }
    window.resize(changed);
  }

  /** Returns how many items it placed. */
  private fill(window: ListWindow, end: End, first: number, items: readonly Buffer[]): number {
    const at = this.indexFor(end) - first;
    if (at < 0 || at > items.length) return 0;
    const next = end === 'head' ? items.slice(0, at).reverse() : items.slice(at);
    window.fill(end, next);
    this.uncopied = Math.max(0, this.uncopied - next.length);
    return next.length;
  }

  private async comparePage(window: ListWindow, first: number, items: readonly Buffer[]): Promise<number> {
    const { key, target } = this.pair;
    const { start, end } = window.uncompared;
    const at = this.indexFor('compare') - first;
    const onSource = at < 0 ? [] : items.slice(at, at + end - start);
    if (onSource.length === 0) return 0;
    const [onTarget] = await target.callAll(bytesIn(onSource), [['LRANGE', key, start, start + onSource.length - 1]]);
    if (!sameElements(onSource, onTarget)) throw new CopyInvalid('differs');
    window.uncompared = { start: start + onSource.length, end };
    return onSource.length;
  }

  /** Returns the length of the copy. Unless `isKnown`, the window learns it from this. */
  private async send(window: ListWindow, isKnown = true): Promise<number> {
    const { pair } = this;
    const changes = window.takeChanges();
    const length = asNumber(
      changes.length === 0 ? await pair.target.call(['LLEN', pair.key]) : await this.run(changes),
    );
    if (isKnown && length !== window.length) throw new CopyInvalid('differs');
    return length;
  }

  /** A page at a time, since the replies of the reads take room too. Returns the reply of LLEN. */
  private async run(changes: readonly Change[]): Promise<Reply | undefined> {
    const { pair } = this;
    let replies: Reply[] = [];
    for (let start = 0, end = 0; start < changes.length; start = end) {
      for (let bytes = 0; end < changes.length && bytes < pair.source.pageBytes; end++) {
        bytes += bytesIn(changes[end]?.command ?? null);
      }
      const some = changes.slice(start, end);
      replies = await pair.write([...some.map(({ command }) => command), ['LLEN', pair.key]]);
      const differs = some.some(({ expected }, at) => expected !== undefined && !sameElements(expected, replies[at]));
      if (differs) throw new CopyInvalid('differs');
    }
    return replies.at(-1);
  }

  private countMiss(placed: number): number {
    this.misses = placed > 0 ? 0 : this.misses + 1;
    if (this.misses > MAX_MISSES) throw new CopyInvalid('outrun');
    return 1;
  }
}
