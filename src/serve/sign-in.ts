/**
 * Who may act from the page. The token is sent once, and buys a random session key. So the browser stores no token, and
 * the limit on guesses cannot shut out someone who has signed in.
 */
import { createHash, randomBytes, timingSafeEqual } from 'node:crypto';
import type { IncomingMessage } from 'node:http';
import { isIP } from 'node:net';
import { TLSSocket } from 'node:tls';
import { refused, usage } from '../model/errors.js';
import { contains, isLoopbackIp, peerOf } from './allowed-hosts.js';
import type { Network } from './allowed-hosts.js';
import { hostNameOf, isRelayed } from './cross-site.js';
import { RateLimit } from './listener.js';
import type { Log } from './status-cache.js';

const MIN_TOKEN_CHARACTERS = 16;
const GUESS_BURST = 5;
const GUESS_INTERVAL_SECONDS = 5;
/** Over all addresses, since one guesser can have many. */
const ALL_GUESSES_BURST = 100;
const ALL_GUESSES_PER_SECOND = 5;
const EVERYONE = '';
const SESSION_LIFE_MS = 12 * 3_600_000;
const MAX_SESSIONS = 1000;

/** Reads a token file as editors and shells save one: with a line ending, a BOM, or in PowerShell's UTF-16. */
export function parseToken(bytes: Buffer): string {
  const encoding = { fffe: 'utf-16le', feff: 'utf-16be' }[bytes.toString('hex', 0, 2)] ?? 'utf-8';
  const token = new TextDecoder(encoding).decode(bytes).trim();
  const hint = 'make one: (umask 077; openssl rand -hex 24 > FILE)';
  if (/[\p{Cc}\ufffd]/u.test(token)) {
    throw usage('bad-file', 'the file of --token-file must hold one line of text, and nothing else', { hint });
  }
  if ([...token].length < MIN_TOKEN_CHARACTERS) {
    throw usage('bad-file', `the token in --token-file is shorter than ${MIN_TOKEN_CHARACTERS} characters`, { hint });
  }
  return token;
}

export class SignIn {
  private readonly guesses = new RateLimit(1 / GUESS_INTERVAL_SECONDS, GUESS_BURST);
  private readonly allGuesses = new RateLimit(ALL_GUESSES_PER_SECOND, ALL_GUESSES_BURST);
  /** When each expires, by the digest of its key, so that the time of a lookup tells nothing about a key. */
  private readonly sessions = new Map<string, number>();

  constructor(
    private readonly token: string,
    /** The reverse proxies that speak TLS for this service. */
    private readonly tlsProxies: readonly Network[],
    private readonly log: Log,
  ) {}

  /** Throws unless the request came over TLS, or never left this host. Returns the client's IP address. */
  requireSecure(request: IncomingMessage): string {
    const { headers, socket } = request;
    const peer = peerOf(socket);
    // The last item is the one that the named proxy wrote. A client can make up those before it.
    const forwarded = (name: string): string =>
      String(headers[name] ?? '')
        .split(',')
        .at(-1)
        ?.trim() ?? '';
    const isNamedProxy = contains(this.tlsProxies, peer);
    const host = hostNameOf(headers);
    const isLocal = isLoopbackIp(peer) && (host === 'localhost' || isLoopbackIp(host));
    const isSecure = isRelayed(headers)
      ? isNamedProxy && forwarded('x-forwarded-proto').toLowerCase() === 'https'
      : socket instanceof TLSSocket || isLocal;
    if (isSecure) return isNamedProxy && isIP(forwarded('x-forwarded-for')) ? forwarded('x-forwarded-for') : peer;
    throw refused('insecure-connection', 'the token is not taken over plain HTTP from another host', {
      hint: isNamedProxy
        ? 'open the page by https, through a proxy that sets X-Forwarded-Proto'
        : 'use an SSH tunnel to localhost, or https: start serve with --tls-cert and --tls-key, or name a reverse proxy with --tls-proxy',
    });
  }

  /** Returns a new session's key. */
  open(client: string, guess: string): string {
    // Checked before the token, or a right guess would still show. A refused try adds nothing to the wait.
    if (!this.guesses.admits(client) || !this.allGuesses.admits(EVERYONE)) {
      throw refused('too-many-guesses', 'too many wrong tokens have been tried', {
        hint: `try again in ${GUESS_INTERVAL_SECONDS} seconds`,
      });
    }
    if (!timingSafeEqual(digest(guess.trim()), digest(this.token))) {
      this.log.warn(`a wrong token came from ${client}`);
      throw refused('wrong-token', 'that is not the token', { hint: 'copy it from its file again' });
    }
    this.guesses.refund(client);
    this.allGuesses.refund(EVERYONE);
    const key = randomBytes(32).toString('base64url');
    this.sessions.set(digest(key).toString('hex'), Date.now() + SESSION_LIFE_MS);
    for (const old of [...this.sessions.keys()].slice(0, -MAX_SESSIONS)) this.sessions.delete(old);
    this.log.note(`${client} signed in to the page`);
    return key;
  }

  requireSession(request: IncomingMessage): void {
    if (Date.now() < (this.sessions.get(sessionOf(request)) ?? 0)) return;
    throw refused('signed-out', 'you are not signed in', { hint: 'sign in with the token' });
  }

  close(request: IncomingMessage): void {
    this.sessions.delete(sessionOf(request));
  }

  /** What is typed into a form reaches the log and the history, which anyone can read. */
  refuseTokenIn(values: readonly string[]): void {
    if (values.some((value) => value.includes(this.token))) throw usage('bad-request', 'a field holds the token');
  }
}

/** In a header and not a cookie, so that a browser never adds it to a request of another site. */
function sessionOf({ headers }: IncomingMessage): string {
  return digest(String(headers['codis-session'] ?? '')).toString('hex');
}

function digest(text: string): Buffer {
  return createHash('sha256').update(text).digest();
}
