/** Who changed what, newest first. */
import type { HistoryEntry } from '../src/model/history.js';
import type { PageCluster } from '../src/model/page.js';
import { byId, element, update } from './dom.js';
import { moment, sentence } from './format.js';
import { byline, heading, quiet, state } from './parts.js';

const EVENTS_IN_SIGHT = 5;

export function showHistory({ history }: PageCluster): void {
  const list = (events: readonly HistoryEntry[]): HTMLElement =>
    element('ol', { class: 'events' }, events.map(eventItem));
  const older = history.slice(EVENTS_IN_SIGHT);
  update(
    byId('history'),
    heading('History'),
    history.length > 0 ? list(history.slice(0, EVENTS_IN_SIGHT)) : quiet('No change is recorded yet.'),
    older.length > 0 && element('details', {}, element('summary', {}, `${older.length} older`), list(older)),
  );
}

function eventItem(entry: HistoryEntry): HTMLElement {
  const { at, changes, exitCode, error } = entry;
  const [first = '', ...others] = changes;
  const failure = exitCode !== 0 && (exitCode === null ? quiet('· not ended') : state('warn', `exit ${exitCode}`));
  const more =
    others.length > 0 && element('span', { class: 'quiet', title: others.join('; ') }, `and ${others.length} more `);
  return element(
    'li',
    {},
    element('time', { class: 'quiet', datetime: at }, moment(new Date(at))),
    element('p', {}, sentence(first), ' ', more, failure),
    error !== null && element('p', { class: 'quiet' }, sentence(error)),
    byline(entry),
  );
}
