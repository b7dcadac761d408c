import { isIPv4, isIPv6 } from 'node:net';
import { CodisError, usage } from './errors.js';
import { nonAsciiNote, normalizeInput } from './user-input.js';

export interface Address {
  readonly host: string;
  readonly port: number;
}

const HOST_AND_PORT = /^(?:\[(?<ipv6>[^\]]+)\]|(?<name>\w[\w.-]{0,254}))(?::(?<port>\d+))?$/;
const PLAIN_URL = /^(?:(?<redis>redis|valkey)|tcp|http):\/\/(?<rest>.*?)(?:\/0?)?$/i;
const REDIS_PORT = 6379;
const LAST_PORT = 65_535;

/** Takes a name, IPv4 or bracketed IPv6, with a port unless there is a default; or a URL with only those parts. */
export function parseAddress(text: string, defaultPort?: number): Address {
  const value = normalizeInput(text).replace(/ ?: ?/g, ':');
  const url = PLAIN_URL.exec(value)?.groups;
  const bare = url?.rest ?? value.replace(/\/$/, '');
  const parts = HOST_AND_PORT.exec(bare)?.groups;
  const host = parts?.name ?? (parts?.ipv6 !== undefined && isIPv6(parts.ipv6) ? parts.ipv6 : undefined);
  if (host === undefined) throw badAddress(whyInvalid(bare));
  const port = Number(parts?.port ?? defaultPort ?? (url?.redis && REDIS_PORT));
  if (port >= 1 && port <= LAST_PORT) return { host, port };
  throw badAddress(Number.isNaN(port) ? 'it has no port' : `its port is not from 1 to ${LAST_PORT}`, host);
}

export function parseAddressList(text: string, defaultPort?: number): Address[] {
  // A space separates only addresses with ports, so that a password after an address is never taken for a host.
  const parts = normalizeInput(text)
    .split(/[,;]|(?<=:\d{1,5}) (?=\S+:\d)/)
    .filter((part) => part.trim() !== '');
  if (parts.length === 0) throw usage('bad-address', 'the list of addresses is empty');
  return mapAddresses(parts, (part) => parseStrictAddress(part, defaultPort));
}

/** An error says which of several addresses it is about. */
export function mapAddresses<Item, Parsed>(items: readonly Item[], parse: (item: Item) => Parsed): Parsed[] {
  return items.map((item, index) => {
    try {
      return parse(item);
    } catch (error) {
      if (items.length === 1 || !(error instanceof CodisError)) throw error;
      throw usage(error.code, `item ${index + 1} of ${items.length}: ${error.message}`, { hint: error.hint });
    }
  });
}

export function formatAddress({ host, port }: Address): string {
  return host.includes(':') ? `[${host}]:${port}` : `${host}:${port}`;
}

/** Checks an address and gives the form to store. */
export function normalizeAddress(text: string): string {
  return formatAddress(parseStrictAddress(text));
}

/** A proxy is named by its address, token or id. */
export function normalizeProxyName(text: string): string {
  const name = normalizeInput(text);
  return /^[\w.-]+$/.test(name) ? name : normalizeAddress(name);
}

/** Compares spellings only: host names ignore case. */
export function sameAddress(a: string, b: string): boolean {
  return a.toLowerCase() === b.toLowerCase();
}

export function isLoopback(address: string): boolean {
  return /^(localhost|127(\.\d+){3}|\[::1\]):\d+$/i.test(address);
}

/** Also refuses irregular IPv4: a resolver would read `010.0.0.1` as 8.0.0.1, and `10.0.1` as 10.0.0.1. */
function parseStrictAddress(text: string, defaultPort?: number): Address {
  const address = parseAddress(text, defaultPort);
  if (!/^[\d.]+$/.test(address.host) || isIPv4(address.host)) return address;
  throw badAddress('an IPv4 host is four numbers from 0 to 255, with no leading zeros');
}

function whyInvalid(value: string): string {
  if (value === '') return 'it is empty';
  if (/@|\b(pass(word)?|auth)\b| -a /i.test(value)) return 'it holds a password, which goes in --auth or CODIS_AUTH';
  if (/^(rediss|valkeys|https):\/\//i.test(value)) return 'it asks for TLS, which Codis does not speak';
  if (/[/?]/.test(value)) return 'it has a path, a database or an unknown scheme';
  if (isIPv6(value) || isIPv6(value.replace(/:\d+$/, ''))) return 'an IPv6 host goes in brackets';
  if (/[ ,;]/.test(value)) return 'it has a space or a comma';
  return `its host or its port is malformed${nonAsciiNote(value)}`;
}

/** Only an IP address is quoted in the message: any other text may be a password. */
function badAddress(cause: string, host = ''): CodisError {
  const what = isIPv4(host) || isIPv6(host) ? `the value with host ${host}` : 'the value given';
  return usage('bad-address', `${what} is not an address: ${cause}`, { hint: 'write HOST:PORT, or [IPV6]:PORT' });
}
