import type { HistoryEntry } from '../model/audit.js';
import { formatDuration } from '../model/quantities.js';
import { joinLines, joinParagraphs } from './layout.js';
import { printable } from './printable.js';
import type { Screen } from './screen.js';

export function historyView(screen: Screen, entries: readonly HistoryEntry[]): string {
  return joinParagraphs(...entries.map((entry) => entryView(screen, entry))) || 'No change is recorded.';
}

function entryView(screen: Screen, entry: HistoryEntry): string {
  const { style } = screen;
  const { at, user, host, command, reason, changes, error } = entry;
  const details = [
    ...(reason === null ? [] : [`reason: ${reason}`]),
    ...changes,
    ...(error ? [`error: ${error}`] : []),
  ];
  return joinLines(
    `${style.bold(at.replace(/\.\d+Z$/, 'Z'))}  ${printable(`${user}@${host}`)}  ${outcomeOf(screen, entry)}`,
    style.dim(`  $ ${printable(command)}`),
    ...details.map((line) => `  ${printable(line)}`),
  );
}

function outcomeOf({ style }: Screen, { exitCode, elapsedMs }: HistoryEntry): string {
  if (exitCode === null) return style.yellow('still running, or killed');
  const took = formatDuration(elapsedMs ?? 0);
  return exitCode === 0 ? style.green(`done in ${took}`) : style.red(`exit ${exitCode} after ${took}`);
}
