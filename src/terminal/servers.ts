/** The views of the servers' settings and slow logs. */
import type { SettingsReport, SettingValue, SlowCommand } from '../model/reports.js';
import { joinParagraphs, widthOf } from './layout.js';
import { printable } from './printable.js';
import { figureCell, table } from './screen.js';
import type { Cell, Screen } from './screen.js';

const SERVER_HEAD = ['GROUP', 'SERVER', 'ROLE'];

/** A column for each setting; or, where several do not fit, a row for each setting and server. */
export function settingsView(screen: Screen, { settings }: SettingsReport): string {
  const serverCells = ({ group, server, role }: SettingValue): Cell[] => [group, server, role];
  const valueCell = ({ value, differs }: SettingValue): Cell => ({
    text: `${value === null ? '-' : value || '""'}${differs ? ' (differs)' : ''}`,
    paint: differs ? screen.style.yellow : undefined,
  });
  const wide = table(
    screen,
    [...SERVER_HEAD, ...settings.map(({ name }) => printable(name))],
    (settings[0]?.values ?? []).map((first, row) => [
      ...serverCells(first),
      ...settings.flatMap(({ values }) => values.slice(row, row + 1).map(valueCell)),
    ]),
  );
  const long = (): string =>
    table(
      screen,
      ['SETTING', ...SERVER_HEAD, 'VALUE'],
      settings.flatMap(({ name, values }) => values.map((each) => [name, ...serverCells(each), valueCell(each)])),
    );
  const fits = settings.length === 1 || wide.split('\n').every((line) => widthOf(line) <= screen.width);
  const differing = settings.filter(({ differs }) => differs).map(({ name }) => printable(name));
  return joinParagraphs(
    fits ? wide : long(),
    differing.length === 0 ? 'The servers agree.' : `The servers differ in ${differing.join(', ')}.`,
  );
}

export function slowlogView(screen: Screen, entries: readonly SlowCommand[]): string {
  if (entries.length === 0) return 'No slow command is logged.';
  const rows = entries.map(({ at, server, group, ms, command }) => [
    at.replace(/\.\d+Z$/, 'Z'),
    figureCell(ms, (value) => `${value.toFixed(1)}ms`),
    group,
    server,
    command,
  ]);
  return table(screen, ['TIME', 'TOOK', 'GROUP', 'SERVER', 'COMMAND'], rows);
}
