import type { PrefixReport } from '../model/inspection.js';
import { counted, formatBytes, formatNumber } from '../model/quantities.js';
import { bytesCell, figureCell, shareCell } from './figures.js';
import { nameOf } from './keys.js';
import { joinLines, joinParagraphs } from './layout.js';
import { table } from './screen.js';
import type { Cell, Screen } from './screen.js';

export function prefixesView(screen: Screen, report: PrefixReport): string {
  const { prefixes, others, keys, bytes, sampled, exact } = report;
  if (prefixes.length === 0) return exact ? 'No keys found.' : 'No keys in the sample.';
  const withError = <Column>(figure: Column, error: Column): Column[] => (exact ? [figure] : [figure, error]);
  const errorCell = (error: number, figure: number): Cell =>
    figureCell((100 * error) / Math.max(1, figure), (percent) => `±${Math.ceil(percent)}%`);
  const rows = prefixes.map((usage) => [
    ...withError(bytesCell(usage.bytes), errorCell(usage.bytesError, usage.bytes)),
    shareCell(usage.bytes, bytes),
    ...withError(figureCell(usage.keys), errorCell(usage.keysError, usage.keys)),
    shareCell(usage.withoutTtl, 1),
    Object.keys(usage.types).join(','),
    usage.prefixHex === '' ? '(no prefix)' : nameOf({ keyHex: usage.prefixHex }),
  ]);
  const head = [...withError('MEMORY', 'ERROR'), 'SHARE', ...withError('KEYS', 'ERROR'), 'NO-TTL', 'TYPES', 'PREFIX'];
  const rest = `${counted(others.keys, 'key')} and ${formatBytes(others.bytes)}`;
  return joinParagraphs(
    table(screen, head, rows),
    joinLines(
      others.prefixes > 0 ? `${counted(others.prefixes, 'more prefix has', 'more prefixes have')} ${rest}.` : '',
      exact
        ? `${counted(keys, 'key')}, about ${formatBytes(bytes)}. Every key was measured, so there is no sampling error.`
        : `About ${counted(keys, 'key')} and ${formatBytes(bytes)}, from a sample of ${formatNumber(sampled)}.`,
      exact ? '' : unexplainedLine(report),
      exact ? '' : 'ERROR holds with 95% confidence, but not for huge keys. To find them all: codis-admin key big',
    ),
  );
}

function unexplainedLine({ serverBytes, unexplainedBytes }: PrefixReport): string {
  if (serverBytes === null || unexplainedBytes === null) return '';
  const rest = unexplainedBytes === 0 ? 'explains it all' : `leaves ${formatBytes(unexplainedBytes)} unexplained`;
  return `The servers count about ${formatBytes(serverBytes)} of data, and the sample ${rest}.`;
}
