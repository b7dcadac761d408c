/** The problems and warnings that a cutover's checks report. */
import type { CutoverFinding } from '../model/cutover.js';
import type { ErrorCode } from '../model/error-codes.js';
import { CodisError, refused } from '../model/errors.js';
import { quoteKey } from '../model/keys.js';

const MAX_EXAMPLES = 5;
const LONGEST_EXAMPLE = 200;

type Details = Pick<CutoverFinding, 'count' | 'examples'>;

export function problem(code: ErrorCode, message: string, hint: string, details?: Details): CutoverFinding {
  return { code, severity: 'problem', message, hint, ...details };
}

export function warning(code: ErrorCode, message: string, hint: string, details?: Details): CutoverFinding {
  return { code, severity: 'warning', message, hint, ...details };
}

/** An error that stops a check would stop the copy too. A signal or a bug is thrown on. */
export function asProblem(error: unknown): CutoverFinding {
  if (!(error instanceof CodisError) || error.kind === 'interrupted') throw error;
  return problem(error.code, error.message, error.hint ?? 'codis-admin check');
}

export function asWarning(finding: CutoverFinding): CutoverFinding {
  return { ...finding, severity: 'warning' };
}

export function refuseProblems(findings: readonly CutoverFinding[]): void {
  const [first, ...others] = findings.filter(({ severity }) => severity === 'problem');
  if (first === undefined) return;
  const rest = others.length === 0 ? '' : `; the checks also find ${others.map(({ code }) => code).join(', ')}`;
  throw refused(first.code, describeFinding(first) + rest, { hint: first.hint });
}

export function describeFinding({ message, examples = [] }: CutoverFinding): string {
  return examples.length === 0 ? message : `${message} (such as ${examples.join(', ')})`;
}

/** Counts keys, and keeps the first few names. */
export class KeyCount {
  count = 0;
  readonly examples: string[] = [];

  add(keys: readonly Buffer[]): void {
    this.count += keys.length;
    const room = MAX_EXAMPLES - this.examples.length;
    this.examples.push(...keys.slice(0, room).map((key) => quoteKey(key.subarray(0, LONGEST_EXAMPLE))));
  }
}
