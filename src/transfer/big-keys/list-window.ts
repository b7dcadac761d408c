/**
 * Where the copy of a list lies in the list: some items before it, those that it has, and some behind it. It takes the
 * list's writes in order, and gives the commands that do the same to the copy. It does no I/O.
 */
import type { Words } from '../feeds/feed.js';
import type { KeyCommand } from '../redis/destination.js';
import { PAGE_BYTES, PAGE_ELEMENTS } from '../redis/page-reader.js';

export type End = 'head' | 'tail';

export type ListWrite =
  /** An item that comes from another list is not in the command. */
  | { readonly kind: 'push'; readonly end: End; readonly items: readonly Buffer[] | undefined }
  | { readonly kind: 'pop'; readonly end: End; readonly count: number }
  | { readonly kind: 'trim'; readonly first: number; readonly last: number }
  | { readonly kind: 'set'; readonly index: number; readonly item: Buffer }
  | { readonly kind: 'insert'; readonly words: Words }
  | { readonly kind: 'remove'; readonly count: number; readonly item: Buffer };

/** A command for the copy. A read has the reply that it must get. */
export interface Change {
  readonly command: KeyCommand;
  readonly expected?: Buffer | Buffer[];
}

const OTHER_END = { head: 'tail', tail: 'head' } as const;

/** Undefined for a command that may have changed anything. The writes own their memory. */
export function listWritesOf(key: Buffer, name: string, words: Words): ListWrite[] | undefined {
  const number = (at: number): number => Number(String(words[at] ?? 1));
  const owned = (from: number): Buffer[] => words.slice(from).map((word) => Buffer.from(word));
  const endOf = (word: Buffer | string | undefined): End => (/^l/i.test(String(word)) ? 'head' : 'tail');
  if (/^[LR]PUSHX?$/.test(name)) return [{ kind: 'push', end: endOf(name), items: owned(2) }];
  if (/^[LR]POP$/.test(name)) return [{ kind: 'pop', end: endOf(name), count: number(2) }];
  if (name === 'LTRIM') return [{ kind: 'trim', first: number(2), last: number(3) }];
  if (name === 'LSET') return [{ kind: 'set', index: number(2), item: owned(3)[0] as Buffer }];
  if (name === 'LINSERT') return [{ kind: 'insert', words: owned(2) }];
  if (name === 'LREM') return [{ kind: 'remove', count: number(2), item: owned(3)[0] as Buffer }];
  if (name !== 'RPOPLPUSH' && name !== 'LMOVE') return undefined;
  const [from, to] = name === 'LMOVE' ? [endOf(words[3]), endOf(words[4])] : (['tail', 'head'] as const);
  const writes: ListWrite[] = words[1]?.equals(key) ? [{ kind: 'pop', end: from, count: 1 }] : [];
  return words[2]?.equals(key) ? [...writes, { kind: 'push', end: to, items: undefined }] : writes;
}

export class ListWindow {
  /** How many items the copy lacks at each end of the list. */
  readonly missing = { head: 0, tail: 0 };
  /** The indexes of the copy that are still to be compared. `end` is exclusive. */
  uncompared = { start: 0, end: 0 };
  /** How many items the copy has once `changes` have run, without `pushed` and `trimmed`. */
  private kept = 0;
  /** Writes at the ends are gathered, so that a busy queue takes few commands. Each list goes outwards. */
  private readonly pushed = { head: [] as Buffer[], tail: [] as Buffer[] };
  private readonly trimmed = { head: 0, tail: 0 };
  private changes: Change[] = [];

  constructor(
    private readonly key: Buffer,
    length: number,
    private readonly verifiesWrites: () => boolean,
  ) {
    this.missing.tail = length;
  }

  /** The length of the copy. */
  get length(): number {
    return this.pushed.head.length + this.kept + this.pushed.tail.length;
  }

  get listLength(): number {
    return this.missing.head + this.length + this.missing.tail;
  }

  get isComplete(): boolean {
    return this.length === this.listLength;
  }

  push(end: End, items: readonly Buffer[] | undefined): void {
    if (items !== undefined && this.missing[end] === 0) this.add(end, items);
    else this.missing[end] += items?.length ?? 1;
    this.joinIfEmpty();
  }

  /** Takes missing items that lie next to the copy, the nearest first. */
  fill(end: End, items: readonly Buffer[]): void {
    this.missing[end] -= items.length;
    this.add(end, items);
  }

  pop(end: End, count: number): void {
    const other = OTHER_END[end];
    let left = count;
    const take = (most: number): number => {
      const taken = Math.min(left, most);
      left -= taken;
      return taken;
    };
    this.missing[end] -= take(this.missing[end]);
    if (end === 'head') this.shift(-Math.min(left, this.length));
    this.pushed[end].length -= take(this.pushed[end].length);
    const trimmed = take(this.kept);
    this.trimmed[end] += trimmed;
    this.kept -= trimmed;
    this.pushed[other].splice(0, take(this.pushed[other].length));
    this.missing[other] -= take(this.missing[other]);
    this.shift(0);
    this.joinIfEmpty();
  }

  trim(first: number, last: number): void {
    const length = this.listLength;
    const start = Math.min(length, Math.max(0, first < 0 ? length + first : first));
    const end = Math.max(start, Math.min(length, (last < 0 ? length + last : last) + 1));
    this.pop('tail', length - end);
    this.pop('head', start);
  }

  set(index: number, item: Buffer): void {
    const at = (index < 0 ? this.listLength + index : index) - this.missing.head;
    if (at < 0 || at >= this.length) return;
    this.edit(['LSET', this.key, at, item]);
    if (this.verifiesWrites()) this.changes.push({ command: ['LINDEX', this.key, at], expected: item });
  }

  /** For a command that works in the middle of the copy. */
  edit(command: KeyCommand): void {
    this.flushEnds();
    this.changes.push({ command });
  }

  /** An edit has added or removed items of the copy, at places that are not known. */
  resize(count: number): void {
    const { start, end } = this.uncompared;
    this.kept += count;
    if (start < end) this.uncompared = { start: start + Math.min(0, count), end: end + Math.max(0, count) };
    this.shift(0);
    this.joinIfEmpty();
  }

  takeChanges(): Change[] {
    this.flushEnds();
    const { changes } = this;
    this.changes = [];
    return changes;
  }

  private add(end: End, items: readonly Buffer[]): void {
    for (const item of items) this.pushed[end].push(item);
    if (end === 'head') this.shift(items.length);
  }

  private shift(by: number): void {
    const moved = (index: number): number => Math.max(0, Math.min(this.length, index + by));
    this.uncompared = { start: moved(this.uncompared.start), end: moved(this.uncompared.end) };
  }

  /** An empty copy has no position in the list, so it is refilled from the head. */
  private joinIfEmpty(): void {
    if (this.length === 0) Object.assign(this.missing, { head: 0, tail: this.listLength });
  }

  private flushEnds(): void {
    const { key, pushed, trimmed, changes } = this;
    const length = this.length;
    if (trimmed.head + trimmed.tail > 0) changes.push({ command: ['LTRIM', key, trimmed.head, -1 - trimmed.tail] });
    for (const end of ['head', 'tail'] as const) {
      for (const items of inPages(pushed[end].splice(0))) {
        changes.push({ command: [end === 'head' ? 'LPUSH' : 'RPUSH', key, ...items] });
        if (!this.verifiesWrites()) continue;
        const range = end === 'head' ? [0, items.length - 1] : [-items.length, -1];
        changes.push({ command: ['LRANGE', key, ...range], expected: end === 'head' ? items.reverse() : items });
      }
      trimmed[end] = 0;
    }
    this.kept = length;
  }
}

function* inPages(items: readonly Buffer[]): Generator<Buffer[]> {
  for (let start = 0, end = 0; start < items.length; start = end) {
    const last = Math.min(items.length, start + PAGE_ELEMENTS);
    for (let bytes = 0; end < last && bytes < PAGE_BYTES; end++) bytes += (items[end] as Buffer).length;
    yield items.slice(start, end);
  }
}
