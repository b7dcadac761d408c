/** Tells a line in the original's syntax from a new one. Every run loads this file, so it imports nothing of ours. */
import { parseArgs } from 'node:util';

const ORIGINAL_VALUES = `proxy dashboard auth log-level fillslots beg end gid addr token pid datacenter sid gid-from gid-to
  num-slots interval disabled product zookeeper zookeeper-auth etcd etcd-auth filesystem config-convert config-restore`;
const ORIGINAL_FLAGS = `start shutdown locked reset-stats forcegc reload slots-assign offline confirm slots-status list-proxy
  create-proxy online-proxy remove-proxy force reinit-proxy all proxy-status list-group create-group remove-group
  resync-group group-add group-del group-status replica-groups enable disable promote-server sync-action create remove
  slot-action create-some create-range rebalance sentinel-add sentinel-del sentinel-resync remove-lock config-dump
  dashboard-list`;
const SHORT_NAMES: Readonly<Record<string, string>> = { auth: 'a', addr: 'x', token: 't', gid: 'g', config: 'c' };

/** Options that the new commands take too, and that so say nothing of a line's syntax. */
const SHARED = new Set(split('dashboard auth product zookeeper zookeeper-auth etcd etcd-auth filesystem force all'));
const ORIGINAL = [...split(ORIGINAL_VALUES), ...split(ORIGINAL_FLAGS)];
const VALUES = new Set([...split(ORIGINAL_VALUES), 'timeout', 'lock-timeout', 'config']);

export const OVERVIEW_PARTS = ['config', 'model', 'stats', 'slots', 'group', 'proxy'];

export interface Tokens {
  /** By long name, in the order typed. An option that has no long name goes by its letter. */
  readonly options: readonly { readonly name: string; readonly value: string | undefined }[];
  readonly positionals: readonly string[];
}

export function takesValue(name: string): boolean {
  return VALUES.has(name);
}

export function tokenize(argv: readonly string[]): Tokens {
  const known = [...VALUES].map((name) => {
    const short = SHORT_NAMES[name];
    return [name, { type: 'string', ...(short && { short }) }] as const;
  });
  const { tokens, positionals } = parseArgs({
    args: argv.map(expandPrefix),
    options: Object.fromEntries(known),
    strict: false,
    tokens: true,
  });
  return { options: tokens.filter((token) => token.kind === 'option'), positionals };
}

export function isOriginalLine(argv: readonly string[]): boolean {
  const { options, positionals } = tokenize(argv);
  const names = options.map(({ name }) => name).filter((name) => name !== 'v');
  if (names.some((name) => ['help', 'h', 'version', 'V'].includes(name))) return false;
  // A new line has a command, and these are the only words that an old line can have.
  if (positionals.length > 1 || !positionals.every((word) => OVERVIEW_PARTS.includes(word))) return false;
  if (names.length === 1 && names[0] === 'dashboard') return true;
  if (positionals.length > 0) return names.includes('proxy');
  return names.some((name) => ORIGINAL.includes(name) && !SHARED.has(name));
}

/** The original accepts any unambiguous prefix of a long option. */
function expandPrefix(word: string): string {
  const [, start, rest = ''] = /^--([^=]+)(=.*)?$/s.exec(word) ?? [];
  if (start === undefined || ORIGINAL.includes(start)) return word;
  const fitting = ORIGINAL.filter((name) => name.startsWith(start));
  return fitting.length === 1 ? `--${fitting[0]}${rest}` : word;
}

function split(list: string): string[] {
  return list.split(/\s+/);
}
