/** Writes the Redis protocol into one buffer. */

/** Room for a marker, a length and two line ends. */
export const FRAME_BYTES = 16;
/** Up to here, a loop copies faster than a call into the runtime. */
const SHORT_BYTES = 32;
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

  word(from: Buffer, start = 0, end = from.length): void {
    const { buffer } = this;
    this.header('$', end - start);
    if (end - start > SHORT_BYTES)
      buffer.set(new Uint8Array(from.buffer, from.byteOffset + start, end - start), this.at);
    else for (let index = start, at = this.at; index < end; index++) buffer[at++] = from[index] ?? 0;
    this.at += end - start;
    this.endLine();
  }

  /** Frames that were written before. */
  raw(frames: Buffer): void {
    this.buffer.set(frames, this.at);
    this.at += frames.length;
  }

  private header(marker: '*' | '$', length: number): void {
    const { buffer } = this;
    buffer[this.at++] = marker.charCodeAt(0);
    let digits = 1;
    for (let rest = length; rest >= 10; rest = (rest / 10) | 0) digits++;
    this.at += digits;
    for (let rest = length, at = this.at; digits > 0; digits--, rest = (rest / 10) | 0)
      buffer[--at] = ZERO + (rest % 10);
    this.endLine();
  }

  private endLine(): void {
    this.buffer[this.at++] = CARRIAGE_RETURN;
    this.buffer[this.at++] = LINE_FEED;
  }
}
