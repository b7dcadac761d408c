/** How a target shards its keys. Its slots are called hash slots here, to tell them from this product's. */
import { SLOT_COUNT, slotOfKey } from '../model/slots.js';

export const HASH_SLOT_COUNT = 16384;

const OPEN_BRACE = 0x7b;
const CLOSE_BRACE = 0x7d;

/** CRC-16/XMODEM. */
const CRC_TABLE = Uint16Array.from({ length: 256 }, (_, byte) => {
  let crc = byte << 8;
  for (let bit = 0; bit < 8; bit++) crc = crc & 0x8000 ? (crc << 1) ^ 0x1021 : crc << 1;
  return crc;
});

/** The key may be a part of a larger buffer. */
export function hashSlotOf(bytes: Buffer, start = 0, end = bytes.length): number {
  const open = indexOf(bytes, OPEN_BRACE, start, end);
  const close = indexOf(bytes, CLOSE_BRACE, open + 1, end);
  const tagged = close < end && close > open + 1;
  let crc = 0;
  for (let at = tagged ? open + 1 : start, last = tagged ? close : end; at < last; at++) {
    crc = ((crc << 8) & 0xffff) ^ (CRC_TABLE[(crc >> 8) ^ (bytes[at] ?? 0)] ?? 0);
  }
  return crc % HASH_SLOT_COUNT;
}

/** Codis keeps all such keys in one slot. Redis Cluster ignores the tag, and scatters them. */
export function hasEmptyTag(key: Buffer): boolean {
  return key[indexOf(key, OPEN_BRACE, 0, key.length) + 1] === CLOSE_BRACE;
}

export class Sharding {
  private tags: string[] | undefined;

  constructor(
    readonly count: number,
    /** The key may be a part of a larger buffer. */
    readonly slotOf: (bytes: Buffer, start?: number, end?: number) => number,
  ) {}

  /** A tag that puts a key in the hash slot: the smallest number that does. */
  tagOf(hashSlot: number): string {
    if (this.tags === undefined) {
      this.tags = new Array<string>(this.count).fill('');
      const digits = Buffer.alloc(8);
      for (let number = 0, found = 0; found < this.count; number++) {
        const tag = String(number);
        for (let at = 0; at < tag.length; at++) digits[at] = tag.charCodeAt(at);
        const slot = this.slotOf(digits, 0, tag.length);
        if (this.tags[slot] !== '') continue;
        this.tags[slot] = tag;
        found++;
      }
    }
    return this.tags[hashSlot] ?? '';
  }
}

/** A single server counts as a cluster of one master. */
export const CLUSTER_SHARDING = new Sharding(HASH_SLOT_COUNT, hashSlotOf);

export const CODIS_SHARDING = new Sharding(SLOT_COUNT, (bytes, start, end) =>
  slotOfKey(start === undefined ? bytes : bytes.subarray(start, end)),
);

/** At least `end` if the byte is absent. On a short key this is several times faster than `Buffer.indexOf`. */
function indexOf(key: Buffer, byte: number, from: number, end: number): number {
  let at = from;
  while (at < end && key[at] !== byte) at++;
  return at;
}
