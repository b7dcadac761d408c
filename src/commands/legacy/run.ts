/** Runs a line in the syntax of Codis 3.2's own codis-admin, with its stdout and its exit codes. */
import type { ErrorCode } from '../../model/error-codes.js';
import { CodisError, exitCodeOfSignal, hasCode, messageOf } from '../../model/errors.js';
import { Terminal } from '../../terminal/terminal.js';
import type { Io } from '../../terminal/terminal.js';
import { withoutMisplacedPasswords } from '../misplaced-passwords.js';
import { Line } from './line.js';
import type { Form } from './line.js';
import { tokenize } from './tokens.js';

/** The refusals that the original does not have. */
const STRANDED_KEYS: readonly ErrorCode[] = [
  'slots-have-keys',
  'target-has-keys',
  'slots-unverified',
  'move-unfinished',
  'metadata-stale',
];

export async function runOriginalLine(io: Io): Promise<number> {
  const tokens = tokenize(io.argv);
  const terminal = new Terminal(io, { verbose: tokens.options.some(({ name }) => name === 'v'), quiet: true });
  try {
    const line = new Line(tokens, terminal);
    await line.choose(await formsFor(line)).run(line);
    return 0;
  } catch (error) {
    terminal.showError(onOneLine(withoutMisplacedPasswords(error, io)));
    if (hasCode(error, 'interrupted')) return exitCodeOfSignal(io.signal);
    return hasCode(error, ...STRANDED_KEYS) ? 3 : 1;
  }
}

export async function formsFor(line: Line): Promise<readonly Form[]> {
  if (line.has('proxy')) return (await import('./proxy-forms.js')).proxyForms;
  const { dashboardForms } = await import('./dashboard-forms.js');
  if (line.has('dashboard')) return dashboardForms;
  // With the dashboard's forms too, so that a line that lacks only --dashboard is told so.
  return [...(await import('./coordinator-forms.js')).coordinatorForms, ...dashboardForms];
}

function onOneLine(error: unknown): CodisError {
  // `status` is a new command, which would need this line's options.
  const hint = error instanceof CodisError && error.hint !== 'codis-admin status' ? error.hint : undefined;
  const joined = new CodisError('failed', 'internal', hint ? `${messageOf(error)} (${hint})` : messageOf(error));
  return Object.assign(joined, { stack: error instanceof Error ? error.stack : undefined });
}
