/** Hints and errors as the page shows them, with each command ready to copy. */
import type { ActionError, CommandError } from '../model/page-actions.js';
import type { HintPart } from '../model/page.js';
import type { Settings } from '../model/settings.js';
import { productFlags } from '../model/shell.js';

/** A word is plain or quoted, as `shellWord` makes it. A comma or semicolon before a space ends the command. */
const COMMAND = /(codis-admin(?: (?:'[^']*'|\\'|[^\s',;()]|[,;](?=\S))+)+)/;
/** As in `ADDR` or `HOST:PORT`. */
const PLACEHOLDER = /^[A-Z_]+(:[A-Z_]+)?$/;

/** Splits a hint into commands and prose. */
export function splitHint(hint: string, settings: Settings): HintPart[] {
  const prose = (text: string): HintPart => ({
    text: text.replace(/^[,;]/, '').trim(),
    isCommand: false,
    placeholders: [],
  });
  return hint
    .split(COMMAND)
    .map((text, index) => (index % 2 === 1 ? commandToCopy(text, settings) : prose(text)))
    .filter(({ text }) => text !== '');
}

/** The command may be pasted into a shell that is set up for another product, so it gets the product's flags. */
export function commandToCopy(command: string, settings: Settings): HintPart {
  const placeholders = command.split(' ').filter((word) => PLACEHOLDER.test(word) && word !== settings.product);
  // A hint can be about another product, and the last flag would win.
  const flags = productFlags(command.includes(' --product ') ? { ...settings, product: undefined } : settings);
  return { text: `${command} ${flags}`, isCommand: true, placeholders: [...new Set(placeholders)] };
}

export function actionError({ code, message, hint = '' }: CommandError, settings: Settings): ActionError {
  return { code, message, hint: splitHint(hint, settings) };
}
