/** Who changed what, newest first. */
import type { PageCluster, PageEvent } from '../src/model/page.js';
import { byId, element, update } from './dom.js';
import { moment, sentence } from './format.js';
import { heading, quiet, state } from './parts.js';

const EVENTS_IN_SIGHT = 5;

export function showHistory({ history }: PageCluster): void {
  const list = (events: readonly PageEvent[]): HTMLElement => element('ol', { class: 'events' }, events.map(eventItem));
  const older = history.slice(EVENTS_IN_SIGHT);
  update(
    byId('history'),
    heading('History'),
    history.length > 0 ? list(history.slice(0, EVENTS_IN_SIGHT)) : quiet('No change is recorded yet.'),
    older.length > 0 && element('details', {}, element('summary', {}, `${older.length} older`), list(older)),
  );
}

function eventItem({ at, user, command, reason, changes, exitCode }: PageEvent): HTMLElement {
  const failure = exitCode !== 0 && state('warn', exitCode === null ? 'no result' : `exit ${exitCode}`);
  return element(
    'li',
    {},
    element('time', { class: 'quiet', datetime: at }, moment(new Date(at))),
    element('p', {}, sentence(changes.join('; ')), ' ', failure),
    element('p', { class: 'quiet' }, user, ' · ', element('code', {}, command), reason && ` · ${reason}`),
  );
}
