/** The screen of `check`, and the findings and coordinator lines that `status` shares with it. */
import { describeChange } from '../model/change.js';
import type { Change } from '../model/change.js';
import { COORDINATOR_NAMES } from '../model/coordinator.js';
import type { CoordinatorStatus, MemberStatus } from '../model/coordinator.js';
import { problemsOf } from '../model/finding.js';
import type { Finding } from '../model/finding.js';
import { counted, formatNumber } from '../model/quantities.js';
import { joinLines, joinParagraphs, truncateRanges, wordsOf, wrap } from './layout.js';
import { changeLines } from './plan.js';
import { printable } from './printable.js';
import { table } from './screen.js';
import type { Screen } from './screen.js';

export interface CheckReport {
  readonly product: string;
  readonly deep: boolean;
  readonly findings: readonly Finding[];
  /** Null for a folder. */
  readonly coordinator: CoordinatorStatus | null;
  /** Only with `--fix`. */
  readonly dryRun?: boolean;
  /** Only with `--fix`: the fixes that were made, or would be. */
  readonly changes?: readonly Change[];
  /** Only with `--deep --fix`: how many keys of a killed `key delete` were freed, or would be. */
  readonly freed?: number;
  /** Only with `--fix`: the fixes that were set aside. */
  readonly skipped?: readonly { readonly change: Change; readonly reason: string }[];
}

const INDENT = '  ';
const MAX_KEY_ROWS = 50;
const MAX_ALIKE = 3;

export function freeTrashLine(label: string, keys: number): string {
  return `${label} free ${counted(keys, 'big key')} that a key delete has left`;
}

export function checkView(screen: Screen, report: CheckReport): string {
  const { style } = screen;
  const { findings, dryRun, changes = [], skipped = [], freed = 0 } = report;
  const label = dryRun ? style.yellow('would') : style.green('done:');
  const repairs = joinLines(
    changeLines(label, changes),
    freed > 0 ? freeTrashLine(label, freed) : undefined,
    ...skipped.map(({ change, reason }) => {
      return `${style.yellow('cannot')} ${printable(`${describeChange(change).join('; ')}: ${reason}`)}`;
    }),
  );
  const blocks = findings.flatMap((finding) => foldedBlock(screen, finding, findings));
  return joinParagraphs(
    repairs,
    ...blocks,
    coordinatorLines(screen, report.coordinator).join('\n'),
    verdict(screen, report),
  );
}

/** Shows only the first few warnings of a code: one for every group would push the problems off the screen. */
function foldedBlock(screen: Screen, finding: Finding, all: readonly Finding[]): string[] {
  const alike = all.filter(({ code, severity }) => code === finding.code && severity === 'warning');
  const place = alike.indexOf(finding);
  if (place < MAX_ALIKE) return [findingBlock(screen, finding)];
  const more = counted(alike.length - MAX_ALIKE, `more ${finding.code} warning`);
  return place === MAX_ALIKE ? [screen.style.dim(`… and ${more}; --json lists them all`)] : [];
}

function findingBlock(screen: Screen, finding: Finding): string {
  const { style, width } = screen;
  const details = [
    ...messageLines(finding, width - INDENT.length),
    ...keyLines(screen, finding),
    ...(finding.blocked
      ? wrap(printable(`--fix cannot mend it while ${finding.blocked}`).split(' '), width - INDENT.length)
      : []),
    ...wrap([style.cyan('hint:'), ...wordsOf(printable(finding.hint))], width - INDENT.length),
  ];
  const title = `${severityLabel(screen, finding)}: ${style.bold(finding.code)}`;
  return [title, ...details.map((line) => INDENT + line)].join('\n');
}

function keyLines(screen: Screen, { address = '', keys = [] }: Finding): string[] {
  if (keys.length === 0) return [];
  const rows = keys
    .slice(0, MAX_KEY_ROWS)
    .map(({ database, slot, count }) => [address, database, slot, { text: formatNumber(count), right: true }]);
  const more = keys.length - rows.length;
  return [
    ...table(screen, ['SERVER', 'DB', 'SLOT', 'KEYS'], rows).split('\n'),
    ...(more > 0 ? [`… and ${counted(more, 'more row')}; --json lists them all`] : []),
  ];
}

function verdict({ style }: Screen, { product, deep, findings, changes }: CheckReport): string {
  const name = printable(product);
  if (problemsOf(findings).length === 0) {
    const warnings = findings.length > 0 ? `, with ${countFindings(findings)}` : '';
    return `${name} is ${style.green('healthy')}${warnings}.${deep ? '' : ' Only --deep looks for misplaced keys.'}`;
  }
  return `${name} has ${style.red(countFindings(findings))}.${changes === undefined ? fixAdvice(findings) : ''}`;
}

/** A move has checks of its own, too heavy for `check` to run, so its repair is not promised. */
function fixAdvice(findings: readonly Finding[]): string {
  const fixes = findings.flatMap(({ fix, blocked }) => (blocked === undefined ? (fix ?? []) : []));
  const sure = fixes.filter(({ kind }) => kind !== 'move-slots').length;
  const parts = [sure > 0 && `can mend ${sure}`, sure < fixes.length && 'will try to resume the move'].filter(Boolean);
  return parts.length === 0 ? '' : ` codis-admin check --fix ${parts.join(', and ')}.`;
}

/** `2 problems and 1 warning`; empty with no findings. */
export function countFindings(findings: readonly Finding[]): string {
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

export function coordinatorLines(screen: Screen, coordinator: CoordinatorStatus | null): string[] {
  if (coordinator === null) return [];
  const label = COORDINATOR_NAMES[coordinator.kind].toUpperCase();
  const indent = ' '.repeat(label.length + 2);
  const entries = coordinator.members.map((member) => `${printable(member.address)} ${stateOf(screen, member)}`);
  return wrap(entries, screen.width - indent.length, '  ').map(
    (line, index) => (index === 0 ? `${screen.style.bold(label)}  ` : indent) + line,
  );
}

function stateOf({ style }: Screen, { state, role, latencyMs }: MemberStatus): string {
  if (state === 'up') return `${style.green(role)} ${latencyMs}ms`;
  return style.red(state === 'unreachable' ? 'DEAD' : 'NOT SERVING');
}
