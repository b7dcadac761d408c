/** The views of `key`. A name comes last on its line, so that a long one pushes no column aside. */
import { quoteKey } from '../model/keys.js';
import type { KeyFields } from '../model/keys.js';
import { counted, formatBytes, formatDuration, formatNumber, sum } from '../model/quantities.js';
import type {
  BigKeyReport,
  HotKeyReport,
  KeyLocation,
  KeyMatches,
  PrefixReport,
  StrayAction,
  StrayCleanup,
  StrayReport,
} from '../model/reports.js';
import { joinLines, joinParagraphs, truncateRanges } from './layout.js';
import { printable } from './printable.js';
import { bytesCell, figureCell, idCell, shareCell, table } from './screen.js';
import type { Cell, Screen } from './screen.js';

const LONGEST_NAME_BYTES = 200;
const DAY_MS = 86_400_000;

export function locationsView(screen: Screen, keys: readonly KeyLocation[], withOwners: boolean): string {
  const slots = new Map(keys.map(({ slot, move }) => [slot, move]));
  const moves = [...slots].flatMap(([slot, move]) =>
    move
      ? screen.style.yellow(`Slot ${slot} is moving from group ${move.source} to ${move.target} (${move.state}).`)
      : [],
  );
  const sharing = slots.size === 1 ? `share slot ${keys[0]?.slot}` : `are in ${counted(slots.size, 'different slot')}`;
  return joinParagraphs(
    locationLines(screen, keys, withOwners),
    [...moves, ...(keys.length > 1 ? [`The ${counted(keys.length, 'key')} ${sharing}.`] : [])].join('\n'),
  );
}

export function matchesView(
  { style }: Screen,
  label: string,
  action: string,
  { matched, examples }: KeyMatches,
): string {
  const more = matched - examples.length;
  return joinLines(
    `${style.yellow(label)} ${printable(action)}`,
    ...examples.map(
      (key) => `  ${formatKeyName(key)}${key.database === 0 ? '' : style.dim(` (database ${key.database})`)}`,
    ),
    more > 0 ? `  and ${formatNumber(more)} more` : undefined,
  );
}

export function bigKeysView(screen: Screen, { keys, types }: BigKeyReport): string {
  if (keys.length === 0) return 'No keys found.';
  const bytes = sum(types.map((type) => type.bytes));
  const largest = types.flatMap(({ type }) => keys.filter((key) => key.type === type));
  return joinParagraphs(
    table(
      screen,
      ['TYPE', 'MEMORY', 'TTL', 'LENGTH', 'GROUP', 'SLOT', 'DB', 'KEY'],
      largest.map((key) => [
        key.type,
        bytesCell(key.bytes),
        figureCell(key.ttlMs, formatTtl),
        figureCell(key.length),
        key.group,
        key.slot,
        key.database,
        formatKeyName(key),
      ]),
    ),
    table(
      screen,
      ['TYPE', 'KEYS', 'MEMORY', 'SHARE'],
      types.map((type) => [type.type, figureCell(type.keys), bytesCell(type.bytes), shareCell(type.bytes, bytes)]),
    ),
    `${counted(sum(types.map((type) => type.keys)), 'key')}, about ${formatBytes(bytes)}. LENGTH is bytes of a string, else elements.`,
  );
}

export function hotKeysView(screen: Screen, report: HotKeyReport): string {
  const { keys, slots, hits, elapsedMs } = report;
  const watched = `on ${counted(report.servers.length, 'server')} in ${formatDuration(elapsedMs)}`;
  const early = report.stoppedBy === 'max-commands' ? '; stopped early by --max-commands' : '';
  if (hits === 0) return `No key was used ${watched}${early}.`;
  const figures = (count: number): Cell[] => [
    shareCell(count, hits),
    figureCell(count),
    figureCell((count * 1000) / Math.max(1, elapsedMs)),
  ];
  return joinParagraphs(
    table(
      screen,
      ['SHARE', 'HITS', 'HITS/S', 'GROUP', 'SLOT', 'DB', 'MOSTLY', 'KEY'],
      keys.map((key) => [
        ...figures(key.hits),
        key.group,
        key.slot,
        key.database,
        Object.keys(key.commands)[0] ?? '',
        formatKeyName(key),
      ]),
    ),
    table(
      screen,
      ['SHARE', 'HITS', 'HITS/S', 'GROUP', 'SLOT'],
      slots.map((slot) => [...figures(slot.hits), slot.group, slot.slot]),
    ),
    `${counted(hits, 'hit')} ${watched}${early}.`,
  );
}

/** Not `table`, whose time grows with the square of the rows: stdin can bring many thousands. */
function locationLines({ style }: Screen, keys: readonly KeyLocation[], withOwners: boolean): string {
  const serverOf = ({ group, server }: KeyLocation): string =>
    printable(server ?? (group === null ? 'unassigned' : '-'));
  const width = keys.reduce((widest, key) => Math.max(widest, serverOf(key).length), 'SERVER'.length);
  const line = (slot: string, group: string, server: string, name: string): string =>
    [slot.padStart(4), ...(withOwners ? [group.padStart(5), server.padEnd(width)] : []), name].join('  ');
  const rows = keys.map((key) => line(String(key.slot), String(key.group ?? '-'), serverOf(key), formatKeyName(key)));
  return [style.bold(line('SLOT', 'GROUP', 'SERVER', 'KEY')), ...rows].join('\n');
}

function formatTtl(milliseconds: number): string {
  const days = milliseconds / DAY_MS;
  if (days < 2) return formatDuration(milliseconds);
  return days < 36_500 ? `${Math.round(days)}d` : '>100y';
}

export function formatKeyName({ keyHex }: Pick<KeyFields, 'keyHex'>): string {
  const key = Buffer.from(keyHex, 'hex');
  if (key.length <= LONGEST_NAME_BYTES) return quoteKey(key);
  return `${quoteKey(key.subarray(0, LONGEST_NAME_BYTES))} and ${counted(key.length - LONGEST_NAME_BYTES, 'more byte')}`;
}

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
    usage.prefixHex === '' ? '(no prefix)' : formatKeyName({ keyHex: usage.prefixHex }),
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

const SLOTS_WIDTH = 40;

/** `command` lists the same strays, and so can start the commands that deal with them. */
export function straysView(screen: Screen, report: StrayReport, command: string): string {
  if (report.total === 0) return noStrays(report);
  const unowned = report.groups.filter(({ owner }) => owner === null);
  const returnable = report.groups.some(({ owner, absent, equal }) => owner !== null && absent + equal > 0);
  return joinParagraphs(
    tables(screen, report),
    joinLines(
      summary(report),
      returnable ? `To move the absent ones to their owner, and delete the equal ones: ${command} --return` : '',
      ...unowned.map(
        ({ group, slots }) =>
          `To serve those that have no owner: codis-admin slot-init --slots ${slots} --group ${group}`,
      ),
      report.conflicting > 0 ? 'To keep a conflicting value, read it on its server and write it through a proxy.' : '',
      `To delete them all for good: ${command} --drop`,
    ),
  );
}

export function strayPlanView(screen: Screen, report: StrayReport, action: StrayAction, label: string): string {
  if (report.total === 0) return noStrays(report);
  const verb = screen.style.yellow(label);
  const { absent, equal } = returnableOf(report);
  const lost = formatNumber(report.absent + report.conflicting);
  const plan =
    action === 'drop'
      ? `${verb} delete ${counted(report.total, 'stray key')} for good, ${lost} of them with no other copy`
      : `${verb} move ${counted(absent, 'key')} to the owner, delete ${counted(equal, 'equal one')}, ` +
        `and leave ${formatNumber(report.total - absent - equal)}`;
  const risk = action === 'return' && absent > 0 ? 'A key that a client deleted after it strayed comes back too.' : '';
  return joinParagraphs(tables(screen, report), joinLines(summary(report), plan, risk));
}

export function strayCleanupView(screen: Screen, result: StrayCleanup & StrayReport, command: string): string {
  const { returned, deleted, evicted } = result;
  const parts = [
    returned > 0 ? `returned ${counted(returned, 'key')}` : '',
    deleted > 0 ? `deleted ${counted(deleted, 'stray')}` : '',
    evicted ? `the owners evicted ${counted(evicted, 'key')} meanwhile` : '',
  ].filter((part) => part);
  const done = parts.length > 0 ? `${screen.style.green('done:')} ${parts.join(', ')}` : '';
  return joinParagraphs(done, straysView(screen, result, command));
}

function returnableOf({ groups }: StrayReport): { absent: number; equal: number } {
  return groups
    .filter(({ owner }) => owner !== null)
    .reduce((all, { absent, equal }) => ({ absent: all.absent + absent, equal: all.equal + equal }), {
      absent: 0,
      equal: 0,
    });
}

function noStrays({ unanswered }: StrayReport): string {
  return unanswered.length === 0 ? 'No stray keys.' : 'No stray keys on the servers that answered.';
}

function summary({ total, absent, equal, conflicting, strays }: StrayReport): string {
  const states = `${formatNumber(absent)} absent from the owner, ${formatNumber(equal)} equal, ${formatNumber(conflicting)} conflicting`;
  const more =
    strays.length > 0 && strays.length < total ? ` ${formatNumber(strays.length)} are named; --limit names more.` : '';
  return `${counted(total, 'stray key')}: ${states}.${more}`;
}

function tables(screen: Screen, { strays, groups }: StrayReport): string {
  const named = strays.map((key) => [
    key.state,
    key.group,
    idCell(key.owner),
    key.slot,
    key.database,
    formatKeyName(key),
  ]);
  return joinParagraphs(
    named.length > 0 ? table(screen, ['STATE', 'GROUP', 'OWNER', 'SLOT', 'DB', 'KEY'], named) : '',
    table(
      screen,
      ['GROUP', 'SERVER', 'OWNER', 'ABSENT', 'EQUAL', 'CONFLICTING', 'SLOTS'],
      groups.map((tally) => [
        tally.group,
        tally.server,
        idCell(tally.owner),
        ...[tally.absent, tally.equal, tally.conflicting].map((count) => figureCell(count)),
        truncateRanges(tally.slots, SLOTS_WIDTH),
      ]),
    ),
  );
}
