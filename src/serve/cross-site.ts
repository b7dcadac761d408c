/**
 * Guards against cross-site requests and DNS rebinding: another site must not reach `serve` through the operator's
 * browser.
 */
import type { IncomingHttpHeaders, IncomingMessage } from 'node:http';
import { isIP } from 'node:net';
import { isLoopbackIp } from './allowed-hosts.js';

/** On every reply. The page needs nothing but its own files. */
export const SECURITY_HEADERS: Readonly<Record<string, string>> = {
  'Content-Security-Policy':
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; " +
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
  'Cross-Origin-Opener-Policy': 'same-origin',
  'Cross-Origin-Resource-Policy': 'same-origin',
  'Referrer-Policy': 'no-referrer',
  'X-Content-Type-Options': 'nosniff',
  'Cache-Control': 'no-store',
};

/** A page can change some of these headers, but cannot make its browser leave all of them out. */
function isFromBrowser(headers: IncomingHttpHeaders): boolean {
  const hasOwnHeader = ['accept-language', 'origin', 'referer', 'sec-fetch-site'].some((name) => name in headers);
  return hasOwnHeader || headers['user-agent']?.startsWith('Mozilla/') === true;
}

/** A browser gives its origin with every change that it asks for. codis-fe, which relays for browsers, says so too. */
export function isRelayedOrFromPage(headers: IncomingHttpHeaders): boolean {
  return isRelayed(headers) || 'origin' in headers || 'sec-fetch-site' in headers;
}

export function isRelayed(headers: IncomingHttpHeaders): boolean {
  return ['x-forwarded-for', 'x-forwarded-proto', 'forwarded', 'x-real-ip'].some((name) => name in headers);
}

/** The `Host` header in lower case, without a port, brackets or a final dot. */
export function hostNameOf({ host = '' }: IncomingHttpHeaders): string {
  const [, ipv6, name = ''] = /^(?:\[(.+)\]|([^:]*?)\.?)(?::\d+)?$/.exec(host) ?? [];
  return (ipv6 ?? name).toLowerCase();
}

/** Why the request is refused, if it is. `names` are the host names that this service goes by, in lower case. */
export function crossSiteRefusal(request: IncomingMessage, names: ReadonlySet<string>): string | undefined {
  if (!isKnownHostHeader(request, names)) {
    return 'codis-admin serve does not go by this host name. Use its IP address, or start it with --allow-host NAME.';
  }
  return isCrossSite(request) ? 'codis-admin serve takes no request from a page of another site.' : undefined;
}

/**
 * Another site can point its own name at this address, and its pages then count as ours (DNS rebinding). Proxies and
 * scrapers on other hosts run no such pages, so they may use any name.
 */
function isKnownHostHeader({ headers, socket }: IncomingMessage, names: ReadonlySet<string>): boolean {
  const name = hostNameOf(headers);
  if (isIP(name) !== 0 || names.has(name)) return true;
  return !isFromBrowser(headers) && !isLoopbackIp(socket.localAddress ?? '127.0.0.1');
}

function isCrossSite({ headers, method }: IncomingMessage): boolean {
  const { origin, host, 'sec-fetch-site': site = 'none' } = headers;
  if (origin !== undefined && origin.replace(/^https?:\/\//, '') !== host) return true;
  // A link from a wiki or an alert shows the reply to the operator, and not to the site that links.
  const followsLink = method === 'GET' && headers['sec-fetch-dest'] === 'document';
  return site !== 'none' && site !== 'same-origin' && !followsLink;
}
