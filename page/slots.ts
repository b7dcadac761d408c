/** Slots as ranges, and as rows of the map. */

export const SLOT_COUNT = 1024;

export type SlotRun = readonly [from: number, to: number];

/** One block for each row that the range touches. */
export function rowsOf(from: number, to: number, columns: number): { first: number; length: number }[] {
  const rows = [];
  for (let first = from; first <= to; first += columns - (first % columns)) {
    rows.push({ first, length: Math.min(to - first + 1, columns - (first % columns)) });
  }
  return rows;
}

/** The ends may come in either order. */
export function slotsBetween(one: number, other: number): number[] {
  return Array.from({ length: Math.abs(one - other) + 1 }, (_, index) => Math.min(one, other) + index);
}

/** Only for drawing, so it skips what is half typed. The command is what reads the text in earnest. */
export function slotsIn(text: string): Set<number> {
  const ranges = [...text.matchAll(/(\d+)(?:\s*(?:-|–|~|\.\.)\s*(\d+))?/g)].map(([, from, to = from]): SlotRun => [
    Number(from),
    Number(to),
  ]);
  return new Set(ranges.flatMap(([from, to]) => (from <= to && to < SLOT_COUNT ? slotsBetween(from, to) : [])));
}

export function runsOf(slots: ReadonlySet<number>): SlotRun[] {
  const sorted = [...slots].sort((a, b) => a - b);
  const ends = sorted.filter((slot) => !slots.has(slot + 1));
  return sorted.filter((slot) => !slots.has(slot - 1)).map((from, index) => [from, ends[index] ?? from]);
}
