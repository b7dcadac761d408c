/** Codis's slot function, and lists of slots as text. */
import { usage } from './errors.js';
import { withoutDigitSeparators } from './quantities.js';
import { describeValue, nonAsciiNote, normalizeInput, refuseGroupedDigits, splitList } from './user-input.js';

export const SLOT_COUNT = 1024;
export const ALL_SLOTS: readonly number[] = Array.from({ length: SLOT_COUNT }, (_, slot) => slot);

const OPEN_BRACE = 0x7b;
const CLOSE_BRACE = 0x7d;

/** A scan hashes millions of short names, for which a call into zlib or Buffer costs five times the work itself. */
const CRC32_TABLE = Int32Array.from({ length: 256 }, (_, byte) => {
  let crc = byte;
  for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  return crc;
});

/** Unlike Redis Cluster, Codis hashes the tag even when it is empty. */
export function slotOfKey(key: Buffer): number {
  const { length } = key;
  let crc = -1;
  let tagCrc = 0;
  let isInTag = false;
  for (let at = 0; at < length; at++) {
    const byte = key[at] as number;
    if (isInTag && byte === CLOSE_BRACE) return ~tagCrc & (SLOT_COUNT - 1);
    crc = (CRC32_TABLE[(crc ^ byte) & 0xff] as number) ^ (crc >>> 8);
    if (isInTag) tagCrc = (CRC32_TABLE[(tagCrc ^ byte) & 0xff] as number) ^ (tagCrc >>> 8);
    else if (byte === OPEN_BRACE) [isInTag, tagCrc] = [true, -1];
  }
  return ~crc & (SLOT_COUNT - 1);
}

export function parseSlot(text: string): number {
  const value = withoutDigitSeparators(normalizeInput(text));
  if (/^\d+$/.test(value) && Number(value) < SLOT_COUNT) return Number(value);
  const rule = `slots are whole numbers from 0 to ${SLOT_COUNT - 1}`;
  throw usage('bad-slot', `${describeValue(value)} is not a slot: ${rule}${nonAsciiNote(value)}`);
}

/** Both ends are included. */
export function slotRange(from: number, to: number): number[] {
  if (from > to) throw usage('bad-slot', `the slot range ${from}-${to} is reversed`);
  return ALL_SLOTS.slice(from, to + 1);
}

/** Reads `0-99, 200` or `0~99 200` into sorted, distinct slots. */
export function parseSlots(text: string): number[] {
  const list = normalizeInput(text).replace(/ ?(?:-|~|\.\.) ?/g, '-');
  refuseGroupedDigits(list, 'bad-slot');
  const isChosen = new Uint8Array(SLOT_COUNT);
  for (const part of new Set(splitList(list))) {
    if (!/^\d+(-\d+)?$/.test(part)) {
      const what = part === '' ? 'an empty item' : describeValue(part);
      throw usage('bad-slot', `${what} is not a slot or a range such as 0-99${nonAsciiNote(part)}`);
    }
    const [from = 0, to = from] = part.split('-').map(parseSlot);
    isChosen.fill(1, from, from + slotRange(from, to).length);
  }
  return ALL_SLOTS.filter((slot) => isChosen[slot] === 1);
}

export function sortedSlots(slots: Iterable<number>): number[] {
  return [...new Set(slots)].sort((a, b) => a - b);
}

/** Runs of consecutive slots, as inclusive pairs. */
export function slotRuns(slots: Iterable<number>): [from: number, to: number][] {
  const runs: [number, number][] = [];
  for (const slot of sortedSlots(slots)) {
    const last = runs.at(-1);
    if (last?.[1] === slot - 1) last[1] = slot;
    else runs.push([slot, slot]);
  }
  return runs;
}

/** The inverse of `parseSlots`. */
export function formatSlots(slots: Iterable<number>): string {
  return slotRuns(slots)
    .map(([from, to]) => (from === to ? `${from}` : `${from}-${to}`))
    .join(',');
}
