import type { Forecast } from '../model/forecast.js';
import { counted, formatBytes, formatDuration } from '../model/quantities.js';
import { bytesCell, figureCell } from './figures.js';
import { nameOf } from './keys.js';
import { joinLines, joinParagraphs, wrap } from './layout.js';
import { table } from './screen.js';
import type { Screen } from './screen.js';

export function forecastView(screen: Screen, forecast: Forecast): string {
  const { keys, bytes, waves, durationMs, groups, biggestKeys, basis } = forecast;
  const memory = groups.map(({ group, bytesBefore, bytesAfter, maxBytes }) => [
    group,
    ...[bytesBefore, bytesAfter, maxBytes].map(bytesCell),
  ]);
  const biggest = biggestKeys.map((key) => [
    bytesCell(key.bytes),
    key.type,
    figureCell(key.length),
    key.slot,
    key.database,
    nameOf(key),
  ]);
  return joinParagraphs(
    joinLines(
      `${counted(keys, 'key')}, about ${formatBytes(bytes)}, would move.`,
      `That takes ${counted(waves, 'wave')} and about ${formatDuration(durationMs)}.`,
    ),
    table(screen, ['GROUP', 'MEMORY', 'AFTERWARDS', 'LIMIT'], memory),
    biggest.length > 0 ? table(screen, ['MEMORY', 'TYPE', 'LENGTH', 'SLOT', 'DB', 'BIGGEST KEYS'], biggest) : '',
    basis.flatMap((sentence) => wrap(sentence.split(' '), screen.width)).join('\n'),
  );
}
