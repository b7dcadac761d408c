/** A dry run: its changes, its forecast and the equal command line. */
import type { CommandMessage, DryRun, Preview } from '../src/model/page-actions.js';
import type { BigKey, Forecast } from '../src/model/reports.js';
import { notice } from './dialog.js';
import { element } from './dom.js';
import type { Child } from './dom.js';
import { bytes, duration, sentence, whole } from './format.js';
import { commandToCopy, figure, groupChip, quiet, table } from './parts.js';
import type { Column } from './parts.js';

const VISIBLE_CHANGES = 6;

export function previewView(preview: Preview): Child {
  const { changes, groups, forecast, messages, command } = preview;
  return [
    part('What will happen', changeList(changes)),
    messageList(messages),
    forecast && part('Forecast', forecastFigures(forecast)),
    groups.length > 0 && groupTable(groups, forecast),
    forecast && forecastBasis(forecast),
    part('The same in a terminal', commandToCopy({ text: command, isCommand: true, placeholders: [] })),
  ];
}

export function changeList(changes: readonly string[]): Child {
  const list = (lines: readonly string[]): HTMLElement =>
    element(
      'ul',
      { class: 'changes' },
      lines.map((line) => element('li', {}, sentence(line))),
    );
  const others = changes.slice(VISIBLE_CHANGES);
  return [
    list(changes.slice(0, VISIBLE_CHANGES)),
    others.length > 0 && element('details', {}, element('summary', {}, `and ${others.length} more`), list(others)),
  ];
}

export function messageList(messages: readonly CommandMessage[]): Child {
  return messages.map(({ severity, text }) =>
    severity === 'warning' ? notice('warn', sentence(text)) : element('p', { class: 'quiet' }, sentence(text)),
  );
}

function part(title: string, body: Child): HTMLElement {
  return element('div', {}, element('h3', {}, title), body);
}

function forecastFigures({ keys, bytes: size, waves, durationMs }: Forecast): HTMLElement {
  return element(
    'dl',
    { class: 'figures' },
    figure('Keys', whole(keys)),
    figure('Size', bytes(size)),
    figure('Waves', whole(waves)),
    figure('Time, about', duration(Math.max(1000, durationMs))),
  );
}

function groupTable(groups: DryRun['groups'], forecast: Forecast | null): HTMLElement {
  const memory = (id: number): Child => {
    const found = forecast?.groups.find(({ group }) => group === id);
    if (found === undefined) return '–';
    const { bytesBefore, bytesAfter, maxBytes } = found;
    return [`${bytes(bytesBefore)} → ${bytes(bytesAfter)}`, maxBytes !== null && quiet(` / ${bytes(maxBytes)}`)];
  };
  const columns: Column<DryRun['groups'][number]>[] = [
    { title: 'Group', class: 'name', cell: ({ id }) => groupChip(id) },
    { title: 'Slots', class: 'figure', cell: (group) => `${whole(group.slotsBefore)} → ${whole(group.slotsAfter)}` },
    { title: 'Memory', class: 'figure', cell: ({ id }) => memory(id) },
  ];
  return table(columns, groups);
}

const BIG_KEY_COLUMNS: readonly Column<BigKey>[] = [
  { title: 'Biggest keys', class: 'wide key', cell: ({ key }) => element('code', {}, key) },
  { title: 'Type', class: 'figure', cell: ({ type }) => type },
  { title: 'Slot', class: 'figure', cell: ({ slot }) => slot },
  { title: 'Memory', class: 'figure', cell: (key) => bytes(key.bytes) },
];

function forecastBasis({ basis, biggestKeys }: Forecast): HTMLElement {
  return element(
    'details',
    {},
    element('summary', {}, 'How this was measured'),
    element('p', { class: 'quiet' }, basis.join(' ')),
    biggestKeys.length > 0 && table(BIG_KEY_COLUMNS, biggestKeys),
  );
}
