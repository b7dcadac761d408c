/** Where the other deployment is, and how to log in there. */
import { formatAddress, parseAddress } from '../model/address.js';
import { usage } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import type { CoordinatorSettings } from '../model/settings.js';

export interface TargetUrl {
  /** Of any one node; empty for a Codis product. */
  readonly address: string;
  readonly codis?: { readonly coordinator: CoordinatorSettings; readonly product: string };
  readonly secure: boolean;
  readonly user?: string;
  /** Empty for none. */
  readonly auth: string;
}

const DEFAULT_PORT = 6379;
/** The login ends at the last `@`, so that a password pasted with its own `@` or `/` is read as meant. */
const URL_PARTS = /^(?:(?<scheme>[a-z]+):\/\/)?(?:(?<login>.*)@)?(?<host>[^/@]*)(?<path>\/[^@]*)?$/is;
const COORDINATORS = ['zookeeper', 'etcd', 'filesystem'] as const;
const SECURE_BY_SCHEME = new Map([
  ['redis', false],
  ['rediss', true],
  ['valkey', false],
  ['valkeys', true],
]);

/** A password in the URL comes before `fallbackAuth`. No error repeats the text, which may hold one. */
export function parseTargetUrl(text: string, fallbackAuth = ''): TargetUrl {
  const { scheme, login, host = '', path = '' } = URL_PARTS.exec(text.trim())?.groups ?? {};
  const kind = COORDINATORS.find((each) => each === scheme?.toLowerCase());
  const secure = kind === undefined && SECURE_BY_SCHEME.get(scheme?.toLowerCase() ?? 'redis');
  if (secure === undefined) throw badUrl('its scheme is not redis://, rediss://, zookeeper:// or etcd://');
  // The history and the run's record hide a password only inside a whole URL.
  if (scheme === undefined && login !== undefined) throw badUrl('a user or a password needs redis:// before it');
  if (kind === undefined && !/^\/?0?$/.test(path))
    throw badUrl('it has a path; --database chooses the database to copy');
  const [first = '', ...rest] = login?.split(':') ?? [];
  // As in redis-cli, a lone word before the `@` is the password, unless the password is given apart.
  const isPassword = rest.length === 0 && fallbackAuth === '';
  const [user, auth] = isPassword ? ['', first] : [first, rest.join(':')];
  return {
    address: kind === undefined ? addressOf(host, scheme === undefined ? undefined : DEFAULT_PORT) : '',
    ...(kind !== undefined && { codis: productOf(kind, host + path) }),
    secure,
    user: decode(user) || undefined,
    auth: decode(auth) || fallbackAuth,
  };
}

/** Without the login, so that it can be shown and stored. */
export function formatTargetUrl({ address, secure, codis }: TargetUrl): string {
  if (codis !== undefined) return `${codis.coordinator.kind}://${codis.coordinator.address}/${codis.product}`;
  if (address === '') return 'Codis';
  return `${secure ? 'rediss' : 'redis'}://${address}`;
}

/** For messages. In an undo or an import this product takes the keys, and "the target" would be read as the other side. */
export function describeTarget(url: TargetUrl, server?: string): string {
  if (url.address !== '' || url.codis !== undefined) return `the target ${server ?? formatTargetUrl(url)}`;
  return server === undefined ? 'Codis' : `Codis's server ${server}`;
}

/** The product is the last name of the path. What comes before it is written as for `--zookeeper`. */
function productOf(kind: CoordinatorSettings['kind'], text: string): TargetUrl['codis'] {
  const [, address, product] = /^(.+)\/(\w[\w.-]*)\/?$/s.exec(text) ?? [];
  if (address === undefined || product === undefined)
    throw badUrl(`it needs a product, as in ${kind}://HOST:PORT/PRODUCT`);
  return { coordinator: { kind, address }, product };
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
  return usage('bad-url', `that is not the URL of a Redis server or a Codis product: ${reason}`, {
    hint: 'write HOST:PORT, redis://[USER:PASSWORD@]HOST:PORT, rediss://… or zookeeper://HOST:PORT/PRODUCT; the password may be in CODIS_CUTOVER_AUTH',
  });
}
