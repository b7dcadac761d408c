/** Where a cutover goes, and how to log in there. */
import { formatAddress, parseAddress } from '../model/address.js';
import { usage } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';

export interface TargetUrl {
  /** Of any one node. */
  readonly address: string;
  readonly secure: boolean;
  readonly user?: string;
  /** Empty for none. */
  readonly auth: string;
}

const DEFAULT_PORT = 6379;
/** The login ends at the last `@`, so that a password pasted with its own `@` or `/` is read as meant. */
const URL_PARTS = /^(?:(?<scheme>[a-z]+):\/\/)?(?:(?<login>.*)@)?(?<host>[^/@]*)(?<path>\/[^@]*)?$/is;
const SECURE_BY_SCHEME = new Map([
  ['redis', false],
  ['rediss', true],
  ['valkey', false],
  ['valkeys', true],
]);

/** A password in the URL comes before `fallbackAuth`. No error repeats the text, which may hold one. */
export function parseTargetUrl(text: string, fallbackAuth = ''): TargetUrl {
  const { scheme, login, host = '', path = '' } = URL_PARTS.exec(text.trim())?.groups ?? {};
  const secure = SECURE_BY_SCHEME.get(scheme?.toLowerCase() ?? 'redis');
  if (secure === undefined) throw badUrl('its scheme is neither redis:// nor rediss://');
  // The history and the run's record hide a password only inside a whole URL.
  if (scheme === undefined && login !== undefined) throw badUrl('a user or a password needs redis:// before it');
  if (!/^\/?0?$/.test(path)) throw badUrl('it has a path; --database chooses the database to copy');
  const [first = '', ...rest] = login?.split(':') ?? [];
  // As in redis-cli, a lone word before the `@` is the password, unless the password is given apart.
  const isPassword = rest.length === 0 && fallbackAuth === '';
  const [user, auth] = isPassword ? ['', first] : [first, rest.join(':')];
  return {
    address: addressOf(host, scheme === undefined ? undefined : DEFAULT_PORT),
    secure,
    user: decode(user) || undefined,
    auth: decode(auth) || fallbackAuth,
  };
}

/** Without the login, so that it can be shown and stored. */
export function formatTargetUrl({ address, secure }: TargetUrl): string {
  return `${secure ? 'rediss' : 'redis'}://${address}`;
}

function addressOf(host: string, defaultPort: number | undefined): string {
  try {
    return formatAddress(parseAddress(host, defaultPort));
  } catch {
    throw badUrl('it has no valid host and port');
  }
}

function decode(text: string): string {
  try {
    return decodeURIComponent(text);
  } catch {
    throw badUrl('its user or password has a stray "%", which is written %25');
  }
}

function badUrl(reason: string): CodisError {
  return usage('bad-url', `the target is not a URL of a Redis server: ${reason}`, {
    hint: 'write HOST:PORT, redis://[USER:PASSWORD@]HOST:PORT or rediss://…; the password may be in CODIS_CUTOVER_AUTH',
  });
}
