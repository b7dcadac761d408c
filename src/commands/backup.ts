import type { Readable } from 'node:stream';
import { Option } from 'commander';
import type { BackupInput } from '../backup/contents.js';
import type { BackupFile } from '../backup/file/reader.js';
import { formatCodisJson } from '../model/codis-json.js';
import type { StrayChoice } from '../model/cutover.js';
import { hasCode, usage } from '../model/errors.js';
import { KeyFilter } from '../model/glob.js';
import { counted, formatBytes, formatDuration, formatNumber, parseDuration } from '../model/quantities.js';
import { joinLines } from '../terminal/layout.js';
import { escapeControls, printable } from '../terminal/printable.js';
import { STREAMED } from '../terminal/terminal.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import { limitHeapGrowth } from './heap.js';
import { inputName } from './input-file.js';
import type { Session } from './session.js';
import { chosenPacing, withMatchOption, withRateOptions } from './shared-options.js';
import type { MatchOptions, PacingOptions } from './shared-options.js';

interface CreateOptions extends MatchOptions, PacingOptions {
  readonly strays?: StrayChoice;
  readonly maxHold?: number;
  readonly force?: boolean;
}

interface ReadOptions extends MatchOptions {
  readonly partial?: boolean;
}

const DEFAULT_MAX_HOLD_MS = 120;
const PARTIAL_HELP = 'for the file of a key delete that was killed: take the part that is whole';

export function define(backup: CliCommand): void {
  backup
    .description('Back up all keys as of one moment, verify the file, and restore from it.')
    .example('backup create orders.gz');
  withRateOptions(withMatchOption(backup.command('create')))
    .summary('Write every key of every group, as of one moment, to a file.')
    .description(
      'Write every key of every group to a file, with the metadata, and without --match the functions. It follows the ' +
        'writes while it reads, and ends with one short lock of all slots, which is the moment of the backup. It ' +
        'replaces an earlier backup of the same keys.',
    )
    .argument('<file>', 'the file to write, or - for stdout')
    .addOption(
      new Option(
        '--strays <what>',
        'take or leave the keys on a group that does not own their slot (default: copy)',
      ).choices(['copy', 'leave']),
    )
    .option(
      '--max-hold <duration>',
      `how long the lock may hold clients (default: ${DEFAULT_MAX_HOLD_MS}ms)`,
      (text) => {
        if (parseDuration(text) > 0) return parseDuration(text);
        throw usage('bad-duration', '--max-hold must be more than 0', { hint: 'write --max-hold 500ms' });
      },
    )
    .option('--force', 'replace a backup of another product, of other keys, or of over twice as many')
    .example('backup create orders.gz', "backup create sessions.gz --match 'session:*' --rate 20000")
    .handle(create);
  withMatchOption(backup.command('verify'), 'count only keys whose name matches')
    .description(
      'Read a whole backup, and show when it was made and what it holds. Exit 5 if it is damaged or cut short.',
    )
    .argument('<file>', 'the backup, or - for stdin')
    .option('--metadata', 'print its metadata instead, as config dump does')
    .option('--partial', PARTIAL_HELP)
    .example('backup verify orders.gz', 'backup verify orders.gz --metadata > orders.json')
    .handle(verify);
  withRateOptions(withMatchOption(backup.command('restore')))
    .summary('Put the keys of a backup on their present owners.')
    .description(
      'Verify a backup, put its keys on their present owners, and compare them. A key that exists is kept, and one ' +
        'that has expired since stays gone. Without --match, functions that a master lacks are loaded. No metadata is changed.',
    )
    .argument('<file>', 'the backup, or - for stdin')
    .option('--replace', 'overwrite the keys that exist')
    .option('--partial', PARTIAL_HELP)
    .example('backup restore orders.gz', "backup restore orders.gz --match 'cart:*' --replace")
    .handle(restore);
}

async function create(session: Session, options: CreateOptions, given: string): Promise<Result> {
  // The summary must not follow the backup down the same pipe.
  const path = given === '/dev/stdout' ? '-' : given;
  const { checkBackup, createBackup } = await import('../backup/create.js');
  const { terminal } = session;
  const dryRun = session.options.dryRun === true;
  if (path === '') throw usage('usage', 'the name of the file is empty', { hint: 'write a name, or - for stdout' });
  if (path === '-' && !dryRun && (terminal.io.stdout.isTTY || session.options.json)) {
    throw usage('usage', `a backup cannot go to ${session.options.json ? 'stdout beside --json' : 'a terminal'}`, {
      hint: 'name a file, or pipe stdout to a program and leave out --json',
    });
  }
  const request = {
    file: path === '-' ? terminal.io.stdout : path,
    filter: new KeyFilter(options.match),
    strays: options.strays ?? 'copy',
    isForced: options.force === true,
    maxHoldMs: options.maxHold ?? DEFAULT_MAX_HOLD_MS,
    pacing: chosenPacing(options),
  };
  const cluster = await session.cluster();
  const name = path === '-' ? 'stdout' : printable(path);
  if (dryRun) {
    const keys = await checkBackup(cluster, request);
    const which = `${options.match ? 'those that match, of ' : ''}about ${counted(keys, 'key')}`;
    return {
      json: { dryRun, file: path, keys },
      text: ({ style }) => `${style.yellow('would')} back up ${which} to ${name}`,
    };
  }
  limitHeapGrowth();
  const result = await createBackup(cluster, request);
  const { keys, at, bytes, heldMs } = result;
  const summary = `backed up about ${counted(keys, 'key')}${andLibraries(result.libraries)} as of ${at} to ${name} (${formatBytes(bytes)}); clients were held for at most ${formatDuration(heldMs)}`;
  if (path !== '-')
    return { json: { dryRun, file: path, ...result }, text: ({ style }) => `${style.green('done:')} ${summary}` };
  terminal.note(summary);
  return { ...STREAMED };
}

async function verify(session: Session, options: ReadOptions & { metadata?: boolean }, path: string): Promise<Result> {
  const { openBackup } = await import('../backup/contents.js');
  let opened;
  try {
    opened = await openBackup(inputOf(session, options, path), session.terminal.io.signal);
  } catch (error) {
    if (!hasCode(error, 'bad-backup')) throw error;
    const { code, message, hint = '' } = error;
    // Its stdout is meant for config restore.
    if (options.metadata && !session.options.json) session.terminal.warn(message);
    return {
      json: {
        file: path,
        valid: false,
        /** Why the file is not valid. It then has only `file` and `valid` beside it, and the exit code is 5. */
        problem: { code, message, hint },
      },
      text: ({ style }) =>
        options.metadata ? '' : `${style.red('problem:')} ${printable(message)}\n${style.cyan('hint:')} ${hint}`,
      exitCode: 5,
    };
  }
  const { file } = opened;
  const contents = await opened.contents().finally(() => file.close());
  warnIfUnfinished(session, file);
  const { version, kind, product, startedAt, match, metadata } = file.header;
  const { keys, expired } = contents;
  const [types, databases] = [[...contents.types].sort(), [...contents.databases].sort(([a], [b]) => a - b)];
  const json = {
    ...{
      file: path,
      valid: true,
      version,
      kind,
      product,
      startedAt,
      at: file.end.at,
      match,
      bytes: file.bytes,
      keys,
      expired,
      /** Function libraries. */
      libraries: file.libraries.length,
    },
    types: types.map(([type, count]) => ({ type, keys: count })),
    databases: databases.map(([database, count]) => ({ database, keys: count })),
    ...(options.metadata && {
      /**
       * With `--metadata`, as `config dump` prints it.
       * @opaque
       */
      metadata,
    }),
  };
  if (options.metadata) return { json, text: () => escapeControls(formatCodisJson(metadata ?? {})), verbatim: true };
  const list = (counts: [string | number, number][]): string =>
    counts.map(([name, count]) => `${name}: ${formatNumber(count)}`).join(', ');
  return {
    json,
    text: ({ style }) =>
      joinLines(
        `${style.green('whole:')} ${printable(file.name)} (${formatBytes(file.bytes)}, format version ${version})`,
        `Holds      ${describeOrigin(file)}`,
        match.length > 0 ? `Matching   ${printable(match.join(' or '))}` : undefined,
        `Keys       ${formatNumber(keys)}${expired > 0 ? `, of which ${formatNumber(expired)} expired since` : ''}`,
        json.libraries > 0 ? `Functions  ${counted(json.libraries, 'library', 'libraries')}` : undefined,
        keys > 0 ? `Types      ${list(types)}\nDatabases  ${list(databases)}` : undefined,
      ),
  };
}

async function restore(
  session: Session,
  options: ReadOptions & PacingOptions & { replace?: boolean },
  path: string,
): Promise<Result> {
  const [{ openBackup }, { checkRestore, restoreBackup }] = await Promise.all([
    import('../backup/contents.js'),
    import('../backup/restore.js'),
  ]);
  const { terminal } = session;
  const cluster = await session.cluster();
  // Before a file that may take an hour to read.
  const { product } = await cluster.read();
  const input = inputOf(session, options, path);
  limitHeapGrowth();
  terminal.note(`verifying ${input.name}`);
  const opened = await openBackup(input, terminal.io.signal);
  const { file } = opened;
  try {
    warnIfUnfinished(session, file);
    const replaces = options.replace === true;
    const libraries = options.match ? [] : file.libraries;
    const request = {
      file,
      contents: opened.atMost,
      filter: input.filter,
      libraries,
      replaces,
      pacing: chosenPacing(options),
    };
    // The key that a server cannot hold may have been deleted before the moment of the backup.
    await checkRestore(cluster, request).catch(async () =>
      checkRestore(cluster, { ...request, contents: await opened.contents() }),
    );
    const plan = (keys: string): string =>
      `restore ${keys}${andLibraries(libraries.length)} into product ${printable(product)}, from ${describeOrigin(file)}; a key that exists is ${replaces ? 'overwritten' : 'kept'}`;
    const { dryRun = false, yes = false } = session.options;
    const json = { dryRun, file: path, at: file.end.at };
    if (opened.atMost.keys === 0 && options.match) terminal.warn('no key of the backup matches');
    if (dryRun || (!yes && (replaces || terminal.canAsk))) {
      const { keys, expired } = await opened.contents();
      const words = plan(counted(keys - expired, 'key'));
      if (dryRun) return { json: { ...json, keys, expired }, text: ({ style }) => `${style.yellow('would')} ${words}` };
      await session.confirm(({ style }) => `${style.yellow('will')} ${words}`);
    } else terminal.note(`will ${plan('keys')}`);

    const result = await restoreBackup(cluster, request);
    const { restored, replaced, kept, changed } = result;
    if (changed.count > 0) {
      terminal.warn(
        `clients have since written or deleted ${counted(changed.count, 'restored key')} (such as ${changed.examples.join(', ')})`,
      );
    }
    return {
      json: { ...json, keys: restored + kept + result.expired, ...result },
      text: ({ style }) =>
        joinLines(
          `${style.green('done:')} restored and compared ${counted(restored, 'key')}${replaced > 0 ? ` (${formatNumber(replaced)} in place of another)` : ''}${andLibraries(result.libraries)}`,
          kept > 0 ? `Kept ${counted(kept, 'key')} that existed; --replace overwrites them.` : undefined,
          result.expired > 0 ? `Left out ${counted(result.expired, 'key')} that had expired.` : undefined,
        ),
    };
  } finally {
    await file.close();
  }
}

function inputOf({ terminal }: Session, { match, partial = false }: ReadOptions, path: string): BackupInput {
  const { stdin } = terminal.io;
  if (path === '-' && stdin.isTTY)
    throw usage('usage', 'a backup cannot be read from a terminal', { hint: 'name a file, or pipe one in' });
  return {
    name: inputName(path),
    source: path === '-' ? (stdin as Readable) : path,
    filter: new KeyFilter(match),
    isPartial: partial,
  };
}

function andLibraries(count: number): string {
  return count === 0 ? '' : ` and ${counted(count, 'function library', 'function libraries')}`;
}

function describeOrigin({ header, end }: BackupFile): string {
  const product = `product ${printable(header.product)}`;
  return header.kind === 'backup'
    ? `${product} as of ${end.at}`
    : `what key delete took from ${product} until ${end.at}`;
}

function warnIfUnfinished({ terminal }: Session, { end }: BackupFile): void {
  if (!end.isEnd)
    terminal.warn('the key delete that wrote this file did not finish; the file ends with the last keys that it saved');
}
