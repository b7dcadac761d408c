import type { ErrorCode } from './error-codes.js';

/** What an error means to the caller. Each kind has one exit code. */
export type FailureKind = 'failed' | 'usage' | 'refused' | 'locked' | 'interrupted';

export interface FailureDetails {
  /** The next thing to do, usually a command. */
  readonly hint?: string;
  readonly cause?: unknown;
}

/** An error for the operator: the message names the thing and the cause, and `code` is stable. */
export class CodisError extends Error {
  readonly hint: string | undefined;

  constructor(
    readonly kind: FailureKind,
    readonly code: ErrorCode,
    message: string,
    details: FailureDetails = {},
  ) {
    super(message, { cause: details.cause });
    this.hint = details.hint;
  }

  withHint(hint: string): CodisError {
    return new CodisError(this.kind, this.code, this.message, { hint, cause: this.cause });
  }
}

/** Something was unreachable, or broke part-way. */
export function failed(code: ErrorCode, message: string, details?: FailureDetails): CodisError {
  return new CodisError('failed', code, message, details);
}

const KEPT_AT_EACH_END = 300;

/** Bad usage or a bad input file. The message may quote input of any size, so a long one loses its middle. */
export function usage(code: ErrorCode, message: string, details?: FailureDetails): CodisError {
  const isLong = message.length > 3 * KEPT_AT_EACH_END;
  const short = isLong ? `${message.slice(0, KEPT_AT_EACH_END)}...${message.slice(-KEPT_AT_EACH_END)}` : message;
  return new CodisError('usage', code, short, details);
}

/** A safety check failed, and nothing has changed. */
export function refused(code: ErrorCode, message: string, details?: FailureDetails): CodisError {
  return new CodisError('refused', code, message, details);
}

export function hasCode(error: unknown, ...codes: ErrorCode[]): error is CodisError {
  return error instanceof CodisError && codes.includes(error.code);
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

const EXIT_CODES = { failed: 1, usage: 2, refused: 3, locked: 4 };

export function exitCodeOf(error: unknown, signal: AbortSignal): number {
  if (!(error instanceof CodisError)) return EXIT_CODES.failed;
  return error.kind === 'interrupted' ? exitCodeOfSignal(signal) : EXIT_CODES[error.kind];
}

export function exitCodeOfSignal(signal: AbortSignal): number {
  return signal.reason === 'SIGTERM' ? 143 : 130;
}
