/** Fits text to a width, and joins its parts. */
import { stripVTControlCharacters } from 'node:util';

/** Only for text without colour. */
export function truncate(text: string, width: number): string {
  return text.length <= width ? text : `${text.slice(0, Math.max(0, width - 1))}…`;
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

export function widthOf(line: string): number {
  return stripVTControlCharacters(line).length;
}

/** Parts that are empty or absent leave no gap. */
export function joinLines(...parts: (string | undefined)[]): string {
  return parts.filter((part) => part).join('\n');
}

export function joinParagraphs(...parts: string[]): string {
  return parts.filter((part) => part).join('\n\n');
}
