import { Option } from 'commander';
import { usage } from '../model/errors.js';
import type { KeyLocation } from '../model/inspection.js';
import { keyFields } from '../model/key-name.js';
import { parseDuration, parseWholeNumber } from '../model/quantities.js';
import { slotOfKey } from '../model/slots.js';
import { parseGroupId } from '../model/topology.js';
import { bigKeysView, hotKeysView, locationsView } from '../terminal/keys.js';
import { prefixesView } from '../terminal/prefixes.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import { readKeyList } from './key-list.js';
import { defineStrays } from './key-strays.js';
import type { Session } from './session.js';
import { chosenSlots, withSlotOptions } from './slot-options.js';
import type { SlotOptions } from './slot-options.js';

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

const MOST_SHOWN = 1000;
const MOST_DEPTH = 32;
const LONGEST_WATCH_MS = 5 * 60_000;

export function define(key: CliCommand): void {
  key
    .description('Find where keys live, which are the largest or the busiest, and which have strayed.')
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
    .option('--depth <n>', 'parts of a name in a prefix', (text) => parseWholeNumber(text, '--depth', 1, MOST_DEPTH), 1)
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
      new Option('--duration <duration>', 'how long to watch, up to 5m').argParser(parseWatch).default(5000, '5s'),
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
    .option('--top <n>', shown, (text) => parseWholeNumber(text, '--top', 1, MOST_SHOWN), top);
}

function parseWatch(text: string): number {
  const milliseconds = parseDuration(text);
  if (milliseconds > 0 && milliseconds <= LONGEST_WATCH_MS) return milliseconds;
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
  return { json: { keys, sameSlot }, text: (screen) => locationsView(screen, keys, withOwners) };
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
