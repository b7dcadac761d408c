/** How many elements to ask for at once: few at first, since any may be large, and then as many as fill a page. */

const FIRST_COUNT = 4;
const MOST_GROWTH = 8;
/** A few milliseconds of a server's time. */
export const PAGE_ELEMENTS = 2000;
/** Half of the lowest value that `proto-max-bulk-len` can have. */
export const PAGE_BYTES = 512 * 1024;

export class PageSize {
  count = FIRST_COUNT;

  /** Takes the size of the last page. */
  adjust(elements: number, bytes: number, pageBytes = PAGE_BYTES): void {
    if (elements === 0) return;
    const fitting = Math.floor((pageBytes * elements) / bytes);
    this.count = Math.max(1, Math.min(fitting, Math.max(this.count, elements * MOST_GROWTH), PAGE_ELEMENTS));
  }
}
