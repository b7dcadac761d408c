/** Copies a string by ranges. A string only grows, so APPEND shows in its length, and any other write names a range. */
import { isReplyError } from '../../clients/redis.js';
import { asNumber } from '../../clients/resp.js';
import type { Reply } from '../../clients/resp.js';
import { sum } from '../../model/quantities.js';
import type { Words } from '../feeds/feed.js';
import type { KeyCommand } from '../redis/destination.js';
import { CopyInvalid } from './part-copier.js';
import type { KeyPair, PartCopier } from './part-copier.js';

interface Range {
  readonly start: number;
  /** Exclusive. */
  readonly end: number;
}

/** A written byte has its whole block copied again. */
const BLOCK_BYTES = 512;
const BLOCKS_AT_ONCE = 1000;
/** Tracking this many blocks takes some 20 MB of this process's memory. */
const MAX_WRITTEN_BLOCKS = 500_000;
const ZERO = Buffer.alloc(1);

export class StringCopier implements PartCopier {
  hasSameLength = true;
  /** The length on the source, as last read. */
  private length = 0;
  /** Undefined until the first step. */
  private passEnd: number | undefined;
  /** A read has been sent for every byte before this. */
  private copied = 0;
  private uncompared: Range = { start: 0, end: 0 };
  private readonly blocks = new Set<number>();

  constructor(private readonly pair: KeyPair) {}

  get dirtyCount(): number {
    if (this.copied < (this.passEnd ?? Infinity) || this.uncompared.start < this.uncompared.end) return Infinity;
    return this.blocks.size + blocksIn(this.length - this.copied);
  }

  written(name: string, words: Words): boolean {
    const ranges = rangesOf(name, words);
    for (const { start, end } of ranges ?? []) {
      const last = Math.min(end, this.copied);
      for (let block = Math.floor(start / BLOCK_BYTES); block * BLOCK_BYTES < last; block++) this.blocks.add(block);
    }
    return ranges !== undefined && this.blocks.size <= MAX_WRITTEN_BLOCKS;
  }

  /** A copy that is too long cannot be cut. */
  async adopt(): Promise<boolean> {
    const { key, source, target } = this.pair;
    const [original, length] = await Promise.all([source.call(['STRLEN', key]), target.call(['STRLEN', key])]);
    this.length = this.copied = this.passEnd = asNumber(length);
    this.compare();
    return this.length > 0 && this.length <= asNumber(original);
  }

  compare(): void {
    this.uncompared = { start: 0, end: this.copied };
  }

  async step(): Promise<number> {
    const { key, source, target } = this.pair;
    const length = asNumber(await source.call(['STRLEN', key]));
    if (length < this.length) throw new CopyInvalid('outrun');
    this.length = length;
    if (this.passEnd === undefined) await this.allocate();
    const isInPass = this.dirtyCount === Infinity;
    let parts = !isInPass || this.blocks.size >= BLOCKS_AT_ONCE ? await this.copy(this.takeBlocks()) : 0;
    if (this.copied < length) {
      const range = { start: this.copied, end: Math.min(length, this.copied + source.pageBytes) };
      this.copied = range.end;
      parts += await this.copy([range]);
    }
    if (this.uncompared.start < this.uncompared.end) parts += await this.comparePage();
    if (this.dirtyCount === 0) this.hasSameLength = asNumber(await target.call(['STRLEN', key])) === length;
    return Math.max(1, parts);
  }

  /** A string that grew part by part would be moved in memory again and again, and hold the target each time. */
  private async allocate(): Promise<void> {
    if (this.length === 0) throw new CopyInvalid('outrun');
    await this.write([['SETRANGE', this.pair.key, this.length - 1, ZERO]], allocationOf(this.length));
    this.passEnd = this.length;
  }

  /** Takes the next written blocks as ranges, with adjacent blocks joined. */
  private takeBlocks(): Range[] {
    const most = Math.min(BLOCKS_AT_ONCE, this.pair.source.pageBytes / BLOCK_BYTES);
    const ranges: Range[] = [];
    let taken = 0;
    for (const block of this.blocks) {
      if (taken++ >= most) break;
      this.blocks.delete(block);
      const [start, end] = [block * BLOCK_BYTES, Math.min(this.copied, (block + 1) * BLOCK_BYTES)];
      ranges.push({ start: ranges.at(-1)?.end === start ? (ranges.pop() as Range).start : start, end });
    }
    return ranges;
  }

  private async copy(ranges: readonly Range[]): Promise<number> {
    if (ranges.length === 0) return 0;
    await this.store(ranges, await this.read('source', ranges));
    return sum(ranges.map(({ start, end }) => blocksIn(end - start)));
  }

  /** A block that differs because it has been written is repaired like any other. */
  private async comparePage(): Promise<number> {
    const { start, end } = this.uncompared;
    const page = { start, end: Math.min(end, start + this.pair.source.pageBytes) };
    const [onSource, onTarget] = (await Promise.all([this.read('source', [page]), this.read('target', [page])])).flat();
    const [ranges, values] = [[] as Range[], [] as Buffer[]];
    for (let at = 0; onSource && onTarget && at < onSource.length; at += BLOCK_BYTES) {
      const value = onSource.subarray(at, at + BLOCK_BYTES);
      if (value.equals(onTarget.subarray(at, at + BLOCK_BYTES))) continue;
      ranges.push({ start: start + at, end: start + at + value.length });
      values.push(value);
    }
    await this.store(ranges, values);
    this.uncompared = { start: page.end, end };
    return blocksIn(page.end - start);
  }

  private async read(side: 'source' | 'target', ranges: readonly Range[]): Promise<Buffer[]> {
    const bytes = sum(ranges.map(({ start, end }) => end - start));
    const commands = ranges.map(({ start, end }) => ['GETRANGE', this.pair.key, start, end - 1]);
    return (await this.pair[side].callAll(bytes, commands)) as Buffer[];
  }

  private async store(ranges: readonly Range[], values: readonly Buffer[]): Promise<void> {
    const { key, verifiesWrites } = this.pair;
    const isShort = ranges.some(({ start, end }, index) => values[index]?.length !== end - start);
    if (isShort) throw new CopyInvalid('outrun');
    const writes = ranges.map(({ start }, index): KeyCommand => ['SETRANGE', key, start, values[index] as Buffer]);
    const reads = verifiesWrites ? ranges.map(({ start, end }): KeyCommand => ['GETRANGE', key, start, end - 1]) : [];
    const growth = sum(ranges.map(({ start, end }) => Math.max(0, end - Math.max(start, this.passEnd ?? 0))));
    const stored = (await this.write([...writes, ...reads], growth)).slice(writes.length) as Buffer[];
    if (stored.some((value, index) => !value.equals(values[index] as Buffer))) throw new CopyInvalid('differs');
  }

  private write(commands: readonly KeyCommand[], growth: number): Promise<Reply[]> {
    const { pair } = this;
    return pair.write(commands, growth).catch((error: unknown) => {
      throw isReplyError(error, /maximum allowed size/) ? pair.writer.refusedSize(pair.key, this.length, error) : error;
    });
  }
}

/** The allocator of Redis has four sizes between two powers of two. */
function allocationOf(bytes: number): number {
  const unit = 2 ** (Math.floor(Math.log2(bytes)) - 2);
  return (Math.floor(bytes / unit) + 1) * unit;
}

function blocksIn(bytes: number): number {
  return Math.ceil(bytes / BLOCK_BYTES);
}

/** Undefined for a command that may have changed anything. */
function rangesOf(name: string, words: Words): Range[] | undefined {
  const number = (at: number): number => Number(String(words[at]));
  if (name === 'APPEND') return [];
  if (name === 'SETRANGE') return [{ start: number(2), end: number(2) + (words[3]?.length ?? 0) }];
  if (name === 'SETBIT') return [rangeOfBits(number(2), 1)];
  if (name !== 'BITFIELD') return undefined;
  return words.flatMap((word, at) => {
    if (at < 2 || !/^(SET|INCRBY)$/i.test(String(word))) return [];
    const [bits, offset] = [Number(String(words[at + 1]).slice(1)), String(words[at + 2])];
    return rangeOfBits(offset.startsWith('#') ? Number(offset.slice(1)) * bits : Number(offset), bits);
  });
}

function rangeOfBits(first: number, count: number): Range {
  return { start: Math.floor(first / 8), end: Math.ceil((first + count) / 8) };
}
