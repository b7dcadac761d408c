/** The views of `key strays`. */
import { counted, formatNumber } from '../model/quantities.js';
import type { StrayAction, StrayReport, StrayWork } from '../model/strays.js';
import { figureCell, idCell } from './figures.js';
import { nameOf } from './keys.js';
import { joinLines, joinParagraphs, truncateRanges } from './layout.js';
import { table } from './screen.js';
import type { Screen } from './screen.js';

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

export function strayWorkView(screen: Screen, result: StrayWork & StrayReport, command: string): string {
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
  const named = strays.map((key) => [key.state, key.group, idCell(key.owner), key.slot, key.database, nameOf(key)]);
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
