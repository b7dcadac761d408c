/** The screens of `cutover`. */
import { countDifferences } from '../model/cutover.js';
import type {
  Cleaned,
  Comparison,
  CutoverFinding,
  ReportedDifference,
  SwitchResult,
  UndoPlan,
  UndoResult,
} from '../model/cutover.js';
import { quoteKey } from '../model/keys.js';
import { counted, formatDuration, formatNumber } from '../model/quantities.js';
import { joinLines, joinParagraphs, truncate, wordsOf, wrap } from './layout.js';
import { printable } from './printable.js';
import { table } from './screen.js';
import type { Screen } from './screen.js';

const INDENT = '  ';
const LONGEST_KEY = 120;
const DIFFERENCES = { missing: 'only on Codis', extra: 'only on the target', type: 'type', value: 'value', ttl: 'TTL' };

export function findingsView(
  screen: Screen,
  target: string,
  findings: readonly CutoverFinding[],
  keys: number | null,
): string {
  const { style } = screen;
  const problems = findings.filter(({ severity }) => severity === 'problem').length;
  const warnings = findings.length > problems ? ` ${counted(findings.length - problems, 'warning')} above.` : '';
  const verdict =
    problems > 0
      ? `${style.red(counted(problems, 'problem'))} would stop the cutover to ${printable(target)}.`
      : `${counted(keys ?? 0, 'key')} ${style.green('can be copied')} to ${printable(target)}.`;
  return joinParagraphs(...findings.map((finding) => findingBlock(screen, finding)), verdict + warnings);
}

function findingBlock(
  { style, width }: Screen,
  { severity, code, message, hint, examples = [] }: CutoverFinding,
): string {
  const lines = [
    ...wrap(printable(message).split(' '), width - INDENT.length),
    ...examples.map((example) => INDENT + printable(example)),
    ...wrap([style.cyan('hint:'), ...wordsOf(printable(hint))], width - INDENT.length),
  ];
  const label = severity === 'problem' ? style.red(severity) : style.yellow(severity);
  return [`${label}: ${style.bold(code)}`, ...lines.map((line) => INDENT + line)].join('\n');
}

export function comparisonView(screen: Screen, comparison: Comparison & { others?: number }): string {
  const { style } = screen;
  const { compared, missing, extra, different, changing, examples, others = 0 } = comparison;
  const row = ({ kind, in: part, database, keyHex }: ReportedDifference): (string | number)[] => [
    DIFFERENCES[kind === 'different' ? (part ?? 'value') : kind],
    database,
    truncate(quoteKey(Buffer.from(keyHex, 'hex')), LONGEST_KEY),
  ];
  const counts = `${formatNumber(missing)} missing, ${formatNumber(extra)} extra, ${formatNumber(different)} different`;
  const otherwise = changing > 0 ? style.red('not verified') : style.green('no difference');
  const verdict = countDifferences(comparison) > 0 ? style.red(counts) : otherwise;
  const busy = changing > 0 ? ` ${counted(changing, 'key')} changed on both sides too often to be compared.` : '';
  const shared = others > 0 ? ` The target also has ${counted(others, 'key')} of others.` : '';
  return joinParagraphs(
    examples.length === 0 ? '' : table(screen, ['DIFFERENCE', 'DB', 'KEY'], examples.map(row)),
    `Compared ${counted(compared, 'key')}: ${verdict}.${busy}${shared}`,
  );
}

/** `label` says whether it would, will or did. */
export function cleanedView(label: string, target: string, { keys, functions, kept }: Cleaned): string {
  const libraries = functions === 0 ? '' : ` and ${formatNumber(functions)} of its function libraries`;
  const others = kept === 0 ? '' : `, and the target keeps ${counted(kept, 'key')} that the cutover did not put there`;
  return joinLines(
    `${label} end the cutover, and delete ${counted(keys, 'key')}${libraries} from ${printable(target)}`,
    `Codis keeps its keys${others}.`,
  );
}

export function switchView({ style }: Screen, result: SwitchResult): string {
  const { changed, switchedAt, heldMs, verified } = result;
  const [target, forward] = [printable(result.target), result.forward && printable(result.forward)];
  if (switchedAt === null) {
    return `${style.yellow('would')} switch to ${target}, and ${forward ? `forward clients to ${forward}` : 'take every slot offline'}`;
  }
  const held = heldMs === null ? '' : `; clients were held for ${formatDuration(heldMs)}`;
  return joinLines(
    changed
      ? `${style.green('done:')} switched to ${target}${held}`
      : `Nothing to do: switched to ${target} at ${printable(switchedAt)}.`,
    verified === null
      ? undefined
      : `Copied and compared ${counted(verified.compared, 'key')}. Nothing was deleted on Codis.`,
    forward
      ? `The proxies forward every request to ${forward}.`
      : 'The proxies refuse every request now: point the clients at the target.',
  );
}

/** `label` says whether it would, will or did. */
export function undoView(screen: Screen, label: string, plan: UndoPlan): string {
  const { groups, writes } = plan;
  const [target, switchedAt] = [printable(plan.target), printable(plan.switchedAt)];
  const rows = groups.map(({ group, master, keys }) => [
    group,
    master,
    { text: keys === null ? 'unreachable' : formatNumber(keys), right: true },
  ]);
  const what = groups.length > 0 ? 'reopen Codis' : 'let config restore and config rebuild reopen Codis';
  const givesUp = `This gives up every write made to ${target} since then: none is copied back, and the target is left as it is.`;
  const lines = {
    copy: [
      `${label} copy back what has changed on ${target} since ${switchedAt}, compare, and ${what}`,
      'Keys that were deleted there are deleted on Codis too.',
    ],
    merge: [
      `${label} copy back the keys that ${target} has, compare them, and ${what}`,
      'Nothing is deleted on Codis, so keys that were deleted there come back.',
    ],
    discard: [`${label} ${what} on the data that it had at ${switchedAt}`, givesUp],
    'discard-rest': [
      `${label} ${what} on the data that it has now`,
      `An undo has copied back some of the writes made to ${target}, and a big key may be there in part. This gives up the rest.`,
    ],
  }[writes];
  return joinLines(groups.length > 0 ? table(screen, ['GROUP', 'MASTER', 'KEYS'], rows) : undefined, ...lines);
}

export function undoneView({ style }: Screen, { target, heldMs, verified }: UndoResult): string {
  const held = heldMs === null ? '' : `; clients were held for ${formatDuration(heldMs)}`;
  return joinLines(
    `${style.green('done:')} undo the cutover to ${printable(target)}${held}`,
    verified === null
      ? undefined
      : `Compared ${counted(verified.compared, 'key')}. Codis serves them, and the target keeps its copies.`,
  );
}
