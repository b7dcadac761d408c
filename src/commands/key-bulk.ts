/** `key list`, `key delete` and `key expire`. */
import type { ChangeRequest } from '../keys/change.js';
import { describeExpiry, describeMatch } from '../keys/wording.js';
import { refused, usage } from '../model/errors.js';
import { KeyFilter } from '../model/glob.js';
import { keyFields, quoteKey } from '../model/keys.js';
import { counted, parseLongDuration, parseWholeNumber } from '../model/quantities.js';
import type { KeyMatches } from '../model/reports.js';
import { command } from '../model/shell.js';
import { matchesView } from '../terminal/keys.js';
import { joinLines } from '../terminal/layout.js';
import { escapeControls, printable } from '../terminal/printable.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import { limitHeapGrowth } from './heap.js';
import type { Session } from './session.js';
import { chosenPacing, withMatchOption, withRateOptions } from './shared-options.js';
import type { MatchOptions, PacingOptions } from './shared-options.js';

interface SelectionOptions extends MatchOptions, PacingOptions {
  readonly db?: number;
}

interface ListOptions extends SelectionOptions {
  /** False under `--no-ttl`. */
  readonly ttl: boolean;
  readonly limit?: number;
}

interface ChangeOptions extends SelectionOptions {
  readonly force?: boolean;
}

interface DeleteOptions extends ChangeOptions {
  readonly backup?: string;
}

interface ExpireOptions extends ChangeOptions {
  readonly ttl: number;
  readonly spread?: number;
}

const FORCE_HELP = 'allow a pattern that matches every key';
const SHORTEST_TTL_MS = 1000;
const LONGEST_TTL_MS = 3650 * 86_400_000;

export function defineBulkCommands(key: CliCommand): void {
  withSelectionOptions(key.command('list'))
    .summary('List the keys that match.')
    .description(
      'Print the names of keys, one to a line, from all groups and databases. ' +
        'A name that is not plain text is quoted as redis-cli reads it.',
    )
    .option('--no-ttl', 'only keys that never expire')
    .option('--limit <n>', 'stop after this many keys', (text) => parseWholeNumber(text, '--limit', 1))
    .example("key list --match 'session:*'", 'key list --no-ttl --limit 100')
    .handle(list);
  withSelectionOptions(key.command('delete'))
    .summary('Delete the keys that match.')
    .description('Count the keys that match in all groups and databases, show some, ask, and delete them.')
    .option('--backup <file>', 'first save each key in this new file, for backup restore', parseBackupPath)
    .option('--force', FORCE_HELP)
    .example("key delete --match 'session:*' --dry-run", "key delete --match 'session:*' --backup sessions.gz")
    .handle(deleteKeys);
  withSelectionOptions(key.command('expire'))
    .summary('Give a TTL to the keys that match.')
    .description(
      'Count the keys that match and have no TTL in all groups and databases, show some, ask, and give them one.',
    )
    .requiredOption('--ttl <duration>', 'how long they live from now, such as 12h or 30d', parseTtl)
    .option('--spread <duration>', 'add up to this much to each TTL, so that they do not expire together', (text) =>
      parseLongDuration(text, LONGEST_TTL_MS),
    )
    .option('--force', FORCE_HELP)
    .example("key expire --match 'cache:*' --ttl 7d --spread 1d")
    .handle(expire);
}

function withSelectionOptions(command: CliCommand): CliCommand {
  withMatchOption(command).option('--db <n>', 'only this database', (text) => parseWholeNumber(text, '--db', 0));
  return withRateOptions(command);
}

function parseBackupPath(text: string): string {
  if (text !== '' && text !== '-') return text;
  throw usage('usage', '--backup needs a file', {
    hint: 'keys must be on a disk before they go, so a pipe will not do',
  });
}

function parseTtl(text: string): number {
  const milliseconds = parseLongDuration(text, LONGEST_TTL_MS);
  if (milliseconds >= SHORTEST_TTL_MS) return milliseconds;
  throw usage('bad-duration', '--ttl must be 1s or more', { hint: 'to delete keys now: codis-admin key delete' });
}

async function list(session: Session, options: ListOptions): Promise<Result> {
  const { terminal } = session;
  limitHeapGrowth();
  const { listKeys } = await import('../keys/list.js');
  const format = (key: Buffer, database: number): string =>
    terminal.options.json ? escapeControls(JSON.stringify({ ...keyFields(key), database })) : quoteKey(key);
  const { matched, strays } = await listKeys(await session.cluster(), {
    ...{ filter: new KeyFilter(options.match), database: options.db, withoutTtl: !options.ttl },
    pacing: chosenPacing(options),
    limit: options.limit,
    print: (database, keys, signal) =>
      terminal.streamItems(
        'keys',
        keys.map((key) => format(key, database)),
        signal,
      ),
  });
  const none = {
    /** Printed as they come, so a failure's document may have some too. */
    keys: [] as KeyMatches['examples'],
  };
  return { json: { ...(matched === 0 && none), count: matched, strays }, text: () => '' };
}

async function deleteKeys(session: Session, options: DeleteOptions): Promise<Result> {
  const request = { ...changeRequestOf(session, options, 'delete them all'), backup: options.backup };
  const match = describeMatch(request);
  const action = (count: number): string => `delete ${counted(count, 'key')} matching ${match}`;
  const unchanged = `no key matches ${match}`;
  const previewed = await preview(session, request, { action, unchanged, counts: { deleted: 0 } });
  if (previewed !== undefined) return previewed;
  limitHeapGrowth();
  const { mayCountTooFew, ...done } = await (
    await import('../keys/delete.js')
  ).deleteKeys(await session.cluster(), request);
  const result = resultOf(done, done.deleted, { action, unchanged }, mayCountTooFew);
  const { backup } = options;
  if (backup === undefined || !result.json.changed) return result;
  const undo = printable(`To undo it: ${command`backup restore ${backup}`}`);
  return {
    json: {
      ...result.json,
      /** The file of `--backup`, if any key was deleted. */
      backup,
    },
    text: (screen) => joinLines(result.text(screen), undo),
  };
}

async function expire(session: Session, options: ExpireOptions): Promise<Result> {
  const { ttl: ttlMs, spread: spreadMs = 0 } = options;
  const request = { ...changeRequestOf(session, options, 'let them all expire'), withoutTtl: true, ttlMs, spreadMs };
  const match = describeMatch(request);
  const action = (count: number): string =>
    `give ${counted(count, 'key')} matching ${match} ${describeExpiry(request)}`;
  const unchanged = `no key that matches ${match} lacks a TTL`;
  const previewed = await preview(session, request, { action, unchanged, counts: { expired: 0 } });
  if (previewed !== undefined) return previewed;
  const { mayCountTooFew, ...done } = await (
    await import('../keys/expire.js')
  ).expireKeys(await session.cluster(), request);
  return resultOf(done, done.expired, { action, unchanged }, mayCountTooFew);
}

function changeRequestOf({ terminal }: Session, options: ChangeOptions, takingAll: string): ChangeRequest {
  if (options.match === undefined) {
    throw usage('usage', 'say which keys, with --match', { hint: "write a pattern, such as --match 'session:*'" });
  }
  const filter = new KeyFilter(options.match);
  if (filter.matchesAll && !options.force) {
    throw refused('matches-all', `${filter.describe()} matches every key`, { hint: `to ${takingAll}, add --force` });
  }
  const sessionAuth = terminal.io.env.CODIS_SESSION_AUTH || undefined;
  return { filter, database: options.db, pacing: chosenPacing(options), sessionAuth };
}

interface Counts {
  /** From `key delete`. A dry run has `matched` and `examples` in its place. */
  readonly deleted?: number;
  /** From `key expire`: the keys that got a TTL. A dry run has `matched` and `examples` in its place. */
  readonly expired?: number;
}

interface Wording {
  action(count: number): string;
  /** What to say when no key is to change. */
  readonly unchanged: string;
}

/** Counts the keys and asks, unless --yes was given. Returns a result if that ends the command. */
async function preview(
  session: Session,
  request: ChangeRequest,
  { counts, ...wording }: Wording & { readonly counts: Counts },
): Promise<Result | undefined> {
  const { dryRun = false, yes = false } = session.options;
  if (!dryRun && yes) return undefined;
  const { previewChange } = await import('../keys/change.js');
  const { hasTrash, ...found } = await previewChange(await session.cluster(), request);
  const view = (label: string): Result['text'] => {
    return (screen) => matchesView(screen, label, wording.action(found.matched), found);
  };
  if (dryRun) {
    const text = found.matched === 0 ? () => nothingToDo(wording) : view('would');
    return { json: { changed: false, dryRun, ...found }, text };
  }
  if (found.matched === 0 && !hasTrash) return resultOf({ ...counts, strays: found.strays }, 0, wording);
  await session.confirm(view('will'));
  return undefined;
}

function resultOf(
  done: Counts & Pick<KeyMatches, 'strays'>,
  count: number,
  wording: Wording,
  mayCountTooFew = false,
): Result {
  const changed = count > 0 || mayCountTooFew;
  return {
    json: { changed, dryRun: false, ...done },
    text: ({ style }) =>
      changed ? `${style.green('done:')} ${printable(wording.action(count))}` : nothingToDo(wording),
  };
}

function nothingToDo({ unchanged }: Wording): string {
  return `Nothing to do: ${printable(unchanged)}.`;
}
