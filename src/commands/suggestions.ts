/** "Did you mean" guesses from spelling alone, and a guess gets pasted. So it offers only what can do no harm. */
import type { Command, Option } from 'commander';

/** Any other flag without a value may switch, force or discard, and a new one counts as such until it is listed. */
const HARMLESS_FLAGS = new Set([
  ...['--help', '--version', '--json', '--dry-run', '--quiet', '--verbose', '--no-color', '--read-only'],
  ...['--deep', '--watch', '--prometheus', '--hex', '--ranges', '--masters', '--no-ttl', '--no-keys'],
]);
const RISKY_VALUE_OPTIONS = new Set(['--forward', '--exec', '--strays']);
const RISKY_COMMANDS = new Set([
  ...['switch', 'undo', 'abort', 'promote', 'restart', 'sync', 'apply'],
  ...['remove', 'drain', 'delete', 'expire', 'restore', 'rebuild'],
]);

/** Takes commander's own suggestion for a word given to `command`. Empty if none of it is safe. */
export function safeSuggestion(command: Command, suggestion: string): string {
  const guesses = /Did you mean (?:one of )?(.*)\?/.exec(suggestion)?.[1]?.split(', ') ?? [];
  const safe = guesses.filter((guess) => isSafe(command, guess));
  return safe.length === 0 ? '' : ` (Did you mean ${safe.length > 1 ? 'one of ' : ''}${safe.join(', ')}?)`;
}

function isSafe(command: Command, guess: string): boolean {
  if (!guess.startsWith('--')) return !RISKY_COMMANDS.has(guess);
  const takesValue = optionsOf(command).some(({ long, required }) => long === guess && required);
  return takesValue ? !RISKY_VALUE_OPTIONS.has(guess) : HARMLESS_FLAGS.has(guess);
}

function optionsOf(command: Command | null): Option[] {
  return command === null ? [] : [...command.options, ...optionsOf(command.parent)];
}
