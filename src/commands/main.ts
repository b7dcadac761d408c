/** Runs a line's command, and prints its result or its error. */
import { exitCodeOf, exitCodeOfSignal } from '../model/errors.js';
import type { Io, OutputOptions } from '../terminal/terminal.js';
import type { Invocation } from './command.js';
import { isOriginalLine } from './legacy/tokens.js';
import { parseLine } from './parse.js';
import type { GlobalOptions } from './settings.js';

export async function main(io: Io): Promise<number> {
  if (isOriginalLine(io.argv)) return (await import('./legacy/run.js')).runOriginalLine(io);
  // Until the line is parsed, this is all that is known of how to print.
  let options: OutputOptions = { json: io.argv.includes('--json'), color: !io.argv.includes('--no-color') };
  let invocation: Invocation | undefined;
  let failure: unknown;
  try {
    invocation = await parseLine(io);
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
    const { withoutMisplacedPasswords } = await import('./misplaced-passwords.js');
    terminal.showError(withoutMisplacedPasswords(error, io));
    return exitCodeOf(error, io.signal);
  }
}
