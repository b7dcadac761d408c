import { usage } from '../model/errors.js';
import { MOST_HISTORY_ENTRIES } from '../model/history.js';
import { parseDuration, parseWholeNumber } from '../model/quantities.js';
import { historyView } from '../terminal/history.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';

interface Options {
  /** Milliseconds since the epoch. */
  readonly since?: number;
  readonly limit?: number;
}

const DAY_MS = 86_400_000;

export function define(command: CliCommand): void {
  command
    .description(
      `Show who changed what, from where, and how it ended, newest first. The last ${MOST_HISTORY_ENTRIES} are kept.`,
    )
    .option('--since <when>', 'an age such as 12h or 7d, or a time such as 2026-03-01T09:00Z', parseSince)
    .option('--limit <n>', 'at most this many entries', (text) => parseWholeNumber(text, '--limit', 1))
    .example('history --limit 10', 'history --since 7d --json')
    .handle(run);
}

async function run(session: Session, { since = -Infinity, limit }: Options): Promise<Result> {
  const { requireRecords } = await import('../cluster/steer.js');
  const all = await (await requireRecords(await session.cluster())).readHistory();
  const entries = all.filter(({ at }) => Date.parse(at) >= since).slice(0, limit);
  return { json: { entries }, text: (screen) => historyView(screen, entries) };
}

/** Days are read here, since a duration ends at 24 of them. */
function parseSince(text: string): number {
  const days = /^\s*(\d+(?:\.\d+)?)\s*(?:d|days?)\s*$/i.exec(text)?.[1];
  if (days !== undefined) return Date.now() - Number(days) * DAY_MS;
  const time = /^\d{4}-\d\d-\d\d/.test(text) ? Date.parse(text) : NaN;
  if (!Number.isNaN(time)) return time;
  try {
    return Date.now() - parseDuration(text);
  } catch {
    throw usage('bad-duration', `--since must be an age such as 12h or 7d, or a date, not "${text}"`, {
      hint: 'codis-admin history --since 7d',
    });
  }
}
