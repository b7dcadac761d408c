import { isIPv6 } from 'node:net';
import { usage } from './errors.js';

export interface Address {
  readonly host: string;
  readonly port: number;
}

const HOST_AND_PORT = /^(?:\[(?<ipv6>[^\]]+)\]|(?<name>\w[\w.-]*))(?::(?<port>\d{1,5}))?$/;

/** Takes a name, IPv4 or bracketed IPv6, with a port unless there is a default. */
export function parseAddress(text: string, defaultPort?: number): Address {
  const parts = HOST_AND_PORT.exec(text.trim())?.groups;
  const host = parts?.name ?? (parts?.ipv6 !== undefined && isIPv6(parts.ipv6) ? parts.ipv6 : undefined);
  const port = parts?.port === undefined ? defaultPort : Number(parts.port);
  if (host === undefined || port === undefined || port < 1 || port > 65535) {
    // What stands before an @ may be a password.
    const shown = text.replace(/^.*@/s, '***@');
    throw usage('bad-address', `"${shown}" is not an address: write HOST:PORT, or [IPV6]:PORT`);
  }
  return { host, port };
}

export function parseAddressList(text: string, defaultPort?: number): Address[] {
  const parts = text.split(',').filter((part) => part.trim() !== '');
  if (parts.length === 0) throw usage('bad-address', 'the list of addresses is empty');
  return parts.map((part) => parseAddress(part, defaultPort));
}

export function formatAddress({ host, port }: Address): string {
  return host.includes(':') ? `[${host}]:${port}` : `${host}:${port}`;
}

/** Checks an address and gives the form to store. */
export function normalizeAddress(text: string): string {
  return formatAddress(parseAddress(text));
}

/** Compares spellings only: host names ignore case. */
export function sameAddress(a: string, b: string): boolean {
  return a.toLowerCase() === b.toLowerCase();
}

export function isLoopback(address: string): boolean {
  return /^(localhost|127(\.\d+){3}|\[::1\]):\d+$/i.test(address);
}
