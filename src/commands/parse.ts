/** Turns a line into an invocation, or into a usage error that shows no password. */
import type { Argument, Command, Option } from 'commander';
import { CodisError, usage } from '../model/errors.js';
import { describeLookAlike, parseChoice, withPlainCharacters } from '../model/user-input.js';
import type { Io } from '../terminal/terminal.js';
import { CommanderError } from './command.js';
import type { Invocation } from './command.js';
import { buildProgram } from './program.js';

const PASSWORD_OPTION = /^--(\w+-)?auth(=|$)/;
const LIKE_A_COMMAND = /^[a-z-]{0,24}$/i;

/** Undefined when the line asked for help or the version, which is then printed. */
export async function parseLine(io: Io): Promise<Invocation | undefined> {
  const program = await buildProgram(io.argv);
  const words = io.argv.includes('--') ? io.argv.slice(0, io.argv.indexOf('--')) : io.argv;
  refuseLookAlikeOptions(program, words);
  refuseMissingValues(program, words);
  configure(program, io, 'codis-admin');
  try {
    await program.parseAsync(io.argv, { from: 'user' });
  } catch (error) {
    if (!(error instanceof CommanderError)) throw error;
  }
  return program.invocation;
}

/** A word processor makes `–dry-run` of `--dry-run`, which a command could take for a value, and the run would be real. */
function refuseLookAlikeOptions(program: Command, words: readonly string[]): void {
  const optionsOf = (command: Command): Option[] => [...command.options, ...command.commands.flatMap(optionsOf)];
  for (const word of words) {
    const [typed = ''] = word.split(/[= ]/);
    const name = /^ ?-+([\w-]+)/.exec(withPlainCharacters(typed))?.[1];
    const cause = name === undefined ? undefined : describeLookAlike(typed);
    if (cause === undefined) continue;
    const option = optionsOf(program).find(({ long, short }) => long === `--${name}` || short === `-${name}`);
    if (option === undefined) continue;
    throw usage('usage', `the option ${option.long} is mistyped: ${cause}`, {
      hint: 'type it again, in plain characters',
    });
  }
}

/** In `--auth $EMPTY --dry-run`, commander would take `--dry-run` for the password, and the run would be real. */
function refuseMissingValues({ options }: Command, words: readonly string[]): void {
  for (const [index, word] of words.entries()) {
    const option = options.find(({ long, short }) => word === long || word === short);
    const next = words[index + 1]?.split('=')[0];
    if (option?.required && next && options.some(({ long, short }) => next === long || next === short)) {
      throw usage('usage', `${word} needs a value, but is followed by another option`, {
        hint: `if that is its value, write ${option.long}=VALUE`,
      });
    }
  }
}

function configure(command: Command, io: Io, path: string): void {
  const hint = `${path} --help`;
  command.configureOutput({
    writeOut: (text) => io.stdout.write(text),
    writeErr: (text) => io.stderr.write(text),
    outputError: () => undefined,
  });
  command.exitOverride((error) => {
    if (error.exitCode === 0) throw error;
    throw usage('usage', usageMessage(command, error, io.argv), { hint });
  });
  for (const option of command.options) configureValue(option, option.long ?? option.flags, hint);
  for (const argument of command.registeredArguments) configureValue(argument, `<${argument.name()}>`, hint);
  for (const child of command.commands) configure(child, io, `${path} ${child.name()}`);
}

/** Accepts choices in any case. An error may not quote the value, so this adds the name of the option or argument. */
function configureValue(target: Option | Argument, name: string, hint: string): void {
  const { argChoices, parseArg } = target as Pick<Option, 'argChoices' | 'parseArg'>;
  if (parseArg === undefined) return;
  target.argParser((text, earlier: unknown) => {
    try {
      return parseArg(argChoices === undefined ? text : parseChoice(text, argChoices, name), earlier);
    } catch (error) {
      if (!(error instanceof CodisError)) throw error;
      const message = error.message.includes(name) ? error.message : `${name}: ${error.message}`;
      throw usage(error.code, message, { hint: error.hint ?? hint });
    }
  });
}

/** Leaves out what may be a password: the value of a mistyped option, and a stray word that is unlike a command. */
function usageMessage(
  command: Command,
  { code, message }: { code: string; message: string },
  argv: readonly string[],
): string {
  if (code === 'commander.help') return 'a command is needed';
  const [, kind, word = '', suggestion = ''] = /^error: unknown (option|command) '(.*)'(\n.*)?$/s.exec(message) ?? [];
  if (kind === undefined) return message.replace(/^error: /, '').replace('\n', ' ');
  const advice = safeSuggestion(command, suggestion);
  if (kind === 'command' && wordsAfterPasswords(argv).includes(word)) {
    return `the word after the password is not a command${advice}`;
  }
  const lookAlike = describeLookAlike(word);
  const cause = lookAlike === undefined ? advice : `: ${lookAlike}`;
  if (kind === 'option') return `unknown option '${optionNameIn(word, advice !== '')}'${cause}`;
  return `unknown command${advice !== '' || LIKE_A_COMMAND.test(word) ? ` '${word}'` : ''}${cause}`;
}

/** An option's name without a password stuck to it, as in `-aPASSWORD`, `--auth:PASSWORD` or `--authPASSWORD`. */
function optionNameIn(word: string, isNearAnOption: boolean): string {
  const name = /^(--[a-z-]{0,40}|-.)/i.exec(word)?.[0] ?? '';
  return isNearAnOption ? name : name.replace(/(auth|pass(word)?).+/i, '$1...');
}

/** Words that may be stray passwords, as in `--auth= PASSWORD`, `--auth TWO WORDS` or `--etcd-auth USER PASSWORD`. */
function wordsAfterPasswords(argv: readonly string[]): (string | undefined)[] {
  return argv.flatMap((word, index) =>
    PASSWORD_OPTION.test(word) ? [argv[index + (word.includes('=') ? 1 : 2)]] : [],
  );
}

/** An allow-list: any other flag without a value may switch, force or discard. */
const HARMLESS_FLAGS = new Set([
  ...['--help', '--version', '--json', '--dry-run', '--quiet', '--verbose', '--no-color', '--read-only'],
  ...['--deep', '--watch', '--prometheus', '--hex', '--ranges', '--masters', '--no-ttl', '--no-keys'],
]);
const RISKY_VALUE_OPTIONS = new Set(['--forward', '--exec', '--strays']);
const RISKY_COMMANDS = new Set([
  ...['switch', 'undo', 'abort', 'promote', 'restart', 'sync', 'apply'],
  ...['remove', 'drain', 'delete', 'expire', 'restore', 'rebuild'],
]);

/**
 * Filters commander's "Did you mean" for a word given to `command`. It guesses from spelling alone, and a guess gets
 * pasted, so only harmless guesses are kept.
 */
function safeSuggestion(command: Command, suggestion: string): string {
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
