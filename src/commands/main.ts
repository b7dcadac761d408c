/** Parses the line, runs its command, and is the one place that maps errors to exit codes. */
import { CommanderError } from 'commander';
import type { Command } from 'commander';
import { CodisError, usage } from '../model/errors.js';
import type { Io, OutputOptions } from '../terminal/terminal.js';
import type { Invocation } from './command.js';
import { isOriginalLine } from './legacy/words.js';
import { buildProgram } from './program.js';
import type { GlobalOptions } from './settings.js';

const EXIT_CODES = { failed: 1, usage: 2, refused: 3, locked: 4 };

export async function main(io: Io): Promise<number> {
  if (isOriginalLine(io.argv)) return (await import('./legacy/run.js')).runOriginalLine(io);
  // Until the line is parsed, this is all that is known of how to print.
  let options: OutputOptions = { json: io.argv.includes('--json'), color: !io.argv.includes('--no-color') };
  let invocation: Invocation | undefined;
  let failure: unknown;
  try {
    invocation = await parse(io);
    if (invocation === undefined) return 0;
    options = invocation.command.optsWithGlobals();
  } catch (error) {
    failure = error;
  }
  const { STREAMED, Terminal } = await import('../terminal/terminal.js');
  const terminal = new Terminal(io, options);
  try {
    if (invocation === undefined) throw failure;
    const { withSession } = await import('./session.js');
    const { run } = invocation;
    const result = await withSession(terminal, options as GlobalOptions, run);
    if (result === STREAMED) return io.signal.aborted ? exitCodeOfSignal(io.signal) : 0;
    terminal.showResult(result);
    return result.exitCode ?? 0;
  } catch (error) {
    terminal.showError(error);
    return exitCodeOf(error, io.signal);
  }
}

export function exitCodeOf(error: unknown, signal: AbortSignal): number {
  if (!(error instanceof CodisError)) return EXIT_CODES.failed;
  return error.kind === 'interrupted' ? exitCodeOfSignal(signal) : EXIT_CODES[error.kind];
}

function exitCodeOfSignal(signal: AbortSignal): number {
  return signal.reason === 'SIGTERM' ? 143 : 130;
}

/** Undefined when the line asked for help or the version, which is then printed. */
async function parse(io: Io): Promise<Invocation | undefined> {
  const program = await buildProgram(io.argv);
  configure(program, io, 'codis-admin');
  try {
    await program.parseAsync(io.argv, { from: 'user' });
  } catch (error) {
    if (!(error instanceof CommanderError)) throw error;
  }
  return program.invocation;
}

function configure(command: Command, io: Io, path: string): void {
  command.configureOutput({
    writeOut: (text) => io.stdout.write(text),
    writeErr: (text) => io.stderr.write(text),
    outputError: () => undefined,
  });
  command.exitOverride((error) => {
    if (error.exitCode === 0) throw error;
    const message = error.code === 'commander.help' ? 'a command is needed' : usageMessage(error);
    throw usage('usage', message, { hint: `${path} --help` });
  });
  for (const child of command.commands) configure(child, io, `${path} ${child.name()}`);
}

/** The value of a mistyped option is left out, since it may be a password. */
function usageMessage(error: CommanderError): string {
  return error.message
    .replace(/^error: /, '')
    .replace(/^(unknown option '(?:--[^=']*|-[^-])).*'/s, "$1'")
    .replace('\n', ' ');
}
