import type { MoveStatus } from '../../model/move-status.js';
import type { HintPart } from '../../model/page.js';
import type { Settings } from '../../model/settings.js';
import { productFlags } from '../../model/shell.js';

/** A word is plain or quoted, as `shellWord` makes it. A comma or semicolon before a space ends the command. */
const COMMAND = /(codis-admin(?: (?:'[^']*'|\\'|[^\s',;()]|[,;](?=\S))+)+)/;
/** As in `ADDR` or `HOST:PORT`. */
const PLACEHOLDER = /^[A-Z_]+(:[A-Z_]+)?$/;

/** Tells a hint's commands from its prose. */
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

/** None for a move that a dashboard makes on its own, and for a cutover that has ended. */
export function nextMoveCommand({ state, kind }: MoveStatus, settings: Settings): HintPart | null {
  if (state === 'running') return kind === null ? null : commandToCopy('codis-admin move pause', settings);
  if (state === 'none' || (kind === 'cutover' && state !== 'paused')) return null;
  return commandToCopy('codis-admin move resume', settings);
}

/** It may be pasted into a shell that is set up for another product, so it names its own. */
function commandToCopy(command: string, settings: Settings): HintPart {
  const placeholders = command.split(' ').filter((word) => PLACEHOLDER.test(word) && word !== settings.product);
  return { text: `${command} ${productFlags(settings)}`, isCommand: true, placeholders: [...new Set(placeholders)] };
}
