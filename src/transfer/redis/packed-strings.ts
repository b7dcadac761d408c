/** Names and values of strings, in the one MessagePack array that a script made of them. It makes no object for each. */

const SHORT_ARRAY = { marker: 0x90, mask: 0xf0 };
const SHORT_STRING = { marker: 0xa0, mask: 0xe0 };
/** By marker, how many bytes hold the length. */
const LENGTH_BYTES: Readonly<Record<number, number>> = { 0xd9: 1, 0xda: 2, 0xdb: 4, 0xdc: 2, 0xdd: 4 };

export class PackedStrings {
  readonly count: number;
  /** For each string: where its name starts and ends in `bytes`, then its value. */
  private readonly bounds: Uint32Array;

  constructor(readonly bytes: Buffer) {
    let at = 0;
    const readLength = (short: typeof SHORT_STRING): number => {
      const marker = bytes.readUInt8(at++);
      if ((marker & short.mask) === short.marker) return marker & ~short.mask;
      const size = LENGTH_BYTES[marker] ?? 0;
      return bytes.readUIntBE((at += size) - size, size);
    };
    this.count = readLength(SHORT_ARRAY) / 2;
    this.bounds = new Uint32Array(4 * this.count);
    for (let index = 0; index < this.bounds.length; index += 2) {
      const length = readLength(SHORT_STRING);
      this.bounds[index] = at;
      this.bounds[index + 1] = at += length;
    }
  }

  keyStart(index: number): number {
    return this.bounds[4 * index] ?? 0;
  }

  keyEnd(index: number): number {
    return this.bounds[4 * index + 1] ?? 0;
  }

  valueStart(index: number): number {
    return this.bounds[4 * index + 2] ?? 0;
  }

  valueEnd(index: number): number {
    return this.bounds[4 * index + 3] ?? 0;
  }

  key(index: number): Buffer {
    return this.bytes.subarray(this.keyStart(index), this.keyEnd(index));
  }

  value(index: number): Buffer {
    return this.bytes.subarray(this.valueStart(index), this.valueEnd(index));
  }
}
