/** Writes the Redis protocol into one buffer. */

/** Room for a marker, a length and two line ends. */
export const FRAME_BYTES = 16;
/** Up to here, a loop copies faster than a call into the runtime. */
const SHORT_BYTES = 32;
/** A larger number is written in two parts, each of which divides as a 32-bit integer. */
const LOW_PART = { digits: 9, limit: 1e9 };
const [CARRIAGE_RETURN, LINE_FEED, ZERO] = [13, 10, 48];

export class Frames {
  private readonly buffer: Buffer;
  private at = 0;

  /** It never grows, so `room` must be enough. */
  constructor(room: number) {
    this.buffer = Buffer.allocUnsafe(room);
  }

  get bytes(): Buffer {
    if (this.at > this.buffer.length) throw new RangeError('the frames overflowed');
    return this.buffer.subarray(0, this.at);
  }

  /** Begins a command of this many words. */
  command(words: number): void {
    this.header('*', words);
  }

  /** It must be ASCII. */
  text(word: string): void {
    this.header('$', word.length);
    for (let index = 0; index < word.length; index++) this.buffer[this.at++] = word.charCodeAt(index);
    this.endLine();
  }

  /** A safe integer, not negative. Several times faster than its text, if it is large. */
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

  /** Frames that were written before. */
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
