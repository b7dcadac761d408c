import { crc32 } from 'node:zlib';
import { usage } from './errors.js';

export const SLOT_COUNT = 1024;
export const ALL_SLOTS: readonly number[] = Array.from({ length: SLOT_COUNT }, (_, slot) => slot);

const OPEN_BRACE = 0x7b;
const CLOSE_BRACE = 0x7d;

/** Unlike Redis Cluster, Codis hashes the tag even when it is empty. */
export function slotOfKey(key: Buffer): number {
  const open = key.indexOf(OPEN_BRACE);
  const close = open < 0 ? -1 : key.indexOf(CLOSE_BRACE, open + 1);
  return crc32(close < 0 ? key : key.subarray(open + 1, close)) % SLOT_COUNT;
}

export function parseSlot(text: string): number {
  if (!/^\d+$/.test(text.trim()) || Number(text) >= SLOT_COUNT) {
    throw usage('bad-slot', `"${text}" is not a slot: slots are whole numbers from 0 to ${SLOT_COUNT - 1}`);
  }
  return Number(text);
}

/** Both ends are included. */
export function slotRange(from: number, to: number): number[] {
  if (from > to) throw usage('bad-slot', `the slot range ${from}-${to} is reversed`);
  return ALL_SLOTS.slice(from, to + 1);
}

/** Reads `0-99, 200` into sorted, distinct slots. */
export function parseSlots(text: string): number[] {
  const slots = new Set<number>();
  for (const part of text.split(',')) {
    const [from = '', to = from, ...rest] = part.split('-');
    if (rest.length > 0 || from.trim() === '' || to.trim() === '') {
      throw usage('bad-slot', `"${part.trim()}" is not a slot or a range such as 0-99`);
    }
    for (const slot of slotRange(parseSlot(from), parseSlot(to))) slots.add(slot);
  }
  return sortedSlots(slots);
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
