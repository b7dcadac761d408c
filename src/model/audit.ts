/** Who ran a command and what it changed, as stored in the history, the lock and the run records. */
import { hostname, userInfo } from 'node:os';
import type { Settings } from './settings.js';
import { shellWord } from './shell.js';

/** Who runs a command, and why. It holds no password. */
export interface Caller {
  readonly user: string;
  readonly host: string;
  readonly command: string;
  readonly reason: string | null;
}

/** One command that changed something, or began to. */
export interface HistoryEntry extends Caller {
  /** When it began. */
  readonly at: string;
  /** The planned changes, one line each. */
  readonly changes: readonly string[];
  /** Null while it runs, and for ever if its process was killed. */
  readonly exitCode: number | null;
  readonly elapsedMs: number | null;
  /** A message. */
  readonly error: string | null;
}

/** Older entries are dropped. */
export const MAX_HISTORY_ENTRIES = 500;

type Environment = Readonly<Record<string, string | undefined>>;

export const HIDDEN = '***';
const MAX_CHARACTERS = 500;
const PASSWORD_FLAG = /^--?[\w-]*(auth|password)$/i;
/** A shorter password is hidden only as a whole word, since it would match inside any text. */
const DISTINCTIVE_LENGTH = 4;

/** `passwords` are those that the command takes as plain arguments. */
export function callerOf(
  settings: Settings,
  argv: readonly string[],
  env: Environment = {},
  passwords: readonly string[] = [],
): Caller {
  const given = argv.map((word, index) => (passwords.includes(word) ? word : passwordIn(word, argv[index - 1] ?? '')));
  const others = [...given, ...passwords, ...passwordsIn(env)];
  const hide = (text: string): string => withoutPasswords(text, settings, others);
  const words = argv.map((word, index) => {
    const password = given[index];
    return password && word.endsWith(password) ? word.slice(0, -password.length) + HIDDEN : hide(word);
  });
  return {
    user: truncateForRecord(env.SUDO_USER || accountName()),
    host: hostname(),
    command: truncateForRecord(['codis-admin', ...words.map(quoted)].join(' ')),
    reason: settings.reason ? truncateForRecord(hide(settings.reason)) : null,
  };
}

export function passwordsIn(env: Environment): (string | undefined)[] {
  return Object.keys(env).flatMap((name) => (/^CODIS_.*AUTH$/.test(name) ? [env[name]] : []));
}

/** Hides every occurrence of the passwords that this run knows, and any password inside a URL. */
export function withoutPasswords(
  text: string,
  { auth, coordinator }: Settings,
  others: readonly (string | undefined)[] = [],
): string {
  const credentials = [auth, coordinator && 'auth' in coordinator ? coordinator.auth : undefined, ...others];
  const passwords = credentials.flatMap((each) => (each ? [each, each.slice(each.indexOf(':') + 1)] : []));
  return passwords
    .filter((password) => password !== '')
    .sort((a, b) => b.length - a.length)
    .reduce(hidePassword, text)
    .replace(/(\w:\/\/)\S*@/g, `$1${HIDDEN}@`);
}

export function truncateForRecord(text: string): string {
  return text.length <= MAX_CHARACTERS ? text : `${text.slice(0, MAX_CHARACTERS - 3)}...`;
}

function hidePassword(text: string, password: string): string {
  if (password.length >= DISTINCTIVE_LENGTH) return text.replaceAll(password, HIDDEN);
  return text.replace(/\S+/g, (word) => (word === password ? HIDDEN : word));
}

function passwordIn(word: string, previous: string): string | undefined {
  if (PASSWORD_FLAG.test(previous)) return word;
  const [flag = ''] = word.split('=');
  if (PASSWORD_FLAG.test(flag)) return word.slice(flag.length + 1);
  return /^(?:--[\w-]+=)?\w+:\/\/(.*)@/s.exec(word)?.[1];
}

function quoted(word: string): string {
  return shellWord(word.replaceAll(HIDDEN, 'x')).startsWith("'") ? shellWord(word) : word;
}

function accountName(): string {
  try {
    return userInfo().username;
  } catch {
    // A container may run under an id that has no account.
    return `uid ${process.getuid?.()}`;
  }
}

export function describeCaller({ user, host, reason }: Caller): string {
  return `${user}@${host}${reason === null ? '' : ` (${reason})`}`;
}
