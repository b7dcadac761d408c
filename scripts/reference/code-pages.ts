/** The pages of error codes and findings, from the tables that define them. */
import { ERRORS, SERVE_ERRORS } from '../../src/model/error-codes.js';
import type { ErrorMeaning } from '../../src/model/error-codes.js';
import { CUTOVER_FINDINGS, FINDINGS, PRECAUTIONS } from '../../src/model/finding-codes.js';
import type { CheckFindingMeaning, FindingMeaning } from '../../src/model/finding-codes.js';

const NOTES: Readonly<Record<string, string>> = {
  'A move is refused':
    'These are checked before anything changes. A server or proxy that does not answer then fails the move with exit 1.',
  'Steering and cutover':
    'A cutover can also be refused with a [finding](findings.md#cutover-check), or fail as a copy does.',
} satisfies Partial<Record<keyof typeof ERRORS, string>>;

export function errorsPage(): string {
  return [
    '# Error codes',
    'The code gives the cause, and the [exit](../json.md#exit-codes) gives the outcome. ' +
      'The exits below are the usual ones: any cause exits 1 once something has changed.',
    ...Object.entries<Record<string, ErrorMeaning>>(ERRORS).flatMap(([heading, errors]) => [
      `## ${heading}`,
      NOTES[heading] ?? '',
      table(['Exit', 'Cause'], errors, ({ exit, cause }) => [exit.join(', '), cause]),
    ]),
    '## serve',
    'These are only in its HTTP replies and its log.',
    table(['Cause'], SERVE_ERRORS, (cause) => [cause]),
  ].join('\n\n');
}

export function findingsPage(): string {
  const cells = ({ severity, means, mend, fix = 'no' }: CheckFindingMeaning): string[] => [severity, means, mend, fix];
  const head = ['Severity', 'Means', 'Mend with', '`--fix`'];
  return [
    '# Findings',
    '## status and check',
    'Only a problem fails [`check`](../check.md). Work that a live process is doing is only a warning.',
    table(head, FINDINGS, cells),
    '## Warnings of what will hurt later',
    'Only `check` gives these, and they never fail it.',
    table(head, PRECAUTIONS, cells),
    '## cutover check',
    'A problem also refuses `cutover run`, with exit 3 and that code. ' +
      'An error that stops one of the checks, such as `auth-failed`, is a problem under [its own code](errors.md).',
    table<FindingMeaning>(['Severity', 'Means'], CUTOVER_FINDINGS, ({ severity, means }) => [severity, means]),
  ].join('\n\n');
}

function table<Meaning>(head: string[], codes: Record<string, Meaning>, cells: (meaning: Meaning) => string[]): string {
  const titles = ['Code', ...head];
  const rows = Object.entries(codes).map(([code, meaning]) => [`\`${code}\``, ...cells(meaning)]);
  return [titles, titles.map(() => '-'), ...rows].map((row) => `| ${row.join(' | ')} |`).join('\n');
}
