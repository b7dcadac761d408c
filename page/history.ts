/** Who changed what, newest first. */
import type { HistoryEntry } from '../src/model/audit.js';
import type { PageCluster } from '../src/model/page.js';
import { byId, element, update } from './dom.js';
import { counted, moment, sentence } from './format.js';
import { byline, commandToCopy, heading, quiet, state } from './parts.js';

const VISIBLE_EVENTS = 5;

export function showHistory({ history, olderHistory }: PageCluster): void {
  const list = (events: readonly HistoryEntry[]): HTMLElement =>
    element('ol', { class: 'events' }, events.map(eventItem));
  const older = history.slice(VISIBLE_EVENTS);
  const rest =
    olderHistory.count > 0 &&
    element(
      'p',
      { class: 'quiet next' },
      `For ${counted(olderHistory.count, 'earlier change')}: `,
      olderHistory.hint.map(commandToCopy),
    );
  update(
    byId('history'),
    heading('History'),
    history.length > 0 ? list(history.slice(0, VISIBLE_EVENTS)) : quiet('No change is recorded yet.'),
    older.length > 0 && element('details', {}, element('summary', {}, `${older.length} older`), list(older), rest),
  );
}

function eventItem(entry: HistoryEntry): HTMLElement {
  const { at, changes, exitCode, error } = entry;
  const [first = '', ...others] = changes;
  const failure = exitCode !== 0 && (exitCode === null ? quiet('· not ended') : state('warn', `exit ${exitCode}`));
  const more =
    others.length > 0 &&
    element(
      'details',
      {},
      element('summary', {}, `and ${others.length} more`),
      others.map((line) => element('p', {}, sentence(line))),
    );
  return element(
    'li',
    {},
    element('time', { class: 'quiet', datetime: at }, moment(new Date(at))),
    element('p', {}, sentence(first), ' ', failure),
    more,
    error !== null && element('p', { class: 'quiet' }, sentence(error)),
    byline(entry),
  );
}
