/** Reads the settings and the slow logs of many servers as one. */
import { asList, asNumber } from '../clients/resp.js';
import type { Reply } from '../clients/resp.js';
import { selectServers } from '../edit/server-selection.js';
import type { ServerSelection } from '../edit/server-selection.js';
import { HIDDEN, withoutPasswords } from '../model/audit.js';
import { refused } from '../model/errors.js';
import { quoteKey } from '../model/keys.js';
import type { SettingsReport, SlowCommand, SlowlogReport } from '../model/reports.js';
import { isSecretSetting, oldestName, shownValue } from '../model/server-settings.js';
import type { Settings } from '../model/settings.js';
import type { Cluster } from '../product/cluster.js';
import { readSettings } from '../transfer/feeds/settings.js';
import { readLiveTopology, survey } from './survey.js';

/** More than any slow log holds. Not every version takes -1 for all. */
const ALL_ENTRIES = 1_000_000;
const MAX_ARGUMENTS = 8;
const MAX_ARGUMENT_BYTES = 64;

/** `patterns` are names, or Redis's globs. */
export async function readServerSettings(
  cluster: Cluster,
  selection: ServerSelection,
  patterns: readonly string[],
): Promise<SettingsReport> {
  const selected = await selectServers(cluster, await readLiveTopology(cluster), selection);
  const { answers, unanswered } = await survey(cluster, selected, async (server) => {
    const connection = await cluster.remotes.server(server.address);
    const values = new Map<string, string>();
    for (const pattern of patterns) {
      const found = await readSettings(connection, [pattern]);
      const [older] =
        found.size > 0 || /[*?[]/.test(pattern) ? [] : await readSettings(connection, [oldestName(pattern)]);
      for (const [name, value] of older ? [[pattern, older[1]] as const] : [...found].sort()) values.set(name, value);
    }
    return { server, values };
  });
  const names = [...new Set(answers.flatMap(({ values }) => [...values.keys()]))];
  if (names.length === 0) {
    throw refused('setting-missing', 'no server has a setting of that name', {
      hint: "codis-admin server config get '*'",
    });
  }
  for (const pattern of patterns.filter((each) => !/[*?[]/.test(each) && !names.includes(each)))
    cluster.report.warn(`no server has a setting ${withoutPasswords(pattern, cluster.settings)}`);
  const settings = names.map((name) => {
    // Compared before passwords are hidden. A server of a version that lacks the setting differs from none.
    const known = answers.flatMap(({ values }) => values.get(name) ?? []);
    const timesOf = (value: string): number => known.filter((each) => each === value).length;
    const [usual] = [...new Set(known)].sort((a, b) => timesOf(b) - timesOf(a));
    const values = answers.map(({ server: { address, group, role }, values: all }) => {
      const value = all.get(name);
      const shown = value === undefined ? null : shownValue(name, value);
      return { server: address, group, role, value: shown, differs: value !== undefined && value !== usual };
    });
    return { name, differs: values.some(({ differs }) => differs), values };
  });
  return { settings, unanswered };
}

/** Newest first. `since` is in milliseconds since the epoch, and is compared with the servers' own clocks. */
export async function readSlowlogs(cluster: Cluster, selection: ServerSelection, since = 0): Promise<SlowlogReport> {
  const selected = await selectServers(cluster, await readLiveTopology(cluster), selection);
  const { answers, unanswered } = await survey(cluster, selected, async ({ address, group }) => {
    const log = await (await cluster.remotes.server(address)).call(['SLOWLOG', 'GET', ALL_ENTRIES]);
    return (
      asList(log)
        .map(asList)
        // An entry has its time in whole seconds.
        .filter(([, seconds]) => asNumber(seconds) >= Math.floor(since / 1000))
        .map(([, seconds, microseconds, args]): SlowCommand => ({
          at: new Date(asNumber(seconds) * 1000).toISOString(),
          server: address,
          group,
          ms: asNumber(microseconds) / 1000,
          command: describeCommand(asList(args), cluster.settings),
        }))
    );
  });
  return { entries: answers.flat().sort((a, b) => Date.parse(b.at) - Date.parse(a.at)), unanswered };
}

/** One line, quoted as redis-cli reads it. Passwords are hidden before it is cut, so that no part of one is left. */
function describeCommand(args: readonly Reply[], settings: Settings): string {
  // Latin-1 keeps every byte as it is.
  const words = args.map((arg) => (Buffer.isBuffer(arg) ? arg.toString('latin1') : ''));
  const asBytes = { ...settings, auth: Buffer.from(settings.auth).toString('latin1') };
  const visible = countVisibleWords(words);
  const shown = words.slice(0, Math.min(visible, 1 + MAX_ARGUMENTS)).map((word) => {
    const bytes = Buffer.from(withoutPasswords(word, asBytes), 'latin1');
    return bytes.length > MAX_ARGUMENT_BYTES ? `${quoteKey(startOf(bytes))}...` : quoteKey(bytes);
  });
  if (shown.length < words.length) shown.push(shown.length === visible ? HIDDEN : '...');
  return shown.join(' ');
}

/** Cuts between two characters of UTF-8, so that text stays text. */
function startOf(bytes: Buffer): Buffer {
  let end = MAX_ARGUMENT_BYTES;
  while (end > MAX_ARGUMENT_BYTES - 3 && ((bytes[end] ?? 0) & 0xc0) === 0x80) end--;
  return bytes.subarray(0, end);
}

/** How many words come before any that may be a password. Redis 3.2 hides none by itself. */
function countVisibleWords(words: readonly string[]): number {
  const [name = ''] = words;
  const through = (isLast: (word: string) => boolean): number => words.findIndex(isLast) + 1 || words.length;
  if (/auth2?$/i.test(name)) return 1;
  if (/^acl$/i.test(name)) return 2;
  if (/^(hello|migrate)$/i.test(name)) return through((word) => /^auth2?$/i.test(word));
  return /^config$/i.test(name) ? through(isSecretSetting) : words.length;
}
