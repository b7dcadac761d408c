/** The screen of `check`. */
import { describeChange } from '../model/change.js';
import type { Change } from '../model/change.js';
import type { CoordinatorStatus } from '../model/coordinator.js';
import { problemsOf } from '../model/finding.js';
import type { Finding } from '../model/finding.js';
import { counted, formatNumber } from '../model/quantities.js';
import { changeLines } from './changes.js';
import { messageLines, severityLabel, tally } from './findings.js';
import { joinLines, joinParagraphs, wrap } from './layout.js';
import { printable } from './printable.js';
import { wordsOf } from './prose.js';
import { table } from './screen.js';
import type { Screen } from './screen.js';
import { coordinatorLines } from './status/coordinator.js';

export interface CheckReport {
  readonly product: string;
  readonly deep: boolean;
  readonly findings: readonly Finding[];
  readonly coordinator: CoordinatorStatus | null;
  /** These three only with `--fix`. */
  readonly dryRun?: boolean;
  readonly changes?: readonly Change[];
  readonly skipped?: readonly { readonly change: Change; readonly reason: string }[];
}

const INDENT = '  ';
const MOST_KEY_ROWS = 50;
const MOST_ALIKE = 3;

export function checkView(screen: Screen, report: CheckReport): string {
  const { style } = screen;
  const { findings, dryRun, changes = [], skipped = [] } = report;
  const repairs = joinLines(
    changeLines(dryRun ? style.yellow('would') : style.green('done:'), changes),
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

/** A warning that holds for every group would push the problems off the screen. */
function foldedBlock(screen: Screen, finding: Finding, all: readonly Finding[]): string[] {
  const alike = all.filter(({ code, severity }) => code === finding.code && severity === 'warning');
  const place = alike.indexOf(finding);
  if (place < MOST_ALIKE) return [findingBlock(screen, finding)];
  const more = counted(alike.length - MOST_ALIKE, `more ${finding.code} warning`);
  return place === MOST_ALIKE ? [screen.style.dim(`… and ${more}; --json lists them all`)] : [];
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
    .slice(0, MOST_KEY_ROWS)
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
    const warnings = findings.length > 0 ? `, with ${tally(findings)}` : '';
    return `${name} is ${style.green('healthy')}${warnings}.${deep ? '' : ' Only --deep looks for misplaced keys.'}`;
  }
  return `${name} has ${style.red(tally(findings))}.${changes === undefined ? offer(findings) : ''}`;
}

/** A move has checks of its own, too heavy for `check` to run, so its repair is not promised. */
function offer(findings: readonly Finding[]): string {
  const fixes = findings.flatMap(({ fix, blocked }) => (blocked === undefined ? (fix ?? []) : []));
  const sure = fixes.filter(({ kind }) => kind !== 'move-slots').length;
  const parts = [sure > 0 && `can mend ${sure}`, sure < fixes.length && 'will try to resume the move'].filter(Boolean);
  return parts.length === 0 ? '' : ` codis-admin check --fix ${parts.join(', and ')}.`;
}
