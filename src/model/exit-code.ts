import { CodisError } from './errors.js';

const EXIT_CODES = { failed: 1, usage: 2, refused: 3, locked: 4 };

export function exitCodeOf(error: unknown, signal: AbortSignal): number {
  if (!(error instanceof CodisError)) return EXIT_CODES.failed;
  return error.kind === 'interrupted' ? exitCodeOfSignal(signal) : EXIT_CODES[error.kind];
}

export function exitCodeOfSignal(signal: AbortSignal): number {
  return signal.reason === 'SIGTERM' ? 143 : 130;
}
