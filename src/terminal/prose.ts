/** Sentences on their way to a terminal, and the commands that they suggest. */
import { widthOf, wrap } from './layout.js';

/** The name of the program also stands in sentences, as in "codis-admin on HOST holds the lock". */
const COMMAND_START = /codis-admin (?!on |wrote |serve (?:only|does|takes) )/g;
/** Not one that someone has run, as the history and the lock show it. */
const SUGGESTED_COMMAND = new RegExp(`(?<!\\$ |runs: |")${COMMAND_START.source}`, 'g');
const COMMAND_OR_WORD = new RegExp(`(?:\\$ )?${COMMAND_START.source}.*?(?:[,;.](?= )|$)|\\S+`, 'g');
const TABLE_ROW = /\S {2}/;
const CONTINUATION = '  ';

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
