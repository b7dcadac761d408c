/** Fits text to a width, and joins its parts. */
import { createRequire } from 'node:module';
import { stripVTControlCharacters } from 'node:util';

type WidthLibrary = typeof import('string-width');

/** ASCII, and the ellipsis, lines and blocks that the views draw with. */
const ONE_COLUMN_EACH = /^[ -~…·\u2500-\u259f]*$/;
/** Loading it takes as long as starting Node, so it waits for a text that needs it, where Node can `require` it. */
let widthLibrary: WidthLibrary | undefined = process.features.require_module ? undefined : await import('string-width');

/** Only for text without colour. */
export function truncate(text: string, width: number): string {
  if (widthOf(text) <= width) return text;
  let kept = '';
  for (const character of text) {
    if (widthOf(kept + character) >= width) break;
    kept += character;
  }
  return `${kept}…`;
}

/** Cuts between ranges of slots, since half a number would read as another slot. */
export function truncateRanges(ranges: string, width: number): string {
  return ranges.length <= width ? ranges : `${ranges.slice(0, ranges.lastIndexOf(',', width - 2) + 1)}…`;
}

/** Breaks between words only, so that an address or a path can still be copied. */
export function wrap(words: readonly string[], width: number, separator = ' '): string[] {
  const lines: string[] = [];
  for (const word of words) {
    const last = lines.at(-1);
    if (last !== undefined && widthOf(last + separator + word) <= width) lines[lines.length - 1] += separator + word;
    else lines.push(word);
  }
  return lines;
}

/** In a terminal's columns, of which a Chinese character takes two and a colour none. */
export function widthOf(line: string): number {
  const text = stripVTControlCharacters(line);
  if (ONE_COLUMN_EACH.test(text)) return text.length;
  widthLibrary ??= createRequire(import.meta.url)('string-width') as WidthLibrary;
  return widthLibrary.default(text);
}

/** Parts that are empty or absent leave no gap. */
export function joinLines(...parts: (string | undefined)[]): string {
  return parts.filter((part) => part).join('\n');
}

export function joinParagraphs(...parts: string[]): string {
  return parts.filter((part) => part).join('\n\n');
}
