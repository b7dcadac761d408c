/** Turns a line into an invocation, or into a usage error that shows no password. */
import type { Command } from 'commander';
import { usage } from '../model/errors.js';
import type { Io } from '../terminal/terminal.js';
import { CommanderError } from './command.js';
import type { Invocation } from './command.js';
import { buildProgram } from './program.js';

const PASSWORD_OPTION = /^--(\w+-)?auth(=|$)/;

/** Undefined when the line asked for help or the version, which is then printed. */
export async function parseLine(io: Io): Promise<Invocation | undefined> {
  const program = await buildProgram(io.argv);
  refuseLostValues(program, io.argv);
  configure(program, io, 'codis-admin');
  try {
    await program.parseAsync(io.argv, { from: 'user' });
  } catch (error) {
    if (!(error instanceof CommanderError)) throw error;
  }
  return program.invocation;
}

/** In `--auth $EMPTY --dry-run`, commander would take `--dry-run` for the password, and the run would be real. */
function refuseLostValues({ options }: Command, argv: readonly string[]): void {
  const words = argv.includes('--') ? argv.slice(0, argv.indexOf('--')) : argv;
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
  command.configureOutput({
    writeOut: (text) => io.stdout.write(text),
    writeErr: (text) => io.stderr.write(text),
    outputError: () => undefined,
  });
  command.exitOverride((error) => {
    if (error.exitCode === 0) throw error;
    throw usage('usage', usageMessage(error, io.argv), { hint: `${path} --help` });
  });
  for (const child of command.commands) configure(child, io, `${path} ${child.name()}`);
}

/** Leaves out what may be a password: the value of a mistyped option, and a stray word right after a password. */
function usageMessage({ code, message }: { code: string; message: string }, argv: readonly string[]): string {
  if (code === 'commander.help') return 'a command is needed';
  return message
    .replace(/^error: /, '')
    .replace(/^(unknown option '(?:--[^=']*|-[^-])).*'/s, "$1'")
    .replace(/^unknown command '(.*)'/s, (whole, word: string) =>
      wordsAfterPasswords(argv).includes(word) ? 'the word after the password is not a command' : whole,
    )
    .replace('\n', ' ');
}

/** As in `--auth= PASSWORD`, `--auth TWO WORDS` or `--etcd-auth USER PASSWORD`. */
function wordsAfterPasswords(argv: readonly string[]): (string | undefined)[] {
  return argv.flatMap((word, index) =>
    PASSWORD_OPTION.test(word) ? [argv[index + (word.includes('=') ? 1 : 2)]] : [],
  );
}
