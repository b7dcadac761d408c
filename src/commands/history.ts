import { MAX_HISTORY_ENTRIES } from '../model/audit.js';
import { usage } from '../model/errors.js';
import { parseLongDuration, parseWholeNumber } from '../model/quantities.js';
import { describeValue, normalizeInput } from '../model/user-input.js';
import { historyView } from '../terminal/history.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';

interface Options {
  /** Milliseconds since the epoch. */
  readonly since?: number;
  readonly limit?: number;
}

export function define(command: CliCommand): void {
  command
    .description(
      `Show who changed what, from where, and how it ended, newest first. The last ${MAX_HISTORY_ENTRIES} are kept.`,
    )
    .option('--since <when>', 'an age such as 12h or 7d, or a time such as 2026-03-01T09:00Z', parseSince)
    .option('--limit <n>', 'at most this many entries', (text) => parseWholeNumber(text, '--limit', 1))
    .example('history --limit 10', 'history --since 7d --json')
    .handle(run);
}

async function run(session: Session, { since = -Infinity, limit }: Options): Promise<Result> {
  const { requireRecords } = await import('../edit/steer.js');
  const all = await (await requireRecords(await session.cluster())).readHistory();
  const entries = all.filter(({ at }) => Date.parse(at) >= since).slice(0, limit);
  return {
    json: {
      /** Newest first. */
      entries,
    },
    text: (screen) => historyView(screen, entries),
  };
}

export function parseSince(text: string): number {
  const value = normalizeInput(text);
  const [day] = /^\d{4}-\d\d-\d\d/.exec(value) ?? [];
  if (day === undefined && /\p{L}/u.test(value)) return Date.now() - parseLongDuration(text);
  // `Date` would take 30 February for a day in March. A bare number could be a year as well as seconds.
  if (day !== undefined && new Date(day).toJSON()?.startsWith(day) && !Number.isNaN(Date.parse(value)))
    return Date.parse(value);
  throw usage('bad-duration', `${describeValue(value)} is neither an age such as 7d nor a date such as 2026-03-01`);
}
