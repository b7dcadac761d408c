/** Who changed what, newest first. */
import type { HistoryEntry } from '../src/model/history.js';
import type { PageCluster } from '../src/model/page.js';
import { byId, element, update } from './dom.js';
import { moment, sentence } from './format.js';
import { heading, quiet, state } from './parts.js';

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

function eventItem({ at, user, host, command, reason, changes, exitCode, error }: HistoryEntry): HTMLElement {
  const failure = exitCode !== 0 && (exitCode === null ? quiet('· not ended') : state('warn', `exit ${exitCode}`));
  return element(
    'li',
    {},
    element('time', { class: 'quiet', datetime: at }, moment(new Date(at))),
    element('p', {}, sentence(changes.join('; ')), ' ', failure),
    error !== null && element('p', { class: 'quiet' }, sentence(error)),
    element('p', { class: 'quiet' }, `${user}@${host} · `, element('code', {}, command), reason && ` · ${reason}`),
  );
}
