/**
 * The Redis protocol (RESP2): its values, and its encoding and decoding for the paths that bypass ioredis's commands.
 *
 * The decoder is a private module of ioredis, which any release may change, so package.json pins ioredis to one exact
 * version. The redis-parser package is no substitute: its buffer pool grows past 100 MB on large values.
 */
import type * as Resp from 'ioredis/built/resp/decoder.js';
import { requirePackage } from './require.js';

const { Decoder, RESP_TYPES } = requirePackage('ioredis/built/resp/decoder.js') as typeof Resp;

export type Argument = string | number | Buffer;
export type Reply = Buffer | number | null | Reply[];

export function asText(reply: Reply | undefined): string {
  return String(reply ?? '');
}

export function asNumber(reply: Reply | undefined): number {
  return typeof reply === 'number' ? reply : Number(asText(reply));
}

export function asList(reply: Reply | undefined): Reply[] {
  return Array.isArray(reply) ? reply : [];
}

/** Reads a reply of alternating names and values. */
export function asFields(reply: Reply | undefined): Map<string, Reply> {
  const items = asList(reply);
  const fields = new Map<string, Reply>();
  for (let index = 0; index < items.length; index += 2) fields.set(asText(items[index]), items[index + 1] ?? null);
  return fields;
}

const AS_BUFFERS = { [RESP_TYPES.BLOB_STRING]: Buffer, [RESP_TYPES.SIMPLE_STRING]: Buffer };

/** Returns a function to feed received bytes to. It throws on bytes that are not RESP. */
export function replyReader(onReply: (reply: Reply | Error) => void): (bytes: Buffer) => void {
  const decoder = new Decoder({ onReply, onErrorReply: onReply, onPush: onReply, getTypeMapping: () => AS_BUFFERS });
  return (bytes) => decoder.write(bytes);
}

/**
 * Encodes one command. ioredis makes three strings for each argument, which for many costs more than the server's work.
 */
export function encodeCommand(args: readonly Argument[]): Buffer {
  const words = args.map((arg) => (typeof arg === 'object' ? arg : Buffer.from(String(arg))));
  const writer = new RespWriter(words.reduce((size, word) => size + word.length + FRAME_BYTES, FRAME_BYTES));
  writer.command(words.length);
  for (const word of words) writer.word(word);
  return writer.bytes;
}

/** Room for a marker, a length and two line ends. */
export const FRAME_BYTES = 16;
/** Up to here, a loop copies faster than a call into the runtime. */
const SHORT_BYTES = 32;
/** A larger number is written in two parts, each of which divides as a 32-bit integer. */
const LOW_PART = { digits: 9, limit: 1e9 };
const [CARRIAGE_RETURN, LINE_FEED, ZERO] = [13, 10, 48];

/** Writes commands into one buffer. */
export class RespWriter {
  private readonly buffer: Buffer;
  private at = 0;

  /** The buffer never grows, so `capacity` must be enough. */
  constructor(capacity: number) {
    this.buffer = Buffer.allocUnsafe(capacity);
  }

  get bytes(): Buffer {
    if (this.at > this.buffer.length) throw new RangeError('the frames overflowed');
    return this.buffer.subarray(0, this.at);
  }

  /** Begins a command of this many words. */
  command(words: number): void {
    this.header('*', words);
  }

  /** `word` must be ASCII. */
  text(word: string): void {
    this.header('$', word.length);
    for (let index = 0; index < word.length; index++) this.buffer[this.at++] = word.charCodeAt(index);
    this.endLine();
  }

  /** `value` must be a safe integer, and not negative. For a large one this is several times faster than `text`. */
  wholeNumber(value: number): void {
    const high = Math.floor(value / LOW_PART.limit);
    const low = (value - high * LOW_PART.limit) | 0;
    const highDigits = high === 0 ? 0 : countDigits(high);
    const lowDigits = high === 0 ? countDigits(low) : LOW_PART.digits;
    this.header('$', highDigits + lowDigits);
    this.digits(high, highDigits);
    this.digits(low, lowDigits);
    this.endLine();
  }

  word(from: Buffer, start = 0, end = from.length): void {
    const { buffer } = this;
    this.header('$', end - start);
    if (end - start > SHORT_BYTES && end - start === from.length) buffer.set(from, this.at);
    else if (end - start > SHORT_BYTES)
      buffer.set(new Uint8Array(from.buffer, from.byteOffset + start, end - start), this.at);
    else for (let index = start, at = this.at; index < end; index++) buffer[at++] = from[index] ?? 0;
    this.at += end - start;
    this.endLine();
  }

  /** Copies bytes that are already encoded. */
  raw(frames: Buffer): void {
    const { buffer, at } = this;
    if (frames.length > SHORT_BYTES) buffer.set(frames, at);
    else for (let index = 0; index < frames.length; index++) buffer[at + index] = frames[index] ?? 0;
    this.at += frames.length;
  }

  private header(marker: '*' | '$', length: number): void {
    this.buffer[this.at++] = marker.charCodeAt(0);
    this.digits(length, countDigits(length));
    this.endLine();
  }

  private digits(value: number, count: number): void {
    const { buffer, at } = this;
    for (let rest = value | 0, index = count - 1; index >= 0; index--, rest = (rest / 10) | 0)
      buffer[at + index] = ZERO + (rest % 10);
    this.at += count;
  }

  private endLine(): void {
    this.buffer[this.at++] = CARRIAGE_RETURN;
    this.buffer[this.at++] = LINE_FEED;
  }
}

function countDigits(value: number): number {
  let count = 1;
  for (let rest = value | 0; rest >= 10; rest = (rest / 10) | 0) count++;
  return count;
}
