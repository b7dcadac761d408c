import { problemsOf } from '../model/finding.js';
import type { Finding } from '../model/finding.js';
import { counted } from '../model/quantities.js';
import { truncateRanges, wrap } from './layout.js';
import { printable } from './printable.js';
import type { Screen } from './screen.js';

/** `2 problems and 1 warning`; empty with no findings. */
export function tally(findings: readonly Finding[]): string {
  const problems = problemsOf(findings).length;
  const warnings = findings.length - problems;
  return [problems && counted(problems, 'problem'), warnings && counted(warnings, 'warning')]
    .filter((part) => part)
    .join(' and ');
}

/** The message, wrapped. Only a long list of slots is cut: the JSON has it whole. */
export function messageLines({ message }: Finding, width: number): string[] {
  const words = printable(message).split(' ');
  return wrap(
    words.map((word) => (/^\([\d,-]+\),?$/.test(word) && word.length > 40 ? `${truncateRanges(word, 39)})` : word)),
    width,
  );
}

export function severityLabel({ style }: Screen, { severity }: Finding): string {
  return severity === 'problem' ? style.red(severity) : style.yellow(severity);
}
