import { resolve } from 'node:path';
import type { CutoverRequest } from '../cutover/run.js';
import { normalizeAddress } from '../model/address.js';
import { countDifferences } from '../model/cutover.js';
import type { Cleaned, SwitchResult } from '../model/cutover.js';
import { usage } from '../model/errors.js';
import { counted, parseDuration } from '../model/quantities.js';
import type { RunRecord } from '../model/run.js';
import type { TargetAccess } from '../target/node.js';
import { formatTargetUrl } from '../target/url.js';
import { cleanedView, comparisonView, findingsView, switchView, undoneView, undoView } from '../terminal/cutover.js';
import { joinLines } from '../terminal/layout.js';
import { printable } from '../terminal/printable.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import { limitHeapGrowth } from './heap.js';
import type { Session } from './session.js';
import { chosenPacing, withMatchOption, withPacingOptions, withRateOptions } from './shared-options.js';
import type { MatchOptions, PacingOptions } from './shared-options.js';
import { accessTo, withDatabaseOption, withStraysOption, withTarget, withTlsOptions } from './target-options.js';
import type { TargetOptions } from './target-options.js';

interface SwitchOptions {
  readonly forward?: string;
  readonly maxHold?: number;
}

interface AbortOptions extends TargetOptions, PacingOptions {
  readonly clean?: boolean;
  readonly force?: boolean;
}

interface RunOptions extends TargetOptions, SwitchOptions, PacingOptions {
  readonly switch?: boolean;
  readonly allowEmptied?: boolean;
}

interface UndoCommandOptions extends TargetOptions, SwitchOptions, PacingOptions, MatchOptions {
  readonly discardWrites?: boolean;
}

const FORWARD_HELP = 'after the switch, the proxies send every request there: the target, or a proxy before it';
const DEFAULT_MAX_HOLD_MS = 500;
/** Accepted and ignored, so that one set of flags suits any move: a cutover has no waves and no SLOTSMGRT. */
const IGNORED_PACE_OPTIONS = ['--batch', '--pause', '--method', '--allow-cross-slot'];

export function define(cutover: CliCommand): void {
  cutover
    .description('Leave Codis for a Redis or Valkey Cluster, a single server or another product, with a way back.')
    .example('cutover check redis://10.0.1.1:6379');
  withTarget(cutover.command('check'))
    .description('Say what would stop the copy, and what would break in the applications. Exit 5 on a problem.')
    .option('--forward <addr>', 'also check that the proxies can forward there', normalizeAddress)
    .option('--allow-eviction', 'for caches: a target that is too small and evicts is no problem')
    .example('cutover check redis://10.0.1.1:6379')
    .handle(check);
  const runCommand = withTarget(cutover.command('run'))
    .description('Copy every key, compare, and follow writes until the switch. After any failure, run it again.')
    .option('--switch', 'switch as soon as the copy has caught up and is verified')
    .option('--allow-emptied', 'a group was emptied on purpose since the last run: delete the copies of its keys');
  withPacingOptions(withSwitchOptions(runCommand))
    .example('cutover run redis://10.0.1.1:6379 --rate 20000', 'cutover run 10.0.1.1:6379 --switch')
    .handle(run);
  for (const option of runCommand.options) {
    if (IGNORED_PACE_OPTIONS.includes(option.long ?? '')) option.hideHelp();
    if (option.long === '--parallel') option.description = 'most groups to copy at once (default: all)';
  }
  withTarget(cutover.command('verify'))
    .description(
      'Compare values and TTLs both ways, while writes go on, whoever made the copy. Exit 5 unless all are equal.',
    )
    .example('cutover verify redis://10.0.1.1:6379')
    .handle(verify);
  withSwitchOptions(cutover.command('switch'))
    .description('Tell the run to compare once more and switch, and wait for the result. No dashboard may run.')
    .example('cutover switch', 'cutover switch --forward 10.0.1.9:6379')
    .handle(switchOver);
  withRateOptions(withTlsOptions(cutover.command('abort')))
    .description('Before the switch: end the cutover. Codis is as it was, and the copies stay on the target.')
    .argument('[url]', "with --clean: the target, if not the last run's")
    .option('--clean', 'also delete from the target what the cutover put there, and nothing else')
    .option('--force', 'with --clean: although Codis is down or has lost keys, so that these may be the last copies')
    .example('cutover abort', 'cutover abort --clean')
    .handle(abort);
  const undoCommand = cutover
    .command('undo')
    .description("After the switch: copy the target's changes back to Codis, compare, and reopen Codis.")
    .argument('[url]', 'the target, if its address or its login is not the one of the switch')
    .option('--discard-writes', 'copy nothing back, and give up every write made to the target')
    .option('--accept-loss', 'the target may have lost keys: copy back what it has, and delete nothing on Codis')
    .option('--allow-eviction', 'for caches: go on although Codis is full and evicts');
  withMatchOption(undoCommand, "where the target has keys of others: this product's");
  withDatabaseOption(undoCommand, "the cutover's own --database: leave the target's other databases there");
  withRateOptions(withTlsOptions(withMaxHoldOption(withStraysOption(undoCommand))))
    .example('cutover undo --dry-run', "cutover undo --match 'orders:*'", 'cutover undo --discard-writes')
    .handle(undo);
}

async function check(session: Session, options: RunOptions, url: string): Promise<Result> {
  const { checkCutover } = await import('../cutover/check/index.js');
  const [cluster, access] = [await session.cluster(), await accessTo(session, url, options, { isReadOnly: true })];
  const { database, strays, forward, allowEviction = false } = options;
  const request = { access, database, strays, forward, allowEviction, allowEmptied: false, purpose: 'report' } as const;
  const { findings, keys } = await checkCutover(cluster, await cluster.read(), request);
  const [target, ready] = [formatTargetUrl(access.url), findings.every(({ severity }) => severity !== 'problem')];
  return {
    json: { target, ready, keys, findings },
    text: (screen) => findingsView(screen, target, findings, keys),
    exitCode: ready ? undefined : 5,
  };
}

async function run(session: Session, options: RunOptions, url: string): Promise<Result> {
  limitHeapGrowth();
  const { runCutover } = await import('../cutover/run.js');
  const { database, forward, maxHold = DEFAULT_MAX_HOLD_MS, tlsCa, tlsCert, tlsKey } = options;
  const request: CutoverRequest = {
    access: await accessTo(session, url, options),
    database,
    strays: options.strays,
    forward,
    maxHoldMs: maxHold,
    pacing: chosenPacing(options),
    switches: options.switch === true,
    allowEmptied: options.allowEmptied === true,
    tlsFiles: {
      tlsCa: tlsCa && resolve(tlsCa),
      tlsCert: tlsCert && resolve(tlsCert),
      tlsKey: tlsKey && resolve(tlsKey),
      tlsServerName: options.tlsServerName,
    },
  };
  const result = await runCutover(await session.cluster(), request, session.options.dryRun === true);
  if (!('findings' in result)) return switchResult(session, result);
  const { keys, findings } = result;
  const target = formatTargetUrl(request.access.url);
  const then = request.switches ? 'switch' : 'follow writes';
  return {
    /** A dry run has only `changed`, `dryRun`, `target`, `keys` and `findings`. */
    json: { changed: false, dryRun: true, target, keys, findings },
    text: ({ style }) =>
      `${style.yellow('would')} copy ${counted(keys ?? 0, 'key')} to ${printable(target)}, compare them, and ${then}`,
  };
}

/** For `move resume`: runs a cutover again as its record describes it. The password comes from the environment. */
export function resumeCutover(session: Session, record: RunRecord): Promise<Result> {
  return run(session, recordedOptions(record), String(record.detail.target));
}

async function verify(session: Session, options: TargetOptions, url: string): Promise<Result> {
  limitHeapGrowth();
  const { verifyCopy } = await import('../cutover/verify.js');
  const access = await accessTo(session, url, options, { isReadOnly: true });
  const comparison = await verifyCopy(await session.cluster(), access, options);
  return {
    json: { target: formatTargetUrl(access.url), ...comparison },
    text: (screen) => comparisonView(screen, comparison),
    exitCode: countDifferences(comparison) + comparison.changing > 0 ? 5 : undefined,
  };
}

async function switchOver(session: Session, { forward, maxHold }: SwitchOptions): Promise<Result> {
  const { requestSwitch } = await import('../cutover/control.js');
  const request = { forward, maxHoldMs: maxHold, dryRun: session.options.dryRun === true };
  const accessOf = (record: RunRecord): Promise<TargetAccess> =>
    accessTo(session, String(record.detail.target), recordedOptions(record));
  return switchResult(session, await requestSwitch(await session.cluster(), request, accessOf));
}

function switchResult({ options }: Session, result: SwitchResult): Result {
  return { json: { dryRun: options.dryRun === true, ...result }, text: (screen) => switchView(screen, result) };
}

async function abort(session: Session, options: AbortOptions, url: string | undefined): Promise<Result> {
  if (url !== undefined && !options.clean)
    throw usage('usage', 'cutover abort takes a URL only with --clean', { hint: 'codis-admin cutover abort' });
  const cleaned = options.clean ? await abortAndClean(session, options, url) : undefined;
  if (cleaned !== undefined) return cleaned;
  const { abortCutover } = await import('../cutover/control.js');
  const dryRun = session.options.dryRun === true;
  const { run: record, changed } = await abortCutover(await session.cluster(), dryRun);
  const target = record === undefined ? null : String(record.detail.target);
  return {
    json: { changed, dryRun, target },
    text({ style }) {
      if (target === null)
        return changed ? `${style.green('done:')} free the proxies` : 'Nothing to do: no cutover is under way.';
      return joinLines(
        `${dryRun ? style.yellow('would') : style.green('done:')} end the cutover to ${printable(target)}`,
        'Codis is as it was. The copies stay on the target for a new run; to delete them, add --clean.',
      );
    },
  };
}

/** Undefined if no cutover has left copies anywhere. */
async function abortAndClean(session: Session, options: AbortOptions, url?: string): Promise<Result | undefined> {
  const clean = await import('../cutover/clean.js');
  const cluster = await session.cluster();
  const last = await clean.findLastTarget(cluster);
  const address = url ?? last?.target;
  if (address === undefined) return undefined;
  const access = await accessTo(session, address, { ...(url === undefined && last?.options), ...options });
  const [target, dryRun] = [formatTargetUrl(access.url), session.options.dryRun === true];
  const confirm = (plan: Cleaned): Promise<void> =>
    session.confirm(({ style }) => cleanedView(style.yellow('will'), target, plan));
  const { changed, cleaned } = await clean.abortAndClean(cluster, {
    ...{ access, dryRun, pacing: chosenPacing(options), force: options.force === true },
    confirm: session.terminal.canAsk && !session.options.yes ? confirm : undefined,
  });
  return {
    json: {
      changed,
      dryRun,
      target,
      /** With `--clean`. */
      cleaned,
    },
    text: ({ style }) =>
      changed || dryRun
        ? cleanedView(dryRun ? style.yellow('would') : style.green('done:'), target, cleaned)
        : `Nothing to do: ${printable(target)} has no copies of a cutover.`,
  };
}

async function undo(session: Session, options: UndoCommandOptions, url: string | undefined): Promise<Result> {
  const { match = [], database, strays, maxHold = DEFAULT_MAX_HOLD_MS, discardWrites = false } = options;
  if (discardWrites && (match.length > 0 || url !== undefined))
    throw usage('usage', '--discard-writes reads nothing from the target', { hint: 'leave out the URL and --match' });
  limitHeapGrowth();
  const { undoCutover } = await import('../cutover/undo/index.js');
  const dryRun = session.options.dryRun === true;
  const result = await undoCutover(await session.cluster(), {
    ...{
      dryRun,
      discardsWrites: discardWrites,
      match,
      database,
      strays,
      pacing: chosenPacing(options),
      maxHoldMs: maxHold,
    },
    accessTo: ({ target, user }) => accessTo(session, url ?? target, { ...options, user }),
    confirm: (plan) => session.confirm((screen) => undoView(screen, screen.style.yellow('will'), plan)),
  });
  return {
    /** If the product is not cut over, it has only `changed` and `dryRun`. */
    json: { changed: !dryRun && result !== undefined, dryRun, ...result },
    text(screen) {
      if (result === undefined) return 'Nothing to do: the product is not cut over.';
      return dryRun ? undoView(screen, screen.style.yellow('would'), result) : undoneView(screen, result);
    },
  };
}

function withSwitchOptions(command: CliCommand): CliCommand {
  return withMaxHoldOption(command.option('--forward <addr>', FORWARD_HELP, normalizeAddress));
}

function withMaxHoldOption(command: CliCommand): CliCommand {
  return command.option(
    '--max-hold <duration>',
    'how long one try at the switch may hold clients (default: 500ms)',
    (text) => {
      if (parseDuration(text) > 0) return parseDuration(text);
      throw usage('bad-duration', '--max-hold must be more than 0', { hint: 'write --max-hold 500ms' });
    },
  );
}

function recordedOptions(record: RunRecord | undefined): RunOptions {
  const options = (record?.detail.options ?? {}) as RunOptions & { maxHoldMs?: number };
  return { ...options, maxHold: options.maxHoldMs };
}
