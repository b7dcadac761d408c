import { counted, formatDuration, formatNumber, sum } from '../model/quantities.js';
import type { CallTotals, TrafficReport } from '../model/reports.js';
import { figureCell, shareCell, table } from './screen.js';
import type { Cell, Screen } from './screen.js';

const TOTALS = ['CALLS', 'FAILED', 'ERRORS', 'MEAN'];

export function trafficView(screen: Screen, { commands, proxies, durationMs }: TrafficReport): string {
  if (proxies.length === 0) return 'No proxy is registered.';
  const calls = sum(commands.map((command) => command.calls));
  const byProxy = proxies.map((proxy): Cell[] => [
    proxy.state === 'online'
      ? proxy.adminAddress
      : { text: `${proxy.adminAddress} (offline)`, paint: screen.style.red },
    ...totalCells(screen, proxy),
    figureCell(proxy.opsPerSecond),
    figureCell(proxy.clients),
  ]);
  const byCommand = commands.map((each) => [each.command, ...totalCells(screen, each), shareCell(each.calls, calls)]);
  const period = durationMs === null ? 'since each proxy started or was reset' : `in ${formatDuration(durationMs)}`;
  return [
    table(screen, ['PROXY', ...TOTALS, 'OPS/S', 'CLIENTS'], byProxy),
    ...(commands.length > 0 ? [table(screen, ['COMMAND', ...TOTALS, 'SHARE'], byCommand)] : []),
    `${counted(calls, 'call')} ${period}.`,
  ].join('\n\n');
}

function totalCells({ style }: Screen, { calls, failures, errors, meanMicroseconds }: CallTotals): Cell[] {
  return [
    figureCell(calls),
    { text: formatNumber(failures), right: true, paint: failures > 0 ? style.red : undefined },
    { text: formatNumber(errors), right: true, paint: errors > 0 ? style.yellow : undefined },
    figureCell(meanMicroseconds, (microseconds) => `${(microseconds / 1000).toFixed(2)}ms`),
  ];
}
