/** Truncates, wraps and joins text. A suggested command is kept on one line. */
import measure from 'fast-string-truncated-width';

/** Excludes the program's name used in a sentence, as in "codis-admin on HOST holds the lock". */
const COMMAND_START = /codis-admin (?!on |wrote |serve (?:only|does|takes) )/g;
/** Excludes a command that someone has run, as the history and the lock show it. */
const SUGGESTED_COMMAND = new RegExp(`(?<!\\$ |runs: |")${COMMAND_START.source}`, 'g');
const COMMAND_OR_WORD = new RegExp(`(?:\\$ )?${COMMAND_START.source}.*?(?:[,;.](?= )|$)|\\S+`, 'g');
const TABLE_ROW = /\S {2}/;
const CONTINUATION = '  ';

/** Only for text without colour. */
export function truncate(text: string, width: number): string {
  if (widthOf(text) <= width) return text;
  // The library's own cutting point is wrong for text that mixes wide, combining and astral characters.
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
  return measure(line).width;
}

/** Parts that are empty or absent leave no gap. */
export function joinLines(...parts: (string | undefined)[]): string {
  return parts.filter((part) => part).join('\n');
}

export function joinParagraphs(...parts: string[]): string {
  return parts.filter((part) => part).join('\n\n');
}

/** A command counts as one word, so that it stays on one line and can be copied. */
export function wordsOf(text: string): string[] {
  return text.match(COMMAND_OR_WORD) ?? [];
}

/** Puts `flags` into each suggested command. The rows of a table hold records, which stay as they are. */
export function withFlags(text: string, flags: string | undefined): string {
  if (flags === undefined) return text;
  return mapSentences(text, (line) => line.replace(SUGGESTED_COMMAND, (start) => `${start}${flags} `));
}

/** Breaks long lines between words. The rows of a table stay whole. */
export function wrapSentences(text: string, width: number): string {
  return mapSentences(text, (line) => {
    if (widthOf(line) <= width) return line;
    const indent = /^ */.exec(line)?.[0] ?? '';
    const hanging = indent || CONTINUATION;
    return indent + wrap(wordsOf(line), width - hanging.length).join(`\n${hanging}`);
  });
}

function mapSentences(text: string, change: (line: string) => string): string {
  return text.replace(/.+/g, (line) => (TABLE_ROW.test(line) ? line : change(line)));
}
