import { Option } from 'commander';
import { hasCode, usage } from '../model/errors.js';
import { KeyFilter } from '../model/glob.js';
import { keyFields } from '../model/keys.js';
import { formatNumber, parseDuration, parseWholeNumber } from '../model/quantities.js';
import type { KeyLocation, StrayReport } from '../model/reports.js';
import { formatSlots, slotOfKey } from '../model/slots.js';
import { parseGroupId } from '../model/topology.js';
import {
  bigKeysView,
  hotKeysView,
  locationsView,
  prefixesView,
  strayCleanupView,
  strayPlanView,
  straysView,
} from '../terminal/keys.js';
import type { Io, Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import { readInputBytes } from './input-file.js';
import { defineImportExport } from './key-import-export.js';
import { defineBulkCommands } from './key-bulk.js';
import type { Session } from './session.js';
import { chosenSlots, withMatchOption, withSlotOptions } from './shared-options.js';
import type { MatchOptions, SlotOptions } from './shared-options.js';

interface SearchOptions extends SlotOptions {
  readonly group?: number;
  readonly top: number;
}

interface ScanOptions extends SearchOptions {
  readonly rate: number;
  readonly masters?: boolean;
}

interface BigOptions extends ScanOptions {
  readonly type?: string;
  readonly match?: string;
  /** False under `--no-ttl`. */
  readonly ttl: boolean;
}

interface PrefixOptions extends ScanOptions {
  readonly depth: number;
  readonly sample: number;
  readonly separator: string;
}

interface HotOptions extends SearchOptions {
  readonly duration: number;
  readonly maxCommands: number;
}

const MAX_SHOWN = 1000;
const MAX_DEPTH = 32;
const MAX_MONITOR_MS = 5 * 60_000;

export function define(key: CliCommand): void {
  key
    .description('List, delete and expire keys, and find where they live, the largest, the busiest and the strays.')
    .example('key locate user:42');
  key
    .command('locate')
    .summary("Show keys' slots, groups and servers.")
    .description(
      'Show the slot, group and server of keys, and whether they share a slot. Without a coordinator, the slot alone.',
    )
    .argument('<key...>', 'key names; - reads them from stdin, one to a line')
    .option('--hex', 'the names are written in hex')
    .option(
      '--db <n>',
      'the database to look in while a slot is moving',
      (text) => parseWholeNumber(text, '--db', 0),
      0,
    )
    .example("key locate '{user:42}:cart' '{user:42}:orders'", 'key locate --hex 00ff10')
    .handle(locate);
  withScanOptions(withSearchOptions(key.command('big'), 'keys to show of each type', 5))
    .summary('Find the largest keys.')
    .description(
      'Find the largest keys of each type, in every database, by a paced scan of a healthy replica or else the master.',
    )
    .addOption(
      new Option('--type <type>', 'only keys of this type').choices([
        'string',
        'list',
        'set',
        'zset',
        'hash',
        'stream',
      ]),
    )
    .option('--match <glob>', 'only keys whose name matches, as in SCAN')
    .option('--no-ttl', 'only keys that never expire')
    .example('key big', 'key big --from 0 --to 511 --type hash --top 20', "key big --match 'session:*' --no-ttl")
    .handle(big);
  withScanOptions(withSearchOptions(key.command('prefixes'), 'prefixes to show', 30))
    .summary('Show keys and memory by prefix.')
    .description(
      'Estimate keys, memory, types and the share without a TTL by prefix, across all groups and databases, ' +
        'from a paced sample of a healthy replica or else the master.',
    )
    .option('--depth <n>', 'parts of a name in a prefix', (text) => parseWholeNumber(text, '--depth', 1, MAX_DEPTH), 1)
    .option('--sample <keys>', 'keys to measure in all', (text) => parseWholeNumber(text, '--sample', 1), 50_000)
    .option('--separator <text>', 'what stands between the parts of a name', parseSeparator, ':')
    .example('key prefixes', 'key prefixes --depth 2 --sample 200000')
    .handle(prefixes);
  withSearchOptions(key.command('hot'), 'keys and slots to show', 10)
    .summary('Find the busiest keys and slots.')
    .description(
      'Find the busiest keys and slots by watching masters and replicas with MONITOR, ' +
        'which can cost a busy server half its throughput or more. Values are never shown.',
    )
    .addOption(
      new Option('--duration <duration>', 'how long to watch, up to 5m')
        .argParser(parseMonitorDuration)
        .default(5000, '5s'),
    )
    .option(
      '--max-commands <n>',
      'stop early after this many commands, over all servers',
      (text) => parseWholeNumber(text, '--max-commands', 1),
      1_000_000,
    )
    .example('key hot', 'key hot --group 2 --duration 10s')
    .handle(hot);
  defineStrays(key.command('strays'));
  defineImportExport(key);
  defineBulkCommands(key);
}

function withScanOptions(command: CliCommand): CliCommand {
  return command
    .option('--rate <keys>', 'most keys a second on each server', (text) => parseWholeNumber(text, '--rate', 1), 10_000)
    .option('--masters', 'scan the masters, even where there are replicas');
}

function parseSeparator(text: string): string {
  if (text !== '') return text;
  throw usage('usage', '--separator must not be empty', { hint: "for names such as user.42: --separator '.'" });
}

function withSearchOptions(command: CliCommand, shown: string, top: number): CliCommand {
  return withSlotOptions(command)
    .option('--group <gid>', 'only this group', parseGroupId)
    .option('--top <n>', shown, (text) => parseWholeNumber(text, '--top', 1, MAX_SHOWN), top);
}

function parseMonitorDuration(text: string): number {
  const milliseconds = parseDuration(text);
  if (milliseconds > 0 && milliseconds <= MAX_MONITOR_MS) return milliseconds;
  throw usage('bad-duration', `--duration must be from 1ms to 5m, not "${text}"`);
}

async function locate(session: Session, options: { hex?: boolean; db: number }, words: string[]): Promise<Result> {
  const names = await readKeyList(session.terminal.io, words, options.hex === true);
  const withOwners = session.settings.coordinator !== undefined || session.settings.dashboard !== undefined;
  let keys: KeyLocation[];
  if (withOwners) {
    const { locateKeys } = await import('../inspect/locate.js');
    keys = await locateKeys(await session.cluster(), names, options.db);
  } else {
    keys = names.map((name) => ({ ...keyFields(name), slot: slotOfKey(name), group: null, server: null }));
  }
  const sameSlot = keys.every(({ slot }) => slot === keys[0]?.slot);
  return {
    json: {
      keys,
      /** Whether all share one slot. */
      sameSlot,
    },
    text: (screen) => locationsView(screen, keys, withOwners),
  };
}

async function big(session: Session, options: BigOptions): Promise<Result> {
  const request = { ...options, slots: chosenSlots(options), withoutTtl: !options.ttl };
  const { findBigKeys } = await import('../inspect/big-keys.js');
  const report = await findBigKeys(await session.cluster(), request);
  return { json: { ...report }, text: (screen) => bigKeysView(screen, report) };
}

async function prefixes(session: Session, options: PrefixOptions): Promise<Result> {
  const request = { ...options, slots: chosenSlots(options) };
  const { findPrefixes } = await import('../inspect/prefixes.js');
  const report = await findPrefixes(await session.cluster(), request);
  return { json: { ...report }, text: (screen) => prefixesView(screen, report) };
}

async function hot(session: Session, options: HotOptions): Promise<Result> {
  const request = { ...options, slots: chosenSlots(options), durationMs: options.duration };
  const { findHotKeys } = await import('../inspect/hot-keys.js');
  const report = await findHotKeys(await session.cluster(), request);
  return { json: { ...report }, text: (screen) => hotKeysView(screen, report) };
}

const MAX_STDIN_KEYS = 100_000;
const MAX_STDIN_BYTES = 16 * 1024 ** 2;
const SPLIT_HINT = 'give the keys in several runs';

/** The keys given to `key locate`, as bytes. A word `-` stands for the lines of stdin. */
async function readKeyList(io: Io, words: readonly string[], hex: boolean): Promise<Buffer[]> {
  const lines = words.includes('-') ? await readLines(io) : [];
  const stdinAt = words.indexOf('-');
  const keys = words.flatMap((word, index) => (index === stdinAt ? lines : word === '-' ? [] : [fromArgument(word)]));
  if (keys.length === 0) throw usage('no-keys', 'stdin holds no key', { hint: 'write one key to a line' });
  return hex ? keys.map(fromHex) : keys;
}

async function readLines(io: Io): Promise<Buffer[]> {
  const bytes = await readInputBytes('-', io, MAX_STDIN_BYTES).catch((error: unknown) => {
    throw hasCode(error, 'too-large') ? error.withHint(SPLIT_HINT) : error;
  });
  // Latin-1 keeps every byte. A byte order mark belongs to the file, not to its first key.
  const text = bytes.toString('latin1').replace(/^\xef\xbb\xbf/, '');
  const lines = text.split(/\r?\n/).filter((line) => line !== '');
  if (lines.length > MAX_STDIN_KEYS) {
    throw usage('too-large', `stdin holds more than ${formatNumber(MAX_STDIN_KEYS)} keys`, { hint: SPLIT_HINT });
  }
  return lines.map((line) => Buffer.from(line, 'latin1'));
}

/** Node has already replaced an argument's bytes that are not UTF-8, which would give another key's slot. */
function fromArgument(word: string): Buffer {
  if (!word.includes('\ufffd')) return Buffer.from(word);
  throw usage('bad-key', `the key "${word}" is not UTF-8`, { hint: 'give it on stdin with -, or in hex with --hex' });
}

function fromHex(word: Buffer, index: number): Buffer {
  const digits = word.toString().trim();
  const key = Buffer.from(digits, 'hex');
  if (key.length * 2 === digits.length) return key;
  throw usage('bad-key', `key ${index + 1} is not pairs of hex digits`, { hint: 'for plain names, leave out --hex' });
}

interface StrayOptions extends SlotOptions, MatchOptions {
  readonly group?: number;
  readonly return?: boolean;
  readonly drop?: boolean;
  readonly limit: number;
  readonly rate?: number;
  readonly allowEviction?: boolean;
}

const MAX_NAMED = 1000;

function defineStrays(command: CliCommand): void {
  withMatchOption(withSlotOptions(command))
    .summary('Find, return or drop keys that no client can see.')
    .description(
      'List the keys that a group holds of slots that it does not serve, in every database: absent from the owner, ' +
        'equal, or conflicting. Exits 5 while there are any.',
    )
    .option('--group <gid>', 'only the strays that this group holds', parseGroupId)
    .option('--return', 'move the absent ones to their owner, never overwriting, and delete the equal ones')
    .addOption(new Option('--drop', 'delete them for good').conflicts('return'))
    .option('--limit <n>', 'keys to name of each state', (text) => parseWholeNumber(text, '--limit', 0, MAX_NAMED), 20)
    .option('--rate <keys>', 'most keys a second to return or drop', (text) => parseWholeNumber(text, '--rate', 1))
    .option('--allow-eviction', 'for caches: return keys although the owner is full and evicts')
    .example('key strays', "key strays --match 'cart:*' --return", 'key strays --group 2 --slots 0-63 --drop')
    .handle(strays);
}

async function strays(session: Session, options: StrayOptions): Promise<Result> {
  const { group, limit, rate, allowEviction } = options;
  const filter = options.match && new KeyFilter(options.match);
  const request = { group, limit, filter, slots: chosenSlots(options) };
  const action = options.drop ? 'drop' : options.return ? 'return' : undefined;
  const scope = [request.slots && `--slots ${formatSlots(request.slots)}`, group && `--group ${group}`, filter?.flags];
  const command = ['codis-admin key strays', ...scope.filter((part) => part)].join(' ');
  const cluster = await session.cluster();

  if (action === undefined) {
    const { listStrays } = await import('../repair/strays/list.js');
    const report = await listStrays(cluster, request);
    return { ...exitOf(report), json: { ...report }, text: (screen) => straysView(screen, report, command) };
  }

  const { clearStrays, previewClearing } = await import('../repair/strays/clear.js');
  const clearing = { ...request, action, pacing: { rate, allowEviction } } as const;
  if (session.options.dryRun) {
    const report = await previewClearing(cluster, clearing);
    return {
      json: { changed: false, dryRun: true, ...report },
      text: (screen) => strayPlanView(screen, report, action, 'would'),
    };
  }
  // A return overwrites nothing, so a script need not confirm it.
  const asks = !session.options.yes && (action === 'drop' || session.terminal.canAsk);
  const confirm = (found: StrayReport): Promise<void> =>
    session.confirm((screen) => strayPlanView(screen, found, action, 'will'));
  const result = await clearStrays(cluster, { ...clearing, ...(asks && { confirm }) });
  return {
    ...exitOf(result),
    /** After `--return` or `--drop`, the counts and lists are of what is left. A dry run has no count of changes. */
    json: { changed: result.returned + result.deleted > 0, dryRun: false, ...result },
    text: (screen) => strayCleanupView(screen, result, command),
  };
}

function exitOf({ total, unanswered }: StrayReport): Pick<Result, 'exitCode'> {
  return total > 0 || unanswered.length > 0 ? { exitCode: 5 } : {};
}
