import { Option } from 'commander';
import { isLoopback, parseAddress } from '../model/address.js';
import type { Address } from '../model/address.js';
import { usage } from '../model/errors.js';
import { normalizeInput, splitList } from '../model/user-input.js';
import { parseNetwork } from '../serve/allowed-hosts.js';
import type { Network } from '../serve/allowed-hosts.js';
import type { ActionSettings } from '../serve/service.js';
import type { Log } from '../serve/status-cache.js';
import { printable } from '../terminal/printable.js';
import { STREAMED } from '../terminal/terminal.js';
import type { Result, Terminal } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';
import { DEFAULT_INTERVAL_MS, observationTimeoutMs, parseInterval } from './watch.js';

interface Options {
  readonly listen?: Address;
  readonly allow?: readonly Network[];
  readonly allowHost?: readonly string[];
  readonly tokenFile?: string;
  readonly tlsCert?: string;
  readonly tlsKey?: string;
  readonly tlsProxy?: readonly Network[];
  readonly readOnly?: boolean;
  readonly interval?: number;
}

const DEFAULT_LISTEN: Address = { host: '127.0.0.1', port: 18080 };

export function define(command: CliCommand): void {
  command
    .description(
      'Run until stopped: bring starting proxies online, free slots that a dead run left locked, record failovers, ' +
        "and serve a page, Prometheus metrics and a dashboard's reads. It keeps no state, and takes the lock only for a change.",
    )
    .addOption(new Option('--listen <addr>', 'HOST:PORT (default: 127.0.0.1:18080)').argParser(parseListen))
    .option(
      '--allow <cidr>',
      "a network whose proxies may join and leave; repeatable (default: loopback and the registered proxies' hosts)",
      listOf(parseNetwork),
    )
    .option('--allow-host <name>', 'another host name by which browsers reach it; repeatable', listOf(parseHostName))
    .option('--token-file <file>', 'let someone who has the token in this file make changes from the page')
    .option('--tls-cert <file>', 'also speak HTTPS on the same port, with this certificate chain in PEM')
    .option('--tls-key <file>', "the certificate's private key")
    .option(
      '--tls-proxy <cidr>',
      'a reverse proxy that speaks HTTPS for serve, and may pass the token on; repeatable',
      listOf((text) => parseNetwork(text, '--tls-proxy')),
    )
    .option('--read-only', 'change nothing: no watchdog, and no proxy may join')
    .addOption(
      new Option('--interval <duration>', 'the pause between observations (default: 1s)').argParser(parseInterval),
    )
    .example(
      'serve',
      'serve --listen 0.0.0.0:18080 --allow 10.0.0.0/24',
      'serve --token-file page.token',
      'serve --read-only',
    )
    .handle(run);
}

function listOf<Item>(parse: (text: string) => Item): (text: string, earlier?: Item[]) => Item[] {
  return (text, earlier = []) => [...earlier, ...splitList(normalizeInput(text)).map((item) => parse(item))];
}

/** A port, if one is given, does not count. */
function parseHostName(text: string): string {
  return parseAddress(text, DEFAULT_LISTEN.port).host;
}

/** Port 0 has the system choose one. */
function parseListen(typed: string): Address {
  const text = normalizeInput(typed);
  if (/^:?\d+$/.test(text)) {
    throw usage('bad-address', '--listen takes HOST:PORT', {
      hint: 'for this machine only: --listen 127.0.0.1:PORT; for every interface: --listen 0.0.0.0:PORT',
    });
  }
  return text.endsWith(':0') ? { ...parseAddress(text.replace(/0$/, '1')), port: 0 } : parseAddress(text);
}

async function run(session: Session, options: Options): Promise<Result> {
  const { terminal } = session;
  const { allow = [], allowHost: hostNames = [] } = options;
  const readOnly = options.readOnly === true || session.options.dryRun === true;
  const log = logOn(terminal);
  const tls = await (await import('./page/credentials.js')).readTlsFiles(options.tlsCert, options.tlsKey);
  const actions = await actionSettings(session, { ...options, readOnly }, log);
  const { serve } = await import('../serve/service.js');
  terminal.jsonLines = true;
  await serve(await session.cluster(), {
    ...{ listen: options.listen ?? DEFAULT_LISTEN, allow, hostNames, tls, readOnly, actions, log },
    ...{ intervalMs: options.interval ?? DEFAULT_INTERVAL_MS, timeoutMs: observationTimeoutMs(session) },
    onListening(address, product) {
      if (actions && !tls && actions.tlsProxies.length === 0 && !isLoopback(address)) {
        log.warn('other hosts can read the page, but cannot sign in without --tls-cert or --tls-proxy');
      }
      const mode = readOnly ? ', read-only' : actions ? '; sign in there to make changes' : '';
      const url = `${tls ? 'https' : 'http'}://${address}/`;
      terminal.showResult({
        /** It prints one line, once it listens. */
        json: {
          product,
          address,
          url,
          readOnly,
          /** Whether the page can make changes. */
          acts: actions !== undefined,
        },
        text: () => `Serving ${printable(product)} at ${url}${mode}`,
      });
    },
  });
  return STREAMED;
}

async function actionSettings(session: Session, options: Options, log: Log): Promise<ActionSettings | undefined> {
  const { tokenFile, tlsProxy: tlsProxies = [] } = options;
  if (tokenFile === undefined) {
    if (tlsProxies.length > 0) throw usage('usage', '--tls-proxy goes only with --token-file');
    return undefined;
  }
  if (options.readOnly) throw usage('usage', '--token-file does not go with --read-only or --dry-run');
  const token = await (await import('./page/credentials.js')).readToken(tokenFile, log);
  const { commandRunner } = await import('./page/runner.js');
  return { token, tlsProxies, runCommand: commandRunner(session.settings) };
}

function logOn(terminal: Terminal): Log {
  const write = (line: string): void => terminal.show(() => `${new Date().toISOString()} ${printable(line)}`);
  return {
    note: (message) => void (terminal.options.quiet || write(message)),
    warn: (message) => write(`warning: ${message}`),
  };
}
