import type { HintPart } from '../../model/page.js';

/** A word is plain or quoted, as `shellWord` makes it. A comma or semicolon before a space ends the command. */
const COMMAND = /(codis-admin(?: (?:'[^']*'|\\'|[^\s',;()]|[,;](?=\S))+)+)/;

/** Tells a hint's commands from its prose. */
export function splitHint(hint: string): HintPart[] {
  return hint
    .split(COMMAND)
    .map((text, index) =>
      index % 2 === 1 ? { text, isCommand: true } : { text: text.replace(/^[,;]/, '').trim(), isCommand: false },
    )
    .filter(({ text }) => text !== '');
}
